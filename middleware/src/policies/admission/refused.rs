//! Why a call was not admitted.

use std::{error::Error, fmt, time::Duration};

use crate::{
    Cancelled, policies::error_conversions::impl_error_conversions, telemetry::policy as telemetry,
    wire::Code,
};

/// Why a call was not admitted. Its work never started.
///
/// `?` turns it into a `tonic::Status`, an axum response or an `io::Error`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Refused {
    /// The caller was cancelled before its turn. It converts as the [`Cancelled`] does.
    Cancelled(Cancelled),
    /// It could not have finished in time: DEADLINE_EXCEEDED, 504 and `TimedOut`.
    TooLittleTime {
        /// What was left of its budget.
        remaining: Duration,
        /// What its work, or the wait for its turn, was expected to take.
        needed: Duration,
    },
    /// Too many calls were waiting already: UNAVAILABLE and 503.
    QueueFull,
    /// It gave way to newer calls under lasting overload, or it has no deadline and waited for ten
    /// seconds: UNAVAILABLE and 503.
    WaitedTooLong,
}

impl Refused {
    pub(super) fn code(&self) -> Code {
        match self {
            Self::Cancelled(cancelled) => Code::of(cancelled.cause()),
            Self::TooLittleTime { .. } => Code::Expired,
            Self::QueueFull | Self::WaitedTooLong => Code::Unavailable,
        }
    }

    pub(super) fn report(&self) {
        let reason = match self {
            Self::Cancelled(_) => "cancelled",
            Self::TooLittleTime { .. } => "too_little_time",
            Self::QueueFull => "queue_full",
            Self::WaitedTooLong => "waited_too_long",
        };
        telemetry::admission_refused(reason, self);
    }
}

impl_error_conversions!(Refused);

impl fmt::Display for Refused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cancelled(cancelled) => cancelled.fmt(f),
            Self::TooLittleTime { remaining, needed } => {
                write!(f, "the deadline leaves {remaining:.0?}, and this call needs {needed:.0?}")
            }
            Self::QueueFull => f.write_str("too many calls are waiting"),
            Self::WaitedTooLong => f.write_str("the server is overloaded"),
        }
    }
}

impl Error for Refused {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        match self {
            Self::Cancelled(cancelled) => Some(cancelled),
            _ => None,
        }
    }
}
