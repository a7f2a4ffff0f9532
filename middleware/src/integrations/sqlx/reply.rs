//! The error as a handler's reply.

use super::Error;
use crate::{Cancelled, telemetry::postgres as event};

/// A failure other than a cancellation, by what the caller may do about it.
enum Fault {
    /// Nothing ran, so another attempt is safe.
    Unavailable,
    OutcomeUnknown,
    Internal,
}

impl Error {
    /// Also logs a fault, since the reply leaves its details out.
    fn report(&self) -> Result<Fault, Cancelled> {
        let fault = match self {
            Self::Cancelled(cancelled) => return Err(*cancelled),
            Self::Sqlx(sqlx::Error::PoolTimedOut | sqlx::Error::PoolClosed) => Fault::Unavailable,
            Self::CommitUnknown(_) => Fault::OutcomeUnknown,
            Self::RolledBack | Self::Sqlx(_) => Fault::Internal,
        };
        event::failed(self);
        Ok(fault)
    }
}

#[cfg(feature = "tonic")]
impl From<Error> for tonic::Status {
    fn from(error: Error) -> Self {
        let code = match error.report() {
            Err(cancelled) => return cancelled.into(),
            Ok(Fault::Unavailable) => tonic::Code::Unavailable,
            Ok(Fault::OutcomeUnknown) => tonic::Code::Unknown,
            Ok(Fault::Internal) => tonic::Code::Internal,
        };
        let mut status = Self::new(code, error.to_string());
        status.set_source(std::sync::Arc::new(error));
        status
    }
}

#[cfg(feature = "axum")]
impl axum::response::IntoResponse for Error {
    fn into_response(self) -> axum::response::Response {
        let status = match self.report() {
            Err(cancelled) => return cancelled.into_response(),
            Ok(Fault::Unavailable) => http::StatusCode::SERVICE_UNAVAILABLE,
            Ok(Fault::OutcomeUnknown | Fault::Internal) => http::StatusCode::INTERNAL_SERVER_ERROR,
        };
        (status, format!("{self}\n")).into_response()
    }
}
