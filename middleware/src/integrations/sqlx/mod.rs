//! PostgreSQL queries under the current deadline, through sqlx.
//!
//! This is the `sqlx` feature. It needs Rust 1.94, as sqlx does, where the rest of the crate needs
//! 1.88. It is written for PostgreSQL 13 and later, and tested on 15.
//!
//! Dropping a query's future stops nothing: the server works on, and the pool's slot stays taken
//! until it is done. With a [`Pool`] in place of `PgPool`, the wait for a connection counts against
//! the budget, and the server stops the statement at the deadline or when the caller disconnects.
//! Queries, transactions and errors stay as they are.
//!
//! ```
//! use tower_deadline::postgres::Pool;
//!
//! async fn balance(pool: &Pool, id: i32) -> sqlx::Result<i64> {
//!     sqlx::query_scalar("SELECT balance FROM accounts WHERE id = $1").bind(id).fetch_one(pool).await
//! }
//!
//! async fn transfer(pool: &Pool, from: i32, to: i32, sum: i64) -> sqlx::Result<()> {
//!     let add = "UPDATE accounts SET balance = balance + $2 WHERE id = $1";
//!     let mut tx = pool.begin().await?;
//!     sqlx::query(add).bind(from).bind(-sum).execute(&mut *tx).await?;
//!     sqlx::query(add).bind(to).bind(sum).execute(&mut *tx).await?;
//!     tx.commit().await
//! }
//! ```
//!
//! If you must keep a plain `PgPool`, use [`run`], [`try_run`] and [`begin`]. They take closures,
//! and make every call a transaction.
//!
//! ```
//! use sqlx::PgPool;
//! use tower_deadline::postgres;
//!
//! async fn balance(pool: &PgPool, id: i32) -> Result<i64, postgres::Error> {
//!     let query = sqlx::query_scalar("SELECT balance FROM accounts WHERE id = $1").bind(id);
//!     // In place of `query.fetch_one(pool).await`:
//!     postgres::run(pool, async |db| query.fetch_one(db).await).await
//! }
//! ```
//!
//! # Guarantees
//!
//! - A cancelled statement is stopped within a second, by `pg_cancel_backend` from one extra
//!   connection. Its own connection returns to the pool.
//! - A transaction that fails or is cancelled is rolled back. The exception is
//!   [`Error::CommitUnknown`].
//! - A COMMIT that has begun is [shielded](crate::shield).
//! - The connection's next borrower finds no transaction, unread reply or setting of ours.
//! - A statement whose scope is not cancelled runs on when it is dropped, as with bare sqlx, unless
//!   its transaction is dropped too.
//!
//! Behind PgBouncer a backend cannot be signalled, so its connection is closed. The server notices
//! that in a transaction, and outside one only after
//! `ALTER ROLE app SET client_connection_check_interval = 200`.

mod backend;
mod connection;
mod control;
mod error;
mod executor;
mod latency;
mod lease;
mod pool;
mod pool_transaction;
mod queue;
#[cfg(any(feature = "axum", feature = "tonic"))]
mod reply;
mod server;
mod state;
mod stop;
mod transaction;
mod wait;

pub use self::{
    connection::Connection,
    error::Error,
    pool::Pool,
    pool_transaction::PoolTransaction,
    transaction::{Transaction, begin, begin_with, run, try_run},
};
