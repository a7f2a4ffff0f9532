//! The optional parts of a `Retry`. They are type parameters so that one without them is `Copy`.

use std::time::Duration;

use super::Throttle;

/// Stands for a [throttle](super::Retry::throttle) or a [wait](super::Retry::retry_after) that was
/// not set.
#[derive(Clone, Copy, Debug)]
pub struct Unset;

impl From<Unset> for Option<Throttle> {
    fn from(_: Unset) -> Self {
        None
    }
}

/// Reads the wait that a failure `X` asks for. Any `Fn(&X) -> Option<Duration>` does.
pub trait RetryAfter<X> {
    /// The wait, or `None` to leave it to the schedule.
    fn retry_after(&self, failure: &X) -> Option<Duration>;
}

impl<X, F: Fn(&X) -> Option<Duration>> RetryAfter<X> for F {
    fn retry_after(&self, failure: &X) -> Option<Duration> {
        self(failure)
    }
}

impl<X> RetryAfter<X> for Unset {
    fn retry_after(&self, _: &X) -> Option<Duration> {
        None
    }
}
