//! The server has at most twice the pool's size in sessions, whatever state its backends are in.

use std::{process::Command, time::Duration};

use futures_util::future::join_all;
use sqlx::Executor;
use tokio::time::{Instant, sleep};
use tower_deadline::with_deadline;

use crate::{
    database::{Database, INSERT, SLEEP, TEST_TIMEOUT, ms, wait_until},
    setup::{Interface, Setup},
};

const POOL_SIZE: u32 = 4;
const OUTAGE: Duration = Duration::from_secs(3);

/// Runs INSERTs with budgets of 100 ms for `duration`, and samples the session count.
async fn assert_bounded_under_load(db: &Database, duration: Duration) {
    let end = Instant::now() + duration;
    let callers = join_all((0..2 * POOL_SIZE).map(|_| async {
        while Instant::now() < end {
            _ = with_deadline(ms(100), db.execute(INSERT)).await;
            sleep(ms(10)).await;
        }
    }));
    let sampler = async {
        while Instant::now() < end {
            let queries = "SELECT query FROM pg_stat_activity WHERE usename = $1";
            let queries = sqlx::query_scalar::<_, String>(queries).bind(&db.role);
            let queries = queries.fetch_all(&db.observer).await.unwrap();
            assert!(queries.len() <= 2 * POOL_SIZE as usize, "the sessions ran {queries:#?}");
            sleep(ms(20)).await;
        }
    };
    tokio::join!(callers, sampler);
}

/// Every slot is usable, and statements are stopped again.
async fn assert_recovers(db: &Database) {
    db.assert_clean().await;
    db.disconnect_during(SLEEP, db.wait_for_sleepers(1)).await;
    db.wait_for_sleepers(0).await;
    with_deadline(TEST_TIMEOUT, db.execute("SELECT")).await.unwrap();
}

async fn stalled_standby(setup: Setup) {
    // Only such a role waits for the standby, which does not exist.
    let await_standby = "ALTER ROLE {role} SET synchronous_commit = on";
    let db = Database::start_with(setup, POOL_SIZE, await_standby).await;
    assert_bounded_under_load(&db, OUTAGE).await;
    // A cancel request, which the guard cannot make conditional, ends the wait and reveals the row.
    if setup.interface != Interface::Guard {
        assert_eq!(db.marks().await, 0);
    }
    // This ends the waits, as the standby's return would.
    let release = "SELECT pg_cancel_backend(pid) FROM pg_stat_activity \
        WHERE usename = $1 AND wait_event = 'SyncRep'";
    wait_until("the end of the waits", async || {
        sqlx::query(release).bind(&db.role).execute(&db.observer).await.unwrap();
        sleep(ms(200)).await;
        db.sessions("state = 'active'").await == 0
    })
    .await;
    assert_recovers(&db).await;
}

async fn held_table_lock(setup: Setup) {
    let db = Database::start(setup, POOL_SIZE).await;
    let mut blocker = db.observer.begin().await.unwrap();
    blocker.execute("LOCK TABLE marks").await.unwrap();
    assert_bounded_under_load(&db, OUTAGE).await;
    blocker.rollback().await.unwrap();
    assert_recovers(&db).await;
}

/// Processes of the test's server, which are stopped until this is dropped.
struct Frozen(Vec<i32>);

impl Frozen {
    fn new(pids: Vec<i32>) -> Self {
        let frozen = Self(pids);
        assert!(frozen.send_signal("STOP"));
        frozen
    }

    fn send_signal(&self, signal: &str) -> bool {
        let mut kill = Command::new("sh");
        kill.args(["-c", "kill -s \"$0\" \"$@\"", signal]).args(self.0.iter().map(i32::to_string));
        kill.status().unwrap().success()
    }
}

impl Drop for Frozen {
    fn drop(&mut self) {
        self.send_signal("CONT");
    }
}

async fn assert_survives_freeze(setup: Setup, freezes_postmaster: bool) {
    let db = Database::start(setup, POOL_SIZE).await;
    let pids = "SELECT pid FROM pg_stat_activity WHERE usename = $1 \
        UNION SELECT split_part(pg_read_file('postmaster.pid'), E'\\n', 1)::int WHERE $2";
    let pids = sqlx::query_scalar(pids).bind(&db.role).bind(freezes_postmaster);
    let pids = pids.fetch_all(&db.observer).await.unwrap();
    // The sampler's connection must be open before the freeze.
    wait_until("an idle observer", async || {
        db.observer.num_idle() > 1 || {
            drop(tokio::join!(db.observer.acquire(), db.observer.acquire()));
            false
        }
    })
    .await;
    let frozen = Frozen::new(pids);
    assert_bounded_under_load(&db, OUTAGE).await;
    drop(frozen);
    // Logins that the kernel queued during the freeze arrive now.
    assert_bounded_under_load(&db, ms(500)).await;
    assert_recovers(&db).await;
}

async fn frozen_backends(setup: Setup) {
    assert_survives_freeze(setup, false).await;
}

async fn exclusive_frozen_server(setup: Setup) {
    assert_survives_freeze(setup, true).await;
}

on_each_route! {
    [Pool, Closures, Guard]
    stalled_standby,
    held_table_lock,
    frozen_backends,
}

on_each_route! { [Pool, Guard] exclusive_frozen_server }
