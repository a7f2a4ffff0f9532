//! Ends a handler whose caller has disconnected or has been answered.
//!
//! The server drops whatever it has answered, so a handler that is in a shield or its grace must
//! move to a task. No other handler moves, because its task-locals would not move with it.

use std::{future::poll_fn, pin::Pin, task::Poll, thread};

use http::Response;
use tokio::{runtime::Handle, sync::oneshot};
use tower_deadline_core::{
    Cancelled, Cause, Outcome, Phase,
    raw::{Race, TaskKind},
};

use super::{call::Call, late::SERVICE_FAILED, readiness::Handler};
use crate::wire;

/// Cancels a handler whose response future is being dropped.
///
/// The handler is dropped, as it is without the layer, unless it has asked for more.
#[cold]
pub(super) fn handle_disconnect<B: 'static, E: 'static>(
    mut handler: Race<Handler<B, E>>,
    mut call: Call,
) {
    call.record_disconnect();
    if !handler.outlives_disconnect(call.grace()) || thread::panicking() || !is_runtime_running() {
        let phase = if handler.has_been_polled() { Phase::Handler } else { Phase::Arrival };
        call.span().in_scope(|| drop(handler));
        return call.finish(phase, Outcome::Dropped, None);
    }
    // tokio keeps a task-local set while it drops the future inside it, so these polls still see it.
    match call.span().in_scope(|| Pin::new(&mut handler).poll_in_destructor(call.grace())) {
        Poll::Ready(output) => finish_unanswered(&mut call, output),
        Poll::Pending => move_to_task(handler, call),
    }
}

/// Whether there is a runtime that is not shutting down.
///
/// During shutdown the handler's tasks and channels are vanishing, and polling it could make it panic.
fn is_runtime_running() -> bool {
    let (sender, receiver) = oneshot::channel::<()>();
    // tokio has no way to ask, but a runtime that is shutting down drops a new task at once.
    Handle::try_current().is_ok_and(|runtime| {
        runtime.spawn(receiver);
        !sender.is_closed()
    })
}

/// Finishes a cancelled handler that is in a shield or its grace, on a tracked task.
pub(super) fn move_to_task<B: 'static, E: 'static>(handler: Race<Handler<B, E>>, call: Call) {
    call.record_hand_off();
    let scope = call.enforced_scope().clone();
    // A tuple drops the handler before the call, which reports that the handler has ended.
    let mut work = (handler, call);
    let finish = poll_fn(move |cx| {
        let (handler, call) = &mut work;
        let polled = call.span().in_scope(|| Pin::new(handler).poll(cx, call.grace()));
        polled.map(|output| finish_unanswered(call, output))
    });
    // It counts as a task before it stops counting as a call, so no drain misses it.
    let task = scope.settings().track(TaskKind::Handler, finish);
    scope.untrack_call();
    tokio::spawn(task);
}

/// Reports how a handler ended whose output nobody is waiting for.
fn finish_unanswered<B, E>(call: &mut Call, output: Option<Result<Response<B>, E>>) {
    let error = match &output {
        None => return call.finish(Phase::Handler, Outcome::Dropped, None),
        Some(Ok(late)) => wire::describe_failure(late.status(), late.headers())
            .or_else(|| late.extensions().get().map(Cancelled::to_string)),
        Some(Err(_)) => Some(SERVICE_FAILED.into()),
    };
    let outcome = if error.is_some() { Outcome::LateError } else { Outcome::LateOk };
    let cause = call.cancellation().map(|cancellation| cancellation.error.cause());
    let has_caller_left = matches!(cause, Some(Cause::CALLER_GONE | Cause::SUPERSEDED));
    call.finish(Phase::Handler, outcome, error.filter(|_| !has_caller_left));
}
