//! Transactions on a plain `PgPool`, whose statements are given as closures.

use sqlx::{PgConnection, PgPool, SqlSafeStr};

use super::{Connection, Error, pool_transaction::commit_limit, wait::before_start};
use crate::{Deadline, integrations::postgres::check_scope};

/// Runs `statement` on a connection of `pool`, under the current deadline, and commits it.
///
/// This is [`begin`], [`Transaction::run`] and [`Transaction::commit`] in one.
///
/// # Errors
///
/// Those of the three. Nothing was committed, unless the error is [`Error::CommitUnknown`].
///
/// # Cancel safety
///
/// Dropped before its COMMIT, it rolls back, and in a scope it stops the statement. Dropped later, the COMMIT
/// finishes on a tracked task, and you do not learn how it went.
pub async fn run<T>(
    pool: &PgPool,
    statement: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
) -> Result<T, Error> {
    let mut transaction = begin(pool).await?;
    let output = transaction.run(statement).await?;
    transaction.commit().await?;
    Ok(output)
}

/// Like [`run`], for a closure that fails with an error type of your own. An error rolls back.
///
/// ```
/// use tower_deadline::postgres;
///
/// enum OrderError {
///     SoldOut,
///     Database(sqlx::Error),
/// }
/// # impl From<sqlx::Error> for OrderError {
/// #     fn from(error: sqlx::Error) -> Self { Self::Database(error) }
/// # }
///
/// async fn take_one(pool: &sqlx::PgPool) -> Result<i32, OrderError> {
///     postgres::try_run(pool, async |db| {
///         let take = sqlx::query_scalar("UPDATE stock SET items = items - 1 RETURNING items");
///         let left: i32 = take.fetch_one(db).await?;
///         if left < 0 { Err(OrderError::SoldOut) } else { Ok(left) }
///     })
///     .await
/// }
/// ```
///
/// # Errors
///
/// The closure's, or those of [`run`] as a `sqlx::Error`. So a constraint that fails at COMMIT is
/// mapped like any other.
///
/// # Cancel safety
///
/// As for [`run`].
pub async fn try_run<T, E: From<sqlx::Error>>(
    pool: &PgPool,
    work: impl AsyncFnOnce(&mut PgConnection) -> Result<T, E>,
) -> Result<T, E> {
    let convert = |error: Error| E::from(error.into());
    let mut connection = begin(pool).await.map_err(convert)?.take().await.map_err(convert)?;
    let output = connection.lend(work).await.map_err(convert)??;
    connection.commit_transaction(commit_limit()).await.map_err(convert)?;
    Ok(output)
}

/// Takes a connection of `pool` and begins a transaction, under the current deadline.
///
/// If the scope is cancelled already, nothing is sent.
///
/// # Errors
///
/// [`Error::Cancelled`], which says that the work [never started](crate::Cancelled::never_started), or
/// [`Error::Sqlx`].
///
/// # Cancel safety
///
/// It is cancel safe: the connection returns to the pool outside any transaction.
pub fn begin(pool: &PgPool) -> impl Future<Output = Result<Transaction, Error>> {
    begin_with(pool, "BEGIN")
}

/// Like [`begin`], with a statement of your own, such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
///
/// # Errors
///
/// As for [`begin`].
///
/// # Cancel safety
///
/// As for [`begin`].
pub fn begin_with(
    pool: &PgPool,
    statement: impl SqlSafeStr,
) -> impl Future<Output = Result<Transaction, Error>> {
    let statement = statement.into_sql_str();
    async move {
        let connection = before_start(async {
            Connection::take_from(pool).await?.into_transaction(statement).await
        });
        Ok(Transaction { connection: Some(connection.await?) })
    }
}

/// A transaction, each of whose statements runs under the deadline that is current for it.
///
/// Dropping it rolls it back.
///
/// ```
/// use sqlx::PgPool;
/// use tower_deadline::postgres;
///
/// async fn transfer(pool: &PgPool, from: i32, to: i32, sum: i64) -> Result<(), postgres::Error> {
///     let add = |id: i32, sum: i64| {
///         sqlx::query("UPDATE accounts SET balance = balance + $2 WHERE id = $1").bind(id).bind(sum)
///     };
///     let mut tx = postgres::begin(pool).await?;
///     tx.run(async |db| add(from, -sum).execute(db).await).await?;
///     tx.run(async |db| add(to, sum).execute(db).await).await?;
///     tx.commit().await
/// }
/// ```
#[derive(Debug)]
#[must_use = "a transaction is rolled back unless it is committed"]
pub struct Transaction {
    /// A running statement holds this, so that to drop the statement is to drop the connection.
    connection: Option<Connection>,
}

impl Transaction {
    /// Runs `statement` under the current deadline.
    ///
    /// It gets a plain connection, so sqlx's macros, streams and savepoints all work.
    ///
    /// # Errors
    ///
    /// [`Error::Cancelled`], which rolls the whole transaction back; [`Error::RolledBack`] after
    /// that; or the statement's own error, as [`Error::Sqlx`]. [`Error::CommitUnknown`] if sqlx
    /// ended the transaction during the closure, as it does when a nested `begin` fails.
    ///
    /// # Cancel safety
    ///
    /// Dropping it once polled rolls the whole transaction back, and in a scope stops the statement.
    pub async fn run<T>(
        &mut self,
        statement: impl AsyncFnOnce(&mut PgConnection) -> sqlx::Result<T>,
    ) -> Result<T, Error> {
        let mut connection = self.take().await?;
        let result = connection.lend(statement).await?;
        self.connection = Some(connection);
        result.map_err(Error::Sqlx)
    }

    /// Commits, unless the scope is cancelled already.
    ///
    /// A COMMIT that has begun is [shielded](crate::shield), for 30 s or until the current deadline,
    /// whichever is later. So it may succeed after the deadline, and then says so.
    ///
    /// # Errors
    ///
    /// [`Error::CommitUnknown`] if no answer came. After any other error nothing was committed.
    /// Unlike sqlx's own, it fails if an earlier error has aborted the transaction.
    ///
    /// # Cancel safety
    ///
    /// Once polled, the COMMIT finishes, on a tracked task if this is dropped.
    pub async fn commit(self) -> Result<(), Error> {
        self.commit_within(commit_limit()).await
    }

    /// Like [`commit`](Self::commit), but gives up on the server's answer at `limit`.
    ///
    /// # Errors
    ///
    /// As for [`commit`](Self::commit).
    ///
    /// # Cancel safety
    ///
    /// As for [`commit`](Self::commit).
    pub async fn commit_within(mut self, limit: impl Into<Deadline>) -> Result<(), Error> {
        self.take().await?.commit_transaction(limit.into()).await
    }

    /// Rolls back, and waits until the transaction's locks are free.
    ///
    /// If an abandoned statement has set the rollback going already, this returns at once.
    ///
    /// # Errors
    ///
    /// [`Error::Cancelled`] or [`Error::Sqlx`] if the wait failed. It is rolled back all the same.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe: the rollback goes on.
    pub async fn rollback(self) -> Result<(), Error> {
        let Some(connection) = self.connection else { return Ok(()) };
        connection.roll_back_transaction().await
    }

    async fn take(&mut self) -> Result<Connection, Error> {
        let connection = self.connection.take();
        check_scope().await?;
        connection.ok_or(Error::RolledBack)
    }
}
