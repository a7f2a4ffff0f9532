//! The record of one cancellation.

use tokio::time::Instant;

use crate::{cause::Cause, deadline::Deadline, error::Cancelled, limit::Limit};

/// Why and when a scope was cancelled. Every scope that the cancellation reached shares it.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Cancellation {
    /// The error that work in the scope gets.
    pub error: Cancelled,
    /// When it happened. For an expiry this is the deadline itself, however late it was noticed.
    pub at: Deadline,
    /// Whether the cause was deduced from a disconnect.
    pub is_inferred: bool,
    /// Whether a client's disconnect caused it, and only waits that ask for an error get one.
    pub is_disconnect: bool,
}

impl Cancellation {
    /// Describes a cancellation that is happening now.
    #[must_use]
    pub fn now(error: Cancelled) -> Self {
        Self { error, at: Instant::now().into(), is_inferred: false, is_disconnect: false }
    }

    /// Describes a disconnect that is happening now. Any cause but [`Cause::CALLER_GONE`] is inferred.
    #[must_use]
    pub fn disconnect(error: Cancelled) -> Self {
        let is_inferred = error.cause() != Cause::CALLER_GONE;
        Self { is_inferred, is_disconnect: true, ..Self::now(error) }
    }

    /// Describes the passing of `limit`.
    #[must_use]
    pub fn expiry(limit: &Limit) -> Self {
        Self { error: limit.error(), at: limit.deadline, is_inferred: false, is_disconnect: false }
    }

    /// Whether the cause is [`Cause::DEADLINE`].
    #[must_use]
    pub fn is_expiry(&self) -> bool {
        self.error.cause() == Cause::DEADLINE
    }
}
