//! Decides what the caller gets when the handler finishes after its request was cancelled.
//!
//! An error is replaced by the cancellation. A success is kept if it cannot have been truncated:
//!
//! - its body is empty, or declares its length, so that any truncation shows; or
//! - it is one message and its status, and no concurrent work was live at the cancellation.
//!
//! The second case is a unary reply, which tonic does not mark as one. A stream's producer is never
//! the handler's own future. Any other reply ends with an error, after the frames that were read.

use std::{
    future::poll_fn,
    pin::pin,
    task::{Context, Poll},
};

use bytes::Bytes;
use http::{Response, header::RETRY_AFTER, response::Parts};
use tokio::{task::coop, time::Instant};
use tower_deadline_core::{Cause, Outcome, Phase};

use super::{
    body::ResponseBody,
    call::Call,
    error_response::{self, ExpirySource, build_failure, get_refusal},
    response::finish_with,
};
use crate::{
    body::ReadAhead,
    wire::{self, Code, FrameTracker},
};

/// All that can be said of an error whose type is unknown.
pub(super) const SERVICE_FAILED: &str = "the inner service failed";

/// Reads the clock. A deadline that only signals leaves alone a reply whose work was not given it.
#[inline(always)]
pub(super) fn is_late(call: &Call) -> bool {
    call.scope().check_deadline()
        && (call.enforced_scope().is_cancelled() || call.scope().was_observed())
}

/// Passes on the inner service's error, unless the caller should hear of the cancellation instead.
#[cold]
pub(super) fn handle_service_error<E>(
    mut call: Call,
    error: E,
) -> Result<Response<ResponseBody>, E> {
    if is_late(&call) && replaces_errors(&call) {
        return Ok(replace_error(call, SERVICE_FAILED.into()));
    }
    call.finish(Phase::Handler, Outcome::LateError, None);
    Err(error)
}

#[cold]
pub(super) fn respond_late(
    call: Call,
    mut head: Parts,
    mut body: ReadAhead,
    had_caller_left: bool,
    cx: &mut Context<'_>,
) -> Response<ResponseBody> {
    if let Some(original_error) = describe_replaced_failure(&call, &head) {
        call.scope().enter(|| drop(body));
        let mut response = replace_error(call, original_error);
        // A refusal by admission tells its caller when to retry.
        for name in [RETRY_AFTER.as_str(), "grpc-retry-pushback-ms"] {
            if let Some(value) = head.headers.remove(name) {
                response.headers_mut().insert(name, value);
            }
        }
        return response;
    }
    if !call.format().sends_body(head.status) {
        return send_complete(call, head, body);
    }

    // Reading takes a stream's ready items, so it is done only for a reply that could succeed.
    let is_framed = call.caller().protocol.is_framed();
    let may_succeed = !call.request().had_concurrent_work();
    let is_read = body.has_declared_length() || (is_framed && may_succeed && !had_caller_left);
    // A body that was read just before the cancellation may have been given it too.
    let was_read = body.is_complete() || body.chunks().next().is_some();
    let has_stopped_early = (was_read && call.scope().was_observed())
        || (is_read && read_in_cancelled_scope(&call, &mut body, cx));
    let mut frames = FrameTracker::new(&head.headers);
    body.chunks().for_each(|chunk| frames.advance(chunk));
    let is_one_message =
        frames.is_one_message() && !body.has_failed() && (body.is_complete() || frames.has_ended());
    if (body.is_complete() && body.has_declared_length())
        || (is_one_message && !has_stopped_early && !call.request().had_concurrent_work())
    {
        call.scope().enter(|| drop(body.take_unread()));
        return send_complete(call, head, body);
    }
    let may_be_unary = !is_framed || is_one_message || body.chunks().next().is_none();
    let ending = match had_caller_left && is_framed {
        true => (Phase::Handler, Outcome::LateOk),
        false => (Phase::ResponseBody, Outcome::CutOff),
    };
    send_truncated(call, head, body, may_be_unary, ending)
}

fn send_complete(mut call: Call, head: Parts, body: ReadAhead) -> Response<ResponseBody> {
    let mut response = Response::from_parts(head, ResponseBody::new(body));
    finish_with(&mut call, &mut response);
    response
}

