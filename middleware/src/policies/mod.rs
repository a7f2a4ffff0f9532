//! Work under a deadline, built on the core's public API.

pub mod admission;
pub mod blocking;
mod error_conversions;
#[cfg(feature = "retry")]
pub mod retry;
pub mod scope;
pub mod shared;

use std::any::Any;

use tower_deadline_core::raw::{Limit, Limits, Node};

use crate::{CancelScope, Cancelled, Cause, Deadline, lock::lock, request::check_before_start};

type Panic = Box<dyn Any + Send>;

/// Like [`check_before_start`], where there is no way to wait.
#[cfg(feature = "retry")]
fn may_start() -> Result<(), Cancelled> {
    crate::check().map_err(Cancelled::record_refusal)
}

/// Whether the current scope is cancelled. Asking does not spoil a late result.
pub(crate) fn is_cancelled() -> bool {
    Cause::current().is_some()
}

/// The error for work that the current deadline leaves too little time to start.
fn coming_expiry() -> Option<Cancelled> {
    Some(Node::current()?.limits().current()?.error().record_refusal())
}

/// Makes a child of the current scope for work that stays on the current task.
///
/// Unlike [`CancelScope::new`], it does not count as work that could be producing the reply.
fn new_local_scope(limit: Option<Deadline>) -> CancelScope {
    Node::new(Node::current(), Limits::new(limit.map(Limit::local), None)).into_handle()
}

fn panic_message(panic: &Panic) -> &str {
    let formatted = || panic.downcast_ref::<String>().map(String::as_str);
    panic.downcast_ref::<&str>().copied().or_else(formatted).unwrap_or("no message")
}
