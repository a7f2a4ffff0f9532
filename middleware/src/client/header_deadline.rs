//! Tells a retry layer when a request's own timeout header runs out.
//!
//! `Retry::layer` is generic over the request, so it cannot read the header. Without this, each
//! clone of the request would get the whole timeout again.

use std::cell::Cell;

use tower_deadline_core::Deadline;

tokio::task_local!(static RECORDED: Cell<Option<Deadline>>);

/// Outside a retry layer this does nothing.
pub(super) fn record_header_deadline(deadline: Deadline) {
    let _ = RECORDED.try_with(|recorded| recorded.set(Some(deadline)));
}

/// Calls `call`, and returns the deadline that a client layer took from the request's own header.
#[cfg(feature = "retry")]
pub(crate) fn capture_header_deadline<R>(call: impl FnOnce() -> R) -> (R, Option<Deadline>) {
    RECORDED.sync_scope(Cell::default(), || (call(), RECORDED.with(Cell::get)))
}
