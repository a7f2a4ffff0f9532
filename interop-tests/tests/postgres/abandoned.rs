//! Statements that still run when their borrower has released the connection.

use std::future::pending;

use futures_util::TryStreamExt;

use crate::{
    baseline::{SLOW_INSERT, drop_during_sleep},
    database::{Database, SLEEP, SLOW_COMMIT, cancellation, disconnect_at, ms},
    guarded::insert_with_protected_commit,
    setup::Setup,
};

async fn the_next_borrowers_expiry_does_not_cancel_a_dropped_statement(setup: Setup) {
    let db = Database::start(setup, 1).await;
    drop_during_sleep(&db, db.execute(SLOW_INSERT)).await;
    db.expire(ms(100), SLEEP).await;
    db.assert_settles_with(1).await;
}

async fn the_next_borrowers_expiry_does_not_cancel_a_dropped_commit(setup: Setup) {
    let db = Database::start_with(setup, 1, SLOW_COMMIT).await;
    let guarded = db.guarded.as_ref().unwrap();
    let work = guarded.guard.run(guarded.pool.get().await.unwrap(), insert_with_protected_commit);
    drop_during_sleep(&db, work).await;
    db.expire(ms(100), SLEEP).await;
    db.assert_settles_with(1).await;
}

async fn a_cancelled_copy_with_unread_rows_is_stopped(setup: Setup) {
    // Enough rows to fill the server's buffer, so that some arrive before the sleep.
    const COPY: &str =
        "COPY (SELECT pg_sleep(id / 9999 * 30) FROM generate_series(1, 9999) AS id) TO STDOUT";
    let db = Database::start(setup, 1).await;
    let work = async {
        let mut tx = db.begin().await?;
        tx.raw(async |connection| {
            let _rows = connection.copy_out_raw(COPY).await?;
            pending::<sqlx::Result<()>>().await
        })
        .await
    };
    cancellation(disconnect_at(db.wait_for_sleepers(1), work).await.0);
    db.assert_clean().await;
}

async fn an_uncancelled_copy_with_unread_rows_commits(setup: Setup) {
    const COPY: &str = "COPY (INSERT INTO marks SELECT id FROM generate_series(1, 9999) AS id \
        WHERE pg_sleep((id = 5000)::int * 0.5) IS NOT NULL RETURNING id) TO STDOUT";
    let db = Database::start(setup, 1).await;
    let mut connection = db.ours.as_ref().unwrap().acquire().await.unwrap();
    connection.copy_out_raw(COPY).await.unwrap().try_next().await.unwrap();
    drop(connection);
    db.assert_settles_with(9999).await;
}

on_each_route! { [Pool, Guard] the_next_borrowers_expiry_does_not_cancel_a_dropped_statement }
on_each_route! { [Guard] the_next_borrowers_expiry_does_not_cancel_a_dropped_commit }
on_each_route! { [Pool, Closures] a_cancelled_copy_with_unread_rows_is_stopped }
on_each_route! { [Pool] an_uncancelled_copy_with_unread_rows_commits }
