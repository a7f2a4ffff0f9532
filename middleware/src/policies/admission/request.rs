//! Tells the server layer what admission did with the current request.

use http::request::Parts;
use tower_deadline_core::raw::Node;

use super::Refused;
use crate::{
    Cancelled, Cause,
    policies::coming_expiry,
    report::Phase,
    request::{Admitted, PhaseGuard, refuse_request},
};

/// While it lives, a cancellation is reported as having found the request in the queue.
pub(super) struct Queued {
    _phase: Option<PhaseGuard>,
}

impl Queued {
    pub(super) fn new() -> Self {
        Self { _phase: Node::current().and_then(|scope| PhaseGuard::new(&scope, Phase::Queue)) }
    }
}

/// Cancels the request's scope, which is what the server layer reports on.
pub(super) fn record_refusal(head: &Parts, refused: Refused) {
    // A handler may call a limited service of its own, and outlives a refusal from that.
    if head.extensions.get::<Admitted>().is_none() {
        return;
    }
    let error = match refused {
        Refused::Cancelled(cancelled) => Some(cancelled),
        Refused::TooLittleTime { .. } => coming_expiry(),
        Refused::QueueFull | Refused::WaitedTooLong => Some(Cancelled::new(Cause::OVERLOADED)),
    };
    if let Some((scope, error)) = Node::current().zip(error) {
        refuse_request(&scope, error, head.uri.path(), Phase::Queue);
    }
}
