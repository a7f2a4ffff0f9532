//! A COPY that does not reach its end never gives one borrower the replies of another.

use std::future::pending;

use futures_util::TryStreamExt;
use sqlx::{Executor, PgConnection};
use tower_deadline::{postgres, with_deadline};

use crate::{
    database::{Database, cancellation, ms},
    setup::Setup,
};

pub const COPY_IN: &str = "COPY marks FROM STDIN";
pub const COPY_OUT: &str = "COPY (SELECT generate_series(1, 1000)) TO STDOUT";

async fn assert_borrowers_get_their_own_replies(db: &Database) {
    for number in 0..5 {
        let echo = sqlx::query_scalar::<_, i32>("SELECT $1").bind(number);
        assert_eq!(echo.fetch_one(&db.pool).await.unwrap(), number);
        db.pool.execute("INSERT INTO marks VALUES (1 / 0)").await.unwrap_err();
    }
    db.assert_clean().await;
}

/// Leaves a COPY unfinished, in one of four ways.
async fn abandon_copy(db: &mut PgConnection, way: u8) -> sqlx::Result<()> {
    match way {
        0 => _ = db.copy_in_raw(COPY_IN).await?.send(&b"1\n"[..]).await?,
        1 => drop(db.copy_out_raw(COPY_OUT).await?.try_next().await?),
        2 => assert!(db.copy_out_raw("COPY missing TO STDOUT").await.is_err()),
        _ => assert!(db.copy_out_raw("SELECT 1").await.is_err()),
    }
    Ok(())
}

async fn a_copy_that_the_deadline_cancels_leaves_no_reply_behind(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.begin().await.unwrap();
    let copy = tx.raw(async |db| {
        let mut copy = db.copy_in_raw(COPY_IN).await?;
        copy.send(&b"1\n"[..]).await?;
        pending::<sqlx::Result<()>>().await
    });
    cancellation(with_deadline(ms(200), copy).await);
    drop(tx);
    assert_borrowers_get_their_own_replies(&db).await;
    assert_eq!(db.marks().await, 0);
}

async fn a_copy_that_the_closure_abandons_leaves_no_reply_behind(setup: Setup) {
    for way in 0..4 {
        for commits in [true, false] {
            let db = Database::start(setup, 1).await;
            let mut tx = db.with_one_mark().await;
            let _ = tx.raw(async |db| abandon_copy(db, way).await).await;
            let ended = if commits { tx.commit().await } else { tx.rollback().await };
            assert_borrowers_get_their_own_replies(&db).await;
            if !matches!(ended, Err(postgres::Error::CommitUnknown(_))) {
                assert_eq!(db.marks().await, i64::from(commits && ended.is_ok()), "way {way}");
            }
        }
    }
}

async fn a_copy_abandoned_outside_a_transaction_leaves_no_reply_behind(setup: Setup) {
    let db = Database::start(setup, 1).await;
    for way in 0..4 {
        let mut connection = db.ours.as_ref().unwrap().acquire().await.unwrap();
        abandon_copy(&mut connection, way).await.unwrap();
        drop(connection);
        assert_borrowers_get_their_own_replies(&db).await;
    }
}

on_each_route! {
    [Pool, Closures]
    a_copy_that_the_deadline_cancels_leaves_no_reply_behind,
    a_copy_that_the_closure_abandons_leaves_no_reply_behind,
}

on_each_route! {
    [Pool]
    a_copy_abandoned_outside_a_transaction_leaves_no_reply_behind,
}
