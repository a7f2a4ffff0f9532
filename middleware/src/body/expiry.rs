//! Decides when the end of a body, or of a call, is due to the deadline.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http_body::Frame;
use tower_deadline_core::{Deadline, raw::Node};

use crate::BoxError;

/// What polling a body returns.
pub(crate) type Next = Option<Result<Frame<Bytes>, BoxError>>;

/// Whether a body that has just yielded `next` will yield nothing more.
#[inline]
pub(crate) fn is_last_frame<D, E>(
    next: &Option<Result<Frame<D>, E>>,
    is_end_stream: impl FnOnce() -> bool,
) -> bool {
    !matches!(next, Some(Ok(frame)) if frame.is_data()) || is_end_stream()
}

/// Checks a body's frames against a scope, without reading the clock for each.
#[derive(Debug, Default)]
pub(crate) struct FrameClock {
    frame_count: u8,
}

impl FrameClock {
    /// Whether `scope` is cancelled, now that a body has yielded a frame.
    ///
    /// A producer may have stopped because of the deadline, so an end is checked against the clock.
    /// So is every eighth frame, because a body that is always ready keeps the timer from firing.
    #[inline]
    pub(crate) fn is_cancelled(&mut self, scope: &Arc<Node>, may_be_last: bool) -> bool {
        self.frame_count = (self.frame_count + 1) % 8;
        match may_be_last || self.frame_count == 0 {
            true => scope.check_deadline(),
            false => scope.is_cancelled(),
        }
    }
}

/// Whether a peer that abandons a call of `budget` now most likely did so by its own timer.
///
/// Its timer and ours started apart by the time that the request took to travel, and some peers
/// round the budget up by 2.5%. Timers tick in milliseconds, so the last few always count.
pub(crate) fn is_within_expiry_tolerance(deadline: Deadline, budget: Duration) -> bool {
    const TRANSIT: Duration = Duration::from_millis(40);
    const TICKS: Duration = Duration::from_millis(5);
    deadline.remaining() <= (TRANSIT + budget / 32).min(budget / 4).max(TICKS)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test(start_paused = true)]
    async fn tolerance_covers_five_ticks() {
        let is_within_on_arrival = |ms| {
            let budget = Duration::from_millis(ms);
            is_within_expiry_tolerance(Deadline::after(budget), budget)
        };
        assert!(is_within_on_arrival(1));
        assert!(is_within_on_arrival(5));
        assert!(!is_within_on_arrival(6));
    }
}
