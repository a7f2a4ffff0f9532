//! The error that cancelled work returns.

use std::{error::Error, fmt, io, iter};

use crate::{
    blame::Blame,
    cause::Cause,
    limit::{Limit, Origin},
};

/// The work was cancelled.
///
/// `?` turns it into a `tonic::Status`, an axum response or an [`io::Error`]:
///
/// | cause | gRPC | HTTP | [`io::ErrorKind`] |
/// |---|---|---|---|
/// | [`Cause::DEADLINE`] | DEADLINE_EXCEEDED | 504 | `TimedOut` |
/// | [`Cause::SHUTDOWN`], [`Cause::OVERLOADED`] | UNAVAILABLE | 503 | `Other` |
/// | any other | CANCELLED | 499 | `Other` |
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Cancelled(Details);

/// This is also the error's source. An `#[error(transparent)]` wrapper hides the error that it wraps
/// but passes its source on, so [`Cancelled::find`] looks for this type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Details {
    cause: Cause,
    origin: Option<Origin>,
    label: Option<&'static str>,
    never_started: bool,
    blame: Option<Blame>,
}

impl Cancelled {
    /// An error for work that `cause` stopped at an unknown point.
    #[must_use]
    pub const fn new(cause: Cause) -> Self {
        Self(Details { cause, origin: None, label: None, never_started: false, blame: None })
    }

    /// The same error, for work that is known not to have started.
    #[must_use]
    pub const fn before_start(self) -> Self {
        Self(Details { never_started: true, ..self.0 })
    }

    /// The same error, for work that may have started after all.
    #[must_use]
    pub const fn may_have_started(self) -> Self {
        Self(Details { never_started: false, ..self.0 })
    }

    /// The same error, with `blame` in place of the one that it had.
    #[must_use]
    pub const fn with_blame(self, blame: Option<Blame>) -> Self {
        Self(Details { blame, ..self.0 })
    }

    /// The service further down the chain at which the deadline ran out, if it has said so.
    ///
    /// This error's `Display` ends with it. A status or a response that is made from this error
    /// leaves it out of its message, because that may go to a caller who should not learn of it.
    #[must_use]
    pub const fn blame(&self) -> Option<Blame> {
        self.0.blame
    }

    /// Looks for a `Cancelled` in `error` and its sources.
    ///
    /// This is how to recognise one behind a `tonic::Status`, a body error, a `BoxError`, an
    /// `anyhow::Error` or an `#[error(transparent)]` variant.
    ///
    /// ```
    /// # use tower_deadline_core as tower_deadline;
    /// use tower_deadline::{Cancelled, Cause};
    ///
    /// let error = std::io::Error::from(Cancelled::new(Cause::DEADLINE));
    /// assert_eq!(Cancelled::find(&error).map(|found| found.cause()), Some(Cause::DEADLINE));
    /// ```
    #[must_use]
    pub fn find(error: &(dyn Error + 'static)) -> Option<Self> {
        find_source(error).copied().map(Self)
    }

    /// Why the work was cancelled.
    #[must_use]
    pub const fn cause(&self) -> Cause {
        self.0.cause
    }

    /// Whose deadline passed, if one did.
    ///
    /// A circuit breaker should count [`Origin::Local`], which is a limit set for the dependency
    /// or by it. It should not count the others, which may have been nearly spent when the call began.
    #[must_use]
    pub const fn origin(&self) -> Option<Origin> {
        self.0.origin
    }

    /// The label of the deadline that passed, if it had one.
    #[must_use]
    pub const fn label(&self) -> Option<&'static str> {
        self.0.label
    }

    /// Whether the work was refused before it could have any effect.
    ///
    /// Otherwise its outcome is unknown: a request may have been sent, a write may have landed.
    #[must_use]
    pub const fn never_started(&self) -> bool {
        self.0.never_started
    }
}

impl Limit {
    /// Returns the error for work that this limit stopped.
    #[must_use]
    pub const fn error(&self) -> Cancelled {
        let cause = Cause::DEADLINE;
        Cancelled(Details {
            cause,
            origin: Some(self.origin),
            label: self.label,
            never_started: false,
            blame: None,
        })
    }
}

impl fmt::Display for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match (self.0.cause, self.0.origin) {
            (_, Some(Origin::Caller)) => f.write_str("the caller's deadline was exceeded")?,
            (_, Some(Origin::Default)) => {
                f.write_str("the server's default timeout was exceeded")?
            }
            (_, Some(Origin::Max)) => f.write_str("the server's maximum timeout was exceeded")?,
            (Cause::DEADLINE, _) => f.write_str("the deadline was exceeded")?,
            (cause, _) => write!(f, "cancelled ({})", cause.as_str().escape_debug())?,
        }
        if self.0.never_started {
            f.write_str(" before the work started")?;
        }
        self.0.label.map_or(Ok(()), |label| write!(f, " ({})", label.escape_debug()))?;
        self.0.blame.map_or(Ok(()), |blame| write!(f, ": {blame}"))
    }
}

impl fmt::Debug for Cancelled {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Details { cause, origin, label, never_started, blame } = &self.0;
        f.debug_struct("Cancelled")
            .field("cause", cause)
            .field("origin", origin)
            .field("label", label)
            .field("never_started", never_started)
            .field("blame", blame)
            .finish()
    }
}

impl Error for Cancelled {
    fn source(&self) -> Option<&(dyn Error + 'static)> {
        Some(&self.0)
    }
}

impl fmt::Display for Details {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "cause `{}`", self.cause.as_str().escape_debug())
    }
}

impl Error for Details {}

impl From<Cancelled> for io::Error {
    fn from(cancelled: Cancelled) -> Self {
        // Never `Interrupted`, which I/O loops retry.
        let kind = match cancelled.cause() {
            Cause::DEADLINE => io::ErrorKind::TimedOut,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, cancelled)
    }
}

/// Returns the first `T` among `error` and its sources, looking inside an [`io::Error`] too.
#[must_use]
pub fn find_source<'a, T: Error + 'static>(error: &'a (dyn Error + 'static)) -> Option<&'a T> {
    iter::successors(Some(error), |&error| match error.downcast_ref::<io::Error>() {
        // `io::Error::source` skips the error that it wraps.
        Some(io) => io.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
    .find_map(|error| error.downcast_ref())
}
