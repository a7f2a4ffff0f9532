//! Why blocking work gave no value.

use std::{error::Error as StdError, fmt, io};

use crate::{Cancelled, policies::error_conversions::impl_error_conversions, wire::Code};

/// Why [`run`](super::run) gave no value.
///
/// `?` converts it as it does a [`Cancelled`]. The other variants are UNAVAILABLE and 503.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The caller was cancelled. Unless the work [never started](Cancelled::never_started), it may
    /// still be running.
    Cancelled(Cancelled),
    /// Every thread of this label is held by abandoned work that seems to be hung, so the closure was not called.
    Wedged(&'static str),
    /// The operating system refused a thread, so the closure was not called.
    NoThread(io::Error),
}

impl Error {
    fn code(&self) -> Code {
        match self {
            Self::Cancelled(cancelled) => Code::of(cancelled.cause()),
            Self::Wedged(_) | Self::NoThread(_) => Code::Unavailable,
        }
    }
}

impl_error_conversions!(Error);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Cancelled(cancelled) => cancelled.fmt(f),
            Self::Wedged(label) => write!(f, "every thread of `{label}` is held by abandoned work"),
            Self::NoThread(_) => f.write_str("no thread could be started"),
        }
    }
}

impl StdError for Error {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match self {
            Self::Cancelled(cancelled) => Some(cancelled),
            Self::Wedged(_) => None,
            Self::NoThread(error) => Some(error),
        }
    }
}
