//! Decides what the caller gets when the handler has finished.

use std::task::Context;

use bytes::Bytes;
use http::{Response, StatusCode};
use http_body::Body;
use tower_deadline_core::{Outcome, Phase};

use super::{
    body::ResponseBody, call::Call, error_response::describe_returned_expiry, late, stream::Stream,
};
use crate::{
    BoxError,
    wire::{self, Expiry, FrameTracker},
};

/// Takes the handler's response. Reads ahead, which is the only way to tell a complete reply from a stream.
#[inline(always)]
pub(super) fn read_response<B>(
    call: &mut Call,
    response: Response<B>,
    cx: &mut Context<'_>,
) -> Response<ResponseBody>
where
    B: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut response = response.map(ResponseBody::from_body);
    prepare_response(call, &mut response, cx);
    response
}

fn prepare_response(call: &mut Call, response: &mut Response<ResponseBody>, cx: &mut Context<'_>) {
    // This comes before the body is read ahead, which may start calls that must outlive the default.
    call.record_head(response.status(), response.headers());
    // A handler may have copied this metadata from its own backend, where it described another call.
    if response.body().is_end_stream() || !response.status().is_success() {
        Expiry::remove(response.headers_mut());
    }
    if !call.caller().is_trusted {
        wire::write_blame(response.headers_mut(), None);
    }
    let is_sent = call.format().sends_body(response.status());
    let body = response.body_mut().get_mut();
    // An observed stream yields its items only when the transport asks, as it does without the layer.
    let is_readable = body.has_declared_length()
        || (call.caller().protocol.is_framed() && call.observation().is_none());
    if is_sent && is_readable && !body.is_complete() && !call.enforced_scope().is_cancelled() {
        call.scope().enter(|| body.read(cx));
    }
}

/// Ends the call if `response` is on time and nothing of it remains to be produced. Returns whether it did.
pub(super) fn finish_if_complete(call: &mut Call, response: &mut Response<ResponseBody>) -> bool {
    let is_sent = call.format().sends_body(response.status());
    let is_complete =
        (!is_sent || response.body_mut().get_mut().is_complete()) && !late::is_late(call);
    if is_complete {
        finish_with(call, response);
    }
    is_complete
}

/// Ends the call, whose complete `response` is sent as it is.
#[inline(always)]
pub(super) fn finish_with(call: &mut Call, response: &mut Response<ResponseBody>) {
    let status = response.status();
    if response.body().is_end_stream() || status == StatusCode::GATEWAY_TIMEOUT {
        describe_returned_expiry(call, response);
    }
    if !call.caller().is_trusted
        && let Some(trailers) = response.body_mut().get_mut().trailers_mut()
    {
        wire::write_blame(trailers, None);
    }
    if call.format().is_upgrade(status) {
        call.enforced_scope().track_upgrade();
    }
    let has_failed = (call.cancellation().is_some() || call.request().is_upload_aborted())
        && wire::describe_failure(status, response.headers()).is_some();
    call.finish(
        Phase::Handler,
        if has_failed { Outcome::LateError } else { Outcome::LateOk },
        None,
    );
}

/// Takes over a response that is late or is a stream. A stream's call ends with its body.
///
/// `had_caller_left` says whether the caller was known to have left before the handler's last poll.
pub(super) fn continue_response(
    mut call: Call,
    response: Response<ResponseBody>,
    had_caller_left: bool,
    cx: &mut Context<'_>,
) -> Response<ResponseBody> {
    let (head, body) = response.into_parts();
    let mut body = body.into_inner();
    if late::is_late(&call) {
        return late::respond_late(call, head, body, had_caller_left, cx);
    }
    if call.cancellation().is_some() && call.observation().is_some() {
        call.request().resolve_phase(Phase::Handler);
    }
    let mut frames = FrameTracker::new(&head.headers);
    body.chunks().for_each(|chunk| frames.advance(chunk));
    let producer = body.take_unread().expect("the body is incomplete");
    if frames.has_ended() {
        // A body that has carried its own status might never end.
        call.scope().enter(|| drop(producer));
        call.finish(Phase::Handler, Outcome::LateOk, None);
    } else {
        let read_length = body.chunks().map(|chunk| chunk.len() as u64).sum();
        body.set_unread(Stream::new(call, producer, frames, &head.headers, read_length));
    }
    Response::from_parts(head, ResponseBody::new(body))
}
