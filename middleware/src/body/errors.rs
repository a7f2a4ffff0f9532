//! Builds the errors that tonic and hyper expect, and recognises the ones that they return.

#![cfg_attr(not(feature = "tonic"), allow(unused_variables))]

use std::io::{self, ErrorKind};

use tower_deadline_core::{Cancelled, raw::find_source};

use crate::{BoxError, wire::Protocol};

/// The error for a cancelled call. tonic makes UNKNOWN of anything but a `Status`.
pub(crate) fn from_cancelled(cancelled: Cancelled, protocol: Protocol) -> BoxError {
    #[cfg(feature = "tonic")]
    if protocol.is_grpc() {
        return tonic::Status::from(cancelled).into();
    }
    cancelled.into()
}

/// The error for a call that is refused because it has no deadline.
pub(crate) fn missing_deadline(protocol: Protocol) -> BoxError {
    const MESSAGE: &str = "the call was not sent, because it has no deadline";
    #[cfg(feature = "tonic")]
    if protocol.is_grpc() {
        return tonic::Status::failed_precondition(MESSAGE).into();
    }
    MESSAGE.into()
}

/// Prepares the error of a guarded request body.
///
/// tonic reads a request body's CANCELLED as a clean end, so a truncated upload needs another code.
pub(crate) fn to_upload_error(error: BoxError, protocol: Protocol) -> BoxError {
    // Reboxing adds this wrapper again, and axum looks only two levels deep for the cause of a 413.
    #[cfg(feature = "axum")]
    let error =
        error.downcast::<axum::Error>().map_or_else(|other| other, |axum| axum.into_inner());
    #[cfg(feature = "tonic")]
    if protocol.is_grpc() {
        let status = tonic::Status::from_error(error);
        if status.code() != tonic::Code::Cancelled {
            return status.into();
        }
        let mut aborted = tonic::Status::aborted("the upload was cancelled before its end");
        if let Some(cancelled) = Cancelled::find(&status) {
            aborted.set_source(std::sync::Arc::new(cancelled));
        }
        return aborted.into();
    }
    error
}

/// Whether the connection or the stream under a body has gone.
pub(crate) fn is_disconnection(error: &BoxError) -> bool {
    let Some(error) = find_source::<hyper::Error>(error.as_ref()) else { return false };
    // hyper reports a malformed chunk with one of these kinds. Its sender still waits for an answer.
    let is_malformed =
        |io: &io::Error| matches!(io.kind(), ErrorKind::InvalidData | ErrorKind::InvalidInput);
    !find_source(error).is_some_and(is_malformed)
}

/// Whether the peer reset the stream, as some servers do at a deadline in place of a status.
pub(crate) fn is_reset(error: &BoxError) -> bool {
    #[cfg(feature = "tonic")]
    return find_source(error.as_ref()).is_some_and(h2::Error::is_reset);
    #[cfg(not(feature = "tonic"))]
    false
}

/// Whether a tonic `Channel`'s own timer fired.
pub(crate) fn is_tonic_timeout(error: &BoxError) -> bool {
    #[cfg(feature = "tonic")]
    return find_source::<tonic::TimeoutExpired>(error.as_ref()).is_some();
    #[cfg(not(feature = "tonic"))]
    false
}

/// Whether the error is gRPC's CANCELLED.
pub(crate) fn is_cancelled_status(error: &BoxError) -> bool {
    #[cfg(feature = "tonic")]
    return error.downcast_ref().map(tonic::Status::code) == Some(tonic::Code::Cancelled);
    #[cfg(not(feature = "tonic"))]
    false
}
