//! How long a race goes on polling cancelled work.
//!
//! Work in a shield or its grace is polled until that ends, unless a disconnect has parked a wait
//! beside it. For all other work there is one rule: it
//! gets one poll, and then, if it has been given the cancellation as an error, one for each turn of
//! the scheduler for as long as it keeps waking itself, up to [`MAX_POLLS`].

use std::{
    mem,
    pin::{Pin, pin},
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::SeqCst},
    },
    task::{Context, Poll, Wake, Waker},
    time::Duration,
};

use tokio::{
    task::coop,
    time::{Sleep, sleep_until},
};

use super::{DropPolicy, Rules, Step};
use crate::{
    current::{self, Role},
    deadline::Deadline,
    hold::Hold,
    tree::Node,
    waiter::Waiter,
};

const MAX_POLLS: u8 = 32;

/// What a race needs only once it is cancelled, or has a shield inside.
#[derive(Debug, Default)]
pub(super) struct Cleanup {
    /// The hold on the scope around this race.
    hold: Option<Hold>,
    timer: Option<Pin<Box<Sleep>>>,
    poll_count: u8,
    waker: Option<Arc<RecordingWaker>>,
}

/// Until when cancelled work must not be dropped, because of a shield inside it or its grace.
pub(super) fn get_protection_end(scope: &Node, grace: Duration) -> Option<Deadline> {
    let cancellation = scope.cancellation().filter(|_| !grace.is_zero());
    scope.held_until().max(cancellation.map(|cancellation| cancellation.at + grace))
}

impl Cleanup {
    /// Polls cancelled work. Returns `None` when it is time to drop it.
    pub(super) fn poll(
        &mut self,
        waiter: &mut Waiter,
        role: Role,
        &Rules { grace, policy }: &Rules,
        cx: &mut Context<'_>,
        step: &mut Step<'_>,
    ) -> Poll<Option<()>> {
        // A poll does not count if a wait inside has yet to be woken, or if other work in the task
        // has spent tokio's budget, so that finished work could not say so.
        let is_counted = waiter.scope().has_notified_all() && coop::has_budget_remaining();
        let mut was_parked = false;
        loop {
            let park_count = current::get_park_count();
            let was_woken = self.waker.as_ref().is_none_or(|waker| waker.is_woken.load(SeqCst));
            let recorder = self.waker.insert(RecordingWaker::new(cx.waker())).clone();
            let waker = Waker::from(recorder.clone());
            let polled =
                waiter.poll_work(role, None, &mut Context::from_waker(&waker), |cx| step(Some(cx)));
            if polled.is_ready() {
                return polled.map(Some);
            }
            // A wait that stays parked never ends, and may hold what a shield beside it needs. So the
            // work is dropped, as it is without this library, and its shields finish on tasks.
            if current::get_park_count() != park_count
                && waiter.scope().held_until().is_some()
                && policy == DropPolicy::AtOnce
                && role == Role::Dropped
            {
                if mem::replace(&mut was_parked, true) {
                    return Poll::Ready(None);
                }
                continue;
            }
            if self.keep_work(waiter.scope(), grace, policy, cx) {
                return Poll::Pending;
            }
            let is_polled_again = if waiter.scope().was_observed() {
                // tokio delays the wake-up of a yield, so that shows only after a turn.
                let has_yielded =
                    (was_woken || recorder.is_woken.load(SeqCst) || !current::may_yield())
                        && !current::is_simulated();
                self.poll_count += 1;
                self.poll_count < MAX_POLLS && (has_yielded || !coop::has_budget_remaining())
            } else {
                !is_counted && current::may_yield()
            };
            if !is_polled_again {
                return Poll::Ready(None);
            }
            if current::may_yield() {
                yield_to_scheduler(cx);
                return Poll::Pending;
            }
        }
    }

    pub(super) fn has_started(&self) -> bool {
        self.waker.is_some()
    }

    /// Whether pending work must be kept. If so, the task is woken when that ends.
    fn keep_work(
        &mut self,
        scope: &Node,
        grace: Duration,
        policy: DropPolicy,
        cx: &mut Context<'_>,
    ) -> bool {
        let protection_end = get_protection_end(scope, grace).filter(|&end| self.wake_at(cx, end));
        self.hold_outer_race(protection_end);
        let is_kept = match policy {
            DropPolicy::AtOnce => false,
            DropPolicy::NotBefore(limit) => self.wake_at(cx, limit),
            DropPolicy::Never => true,
        };
        is_kept || protection_end.is_some()
    }

    /// Has the task woken at `instant`. Returns false if that has passed.
    pub(super) fn wake_at(&mut self, cx: &mut Context<'_>, instant: Deadline) -> bool {
        if instant.has_passed() {
            return false;
        }
        // An earlier timer that has yet to fire wakes the task soon enough.
        let sleep = match &mut self.timer {
            Some(sleep) if !sleep.is_elapsed() && sleep.deadline() <= instant.instant() => sleep,
            timer => timer.insert(Box::pin(sleep_until(instant.instant()))),
        };
        if pin!(coop::unconstrained(sleep)).poll(cx).is_ready() {
            cx.waker().wake_by_ref();
        }
        true
    }

    pub(super) fn hold_outer_race(&mut self, until: Option<Deadline>) {
        Hold::update(&mut self.hold, until);
    }
}

/// Wakes the task, and records that it did.
#[derive(Debug)]
struct RecordingWaker {
    task: Waker,
    is_woken: AtomicBool,
}

impl RecordingWaker {
    fn new(task: &Waker) -> Arc<Self> {
        Arc::new(Self { task: task.clone(), is_woken: AtomicBool::new(false) })
    }
}

impl Wake for RecordingWaker {
    fn wake(self: Arc<Self>) {
        self.is_woken.store(true, SeqCst);
        self.task.wake_by_ref();
    }
}

/// Has the task polled again after a turn of the scheduler.
///
/// It does so by spending the task's cooperative budget. The races around this one see that the
/// budget is spent, and yield too instead of dropping it.
fn yield_to_scheduler(cx: &mut Context<'_>) {
    // The loop is bounded because a task can run with no budget at all.
    for _ in 0..=u8::MAX {
        match coop::poll_proceed(cx) {
            Poll::Ready(unit) => unit.made_progress(),
            Poll::Pending => return,
        }
    }
    cx.waker().wake_by_ref();
}
