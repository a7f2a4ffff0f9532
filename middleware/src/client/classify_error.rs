//! Recognises an expiry in the many ways that transports, proxies and servers report one.

use std::time::Duration;

use http::{HeaderMap, StatusCode};
use tower_deadline_core::{Cancelled, Cause, Deadline, raw::Limit};

use super::call::Call;
use crate::{
    BoxError,
    body::{errors, is_within_expiry_tolerance},
    wire::{self, Code, Expiry},
};

/// Replaces a failure of the transport with the cancellation that it stands for, if any.
#[cold]
pub(super) fn classify_transport_error(
    call: &mut Call,
    error: BoxError,
    is_in_body: bool,
) -> BoxError {
    let is_aborted = errors::is_reset(&error) || (is_in_body && errors::is_disconnection(&error));
    let is_timer = errors::is_tonic_timeout(&error) || (is_aborted && is_about_to_expire(call));
    let is_abandoned = call.upload().is_some_and(|upload| upload.is_abandoned());
    let cancelled = find_cancellation(call, is_timer)
        .or(is_abandoned.then_some(Cancelled::new(Cause::REQUESTED)));
    cancelled.map_or(error, |cancelled| errors::from_cancelled(cancelled, call.protocol()))
}

/// Returns the error that a response head stands for, if it stands for a cancellation.
#[inline]
pub(crate) fn classify_head(
    call: &mut Call,
    status: StatusCode,
    headers: &HeaderMap,
    path: &str,
) -> Option<BoxError> {
    let failure = call.protocol().is_grpc().then(|| wire::grpc_failure(headers)).flatten();
    if failure.is_none() && !status.is_server_error() && !status.is_client_error() {
        return None;
    }
    classify_failure(call, status, failure, headers, Some(path))
}

/// Returns the error that gRPC trailers stand for, if they report an expiry.
#[inline]
pub(super) fn classify_trailers(call: &mut Call, trailers: &HeaderMap) -> Option<BoxError> {
    let failure = call.protocol().is_grpc().then(|| wire::grpc_failure(trailers))??;
    classify_failure(call, StatusCode::OK, Some(failure), trailers, None)
}

#[cold]
fn classify_failure(
    call: &mut Call,
    status: StatusCode,
    grpc: Option<(i32, String)>,
    headers: &HeaderMap,
    path: Option<&str>,
) -> Option<BoxError> {
    let is_code = |code: Code| grpc.as_ref().is_some_and(|(found, _)| *found == code.grpc());
    let is_message = |text| grpc.as_ref().is_some_and(|(_, found)| found == text);
    let is_deadline_exceeded = is_code(Code::Expired);
    // An HTTP server's own limit stays a response, as any other 504 that is not about our deadline does.
    let is_our_expiry = |expiry: &Expiry| {
        expiry.budget == call.stamped()
            && !call.is_only_observed()
            && (is_deadline_exceeded || (grpc.is_none() && expiry.is_callers_limit))
    };
    if let Some(expiry) = Expiry::read(headers).filter(is_our_expiry)
        && let Some(cancelled) = interpret_expiry(call, expiry, path)
    {
        return Some(keep_status(call, cancelled, headers));
    }
    if grpc.is_none() && !status.is_server_error() {
        return None;
    }
    let may_be_timer = is_deadline_exceeded
        || is_code(Code::Cancelled)
        || (is_code(Code::Unavailable) && is_message(wire::TIMED_OUT_BY_ENVOY))
        || status == StatusCode::GATEWAY_TIMEOUT;
    let is_tonics_timer = is_code(Code::Cancelled) && is_message(wire::CANCELLED_BY_TONIC);
    let is_timer = is_tonics_timer || (may_be_timer && is_about_to_expire(call));
    let cancelled = find_cancellation(call, is_timer)?;
    Some(match is_deadline_exceeded && cancelled.cause() == Cause::DEADLINE {
        true => keep_status(call, cancelled, headers),
        false => errors::from_cancelled(cancelled, call.protocol()),
    })
}

/// Interprets what a layered server says about an expiry of this very call.
fn interpret_expiry(call: &mut Call, expiry: Expiry, path: Option<&str>) -> Option<Cancelled> {
    let is_cancelled =
        if expiry.is_callers_limit { call.check_stamped_deadline() } else { call.check_deadline() };
    if is_cancelled && call.take_error().cause() != Cause::DEADLINE {
        return None;
    }
    let cancelled = if expiry.is_callers_limit { call.get_expiry() } else { get_servers_expiry() };
    // A service in between may have acted, and then forwarded our headers to another method.
    let never_started = expiry.budget.is_some()
        && expiry.unstarted_path_hash.is_some_and(|hash| Some(hash) == path.map(wire::hash_path));
    Some(if never_started { cancelled.record_refusal() } else { cancelled })
}

/// Keeps the server's own message and metadata, with `cancelled` as the source.
fn keep_status(call: &Call, cancelled: Cancelled, headers: &HeaderMap) -> BoxError {
    let cancelled = cancelled.with_blame(wire::read_blame(headers));
    #[cfg(feature = "tonic")]
    if let Some(mut status) =
        call.protocol().is_grpc().then(|| tonic::Status::from_header_map(headers)).flatten()
    {
        // A handler may return this status, and only its server layer knows who may see the blame.
        status.metadata_mut().remove("deadline-blame");
        status.set_source(std::sync::Arc::new(cancelled));
        return status.into();
    }
    errors::from_cancelled(cancelled, call.protocol())
}

/// Returns the call's own cancellation or else, if another timer has fired, an expiry.
fn find_cancellation(call: &mut Call, is_another_timer: bool) -> Option<Cancelled> {
    if (is_another_timer && call.check_stamped_deadline()) || call.check_deadline() {
        return Some(call.take_error());
    }
    let infer = || if is_about_to_expire(call) { call.get_expiry() } else { get_servers_expiry() };
    (is_another_timer && !call.is_only_observed()).then(infer)
}

fn is_about_to_expire(call: &Call) -> bool {
    let deadline = call.scope().and_then(|scope| scope.deadline());
    deadline.zip(call.stamped()).is_some_and(|(at, budget)| is_within_expiry_tolerance(at, budget))
}

/// The error for a limit that the other end set for itself.
fn get_servers_expiry() -> Cancelled {
    Limit::local(Deadline::after(Duration::ZERO)).error()
}
