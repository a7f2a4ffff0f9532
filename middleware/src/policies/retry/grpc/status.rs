//! The gRPC status that the end of an attempt stands for.

use std::{error::Error, io, iter, sync::Arc};

use h2::Reason;
use http::{HeaderMap, HeaderName, Response, StatusCode};
use tonic::{Code, ConnectError, Status, TimeoutExpired};
use tower::BoxError;

use super::{headers::Pushback, method::Codes};
use crate::{Cancelled, Deadline, policies::retry::Throttle};
use tower_deadline_core::raw::{Limit, find_source};

static STATUS: HeaderName = HeaderName::from_static("grpc-status");

/// The status in trailers, or in the head of a reply that has nothing else.
pub(super) fn of_trailers(headers: &HeaderMap) -> Option<Code> {
    headers.get(&STATUS).map(|status| Code::from_bytes(status.as_bytes()))
}

/// The status that a head ends its call with. `None` if messages and trailers are to follow.
pub(super) fn of_head<B>(response: &Response<B>) -> Option<Code> {
    // A proxy's own reply has no gRPC status, and gRPC gives each HTTP status a meaning.
    of_trailers(response.headers()).or(match response.status() {
        StatusCode::OK => None,
        StatusCode::BAD_REQUEST => Some(Code::Internal),
        StatusCode::UNAUTHORIZED => Some(Code::Unauthenticated),
        StatusCode::FORBIDDEN => Some(Code::PermissionDenied),
        StatusCode::NOT_FOUND => Some(Code::Unimplemented),
        StatusCode::TOO_MANY_REQUESTS
        | StatusCode::BAD_GATEWAY
        | StatusCode::SERVICE_UNAVAILABLE
        | StatusCode::GATEWAY_TIMEOUT => Some(Code::Unavailable),
        _ => Some(Code::Unknown),
    })
}

/// How far a failed attempt is known to have got.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Reach {
    /// The channel could not connect.
    Unconnected,
    /// Its connection closed while it was waiting to be sent.
    Unsent,
    /// The server's HTTP/2 layer turned it away.
    Unprocessed,
    /// A handler may have seen it.
    Unknown,
}

/// The status that other gRPC clients give to `error`.
///
/// tonic's own mapping will not do: it reports a lost connection as UNKNOWN or CANCELLED, which no
/// config that was written for those clients retries.
pub(super) fn of_error(error: &BoxError) -> (Code, Reach) {
    let error = error.as_ref();
    let code = if let Some(status) = find_source::<Status>(error) {
        status.code()
    } else if let Some(cancelled) = Cancelled::find(error) {
        Status::from(cancelled).code()
    } else if find_source::<TimeoutExpired>(error).is_some() {
        Code::DeadlineExceeded
    } else if find_source::<ConnectError>(error).is_some() {
        return (Code::Unavailable, Reach::Unconnected);
    } else if let Some(error) = find_source::<h2::Error>(error) {
        return of_h2_error(error);
    } else if let Some(error) = find_source::<hyper::Error>(error) {
        let reach = if error.is_canceled() { Reach::Unsent } else { Reach::Unknown };
        return (Code::Unavailable, reach);
    } else if let Some(io_error) = find_source::<io::Error>(error) {
        // The `connect_timeout` of a custom connector. A connection's own errors come from hyper.
        let is_connect_timeout = io_error.kind() == io::ErrorKind::TimedOut
            && find_source::<tonic::transport::Error>(error).is_some();
        return (
            Code::Unavailable,
            if is_connect_timeout { Reach::Unconnected } else { Reach::Unknown },
        );
    } else {
        Code::Unknown
    };
    (code, Reach::Unknown)
}

/// The metadata of a server's reply that the client layer has turned into `error`, as it does an expiry.
pub(super) fn metadata_of(error: &mut BoxError) -> Option<&mut HeaderMap> {
    let metadata = error.downcast_mut::<Status>()?.metadata_mut();
    (!metadata.is_empty()).then(|| metadata.as_mut())
}

fn of_h2_error(error: &h2::Error) -> (Code, Reach) {
    let reason = error.reason().filter(|_| error.is_reset());
    // h2 gives the peer's GOAWAY only to the streams above the last one that the peer processed.
    let is_unprocessed =
        error.is_remote() && (error.is_go_away() || reason == Some(Reason::REFUSED_STREAM));
    let code = match reason {
        None | Some(Reason::REFUSED_STREAM) => Code::Unavailable,
        Some(Reason::CANCEL) => Code::Cancelled,
        Some(Reason::ENHANCE_YOUR_CALM) => Code::ResourceExhausted,
        Some(Reason::INADEQUATE_SECURITY) => Code::PermissionDenied,
        Some(_) => Code::Internal,
    };
    (code, if is_unprocessed { Reach::Unprocessed } else { Reach::Unknown })
}

/// The error as tonic must see it: it makes UNKNOWN of anything but a `Status`.
///
/// A method with a policy reports a lost connection under the code by which the policy judged it.
/// Any other reports it as tonic does without this layer.
pub(super) fn for_caller(error: BoxError, has_policy: bool) -> BoxError {
    match error.downcast::<Cancelled>() {
        Ok(cancelled) => Status::from(*cancelled).into(),
        Err(error) if has_policy && of_error(&error).0 == Code::Unavailable => {
            let stock = Status::from_error(error);
            if stock.code() == Code::Unavailable {
                return stock.into();
            }
            let mut status = Status::unavailable(stock.message());
            status.set_source(Arc::new(stock));
            status.into()
        }
        Err(error) => error,
    }
}

/// The error for a timeout that the service config or the request set.
pub(super) fn create_local_expiry(deadline: Deadline) -> Cancelled {
    Limit::local(deadline).error()
}

/// The message of the innermost source of `error`. tonic's own is only "transport error".
pub(super) fn format_root_cause(error: &BoxError) -> String {
    let sources = iter::successors(Some(&**error as &dyn Error), |&error| error.source());
    sources.last().map(ToString::to_string).unwrap_or_default()
}

/// The status of a call that `cancelled` ended while it was waiting for a connection.
pub(super) fn create_unconnected_status(cancelled: Cancelled, connect_error: &str) -> Status {
    let message = format!("{cancelled}; the last connection attempt failed: {connect_error}");
    let mut status = Status::new(Status::from(cancelled).code(), message);
    status.set_source(Arc::new(cancelled));
    status
}

/// Tells `throttle` of a status that the attempt loop does not count.
pub(super) fn count(throttle: &Throttle, retried: Codes, code: Code, pushback: Pushback) {
    if code == Code::Ok {
        throttle.record_success();
    } else if retried.contains(code) || pushback == Pushback::Never {
        throttle.record_failure();
    }
}
