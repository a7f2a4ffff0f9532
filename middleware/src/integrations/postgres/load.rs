//! Detects an overloaded pool, and says when a waiter should then move to the back of its queue.
//!
//! A pool's queue is first in, first out, so under overload each slot would go to a caller with no
//! time left to use it.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;

use crate::{Cause, Deadline, lock::lock};

/// The weight of the latest call in each moving average.
const SMOOTHING: f64 = 1.0 / 16.0;
/// The share of calls that must be expiring before the queue is reordered.
const OVERLOAD_EXPIRY_RATE: f64 = 0.2;
const TIMER_RESOLUTION: Duration = Duration::from_millis(1);

#[derive(Default)]
pub(crate) struct Load(Mutex<Averages>);

#[derive(Default)]
struct Averages {
    /// How long a call that does not expire keeps its connection, in seconds.
    hold_seconds: Option<f64>,
    expiry_rate: f64,
}

impl Load {
    /// When a caller that joins the queue now should requeue, or `None` if it should not.
    ///
    /// `get_setup_time` gives what a slot may need before its connection can be used.
    pub(crate) fn get_requeue_time(
        &self,
        get_setup_time: impl FnOnce() -> Duration,
    ) -> Option<Instant> {
        let deadline = Deadline::current()?;
        let hold_seconds = {
            let averages = lock(&self.0);
            averages.hold_seconds.filter(|_| averages.expiry_rate > OVERLOAD_EXPIRY_RATE)?
        };
        // Only the shorter calls finish under overload, so their average needs a margin.
        let min_budget = Duration::from_secs_f64(1.5 * hold_seconds) + get_setup_time();
        // A call may need much less than is usual, so it always waits for half of its time.
        let remaining = deadline.remaining();
        (remaining > TIMER_RESOLUTION).then(|| deadline.instant() - min_budget.min(remaining / 2))
    }

    /// Records a call that kept its connection for `hold_time`, or with `None` one that expired.
    fn record_call(&self, hold_time: Option<Duration>) {
        let mut averages = lock(&self.0);
        averages.expiry_rate += SMOOTHING * (f64::from(hold_time.is_none()) - averages.expiry_rate);
        if let Some(seconds) = hold_time.as_ref().map(Duration::as_secs_f64) {
            let average = averages.hold_seconds.get_or_insert(seconds);
            *average += SMOOTHING * (seconds - *average);
        }
    }
}

/// Records how a call ended, when it is dropped.
pub(crate) struct CallTimer {
    load: Arc<Load>,
    acquired_at: Option<Instant>,
}

impl CallTimer {
    pub(crate) fn new(load: &Arc<Load>) -> Self {
        Self { load: load.clone(), acquired_at: None }
    }

    /// Records that the call has its connection.
    pub(crate) fn start(&mut self) -> Instant {
        *self.acquired_at.insert(Instant::now())
    }
}

impl Drop for CallTimer {
    fn drop(&mut self) {
        match (Cause::current(), self.acquired_at) {
            (Some(Cause::DEADLINE), _) => self.load.record_call(None),
            (None, Some(acquired_at)) => self.load.record_call(Some(acquired_at.elapsed())),
            _ => {}
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::with_deadline;

    const fn ms(millis: u64) -> Duration {
        Duration::from_millis(millis)
    }

    async fn get_requeue_delay(load: &Load, budget: Duration) -> Option<Duration> {
        let requeue_at = with_deadline(budget, async { load.get_requeue_time(|| ms(50)) }).await;
        requeue_at.map(|requeue_at| requeue_at - Instant::now())
    }

    #[tokio::test(start_paused = true)]
    async fn waiters_requeue_only_while_calls_expire() {
        let load = Load::default();
        load.record_call(Some(ms(500)));
        assert_eq!(get_requeue_delay(&load, ms(2000)).await, None);

        (0..4).for_each(|_| load.record_call(None));
        assert_eq!(get_requeue_delay(&load, ms(2000)).await, Some(ms(1200)));
        assert_eq!(get_requeue_delay(&load, ms(100)).await, Some(ms(50)));
        assert_eq!(get_requeue_delay(&load, ms(1)).await, None);
        assert_eq!(load.get_requeue_time(|| ms(50)), None);

        (0..4).for_each(|_| load.record_call(Some(ms(500))));
        assert_eq!(get_requeue_delay(&load, ms(2000)).await, None);
    }
}
