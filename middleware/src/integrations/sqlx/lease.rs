//! A connection that is out of its pool.
//!
//! A lease that is dropped closes its connection. Only [`Lease::release`] returns it to the pool.

use std::hash::{BuildHasher, RandomState};

use futures_util::future::BoxFuture;
use self_cell::{MutBorrow, self_cell};
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgTransaction, Postgres, Row, SqlStr,
};

use crate::telemetry::postgres as event;

pub(super) enum Lease {
    Plain(CloseOnDrop),
    InTransaction(Begun),
}

type Open<'a> = Option<PgTransaction<'a>>;

self_cell!(
    /// A transaction of sqlx's, so that a `begin` inside it makes a savepoint, with the connection
    /// that it borrows. One that owns its connection cannot be made to close it.
    pub(super) struct Begun {
        owner: MutBorrow<CloseOnDrop>,
        #[covariant, async_builder]
        dependent: Open,
    }
);

const OPEN: &str = "only `commit` takes the transaction, and it consumes the lease";

impl Lease {
    pub(super) fn new(connection: sqlx::pool::PoolConnection<Postgres>) -> Self {
        Self::Plain(CloseOnDrop(Some(connection)))
    }

    pub(super) fn get(&self) -> &PgConnection {
        match self {
            Self::Plain(plain) => plain.0.as_ref().expect(HELD),
            Self::InTransaction(begun) => begun.borrow_dependent().as_ref().expect(OPEN),
        }
    }

    pub(super) fn get_mut(&mut self) -> &mut PgConnection {
        match self {
            Self::Plain(plain) => plain.get_mut(),
            Self::InTransaction(begun) => {
                begun.with_dependent_mut(|_, open| &mut **open.as_mut().expect(OPEN))
            }
        }
    }

    pub(super) async fn begin(self, statement: SqlStr) -> (Self, sqlx::Result<()>) {
        let owner = MutBorrow::new(self.into_plain());
        let begun = Begun::try_new_or_recover(owner, async move |owner| {
            owner.borrow_mut().get_mut().begin_with(statement).await.map(Some)
        });
        match begun.await {
            Ok(begun) => (Self::InTransaction(begun), Ok(())),
            Err((owner, error)) => (Self::Plain(owner.into_inner()), Err(error)),
        }
    }

    /// Sends a plain COMMIT, and returns the connection to the pool once the server has answered.
    pub(super) async fn commit(mut self) -> sqlx::Result<()> {
        let mut committed = Ok(());
        if let Self::InTransaction(begun) = &mut self {
            let commit = begun.with_dependent_mut(|_, open| -> BoxFuture<'_, _> {
                Box::pin(open.take().expect(OPEN).commit())
            });
            committed = commit.await;
        }
        self.release();
        committed
    }

    /// Returns the connection to the pool. sqlx rolls back the transaction, if one is open.
    pub(super) fn release(self) {
        let mut plain = self.into_plain();
        // Otherwise a savepoint was leaked, and the transaction would outlive the lease.
        if !plain.get_mut().is_in_transaction() {
            plain.0 = None;
        }
    }

    /// Waits for the statements that were abandoned, whose errors sqlx would take for a broken link.
    ///
    /// Returns whether one of them failed.
    pub(super) async fn drain(&mut self) -> sqlx::Result<bool> {
        let mut has_failed = false;
        loop {
            match self.get_mut().flush().await {
                Err(sqlx::Error::Database(_)) => has_failed = true,
                result => return result.map(|()| has_failed),
            }
        }
    }

    /// Drains and rolls back. Fails unless the connection is then in step, in no transaction, and
    /// meets the SQL `condition`.
    pub(super) async fn reset(mut self, condition: Option<String>) -> sqlx::Result<Self> {
        self.drain().await?;
        let rolls_back = matches!(self, Self::InTransaction(_)) && self.get().is_in_transaction();
        // The BEGIN gives sqlx's own ROLLBACK something to end.
        let (before, after) = if rolls_back { ("ROLLBACK;", "BEGIN") } else { ("", "") };
        // The two times are equal only in the first message of a transaction.
        let condition = condition.as_deref().unwrap_or("true");
        let rest = format!("WHERE now() = statement_timestamp() AND {condition}; {after}");

        // The error of an abandoned COPY may come first, and a signal may cancel this query.
        let mut attempts = 0..3;
        loop {
            match execute_in_step(self.get_mut(), before, &rest).await {
                Err(sqlx::Error::Database(_)) if attempts.next().is_some() => {}
                Err(error @ sqlx::Error::Protocol(_)) => {
                    // A COPY may still be running, and a close would leave it outside the pool's size.
                    return self.drain().await.and(Err(error));
                }
                result => return result.map(|()| self),
            }
        }
    }

    pub(super) fn into_pooled(self) -> sqlx::pool::PoolConnection<Postgres> {
        self.into_plain().0.take().expect(HELD)
    }

    fn into_plain(self) -> CloseOnDrop {
        match self {
            Self::Plain(plain) => plain,
            Self::InTransaction(begun) => begun.into_owner().into_inner(),
        }
    }
}

/// Selects a random number between `before` and `after`, and fails if that is not the reply.
///
/// sqlx does not count the replies to a COPY. After one that did not reach its end, it takes each
/// reply for that of the next statement.
pub(super) async fn execute_in_step(
    connection: &mut PgConnection,
    before: &str,
    after: &str,
) -> sqlx::Result<()> {
    let number = (RandomState::new().hash_one(()) >> 1).cast_signed();
    let sql = AssertSqlSafe(format!("{before} SELECT {number}::int8 {after}"));
    match connection.fetch_optional(sql).await? {
        Some(row) if row.try_get(0).ok() == Some(number) => Ok(()),
        _ => Err(sqlx::Error::Protocol("the connection is out of step with the server".into())),
    }
}

pub(super) struct CloseOnDrop(Option<sqlx::pool::PoolConnection<Postgres>>);

const HELD: &str = "only the end of a lease takes its connection";

impl CloseOnDrop {
    fn get_mut(&mut self) -> &mut PgConnection {
        self.0.as_mut().expect(HELD)
    }
}

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        if let Some(connection) = self.0.take() {
            event::connection_closed();
            // This frees the slot and closes the socket, without a wait for the server.
            drop(connection.detach());
        }
    }
}
