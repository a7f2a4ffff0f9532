//! How a query fails.

use std::{error, fmt, io};

use sqlx::{
    error::DatabaseError,
    postgres::{PgDatabaseError, PgSeverity},
};

use crate::Cancelled;

const IDLE_IN_TRANSACTION: &str = "25P03";
const COMPLETION_UNKNOWN: &str = "40003";
const CONNECTION_EXCEPTIONS: &str = "08";

/// Why a query or a transaction failed.
///
/// `?` turns it into a `tonic::Status` or an axum response:
///
/// | error | gRPC | HTTP |
/// |---|---|---|
/// | `Cancelled` | as for [`Cancelled`]: DEADLINE_EXCEEDED at the deadline | 504 at the deadline |
/// | `CommitUnknown` | UNKNOWN | 500 |
/// | `Sqlx`, if the pool timed out or is closed | UNAVAILABLE | 503 |
/// | any other | INTERNAL | 500 |
///
/// The database's own words may hold data, so they go to a `postgres.failed` event and not to the
/// caller. For NOT_FOUND or ALREADY_EXISTS, look at [`as_sqlx`](Self::as_sqlx) or
/// [`as_database_error`](Self::as_database_error) first.
///
/// It converts to and from `sqlx::Error` without loss. [`Error::Sqlx`] becomes the error that it
/// holds, and the other variants travel inside `sqlx::Error::Io`.
#[derive(Debug)]
#[non_exhaustive]
pub enum Error {
    /// The scope was cancelled. A transaction is rolled back. A statement outside of one may have
    /// taken effect, unless it [never started](Cancelled::never_started).
    Cancelled(Cancelled),
    /// COMMIT got no clear answer, or sqlx ended the transaction early: the work may have been
    /// committed. Do not retry it blindly.
    CommitUnknown(sqlx::Error),
    /// The transaction was rolled back earlier, when a statement was cancelled or dropped.
    RolledBack,
    /// Any other failure, your own `statement_timeout` included.
    Sqlx(sqlx::Error),
}

impl Error {
    /// sqlx's error, if that is what this is.
    #[must_use]
    pub fn as_sqlx(&self) -> Option<&sqlx::Error> {
        match self {
            Self::Sqlx(error) => Some(error),
            _ => None,
        }
    }

    /// The database's own error, such as a constraint violation, if that is what this is.
    #[must_use]
    pub fn as_database_error(&self) -> Option<&(dyn DatabaseError + 'static)> {
        self.as_sqlx()?.as_database_error()
    }

    pub(super) fn of_commit(error: sqlx::Error) -> Self {
        // A FATAL error, or one from a proxy about its own connection, can follow a commit.
        let is_refusal = from_server(&error).is_some_and(|error| {
            error.severity() == PgSeverity::Error
                && error.code() != COMPLETION_UNKNOWN
                && !error.code().starts_with(CONNECTION_EXCEPTIONS)
        });
        if !is_refusal && !has_code(&error, IDLE_IN_TRANSACTION) {
            return Self::CommitUnknown(error);
        }
        Self::Sqlx(error)
    }
}

fn has_code(error: &sqlx::Error, code: &str) -> bool {
    from_server(error).is_some_and(|error| error.code() == code)
}

fn from_server(error: &sqlx::Error) -> Option<&PgDatabaseError> {
    error.as_database_error()?.try_downcast_ref()
}

impl From<Cancelled> for Error {
    fn from(cancelled: Cancelled) -> Self {
        Self::Cancelled(cancelled)
    }
}

impl From<sqlx::Error> for Error {
    fn from(error: sqlx::Error) -> Self {
        let sqlx::Error::Io(error) = error else { return Self::Sqlx(error) };
        error
            .downcast::<Self>()
            .or_else(|error| error.downcast().map(Self::Cancelled))
            .unwrap_or_else(|error| Self::Sqlx(error.into()))
    }
}

impl From<Error> for sqlx::Error {
    fn from(error: Error) -> Self {
        match error {
            Error::Sqlx(error) => error,
            Error::Cancelled(cancelled) => from_cancelled(cancelled),
            Error::CommitUnknown(_) | Error::RolledBack => Self::Io(io::Error::other(error)),
        }
    }
}

pub(super) fn from_cancelled(cancelled: Cancelled) -> sqlx::Error {
    sqlx::Error::Io(cancelled.into())
}

/// It leaves the details to the source, so it is fit to show to a caller.
impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Cancelled(_) => "the database call was cancelled",
            Self::CommitUnknown(_) => "it is unknown whether the transaction committed",
            Self::RolledBack => "the transaction was rolled back when a statement was abandoned",
            Self::Sqlx(_) => "the database call failed",
        })
    }
}

impl error::Error for Error {
    fn source(&self) -> Option<&(dyn error::Error + 'static)> {
        match self {
            Self::Cancelled(cancelled) => Some(cancelled),
            Self::CommitUnknown(error) | Self::Sqlx(error) => Some(error),
            Self::RolledBack => None,
        }
    }
}
