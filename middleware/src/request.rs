//! What both layers and the policies ask of the current request, and tell it.

use std::{
    future::{pending, poll_fn},
    pin::pin,
    sync::Arc,
};

use tower_deadline_core::{
    Cancelled, Phase,
    raw::{Cancellation, Node, Waiter},
};

use crate::wire::hash_path;

/// The first server layer leaves this on a request. It is empty, so it needs no allocation.
#[derive(Clone)]
pub(crate) struct Admitted;

/// Like [`until_cancelled`](crate::until_cancelled), for the library's own waits.
///
/// Their callers have not asked to hear of a disconnect. So in a handler that is about to be
/// dropped, this drops `future` and stays pending.
pub(crate) async fn wait_in_scope<F: IntoFuture>(future: F) -> Result<F::Output, Cancelled> {
    let Some(scope) = Node::current() else { return Ok(future.await) };
    scope.check_deadline();
    let mut waiter = Waiter::implicit(scope);
    {
        let mut future = pin!(future.into_future());
        if let Some(output) = poll_fn(|cx| waiter.poll(cx, |cx| future.as_mut().poll(cx))).await {
            return Ok(output);
        }
    }
    Err(poll_fn(|cx| waiter.poll_error(cx)).await)
}

/// Refuses to start work in a cancelled scope. On a disconnect it behaves as [`wait_in_scope`] does.
pub(crate) async fn check_before_start() -> Result<(), Cancelled> {
    match crate::Cause::current() {
        Some(_) => wait_in_scope(pending()).await.map_err(Cancelled::record_refusal),
        None => Ok(()),
    }
}

/// Whether the current request's deadline is only observed.
#[allow(dead_code, reason = "which features use it varies")]
pub(crate) fn is_observed() -> bool {
    Node::current().is_some_and(|scope| {
        scope.find_request().is_some_and(|(_, request)| request.observed_limits.is_some())
    })
}

/// Records what the request that `scope` is part of was doing, if that request is cancelled.
pub(crate) fn record_phase(scope: &Arc<Node>, phase: Phase) {
    if let Some((_, request)) = scope.find_request().filter(|(scope, _)| scope.is_cancelled()) {
        request.resolve_phase(phase);
    }
}

/// Records that something in front of the handler has refused the request for `path`.
///
/// `error` cancels the request, unless it is cancelled already.
pub(crate) fn refuse_request(scope: &Arc<Node>, error: Cancelled, path: &str, phase: Phase) {
    let Some((request_scope, request)) = scope.find_request() else { return };
    request.set_unstarted_path_hash(Some(hash_path(path)));
    request_scope.cancel_with(Cancellation::now(error));
    request.resolve_phase(phase);
    // After this the server layer answers an expiry itself, with the status that it was given.
    scope.observe();
}

/// While this lives, a cancellation finds the request in a queue or in an outgoing call.
///
/// Work that is polled or dropped after the cancellation records its phase then. This is for work
/// on which that may happen too late for the report.
#[derive(Debug)]
pub(crate) struct PhaseGuard {
    request_scope: Arc<Node>,
    phase: Phase,
}

impl PhaseGuard {
    /// Returns `None` if `scope` is not part of a request.
    pub(crate) fn new(scope: &Arc<Node>, phase: Phase) -> Option<Self> {
        let (request_scope, request) = scope.find_request()?;
        request.count_wait(phase, 1);
        Some(Self { request_scope: request_scope.clone(), phase })
    }
}

impl Drop for PhaseGuard {
    fn drop(&mut self) {
        record_phase(&self.request_scope, self.phase);
        if let Some((_, request)) = self.request_scope.find_request() {
            request.count_wait(self.phase, -1);
        }
    }
}
