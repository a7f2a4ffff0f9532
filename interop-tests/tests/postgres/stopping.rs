//! Statements stop on the server, and waits end, with their scope.

use std::time::Duration;

use futures_util::{TryStreamExt, future::join_all};
use sqlx::Executor;
use tokio::time::{Instant, sleep};
use tower_deadline::{Cause, Deadline, Tracker, postgres, with_deadline};

use crate::{
    database::{
        Database, INSERT, SLEEP, TEST_TIMEOUT, cancellation, disconnect_at, ms, wait_until,
    },
    setup::{Interface, Route, Setup},
};

/// `trial` returns when its statement should have stopped, or `None` if it never saw it run.
///
/// A stall of the machine can only add time, so one prompt trial shows that the stop is prompt.
async fn assert_stops_promptly(db: &Database, trial: impl AsyncFn() -> Option<Instant>) {
    let mut delays: Vec<Option<Duration>> = Vec::new();
    while delays.iter().flatten().all(|delay| *delay > ms(1000)) {
        assert!(delays.len() < 10, "never within one second: {delays:?}");
        let due = trial().await;
        db.wait_for_sleepers(0).await;
        delays.push(due.map(|due| due.elapsed()));
    }
    db.assert_clean().await;
}

/// Runs `work` to its expiry. Returns the deadline, if the server was asleep before it.
async fn expire_asleep<T: std::fmt::Debug>(
    db: &Database,
    budget: Duration,
    work: impl Future<Output = Result<T, postgres::Error>>,
) -> Option<Instant> {
    let deadline = Deadline::after(budget);
    let asleep = tokio::time::timeout_at(deadline.instant(), db.wait_for_sleepers(1));
    let (result, asleep) = tokio::join!(with_deadline(deadline, work), asleep);
    assert_eq!(cancellation(result).cause(), Cause::DEADLINE);
    asleep.is_ok().then_some(deadline.instant())
}

async fn a_statement_stops_at_the_deadline(setup: Setup) {
    let db = Database::start(setup, 1).await;
    assert_stops_promptly(&db, async || expire_asleep(&db, ms(200), db.execute(SLEEP)).await).await;
}

async fn a_later_statement_stops_at_the_deadline(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let work = async || {
        let mut tx = db.begin().await?;
        tx.execute(INSERT).await?;
        sleep(ms(300)).await;
        tx.execute(SLEEP).await
    };
    assert_stops_promptly(&db, async || expire_asleep(&db, ms(500), work()).await).await;
    assert_eq!(db.marks().await, 0);
}

async fn a_later_statement_on_the_plain_connection_stops_at_the_deadline(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let late = async |db: &mut sqlx::PgConnection| {
        sleep(ms(300)).await;
        db.execute(SLEEP).await
    };
    let work = async || db.begin().await?.raw(late).await;
    assert_stops_promptly(&db, async || expire_asleep(&db, ms(500), work()).await).await;
}

async fn assert_disconnects_stop_a_full_pool(db: Database) {
    assert_stops_promptly(&db, async || {
        let statements = join_all([SLEEP; 2].map(|sql| db.execute(sql)));
        for result in disconnect_at(db.wait_for_sleepers(2), statements).await.0 {
            let cancelled = cancellation(result);
            assert_eq!((cancelled.cause(), cancelled.never_started()), (Cause::CALLER_GONE, false));
        }
        Some(Instant::now())
    })
    .await;
}

async fn a_disconnect_stops_every_statement_of_a_full_pool(setup: Setup) {
    assert_disconnects_stop_a_full_pool(Database::start(setup, 2).await).await;
}

async fn a_disconnect_stops_statements_over_tls(setup: Setup) {
    let db = Database::start(Setup { has_tls: true, ..setup }, 2).await;
    assert_disconnects_stop_a_full_pool(db).await;
}

async fn a_disconnect_stops_statements_of_a_login_with_a_default_role(setup: Setup) {
    let group = "CREATE ROLE {role}_group ROLE {role}; ALTER ROLE {role} SET role = {role}_group";
    assert_disconnects_stop_a_full_pool(Database::start_with(setup, 2, group).await).await;
}

async fn a_disconnect_stops_a_transaction_that_waits_for_its_snapshot(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut writer = db.observer.begin_with("BEGIN ISOLATION LEVEL SERIALIZABLE").await.unwrap();
    writer.execute(INSERT).await.unwrap();
    let waiting = async || db.sessions("wait_event = 'SafeSnapshot'").await;
    let read = with_deadline(TEST_TIMEOUT * 2, async {
        let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE READ ONLY DEFERRABLE";
        db.begin_with(begin).await?.execute("SELECT").await
    });
    cancellation(
        disconnect_at(wait_until("the wait", async || waiting().await == 1), read).await.0,
    );
    wait_until("the end of the wait", async || waiting().await == 0).await;
    db.assert_clean().await;
}

