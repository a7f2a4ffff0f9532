//! Every kind of operation is interrupted at every one of its waits, and the next borrower is unharmed.

use std::{future::poll_fn, pin::pin, task::Poll};

use fastrand::Rng;
use futures_util::TryStreamExt;
use sqlx::{AssertSqlSafe, Connection, Executor, PgConnection};
use tower_deadline::{CancelScope, Cause, postgres::Error, timeout, until_cancelled};

use crate::{
    copy::{COPY_IN, COPY_OUT},
    database::{Database, INSERT, TEST_TIMEOUT, ms},
    setup::{Route, Setup},
};

const SEED: u64 = 0xC075;
/// More than one read's worth.
const ROWS: &str = "SELECT repeat('x', 100) FROM generate_series(1, 200)";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Operation {
    Query,
    RowStream,
    CopyIn,
    CopyOut,
    Savepoints,
    SessionLock,
}

impl Operation {
    /// Each inserts two rows or none.
    async fn run(self, db: &mut PgConnection, trial: u32) -> sqlx::Result<()> {
        match self {
            Self::Query => _ = new_query(trial).execute(db).await?,
            Self::RowStream => _ = db.fetch(ROWS).try_collect::<Vec<_>>().await?,
            Self::CopyIn => {
                let mut copy = db.copy_in_raw(COPY_IN).await?;
                for _ in 0..2 {
                    copy.send(&b"1\n"[..]).await?;
                    tokio::task::yield_now().await;
                }
                copy.finish().await?;
            }
            Self::CopyOut => _ = db.copy_out_raw(COPY_OUT).await?.try_collect::<Vec<_>>().await?,
            Self::Savepoints => {
                let mut outer = db.begin().await?;
                outer.execute(INSERT).await?;
                outer.begin().await?.rollback().await?;
                outer.execute(INSERT).await?;
                outer.commit().await?;
            }
            Self::SessionLock => {
                db.execute("SELECT pg_advisory_lock(pg_backend_pid())").await?;
                tokio::task::yield_now().await;
                db.execute("SELECT pg_advisory_unlock(pg_backend_pid())").await?;
            }
        }
        Ok(())
    }

    /// With BEGIN before it and COMMIT after it.
    async fn in_a_transaction(self, db: &Database, trial: u32) -> Result<(), Error> {
        let mut tx = db.begin().await?;
        match self {
            Self::Query => tx.execute(new_query(trial)).await?,
            Self::RowStream => tx.execute(ROWS).await?,
            _ => tx.raw(async |db| self.run(db, trial).await).await?,
        }
        tx.commit().await
    }

    async fn outside_a_transaction(self, db: &Database, trial: u32) -> Result<(), Error> {
        let pool = db.ours.as_ref().unwrap();
        match self {
            Self::Query => _ = new_query(trial).fetch_optional(pool).await?,
            Self::RowStream => _ = pool.fetch(ROWS).try_collect::<Vec<_>>().await?,
            _ => until_cancelled(self.run(&mut *pool.acquire().await?, trial)).await??,
        }
        Ok(())
    }
}

/// New text each time, so that an interruption can also land while the statement is being prepared.
fn new_query(
    trial: u32,
) -> sqlx::query::Query<'static, sqlx::Postgres, sqlx::postgres::PgArguments> {
    sqlx::query(AssertSqlSafe(format!("INSERT INTO marks VALUES ($1), ($1) -- {trial}"))).bind(1)
}

/// At its `wait`th wait, runs `before` and then interrupts `work`. Returns whether it got that far.
async fn interrupt_at(
    wait: u32,
    disconnects: bool,
    before: impl Fn(),
    work: impl Future<Output = Result<(), Error>>,
) -> bool {
    let scope = CancelScope::new();
    let mut work = pin!(scope.run(timeout(TEST_TIMEOUT, work)));
    let mut waits = 0;
    poll_fn(|cx| {
        if let Poll::Ready(result) = work.as_mut().poll(cx) {
            if waits < wait {
                result.unwrap().unwrap().unwrap();
            }
            return Poll::Ready(waits >= wait);
        }
        waits += 1;
        if waits == wait {
            before();
            if !disconnects {
                return Poll::Ready(true);
            }
            scope.cancel(Cause::CALLER_GONE);
        }
        Poll::Pending
    })
    .await
}

async fn interrupt_everywhere(setup: Setup, has_transaction: bool) {
    use Operation::*;
    let db = Database::start(setup, 1).await;
    let (mut random, mut trial) = (Rng::with_seed(SEED), 0);
    for operation in [Query, RowStream, CopyIn, CopyOut, Savepoints, SessionLock] {
        // A pooler gives no session to hold such a lock.
        if (operation, setup.route) == (SessionLock, Route::PgBouncer) {
            continue;
        }
        'waits: for wait in 1.. {
            for disconnects in [true, false] {
                trial += 1;
                println!("{operation:?} at wait {wait}, disconnects: {disconnects}");
                // A reply that is late gets its connection closed. One in time lets it be reused.
                let delay = if random.u8(..3) == 0 { 40 } else { 0 };
                let work = async {
                    match has_transaction {
                        true => operation.in_a_transaction(&db, trial).await,
                        false => operation.outside_a_transaction(&db, trial).await,
                    }
                };
                let was_interrupted =
                    interrupt_at(wait, disconnects, || db.relay.delay_replies(delay), work).await;
                tokio::time::sleep(ms(delay / 4)).await;
                db.relay.delay_replies(0);
                db.assert_clean().await;
                assert_eq!(db.marks().await % 2, 0);
                if !was_interrupted {
                    assert!(wait > 2, "it waits for the server more often than that");
                    break 'waits;
                }
            }
        }
    }
}

async fn in_a_transaction(setup: Setup) {
    interrupt_everywhere(setup, true).await;
}

async fn outside_a_transaction(setup: Setup) {
    interrupt_everywhere(setup, false).await;
}

on_each_route! {
    [Pool, Closures]
    in_a_transaction,
}

on_each_route! {
    [Pool]
    outside_a_transaction,
}
