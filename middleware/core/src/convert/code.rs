//! The status that a caller gets for each cause.

use http::StatusCode;

use crate::cause::Cause;

/// A kind of failure, which gRPC and HTTP each have a status for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// DEADLINE_EXCEEDED and 504.
    Expired,
    /// CANCELLED and 499.
    Cancelled,
    /// UNAVAILABLE and 503.
    Unavailable,
    /// INTERNAL and 400, for a timeout header that cannot be read.
    Malformed,
}

impl Code {
    /// Returns the code for work that `cause` stopped.
    #[must_use]
    pub fn of(cause: Cause) -> Self {
        match cause {
            Cause::DEADLINE => Self::Expired,
            Cause::SHUTDOWN | Cause::OVERLOADED => Self::Unavailable,
            _ => Self::Cancelled,
        }
    }

    /// The value of `grpc-status`.
    #[must_use]
    pub fn grpc(self) -> i32 {
        match self {
            Self::Cancelled => 1,
            Self::Expired => 4,
            Self::Malformed => 13,
            Self::Unavailable => 14,
        }
    }

    /// The HTTP status.
    #[must_use]
    pub fn http(self) -> StatusCode {
        match self {
            Self::Expired => StatusCode::GATEWAY_TIMEOUT,
            Self::Cancelled => StatusCode::from_u16(499).expect("499 is in range"),
            Self::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            Self::Malformed => StatusCode::BAD_REQUEST,
        }
    }
}
