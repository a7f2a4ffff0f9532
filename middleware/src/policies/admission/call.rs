//! What the queue and the limit know about one call.

use std::time::Duration;

use tokio::time::Instant;

/// How long a call that has no deadline may wait for a slot.
pub(super) const MAX_WAIT_WITHOUT_DEADLINE: Duration = Duration::from_secs(10);

/// The hash of a route, so that each costs the same memory.
pub(super) type Route = u64;

/// A call's part in a sample.
#[derive(Clone, Copy)]
pub(super) struct Member {
    pub(super) sample: u64,
    /// Whether to time its polls. That takes clock readings, so it is done for few calls.
    pub(super) is_timed: bool,
}

/// A call that wants a slot.
#[derive(Clone, Copy)]
pub(super) struct Call {
    pub(super) route: Route,
    pub(super) arrived: Instant,
    pub(super) deadline: Option<Instant>,
}

impl Call {
    /// The time that it had on arrival.
    pub(super) fn budget(&self) -> Duration {
        self.deadline.map_or(MAX_WAIT_WITHOUT_DEADLINE, |deadline| deadline - self.arrived)
    }
}

/// One use of a slot.
pub(super) struct Run {
    /// From the grant of the slot, so it includes the wait in tokio's run queue.
    pub(super) took: Duration,
    /// How much of that time it spent in being polled, if that was measured.
    pub(super) busy: Option<Duration>,
    /// How long the caller would wait, or did wait before it gave up.
    pub(super) budget: Duration,
    /// False if the work was cancelled, dropped or too late.
    pub(super) is_finished: bool,
    pub(super) member: Option<Member>,
}
