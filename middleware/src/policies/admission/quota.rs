//! The setting of a rate limit.

use std::{num::NonZeroU32, time::Duration};

/// How often a [`RateLimiter`](super::RateLimiter) gives a turn, and how many may be taken at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Quota {
    pub(super) period: Duration,
    pub(super) burst: NonZeroU32,
}

impl Quota {
    /// `calls` a second, all of which may come at once.
    pub fn per_second(calls: NonZeroU32) -> Self {
        Self::per(Duration::from_secs(1), calls)
    }

    /// `calls` a minute, all of which may come at once.
    pub fn per_minute(calls: NonZeroU32) -> Self {
        Self::per(Duration::from_secs(60), calls)
    }

    /// `calls` an hour, all of which may come at once.
    pub fn per_hour(calls: NonZeroU32) -> Self {
        Self::per(Duration::from_secs(3600), calls)
    }

    fn per(span: Duration, calls: NonZeroU32) -> Self {
        Self { period: span / calls.get(), burst: calls }
    }

    /// One call in each `period`. It is `None` if the period is zero.
    #[must_use]
    pub fn with_period(period: Duration) -> Option<Self> {
        (!period.is_zero()).then_some(Self { period, burst: NonZeroU32::MIN })
    }

    /// Sets how many calls may come at once after a quiet spell. The rate stays the same.
    pub fn allow_burst(self, burst: NonZeroU32) -> Self {
        Self { burst, ..self }
    }
}
