//! The round trips that `docs/postgres.md` lists.

use sqlx::{Executor, SqlSafeStr};
use tower_deadline::with_deadline;

use crate::{
    database::{Database, TEST_TIMEOUT, wait_until},
    setup::{Interface, Setup},
};

/// The round trips that the caller waits for, and those in all, the pool's own tests included.
///
/// A stall can count the return as awaited, so this takes the fewest of several trials.
async fn count(db: &Database, work: impl AsyncFn()) -> (usize, usize) {
    let mut fewest = (usize::MAX, usize::MAX);
    for _ in 0..5 {
        let before = db.relay.round_trips();
        with_deadline(TEST_TIMEOUT, work()).await;
        let awaited = db.relay.round_trips() - before;
        wait_until("the connection's return", async || {
            db.guarded.is_some() || db.pool.num_idle() == 1
        })
        .await;
        fewest = fewest.min((awaited, db.relay.round_trips() - before));
    }
    fewest
}

async fn a_query_waits_for_more_round_trips_only_in_a_closure(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let bare = count(&db, async || db.pool.execute("SELECT").await.map(drop).unwrap()).await;
    let ours = count(&db, async || db.execute("SELECT").await.unwrap()).await;
    assert_eq!(bare, (2, 3));
    assert_eq!(ours, if setup.interface == Interface::Pool { bare } else { (4, 6) });
}

async fn a_guard_adds_no_round_trip(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let bare = count(&db, async || assert!(db.execute_bare("SELECT".into_sql_str()).await)).await;
    assert_eq!(bare, (1, 1));
    let before = db.relay.round_trips();
    assert_eq!(count(&db, async || db.execute("SELECT").await.unwrap()).await, bare);
    tokio::time::sleep(crate::database::ms(200)).await;
    assert_eq!(db.relay.round_trips() - before, 5);
}

on_each_route! { [Guard] a_guard_adds_no_round_trip }

async fn a_transaction_waits_for_no_more_round_trips(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let bare = count(&db, async || {
        let mut tx = db.pool.begin().await.unwrap();
        for _ in 0..3 {
            tx.execute("SELECT").await.unwrap();
        }
        tx.commit().await.unwrap();
    });
    let ours = count(&db, async || {
        let mut tx = db.begin().await.unwrap();
        for _ in 0..3 {
            tx.execute("SELECT").await.unwrap();
        }
        tx.commit().await.unwrap();
    });
    assert_eq!(bare.await, (6, 7));
    assert_eq!(ours.await, if setup.interface == Interface::Pool { (6, 7) } else { (6, 8) });
}

async fn a_slow_link_adds_no_round_trip_to_a_transaction(setup: Setup) {
    let db = Database::start(setup, 1).await;
    db.relay.delay_replies(15);
    let ours = count(&db, async || {
        let mut tx = db.with_one_mark().await;
        tx.raw(async |db| db.execute("SELECT").await).await.unwrap();
        tx.execute("SELECT").await.unwrap();
        tx.commit().await.unwrap();
    });
    assert_eq!(ours.await, (6, 8));
}

on_each_route! {
    [Pool, Closures]
    a_query_waits_for_more_round_trips_only_in_a_closure,
    a_transaction_waits_for_no_more_round_trips,
    a_slow_link_adds_no_round_trip_to_a_transaction,
}
