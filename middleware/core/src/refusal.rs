//! Tells a retry loop that an attempt was refused before it could have any effect.
//!
//! The loop is generic over its error type, so it cannot read that from the error.

use std::cell::Cell;

use crate::error::Cancelled;

thread_local! {
    static LAST_REFUSAL: Cell<Option<Cancelled>> = const { Cell::new(None) };
}

impl Cancelled {
    /// Tells an enclosing retry that work is being refused now, and returns [`Self::before_start`].
    ///
    /// The retry then prefers the result of any attempt that ran.
    #[must_use]
    pub fn record_refusal(self) -> Self {
        LAST_REFUSAL.set(Some(self.before_start()));
        self.before_start()
    }
}

/// Calls `step`, and returns the last error that it passed to [`Cancelled::record_refusal`].
pub fn capture_refusal<R>(step: impl FnOnce() -> R) -> (R, Option<Cancelled>) {
    let outer = LAST_REFUSAL.take();
    let output = step();
    (output, LAST_REFUSAL.replace(outer))
}
