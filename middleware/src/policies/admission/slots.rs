//! The slots: who gets the next one, and who is refused.
//!
//! Invariants:
//!
//! - No slot is free while anyone waits.
//! - A slot in use is a [`Slot`], so however that is dropped, on its way to a waiter too, it returns.
//! - Nobody is woken under the lock.
//!
//! Work that never suspends takes and frees its slot within one poll. No other call would ever
//! find the slots taken, and the backlog would build up unseen in tokio's run queue and in the
//! sockets. So a call that may be part of such a backlog yields once while it holds its slot, which
//! lets the calls behind it reach the queue here.

use std::{
    sync::{Arc, Mutex},
    task::Poll,
    time::Duration,
};

use tokio::{
    sync::oneshot,
    task::yield_now,
    time::{Instant, timeout},
};

use super::{
    Refused,
    call::{Call, MAX_WAIT_WITHOUT_DEADLINE, Member, Route, Run},
    estimate::Estimates,
    limit::Limit,
    queue::{Id, Queue},
    wait::wait,
};
use crate::{Deadline, lock::lock, telemetry::admission::LimitGauge};

/// Work that is over sooner than this costs little more than refusing it would.
const MIN_BLOCKING_RUN: Duration = Duration::from_micros(100);
/// A call that arrives this soon after a run that never suspended may have waited behind it.
const YIELD_PERIOD: Duration = Duration::from_millis(1);

type Verdict = Result<Slot, Refused>;
/// Verdicts to send once the lock is released.
type Verdicts = Vec<(oneshot::Sender<Verdict>, Verdict)>;

pub(super) struct Slots {
    state: Mutex<State>,
    gauge: Option<LimitGauge>,
}

struct State {
    in_use: usize,
    limit: Limit,
    queue: Queue<oneshot::Sender<Verdict>>,
    estimates: Estimates,
    yield_until: Instant,
}

impl Slots {
    pub(super) fn new(min: usize, max: usize) -> Self {
        let now = Instant::now();
        let (limit, queue) = (Limit::new(min, max, now), Queue::new(now));
        let gauge = limit.is_adaptive().then(LimitGauge::default);
        let state =
            State { in_use: 0, limit, queue, estimates: Estimates::default(), yield_until: now };
        Self { state: Mutex::new(state), gauge }
    }

    pub(super) fn limit(&self) -> usize {
        lock(&self.state).limit.get()
    }

    pub(super) fn free(&self) -> usize {
        let state = lock(&self.state);
        state.limit.get().saturating_sub(state.in_use)
    }

    pub(super) fn waiting(&self) -> usize {
        lock(&self.state).queue.len()
    }

    pub(super) async fn take(self: &Arc<Self>, route: Route, max_waiting: usize) -> Verdict {
        let deadline = Deadline::current().map(Deadline::instant);
        let call = Call { route, arrived: Instant::now(), deadline };
        // The waits are boxed, so that a call that finds a free slot has a small future.
        match self.arrive(call, max_waiting)? {
            Arrival::Start(slot) => Ok(slot),
            Arrival::Yield(slot) => Ok(Box::pin(wait(slot.start())).await?),
            Arrival::Wait(place) => Box::pin(wait(place.turn(call))).await?,
        }
    }

    fn arrive(self: &Arc<Self>, call: Call, max_waiting: usize) -> Result<Arrival<'_>, Refused> {
        let now = call.arrived;
        let mut guard = lock(&self.state);
        let state = &mut *guard;
        if state.in_use < state.limit.get() {
            let slot = self.grant(state, call, now);
            return Ok(if slot.must_yield { Arrival::Yield(slot) } else { Arrival::Start(slot) });
        }

