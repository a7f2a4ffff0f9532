//! The point in time at which work stops being useful.

use std::{
    ops::{Add, Sub},
    time::Duration,
};

use tokio::time::Instant;

/// Longer spans saturate here. It is above any real budget, and overflows on no platform.
const FAR_FUTURE: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);

/// An instant by which work must end.
///
/// It lives on tokio's monotonic clock, so it follows paused time in tests and ignores changes to
/// the wall clock. Time that the machine spends suspended is not counted on every platform.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// use std::time::Duration;
/// use tower_deadline::Deadline;
///
/// let soon = Deadline::after(Duration::from_secs(1));
/// assert!(soon < Deadline::after(Duration::MAX));
/// assert!(soon.remaining() <= Duration::from_secs(1));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Deadline(Instant);

impl Deadline {
    /// The deadline `budget` from now. A budget of more than thirty years counts as thirty.
    #[must_use]
    #[inline]
    pub fn after(budget: Duration) -> Self {
        Self(Instant::now()) + budget
    }

    /// The deadline at `instant`.
    #[must_use]
    #[inline]
    pub const fn at(instant: Instant) -> Self {
        Self(instant)
    }

    /// When it passes.
    #[must_use]
    #[inline]
    pub const fn instant(self) -> Instant {
        self.0
    }

    /// The time left, which is zero once it has passed.
    #[must_use]
    #[inline]
    pub fn remaining(self) -> Duration {
        self.0.saturating_duration_since(Instant::now())
    }

    /// Whether no time is left.
    #[must_use]
    #[inline]
    pub fn has_passed(self) -> bool {
        self.0 <= Instant::now()
    }
}

/// Moves the deadline later. A span of more than thirty years counts as thirty.
impl Add<Duration> for Deadline {
    type Output = Self;

    #[inline]
    fn add(self, span: Duration) -> Self {
        Self(self.0.checked_add(span.min(FAR_FUTURE)).unwrap_or(self.0))
    }
}

/// Moves the deadline earlier. It never panics.
impl Sub<Duration> for Deadline {
    type Output = Self;

    #[inline]
    fn sub(self, span: Duration) -> Self {
        // If the result would precede the clock's start, any instant that has passed will do.
        Self(self.0.checked_sub(span).unwrap_or_else(|| self.0.min(Instant::now())))
    }
}

impl From<Duration> for Deadline {
    #[inline]
    fn from(budget: Duration) -> Self {
        Self::after(budget)
    }
}

impl From<Instant> for Deadline {
    #[inline]
    fn from(instant: Instant) -> Self {
        Self(instant)
    }
}

#[allow(clippy::disallowed_types, reason = "this converts it to tokio's")]
impl From<std::time::Instant> for Deadline {
    fn from(instant: std::time::Instant) -> Self {
        Self(instant.into())
    }
}
