//! Where a backend cannot be signalled, and does not check its socket, a statement keeps its slot.

use sqlx::Executor;
use tokio::time::sleep;

use crate::{
    database::{
        Database, INSERT, NO_SOCKET_CHECK, SLEEP, cancellation, disconnect_at, ms, wait_until,
    },
    setup::{Interface, Route, Setup},
};

const POOLED: Setup = Setup { route: Route::PgBouncer, interface: Interface::Pool, has_tls: false };

async fn assert_statement_keeps_its_slot(db: &Database) {
    let pids = db.get_pids().await;
    let mut blocker = db.observer.begin().await.unwrap();
    blocker.execute("LOCK TABLE marks").await.unwrap();
    let is_blocked = async || db.sessions("wait_event_type = 'Lock'").await == 1;
    db.disconnect_during(INSERT, wait_until("the lock wait", is_blocked)).await;
    sleep(ms(600)).await;
    assert!(db.expire(ms(50), "SELECT").await.never_started());
    blocker.rollback().await.unwrap();
    db.assert_settles_with(1).await;
    assert_eq!(db.get_pids().await, pids);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn without_the_role_setting_a_statement_keeps_its_slot_and_its_backend() {
    assert_statement_keeps_its_slot(&Database::start_with(POOLED, 1, NO_SOCKET_CHECK).await).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn without_a_control_connection_a_statement_keeps_its_slot_and_its_backend() {
    let setup = Setup { route: Route::Direct, ..POOLED };
    let db = Database::start_with(setup, 1, "ALTER ROLE {role} CONNECTION LIMIT 1").await;
    assert_statement_keeps_its_slot(&db).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn a_server_that_refuses_the_setting_still_commits() {
    let db = Database::unconnected(POOLED, 1, NO_SOCKET_CHECK).await;
    db.relay.replace("check_interval = 200", "check_interval = -99");
    let commit = async { db.with_one_mark().await.commit().await };
    tower_deadline::with_deadline(ms(20_000), commit).await.unwrap();
    db.assert_settles_with(1).await;
}

async fn a_transaction_needs_no_setting_on_the_role(setup: Setup) {
    let db = Database::start_with(setup, 1, NO_SOCKET_CHECK).await;
    let work = async { db.begin().await?.execute(SLEEP).await };
    cancellation(disconnect_at(db.wait_for_sleepers(1), work).await.0);
    db.assert_clean().await;
}

on_each_route! { [Pool, Closures] a_transaction_needs_no_setting_on_the_role }
