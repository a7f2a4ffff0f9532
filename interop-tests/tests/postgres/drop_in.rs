//! Code that was written for `PgPool` compiles and behaves the same on a `Pool`.

use futures_util::TryStreamExt;
use sqlx::{
    Acquire, Executor, PgConnection, PgExecutor, Postgres, SqlSafeStr, Statement,
    postgres::PgAdvisoryLock, query, query_scalar,
};
use tokio::time::sleep;
use tower_deadline::{Cancelled, postgres::Pool, with_deadline};

use crate::{
    database::{Database, INSERT, SLEEP, TEST_TIMEOUT, disconnect_at, ms, wait_until},
    setup::Setup,
};

async fn on_any_executor(db: impl PgExecutor<'_>) -> sqlx::Result<()> {
    let echo = sqlx::query_scalar!(r#"SELECT $1::int AS "number!""#, 7).fetch_one(db).await?;
    assert_eq!(echo, 7);
    Ok(())
}

async fn on_a_connection(db: &mut PgConnection) -> sqlx::Result<()> {
    query(INSERT).execute(db).await.map(drop)
}

async fn on_any_acquire(db: impl Acquire<'_, Database = Postgres>) -> sqlx::Result<()> {
    let mut tx = db.begin().await?;
    on_a_connection(&mut tx).await?;
    tx.commit().await
}

/// The same text is compiled for both pools. It inserts five rows.
macro_rules! application {
    ($pool:expr) => {{
        let pool = $pool;
        on_any_executor(pool).await?;
        on_any_acquire(pool).await?;
        pool.execute("VACUUM marks").await?;
        assert_eq!(pool.prepare("SELECT 1, 2".into_sql_str()).await?.columns().len(), 2);
        let rows = query_scalar::<_, i32>("SELECT generate_series(1, 3)").fetch(pool);
        assert_eq!(rows.try_collect::<Vec<_>>().await?, [1, 2, 3]);
        let missing = query("SELECT WHERE false").fetch_one(pool).await;
        assert!(matches!(missing, Err(sqlx::Error::RowNotFound)));

        let mut connection = pool.acquire().await?;
        on_any_executor(&mut *connection).await?;
        on_a_connection(&mut connection).await?;
        on_any_acquire(&mut connection).await?;
        connection.close().await?;
        pool.acquire().await?.detach().execute("SELECT").await?;

        let mut tx = pool.begin().await?;
        query("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ").execute(&mut *tx).await?;
        on_any_executor(&mut *tx).await?;
        on_a_connection(&mut tx).await?;
        on_any_acquire(&mut tx).await?;
        PgAdvisoryLock::new("marks").acquire(&mut tx).await?.release_now().await?;
        let mut savepoint = tx.begin().await?;
        on_a_connection(&mut savepoint).await?;
        savepoint.rollback().await?;
        tx.commit().await
    }};
}

async fn an_application_needs_no_change(setup: Setup) {
    let db = Database::start(setup, 1).await;
    async { application!(&db.pool) }.await.unwrap();
    db.assert_settles_with(5).await;
    with_deadline(TEST_TIMEOUT, async { application!(db.ours.as_ref().unwrap()) }).await.unwrap();
    db.assert_settles_with(10).await;
}

async fn a_task_can_own_a_transaction(setup: Setup) {
    async fn work(pool: Pool) -> sqlx::Result<()> {
        let mut tx = pool.begin().await?;
        on_any_executor(&mut tx).await?;
        on_a_connection(&mut tx).await?;
        tx.commit().await?;
        on_a_connection(&mut *Acquire::acquire(&pool).await?).await
    }
    let db = Database::start(setup, 1).await;
    tokio::spawn(work(db.ours.clone().unwrap())).await.unwrap().unwrap();
    db.assert_settles_with(2).await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn a_lazy_pool_connects_at_its_first_query() {
    let pool = Pool::connect_lazy(&std::env::var("DATABASE_URL").unwrap()).unwrap();
    assert_eq!(pool.size(), 0);
    on_any_executor(&pool).await.unwrap();
}

async fn a_stream_that_its_reader_leaves_still_commits(setup: Setup) {
    const SLOW_INSERT: &str = "SELECT generate_series(1, 9999); SELECT pg_sleep(0.3);
        INSERT INTO marks VALUES (1)";
    let db = Database::start(setup, 1).await;
    db.ours.as_ref().unwrap().fetch(SLOW_INSERT).try_next().await.unwrap();
    db.assert_settles_with(1).await;
}

async fn a_stream_whose_rows_are_always_ready_ends_at_the_deadline(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut rows = db.ours.as_ref().unwrap().fetch("SELECT generate_series(1, 1000)");
    rows.try_next().await.unwrap();
    sleep(ms(50)).await;
    let error = with_deadline(ms(0), rows.try_next()).await.unwrap_err();
    assert!(!Cancelled::find(&error).unwrap().never_started());
    db.assert_clean().await;
}

async fn a_rollback_does_not_wait_for_a_statement_that_was_cancelled(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let mut tx = db.with_one_mark().await;
    disconnect_at(db.wait_for_sleepers(1), tx.execute(SLEEP)).await.0.unwrap_err();
    with_deadline(TEST_TIMEOUT, tx.rollback()).await.unwrap();
    db.assert_settles_with(0).await;
}

async fn statements_stop_after_new_connect_options(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let pool = db.ours.as_ref().unwrap();
    let old = pool.connect_options();
    let url = sqlx::ConnectOptions::to_url_lossy(&*old);
    let new = sqlx::postgres::PgConnectOptions::new_without_pgpass()
        .host(old.get_host())
        .port(old.get_port())
        .username(old.get_username())
        .password(url.password().unwrap())
        .database(old.get_database().unwrap());
    pool.set_connect_options(new.application_name("rotated"));
    db.pool.acquire().await.unwrap().close().await.unwrap();
    let is_asleep = "application_name = 'rotated' AND wait_event = 'PgSleep'";
    let asleep = wait_until("the sleep", async || db.sessions(is_asleep).await == 1);
    db.disconnect_during(SLEEP, asleep).await;
    db.assert_clean().await;
}

on_each_route! {
    [Pool]
    an_application_needs_no_change,
    a_task_can_own_a_transaction,
    a_stream_that_its_reader_leaves_still_commits,
    a_stream_whose_rows_are_always_ready_ends_at_the_deadline,
    a_rollback_does_not_wait_for_a_statement_that_was_cancelled,
    statements_stop_after_new_connect_options,
}