/// Reads ahead. Returns whether the body was given the cancellation as an error.
fn read_in_cancelled_scope(call: &Call, body: &mut ReadAhead, cx: &mut Context<'_>) -> bool {
    let mut was_given_error = false;
    let read = poll_fn(|cx| {
        was_given_error = call.scope().enter_and_detect_error(|| body.read(cx));
        Poll::Ready(())
    });
    if call.request().has_issued_token() {
        // A task that holds the token may have stopped, which leaves no trace here. With tokio's
        // cooperative budget spent, a channel from such a task stays pending, and a unary body does not.
        for _ in 0..=u8::MAX {
            let Poll::Ready(unit) = coop::poll_proceed(cx) else { break };
            unit.made_progress();
        }
        _ = pin!(read).poll(cx);
    } else {
        // With some features of tokio-stream, a unary body spends that budget too.
        _ = pin!(coop::unconstrained(read)).poll(cx);
    }
    was_given_error
}

/// Sends the messages that were read, followed by an error.
fn send_truncated(
    mut call: Call,
    head: Parts,
    mut body: ReadAhead,
    may_be_unary: bool,
    (phase, outcome): (Phase, Outcome),
) -> Response<ResponseBody> {
    call.request().resolve_phase(phase);
    call.span().in_scope(|| call.scope().enter(|| drop(body.take_unread())));
    let error = call.scope().cancellation().expect("the scope is cancelled").error;
    let mut refusal = get_refusal(&call);
    // The handler has succeeded, so a retry would repeat its effects.
    let must_not_retry = may_be_unary && refusal.code == Code::Unavailable;
    if must_not_retry {
        refusal.code = Code::Cancelled;
    }

    let is_framed = call.caller().protocol.is_framed();
    let (chunk_count, frames) = count_chunks_before_status(&head, &body);
    // Plain HTTP has no fitting status that is never retried, so it gets the head and a failed body.
    let replaces_head = if is_framed { chunk_count == 0 } else { !must_not_retry };
    let response = if replaces_head {
        match may_be_unary {
            true => error_response::encode(&call, &refusal, refusal.code == Code::Expired),
            false => build_failure(&call, refusal),
        }
    } else {
        let mut ending = frames.ending(&refusal).filter(|_| !body.has_declared_length());
        if let Some(trailers) = ending.as_mut().and_then(|frame| frame.trailers_mut()) {
            let source =
                ExpirySource { scope: call.scope(), caller: call.caller(), policy: call.policy() };
            source.write_metadata(trailers, error, phase);
        }
        body.truncate(chunk_count, ending.ok_or_else(|| error.into()));
        Response::from_parts(head, ResponseBody::new(body))
    };
    call.finish(phase, outcome, None);
    response
}

/// Counts the chunks before one that carries a status, and returns the position after them.
fn count_chunks_before_status(head: &Parts, body: &ReadAhead) -> (usize, FrameTracker) {
    let [mut scan, mut kept] = [(); 2].map(|()| FrameTracker::new(&head.headers));
    let has_no_status = |chunk: &&Bytes| {
        scan.advance(chunk);
        !scan.has_status()
    };
    let chunk_count =
        body.chunks().take_while(has_no_status).inspect(|chunk| kept.advance(chunk)).count();
    (chunk_count, kept)
}

/// Whether an error that the handler returns now was caused by the cancellation, or is too late.
fn replaces_errors(call: &Call) -> bool {
    call.scope().cancellation().is_some_and(|cancellation| {
        matches!(cancellation.error.cause(), Cause::DEADLINE | Cause::SHUTDOWN)
            && (call.scope().was_observed() || cancellation.at.instant() < Instant::now())
    })
}

/// Describes the failure in `head`, if the caller should hear of the cancellation instead.
fn describe_replaced_failure(call: &Call, head: &Parts) -> Option<String> {
    // Handlers turn a failed query into a 401, and extractors a failed upload into a 400.
    let is_disguised = head.status.is_client_error() && call.scope().was_observed();
    let failure = wire::describe_failure(head.status, &head.headers);
    failure
        .or_else(|| is_disguised.then(|| format!("HTTP {}", head.status)))
        .filter(|_| replaces_errors(call))
}

fn replace_error(mut call: Call, original_error: String) -> Response<ResponseBody> {
    let response = build_failure(&call, get_refusal(&call));
    call.finish(Phase::Handler, Outcome::LateError, Some(original_error));
    response
}