async fn a_disconnect_stops_a_stream_that_was_left_unread(setup: Setup) {
    // Enough rows to fill the server's buffer, so that the first arrives before the sleep.
    const ROWS: &str = "SELECT pg_sleep(id / 9999 * 30) FROM generate_series(1, 9999) AS id";
    let db = Database::start(setup, 1).await;
    let first_row = async {
        let mut tx = db.begin().await?;
        tx.raw(async |db| db.fetch(ROWS).try_next().await).await?;
        tx.commit().await
    };
    let (result, ()) = disconnect_at(db.wait_for_sleepers(1), first_row).await;
    assert_eq!(cancellation(result).cause(), Cause::CALLER_GONE);
    db.assert_clean().await;
}

async fn shutdown_waits_until_a_cancelled_statement_is_being_stopped(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let tracker = Tracker::new();
    _ = tracker.scope().run(db.disconnect_during(SLEEP, db.wait_for_sleepers(1))).await;
    assert_eq!(tracker.remaining().tasks, 1);
    tracker.drain(TEST_TIMEOUT).await.unwrap();
    db.wait_for_sleepers(0).await;
    db.assert_clean().await;
}

async fn a_late_cancel_does_not_reach_the_next_borrower(setup: Setup) {
    for has_tls in [false, true] {
        let db = Database::start(Setup { has_tls, ..setup }, 1).await;
        // The request, or the control connection that would send it, arrives after the statement ends.
        db.relay.delay_connections(1000);
        db.disconnect_during("SELECT pg_sleep(0.5)", db.wait_for_sleepers(1)).await;
        db.execute("SELECT pg_sleep(1.5)").await.unwrap();
    }
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn a_signal_in_flight_does_not_reach_the_next_borrower() {
    let db = Database::start(Setup::new(Route::Direct, Interface::Pool), 1).await;
    let signal = db.relay.hold("pg_cancel_backend");
    db.disconnect_during("SELECT pg_sleep(1)", db.wait_for_sleepers(1)).await;
    let signal = signal.await;
    let deliver = async {
        db.wait_for_sleepers(0).await;
        sleep(ms(300)).await;
        drop(signal);
    };
    tokio::join!(db.execute("SELECT pg_sleep(1)"), deliver).0.unwrap();
}

async fn consecutive_statements_stop_on_a_full_pooler(setup: Setup) {
    let db = Database::start(setup, 1).await;
    for _ in 0..5 {
        db.disconnect_during(SLEEP, db.wait_for_sleepers(1)).await;
        wait_until("the stop", async || db.sessions("state = 'active'").await == 0).await;
    }
}

async fn a_transaction_in_plain_sql_is_not_left_open(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let sql = "BEGIN; INSERT INTO marks VALUES (1); SELECT pg_sleep(30); COMMIT";
    db.disconnect_during(sql, db.wait_for_sleepers(1)).await;
    db.assert_settles_with(0).await;
}

async fn a_statement_that_catches_cancels_is_stopped_too(setup: Setup) {
    const STUBBORN: &str = "DO $$ BEGIN LOOP
        BEGIN PERFORM pg_sleep(30); EXCEPTION WHEN query_canceled THEN END;
    END LOOP; END $$";
    let db = Database::start(setup, 1).await;
    db.disconnect_during(STUBBORN, db.wait_for_sleepers(1)).await;
    db.assert_clean().await;
}

async fn a_spent_budget_sends_nothing(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let before = db.relay.round_trips();
    assert!(db.expire(ms(0), INSERT).await.never_started());
    sleep(ms(50)).await;
    assert_eq!(db.relay.round_trips(), before);
}

async fn waiting_for_a_connection_counts_against_the_budget(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let taken: Box<dyn Send> = match &db.guarded {
        Some(guarded) => Box::new(guarded.pool.get().await.unwrap()),
        None => Box::new(db.pool.acquire().await.unwrap()),
    };
    assert!(db.expire(ms(50), INSERT).await.never_started());
    drop(taken);
    db.assert_clean().await;
    assert_eq!(db.marks().await, 0);
}

on_each_route! {
    [Pool, Closures, Guard]
    a_statement_stops_at_the_deadline,
    a_disconnect_stops_every_statement_of_a_full_pool,
    a_disconnect_stops_statements_over_tls,
    a_disconnect_stops_statements_of_a_login_with_a_default_role,
    shutdown_waits_until_a_cancelled_statement_is_being_stopped,
    a_late_cancel_does_not_reach_the_next_borrower,
    consecutive_statements_stop_on_a_full_pooler,
    a_transaction_in_plain_sql_is_not_left_open,
    a_spent_budget_sends_nothing,
    waiting_for_a_connection_counts_against_the_budget,
}

on_each_route! {
    [Pool, Closures]
    a_later_statement_stops_at_the_deadline,
    a_later_statement_on_the_plain_connection_stops_at_the_deadline,
    a_disconnect_stops_a_transaction_that_waits_for_its_snapshot,
    a_disconnect_stops_a_stream_that_was_left_unread,
    a_statement_that_catches_cancels_is_stopped_too,
}