        let mut verdicts = Verdicts::new();
        state.limit.record_wait(state.in_use, now);
        let room = check_time(&call, state.estimates.of(call.route).usual(), now)
            .and_then(|()| state.queue.make_room(state.limit.get(), max_waiting, now));
        let arrival = room.map(|displaced| {
            verdicts.extend(displaced.map(|(waiter, refused)| (waiter, Err(refused))));
            let (waiter, verdict) = oneshot::channel();
            Arrival::Wait(Place { slots: self, id: state.queue.push(call, waiter), verdict })
        });
        // The limit may have been raised.
        self.fill(state, now, &mut verdicts);
        drop(guard);
        send(verdicts);
        arrival
    }

    fn release(self: &Arc<Self>, slot: &Slot) {
        let (now, call) = (Instant::now(), &slot.call);
        let is_finished = slot.is_finished && call.deadline.is_none_or(|deadline| now <= deadline);
        let budget = if is_finished { call.budget() } else { now - call.arrived };
        let Slot { busy, member, has_suspended, .. } = *slot;
        let run = Run { took: now - slot.granted, busy, budget, is_finished, member };

        let mut guard = lock(&self.state);
        let state = &mut *guard;
        state.in_use -= 1;
        state.estimates.record(call.route, &run);
        if state.limit.is_adaptive() {
            state.limit.record_run(&run, state.in_use, state.queue.backlog(), now);
        }
        if !has_suspended && now - slot.started >= MIN_BLOCKING_RUN {
            state.yield_until = now + YIELD_PERIOD;
        }
        let (limit, mut verdicts) = (state.limit.get(), Verdicts::new());
        self.fill(state, now, &mut verdicts);
        drop(guard);

        send(verdicts);
        if let Some(gauge) = &self.gauge {
            gauge.set(limit);
        }
    }

    /// Gives free slots to waiters that can use them, and refuses those that cannot.
    fn fill(self: &Arc<Self>, state: &mut State, now: Instant, verdicts: &mut Verdicts) {
        while state.in_use < state.limit.get()
            && let Some((call, waiter)) = state.queue.pop(now)
        {
            // With only the usual time left, half of all runs fail. That is worth a try unless
            // another call wants the slot. The cap keeps the margin from refusing fresh calls.
            let estimate = state.estimates.of(call.route);
            let mut needed = estimate.usual();
            if !state.queue.is_empty() {
                needed = estimate.with_margin().min(needed / 2 + call.budget() / 2).max(needed);
            }
            let verdict = check_time(&call, needed, now).map(|()| self.grant(state, call, now));
            verdicts.push((waiter, verdict));
        }
    }

    fn grant(self: &Arc<Self>, state: &mut State, call: Call, now: Instant) -> Slot {
        state.in_use += 1;
        let member = state.limit.record_start(state.in_use, now);
        Slot {
            slots: self.clone(),
            call,
            member,
            busy: member.is_some_and(|it| it.is_timed).then_some(Duration::ZERO),
            must_yield: now < state.yield_until,
            granted: now,
            started: now,
            is_finished: false,
            has_suspended: false,
        }
    }
}

fn check_time(call: &Call, needed: Duration, now: Instant) -> Result<(), Refused> {
    match call.deadline.map(|deadline| deadline - now) {
        Some(remaining) if remaining < needed || remaining.is_zero() => {
            Err(Refused::TooLittleTime { remaining, needed })
        }
        _ => Ok(()),
    }
}

fn send(verdicts: Verdicts) {
    for (waiter, verdict) in verdicts {
        // If the waiter has just left, this drops its slot, which passes to the next.
        drop(waiter.send(verdict));
    }
}

enum Arrival<'a> {
    Start(Slot),
    Yield(Slot),
    Wait(Place<'a>),
}

/// A place in the queue.
struct Place<'a> {
    slots: &'a Slots,
    id: Id,
    verdict: oneshot::Receiver<Verdict>,
}

impl Place<'_> {
    async fn turn(mut self, call: Call) -> Verdict {
        let verdict = match call.deadline {
            Some(_) => (&mut self.verdict).await,
            None => timeout(MAX_WAIT_WITHOUT_DEADLINE, &mut self.verdict)
                .await
                .map_err(|_| Refused::WaitedTooLong)?,
        };
        Ok(verdict.expect("a waiter is removed only to be answered")?.start().await)
    }
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        if !self.verdict.is_terminated() {
            let now = Instant::now();
            let left = lock(&self.slots.state).queue.remove(self.id, now);
            drop(left);
        }
    }
}

pub(super) struct Slot {
    pub(super) slots: Arc<Slots>,
    call: Call,
    member: Option<Member>,
    busy: Option<Duration>,
    must_yield: bool,
    granted: Instant,
    started: Instant,
    /// Whether the work ran to its end.
    pub(super) is_finished: bool,
    /// Whether the work is known to have let other tasks run.
    has_suspended: bool,
}

impl Slot {
    /// Notes what one poll of the work shows.
    pub(super) fn observe<T>(&mut self, poll: impl FnOnce() -> Poll<T>) -> Poll<T> {
        let start = self.busy.map(|_| Instant::now());
        let poll = poll();
        self.busy = self.busy.zip(start).map(|(busy, start)| busy + start.elapsed());
        self.is_finished = poll.is_ready();
        self.has_suspended |= poll.is_pending();
        poll
    }

    async fn start(mut self) -> Self {
        if self.must_yield {
            yield_now().await;
        }
        self.started = Instant::now();
        self
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.slots.release(self);
    }
}
