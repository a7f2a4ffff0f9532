//! The pool that takes the place of `PgPool`.

use std::ops::Deref;

use sqlx::{
    PgPool, SqlSafeStr,
    postgres::{PgConnectOptions, PgPoolOptions},
};

use super::{Connection, PoolTransaction, state::PoolState, wait::before_start};

/// A pool whose statements end with the current scope, in place of sqlx's `PgPool`.
///
/// `&Pool` is an `Executor` and an `Acquire`, so queries stay as they are. A cancellation is a
/// `sqlx::Error::Io`, in which [`Cancelled::find`](crate::Cancelled::find) finds the cause. A
/// statement outside a transaction is autocommitted, so a cancelled one may have taken effect,
/// unless the error says that it [never started](crate::Cancelled::never_started).
///
/// It dereferences to its `PgPool`, for `size`, `close` and the like. Statements that you run on
/// that know no deadline, so change `&PgPool` to `&Pool` in your functions' signatures.
///
/// `Pool::from` wraps a `PgPool` that you already have, and shares its connections.
#[derive(Clone, Debug)]
pub struct Pool(PgPool);

impl Pool {
    /// Makes a pool with sqlx's default options, and opens its first connection.
    ///
    /// # Errors
    ///
    /// If `url` is malformed, or as for [`acquire`](Self::acquire).
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn connect(url: &str) -> sqlx::Result<Self> {
        Self::connect_with(PgPoolOptions::new(), url.parse()?).await
    }

    /// Makes a pool with your options and hooks, and opens `min_connections`, or at least one.
    ///
    /// # Errors
    ///
    /// As for [`acquire`](Self::acquire).
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn connect_with(pool: PgPoolOptions, server: PgConnectOptions) -> sqlx::Result<Self> {
        let pool = Self(before_start(pool.connect_with(server)).await?);
        // This probes the server, which the first call would otherwise pay for.
        pool.acquire().await?;
        Ok(pool)
    }

    /// Makes a pool with sqlx's default options, which connects when it is first used.
    ///
    /// # Errors
    ///
    /// If `url` is malformed.
    pub fn connect_lazy(url: &str) -> sqlx::Result<Self> {
        Ok(Self::connect_lazy_with(PgPoolOptions::new(), url.parse()?))
    }

    /// Makes a pool that connects when it is first used.
    #[must_use]
    pub fn connect_lazy_with(pool: PgPoolOptions, server: PgConnectOptions) -> Self {
        Self(pool.connect_lazy_with(server))
    }

    /// Sets the options for new connections, such as a new password.
    pub fn set_connect_options(&self, server: PgConnectOptions) {
        PoolState::set_connect_options(&self.0, server);
    }

    /// Takes a connection, under the current deadline.
    ///
    /// It is boxed so that `&mut *connection` is an `Executor`, as it is in sqlx.
    ///
    /// # Errors
    ///
    /// sqlx's, or a cancellation which says that the work never started.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe. As in sqlx, a connection that is being opened or tested is lost.
    pub async fn acquire(&self) -> sqlx::Result<Box<Connection>> {
        before_start(Connection::take_from(&self.0)).await.map(Box::new)
    }

    /// Takes a connection and begins a transaction, under the current deadline.
    ///
    /// # Errors
    ///
    /// As for [`acquire`](Self::acquire).
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe: the connection returns to the pool outside any transaction, or is closed.
    pub fn begin(&self) -> impl Future<Output = sqlx::Result<PoolTransaction>> {
        self.begin_with("BEGIN")
    }

    /// Like [`begin`](Self::begin), with a statement such as `BEGIN ISOLATION LEVEL SERIALIZABLE`.
    ///
    /// # Errors
    ///
    /// As for [`begin`](Self::begin).
    ///
    /// # Cancel safety
    ///
    /// As for [`begin`](Self::begin).
    pub fn begin_with(
        &self,
        statement: impl SqlSafeStr,
    ) -> impl Future<Output = sqlx::Result<PoolTransaction>> {
        let statement = statement.into_sql_str();
        before_start(async move {
            Connection::take_from(&self.0)
                .await?
                .into_transaction(statement)
                .await
                .map(PoolTransaction)
        })
    }
}

impl From<PgPool> for Pool {
    fn from(pool: PgPool) -> Self {
        Self(pool)
    }
}

impl Deref for Pool {
    type Target = PgPool;

    fn deref(&self) -> &PgPool {
        &self.0
    }
}
