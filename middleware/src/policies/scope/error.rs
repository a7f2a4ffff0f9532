//! What a scope returns when its work, its cleanup or both have failed.

use std::{error::Error as StdError, fmt, io};

use crate::{BoxError, Cancelled};

/// Everything that went wrong in a scope. At least one of the fields holds something.
///
/// `?` turns it into a `tonic::Status`, an axum response or an `io::Error` if `E` can be one. That
/// is the work's error, or INTERNAL and 500 if only cleanup failed. Where `E` is a `BoxError` or an
/// `anyhow::Error`, use [`into_first`](Self::into_first).
#[derive(Debug)]
#[non_exhaustive]
pub struct Error<E> {
    /// The first failure of the body or a child.
    pub work: Option<E>,
    /// The finalizers that failed, in the order that they ran. Each was also reported as an event.
    pub cleanup: Vec<CleanupError>,
}

impl<E: From<CleanupError>> Error<E> {
    /// The work's error or, failing that, the first finalizer's.
    ///
    /// ```
    /// use tower::BoxError;
    /// use tower_deadline::scope;
    ///
    /// async fn parse() -> Result<u32, BoxError> {
    ///     scope::run(async |_scope| Ok("7".parse()?)).await.map_err(scope::Error::into_first)
    /// }
    /// ```
    ///
    /// # Panics
    ///
    /// If you have emptied both fields.
    #[must_use]
    pub fn into_first(self) -> E {
        let Self { work, cleanup } = self;
        work.or_else(|| cleanup.into_iter().next().map(E::from)).expect("something failed")
    }
}

impl<E: Into<io::Error>> From<Error<E>> for io::Error {
    fn from(Error { work, cleanup }: Error<E>) -> Self {
        Error { work: work.map(Into::into), cleanup }.into_first()
    }
}

impl<E: From<Cancelled>> From<Cancelled> for Error<E> {
    fn from(cancelled: Cancelled) -> Self {
        Self { work: Some(cancelled.into()), cleanup: Vec::new() }
    }
}

impl<E: fmt::Display> fmt::Display for Error<E> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let work = self.work.iter().map(ToString::to_string);
        let all: Vec<_> = work.chain(self.cleanup.iter().map(ToString::to_string)).collect();
        f.write_str(&all.join("; "))
    }
}

impl<E: StdError + 'static> StdError for Error<E> {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        match &self.work {
            Some(work) => Some(work),
            None => Some(self.cleanup.first()?),
        }
    }
}

/// The details are for the server's logs, not for its callers.
#[cfg(any(feature = "tonic", feature = "axum"))]
const CLEANUP_FAILED: &str = "the work was done, but its cleanup failed";

#[cfg(feature = "tonic")]
impl<E: Into<tonic::Status>> From<Error<E>> for tonic::Status {
    fn from(error: Error<E>) -> Self {
        error.work.map_or_else(|| Self::internal(CLEANUP_FAILED), Into::into)
    }
}

#[cfg(feature = "axum")]
impl<E: axum::response::IntoResponse> axum::response::IntoResponse for Error<E> {
    fn into_response(self) -> axum::response::Response {
        self.work.ok_or((http::StatusCode::INTERNAL_SERVER_ERROR, CLEANUP_FAILED)).into_response()
    }
}

/// A finalizer failed, panicked or ran out of time.
#[derive(Debug)]
#[non_exhaustive]
pub struct CleanupError {
    /// The finalizer's label.
    pub label: &'static str,
    /// Its own error, the message of its panic, or the [`Cancelled`] of its budget.
    pub source: BoxError,
}

impl fmt::Display for CleanupError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "finalizer `{}` failed: {}", self.label, self.source)
    }
}

impl StdError for CleanupError {
    fn source(&self) -> Option<&(dyn StdError + 'static)> {
        Some(&*self.source)
    }
}

impl From<CleanupError> for io::Error {
    fn from(error: CleanupError) -> Self {
        Self::other(error)
    }
}
