//! The order in which waiting calls are served.
//!
//! Oldest first loses the fewest calls of a burst. Under lasting overload it makes every call wait
//! until it is nearly out of time, so the queue then serves the newest first.

use std::{collections::BTreeMap, time::Duration};

use tokio::time::Instant;

use super::{Refused, call::Call};

/// A queue that has had waiters for this long is overload, and not just a burst.
const LASTING: Duration = Duration::from_secs(1);
/// Time without waiters cancels this many times as much time with them.
const RECOVERY_SPEED: u32 = 4;

/// A waiter that is younger than this is as good to serve as a new call.
const FRESH: Duration = Duration::from_millis(10);

pub(super) type Id = u64;

pub(super) struct Queue<T> {
    /// In order of arrival.
    waiters: BTreeMap<Id, (Call, T)>,
    last_id: Id,
    /// How long there have been waiters, as of `updated`. A short gap does not reset it.
    busy_for: Duration,
    updated: Instant,
}

impl<T> Queue<T> {
    pub(super) fn new(now: Instant) -> Self {
        Self { waiters: BTreeMap::new(), last_id: 0, busy_for: Duration::ZERO, updated: now }
    }

    pub(super) fn len(&self) -> usize {
        self.waiters.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.waiters.is_empty()
    }

    /// For how long there have been waiters, if there are any now.
    pub(super) fn backlog(&self) -> Option<Duration> {
        (!self.is_empty()).then_some(self.busy_for)
    }

    /// Makes room for one more call, and returns the waiter that must be refused for it, if any.
    ///
    /// Under overload the oldest waiter is unlikely to be served. It is refused while it still has
    /// half of its budget to try another server.
    pub(super) fn make_room(
        &mut self,
        slots: usize,
        max_waiting: usize,
        now: Instant,
    ) -> Result<Option<(T, Refused)>, Refused> {
        let is_full = self.len() >= max_waiting;
        // Refusing a call on arrival costs much less than queueing it and refusing another.
        if self.is_overloaded(now) && self.has_fresh_waiters(slots, now) {
            return Err(Refused::QueueFull);
        }
        if self.is_overloaded(now)
            && let Some(oldest) = self.waiters.first_entry()
        {
            let (call, _) = oldest.get();
            if is_full || now - call.arrived >= call.budget() / 2 {
                let refused = if is_full { Refused::QueueFull } else { Refused::WaitedTooLong };
                return Ok(Some((oldest.remove().1, refused)));
            }
        }
        if is_full { Err(Refused::QueueFull) } else { Ok(None) }
    }

    pub(super) fn push(&mut self, call: Call, waiter: T) -> Id {
        self.update(call.arrived);
        self.last_id += 1;
        self.waiters.insert(self.last_id, (call, waiter));
        self.last_id
    }

    /// Takes the waiter whose turn is next.
    pub(super) fn pop(&mut self, now: Instant) -> Option<(Call, T)> {
        if self.is_empty() {
            return None;
        }
        let is_overloaded = self.is_overloaded(now);
        let next = if is_overloaded { self.waiters.pop_last() } else { self.waiters.pop_first() };
        next.map(|(_, waiter)| waiter)
    }

    pub(super) fn remove(&mut self, id: Id, now: Instant) -> Option<(Call, T)> {
        self.update(now);
        self.waiters.remove(&id)
    }

    /// Whether at least `count` waiters have only just arrived.
    fn has_fresh_waiters(&self, count: usize, now: Instant) -> bool {
        let is_fresh = |(call, _): &&(Call, T)| now - call.arrived < FRESH.min(call.budget() / 10);
        self.waiters.values().rev().take(count).take_while(is_fresh).count() == count
    }

    fn is_overloaded(&mut self, now: Instant) -> bool {
        self.update(now);
        self.busy_for >= LASTING
    }

    /// Must come before each change to the waiters.
    fn update(&mut self, now: Instant) {
        let elapsed = now - self.updated;
        self.updated += elapsed;
        self.busy_for = if self.is_empty() {
            self.busy_for.saturating_sub(elapsed.saturating_mul(RECOVERY_SPEED))
        } else {
            (self.busy_for + elapsed).min(2 * LASTING)
        };
    }
}
