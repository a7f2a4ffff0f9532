//! What a commit reports is what happened.

use std::future::pending;

use sqlx::{Connection, Executor, PgConnection};
use tower_deadline::{
    Cancelled, Cause,
    postgres::{self, Error},
    timeout, with_deadline,
};

use crate::{
    database::{
        Database, HAS_WRITTEN, INSERT, SLEEP, SLOW_COMMIT, TEST_TIMEOUT, cancellation,
        disconnect_at, ms, sqlstate, wait_until,
    },
    relay::Fate,
    setup::{Interface, Route, Setup},
};

async fn a_commit_that_has_begun_outlives_its_deadline_and_reports_success(setup: Setup) {
    let db = Database::start(setup, 1).await;
    db.observer.execute(SLOW_COMMIT).await.unwrap();
    let tx = db.with_one_mark().await;
    timeout(ms(500), tx.commit()).await.unwrap().unwrap();
    db.assert_settles_with(1).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn a_commit_on_the_plain_connection_is_not_signalled() {
    let db = Database::start_with(Setup::new(Route::Direct, Interface::Pool), 1, SLOW_COMMIT).await;
    let work = tower_deadline::until_cancelled(async {
        let mut connection = db.ours.as_ref().unwrap().acquire().await?;
        let mut tx = connection.begin().await?;
        tx.execute(INSERT).await?;
        tx.commit().await
    });
    disconnect_at(db.wait_for_sleepers(1), work).await.0.unwrap_err();
    db.assert_settles_with(1).await;
}

async fn a_commit_that_is_dropped_finishes(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let tx = db.with_one_mark().await;
    let commit = tokio::select! {
        commit = db.relay.hold("COMMIT") => commit,
        result = tx.commit() => panic!("ended: {result:?}"),
    };
    commit.release(Fate::Delivered);
    db.assert_settles_with(1).await;
}

async fn a_cancelled_scope_does_not_begin_to_commit(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let tx = db.with_one_mark().await;
    assert_eq!(cancellation(with_deadline(ms(0), tx.commit()).await).cause(), Cause::DEADLINE);
    db.assert_settles_with(0).await;
}

async fn a_commit_whose_answer_is_lost_is_unknown_even_after_a_disconnect(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let commit = db.relay.hold("COMMIT");
    let lose_answer = async { commit.await.release(Fate::Unanswered) };
    let (result, ()) = disconnect_at(lose_answer, db.with_one_mark().await.commit()).await;
    assert!(matches!(result, Err(Error::CommitUnknown(_))), "{result:?}");
    db.assert_settles_with(1).await;
}

async fn a_commit_past_its_own_limit_is_unknown_and_keeps_its_slot(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let tx = postgres::begin(&db.pool).await.unwrap();
    let commit = db.relay.hold("COMMIT");
    let result = tx.commit_within(ms(50)).await;
    assert!(matches!(result, Err(Error::CommitUnknown(_))), "{result:?}");
    assert_eq!(db.pool.size(), 1);
    commit.await.release(Fate::Delivered);
    db.assert_clean().await;
}

async fn a_commit_that_the_server_refuses_is_not_unknown(setup: Setup) {
    let db = Database::start(setup, 1).await;
    db.observer.execute("ALTER TABLE marks ADD UNIQUE (id) INITIALLY DEFERRED").await.unwrap();
    let before = db.relay.connections();
    let mut tx = db.with_one_mark().await;
    tx.execute(INSERT).await.unwrap();
    let error = tx.commit().await.unwrap_err();
    assert!(error.as_database_error().unwrap().is_unique_violation());
    db.assert_settles_with(0).await;
    assert_eq!(db.relay.connections(), before);
}

async fn a_swallowed_error_is_not_reported_as_a_commit(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    tx.execute("SELECT 1 / 0").await.unwrap_err();
    assert_eq!(sqlstate(tx.commit().await), "25P02");
    db.assert_settles_with(0).await;
}

async fn a_nested_sqlx_transaction_is_a_savepoint_and_rolls_back_with_the_rest(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    tx.raw(async |db| db.begin().await?.commit().await).await.unwrap();
    tx.rollback().await.unwrap();
    assert_eq!(db.sessions(HAS_WRITTEN).await, 0);
    db.assert_settles_with(0).await;
}

async fn a_savepoint_mends_a_failed_statement(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    assert_eq!(sqlstate(tx.execute("SAVEPOINT s; SELECT 1 / 0").await), "22012");
    // A new deadline, for which a timeout would be set if the transaction could take one.
    with_deadline(ms(20_000), tx.execute("ROLLBACK TO s")).await.unwrap();
    tx.commit().await.unwrap();
    db.assert_settles_with(1).await;
}

async fn a_failed_savepoint_lets_no_later_statement_autocommit(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    let failed = tx.raw(async |db| {
        db.execute("SELECT 1 / 0").await.unwrap_err();
        db.begin().await.map(drop)
    });
    failed.await.unwrap_err();
    for _ in 0..3 {
        tx.execute(INSERT).await.unwrap_err();
    }
    tx.commit().await.unwrap_err();
    db.assert_settles_with(0).await;
}

/// Ignores three errors, by when sqlx has left the transaction.
async fn autocommit_a_mark(db: &mut PgConnection) -> sqlx::Result<()> {
    let _ = db.execute("SELECT 1 / 0").await;
    let _ = db.begin().await;
    let _ = db.execute("SELECT").await;
    db.execute(INSERT).await.map(drop)
}

async fn work_that_sqlx_autocommits_is_not_reported_as_rolled_back(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.begin().await.unwrap();
    let result = tx.raw(autocommit_a_mark).await.and(tx.commit().await);
    assert!(matches!(result, Err(Error::CommitUnknown(_))), "{result:?}");
    db.assert_settles_with(1).await;
}

async fn work_that_sqlx_autocommits_is_not_reported_as_cancelled(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let work = postgres::run(&db.pool, async |db| {
        autocommit_a_mark(db).await?;
        pending::<sqlx::Result<()>>().await
    });
    let is_marked = async || db.marks().await == 1;
    let (result, ()) = disconnect_at(wait_until("the mark", is_marked), work).await;
    assert!(matches!(result, Err(Error::CommitUnknown(_))), "{result:?}");
    db.assert_settles_with(1).await;
}

async fn a_savepoint_that_is_cancelled_is_a_plain_cancellation(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    let savepoint = tx.raw(async |db| db.begin().await.map(drop));
    let (result, held) = disconnect_at(db.relay.hold("SAVEPOINT"), savepoint).await;
    cancellation(result);
    held.release(Fate::Delivered);
    db.assert_settles_with(0).await;
}

async fn a_dropped_closure_ends_its_transaction(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let work = async {
        let mut tx = db.with_one_mark().await;
        tokio::select! {
            result = tx.execute(SLEEP) => panic!("ended: {result:?}"),
            () = db.wait_for_sleepers(1) => tx,
        }
    };
    let tx = with_deadline(TEST_TIMEOUT, work).await;
    db.execute("SELECT").await.expect("the slot is back while `tx` still lives");
    assert!(matches!(tx.commit().await, Err(Error::RolledBack)));
    db.assert_settles_with(0).await;
}

#[derive(Debug, PartialEq)]
enum AppError {
    SoldOut,
    Duplicate,
    Expired,
}

impl From<sqlx::Error> for AppError {
    fn from(error: sqlx::Error) -> Self {
        match error {
            sqlx::Error::Database(error) if error.is_unique_violation() => Self::Duplicate,
            error if Cancelled::find(&error).is_some() => Self::Expired,
            error => panic!("{error:?}"),
        }
    }
}

async fn an_error_of_the_apps_own_rolls_back(setup: Setup) {
    let unique = "ALTER TABLE marks ADD UNIQUE (id) INITIALLY DEFERRED";
    let db = Database::start_with(setup, 1, unique).await;
    let attempt = |sql: &'static str, ending: Result<(), AppError>| {
        postgres::try_run(&db.pool, async move |db| db.execute(sql).await.map(|_| ending)?)
    };
    assert_eq!(attempt(INSERT, Err(AppError::SoldOut)).await, Err(AppError::SoldOut));
    assert_eq!(attempt(INSERT, Ok(())).await, Ok(()));
    assert_eq!(attempt(INSERT, Ok(())).await, Err(AppError::Duplicate));
    db.assert_settles_with(1).await;
    let slow = async move {
        let work = postgres::try_run(&db.pool, async |db| {
            db.execute(SLEEP).await.map(drop).map_err(|_| AppError::SoldOut)
        });
        with_deadline(ms(100), work).await
    };
    assert_eq!(tokio::spawn(slow).await.unwrap(), Err(AppError::Expired));
}

on_each_route! {
    [Pool, Closures]
    a_commit_that_has_begun_outlives_its_deadline_and_reports_success,
    a_commit_that_is_dropped_finishes,
    a_cancelled_scope_does_not_begin_to_commit,
    a_commit_whose_answer_is_lost_is_unknown_even_after_a_disconnect,
    a_commit_that_the_server_refuses_is_not_unknown,
    a_swallowed_error_is_not_reported_as_a_commit,
    a_nested_sqlx_transaction_is_a_savepoint_and_rolls_back_with_the_rest,
    a_savepoint_mends_a_failed_statement,
    a_failed_savepoint_lets_no_later_statement_autocommit,
    work_that_sqlx_autocommits_is_not_reported_as_rolled_back,
}

on_each_route! {
    [Closures]
    a_commit_past_its_own_limit_is_unknown_and_keeps_its_slot,
    a_dropped_closure_ends_its_transaction,
    work_that_sqlx_autocommits_is_not_reported_as_cancelled,
    a_savepoint_that_is_cancelled_is_a_plain_cancellation,
    an_error_of_the_apps_own_rolls_back,
}
