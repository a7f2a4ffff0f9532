//! A [`Pool`](super::Pool)'s transaction.

use std::{
    ops::{Deref, DerefMut},
    time::Duration,
};

use sqlx::PgConnection;

use super::Connection;
use crate::Deadline;

/// How long to wait for the reply to a COMMIT: until the deadline, if any, and at least 30 s.
pub(super) fn commit_limit() -> Deadline {
    let deadline = Deadline::current().unwrap_or_else(|| Deadline::after(Duration::MAX));
    deadline.max(Deadline::after(Duration::from_secs(30)))
}

/// A transaction of a [`Pool`](super::Pool), in place of `sqlx::Transaction<'static, Postgres>`.
///
/// `&mut *transaction` is an `Executor`, and coerces to `&mut PgConnection`. Dropping the
/// transaction rolls it back, and stops a cancelled statement.
#[derive(Debug)]
#[must_use = "a transaction is rolled back unless it is committed"]
pub struct PoolTransaction(pub(super) Connection);

impl PoolTransaction {
    /// Commits, unless the scope is cancelled already.
    ///
    /// A COMMIT that has begun is [shielded](crate::shield), for 30 s or until the current deadline,
    /// whichever is later. So it may succeed after the deadline, and then says so.
    ///
    /// # Errors
    ///
    /// Nothing was committed, unless the error converts to
    /// [`Error::CommitUnknown`](super::Error::CommitUnknown). Unlike sqlx's own, it fails if an
    /// earlier error has aborted the transaction.
    ///
    /// # Cancel safety
    ///
    /// Once the COMMIT has begun it finishes, on a tracked task if this is dropped.
    pub async fn commit(self) -> sqlx::Result<()> {
        Ok(self.0.commit_transaction(commit_limit()).await?)
    }

    /// Rolls back, and waits until the transaction's locks are free.
    ///
    /// If its last statement was cancelled, this returns at once, and the rollback goes on behind it.
    ///
    /// # Errors
    ///
    /// If the wait failed or was cancelled. It is rolled back all the same.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe: the rollback goes on.
    pub async fn rollback(self) -> sqlx::Result<()> {
        Ok(self.0.roll_back_transaction().await?)
    }
}

impl Deref for PoolTransaction {
    type Target = Connection;

    fn deref(&self) -> &Connection {
        &self.0
    }
}

/// For `PgAdvisoryLock::acquire`.
impl AsMut<PgConnection> for PoolTransaction {
    fn as_mut(&mut self) -> &mut PgConnection {
        &mut self.0
    }
}

impl DerefMut for PoolTransaction {
    fn deref_mut(&mut self) -> &mut Connection {
        &mut self.0
    }
}
