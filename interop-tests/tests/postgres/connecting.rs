//! Neither a cancellation nor an error costs a connection that could have been kept.

use sqlx::Executor;
use tokio::time::sleep;

use crate::{
    database::{Database, INSERT, cancellation, disconnect_at, ms},
    relay::Fate,
    setup::Setup,
};

async fn a_cancellation_during_begin_says_that_nothing_started(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let (result, begin) = disconnect_at(db.relay.hold("BEGIN"), db.begin()).await;
    assert!(cancellation(result).never_started());
    begin.release(Fate::Delivered);
    db.assert_clean().await;
}

async fn a_waiter_that_expires_in_the_queue_costs_no_round_trip(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let taken = db.pool.acquire().await.unwrap();
    let before = db.relay.round_trips();
    futures_util::future::join_all((0..5).map(|_| db.expire(ms(20), INSERT))).await;
    drop(taken);
    sleep(ms(500)).await;
    // The ping with which sqlx takes `taken` back.
    assert_eq!(db.relay.round_trips() - before, 1);
}

async fn errors_on_a_slow_link_open_no_connection(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let before = db.relay.connections();
    db.relay.delay_replies(30);
    for _ in 0..5 {
        let mut tx = db.begin().await.unwrap();
        let missing = tx.raw(async |db| db.fetch_one("SELECT WHERE false").await).await;
        assert!(matches!(missing.unwrap_err().as_sqlx(), Some(sqlx::Error::RowNotFound)));
        drop(tx);
        db.execute("SELECT 1 / 0").await.unwrap_err();
    }
    db.assert_clean().await;
    assert_eq!(db.relay.connections(), before);
}

async fn a_statement_that_is_about_to_finish_keeps_its_connection(setup: Setup) {
    let db = Database::start(setup, 1).await;
    // A stall of the machine can only cost a connection, so one trial that keeps it is proof.
    for _ in 0..20 {
        let before = db.relay.connections();
        let statement = db.disconnect_during(INSERT, db.relay.hold(INSERT)).await;
        sleep(ms(2)).await;
        statement.release(Fate::Delivered);
        db.assert_clean().await;
        if db.relay.connections() == before {
            return;
        }
    }
    panic!("every trial lost its connection");
}

on_each_route! {
    [Pool, Closures]
    a_cancellation_during_begin_says_that_nothing_started,
    a_waiter_that_expires_in_the_queue_costs_no_round_trip,
    errors_on_a_slow_link_open_no_connection,
    a_statement_that_is_about_to_finish_keeps_its_connection,
}
