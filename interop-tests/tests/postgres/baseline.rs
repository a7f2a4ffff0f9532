//! What is not cancelled behaves as with the bare driver, and a cancellation harms nothing else.

use std::{
    env,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
};

use axum::{Router, body::Body, routing::post};
use futures_util::future::join_all;
use sqlx::{Executor, postgres::PgPoolOptions};
use tokio::time::sleep;
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, postgres::Pool, timeout, with_deadline};

use crate::{
    database::{
        Database, INSERT, NO_SOCKET_CHECK, SLEEP, TEST_TIMEOUT, disconnect_at, ms, sqlstate,
        wait_until,
    },
    setup::{Interface, Route, Setup},
};

pub const SLOW_INSERT: &str = "INSERT INTO marks SELECT 1 FROM pg_sleep(1)";
const DIRECT: Setup = Setup { route: Route::Direct, interface: Interface::Pool, has_tls: false };

pub async fn drop_during_sleep(db: &Database, work: impl Future) {
    tokio::select! {
        _ = work => panic!("the work ended before its statement was seen"),
        () = db.wait_for_sleepers(1) => {}
    }
}

/// A process that exits closes its sockets in the same way.
async fn a_statement_with_no_deadline_outlives_its_socket(setup: Setup) {
    let db = Database::start_with(setup, 1, NO_SOCKET_CHECK).await;
    let mut connection = db.ours.as_ref().unwrap().acquire().await.unwrap();
    drop_during_sleep(&db, connection.execute(SLOW_INSERT)).await;
    drop(connection.detach());
    wait_until("the first row", async || db.marks().await == 1).await;

    let mut connection = db.pool.acquire().await.unwrap().detach();
    drop_during_sleep(&db, connection.execute(SLOW_INSERT)).await;
    drop(connection);
    wait_until("the second row", async || db.marks().await == 2).await;
}

async fn a_statement_that_is_dropped_without_a_cancellation_finishes(setup: Setup) {
    let db = Database::start(setup, 1).await;
    drop_during_sleep(&db, db.execute(SLOW_INSERT)).await;
    db.assert_settles_with(1).await;
    with_deadline(TEST_TIMEOUT, drop_during_sleep(&db, db.execute(SLOW_INSERT))).await;
    db.assert_settles_with(2).await;
}

/// Posts to `handler` behind `layer`.
async fn call_handler<F: Future<Output = http::StatusCode> + Send + 'static>(
    layer: DeadlineLayer,
    budget: &str,
    handler: impl Fn() -> F + Clone + Send + Sync + 'static,
) -> http::StatusCode {
    let app = Router::new().route("/", post(handler)).layer(layer);
    let request = http::Request::post("/").header("grpc-timeout", budget);
    app.oneshot(request.body(Body::empty()).unwrap()).await.unwrap().status()
}

async fn observe_mode_stops_only_at_the_handlers_own_limit(setup: Setup) {
    let db = Arc::new(Database::start(setup, 1).await);
    let call = |own_limit, sql: &'static str| {
        let db = db.clone();
        call_handler(DeadlineLayer.observe_only(true), "200m", move || {
            let db = db.clone();
            async move {
                match own_limit {
                    Some(limit) => _ = timeout(limit, db.execute(sql)).await,
                    None => db.execute(sql).await.unwrap(),
                }
                http::StatusCode::OK
            }
        })
    };
    drop_during_sleep(&db, call(None, SLOW_INSERT)).await;
    db.assert_settles_with(1).await;
    drop_during_sleep(&db, call(Some(TEST_TIMEOUT), SLOW_INSERT)).await;
    db.assert_settles_with(2).await;
    call(None, SLOW_INSERT).await;
    db.assert_settles_with(3).await;
    call(Some(ms(300)), SLEEP).await;
    db.assert_clean().await;
}

async fn a_handler_gets_an_error_at_an_expiry_and_none_at_a_disconnect(setup: Setup) {
    let (db, error_count) =
        (Arc::new(Database::start(setup, 1).await), Arc::new(AtomicUsize::new(0)));
    let log_in = {
        let (db, error_count) = (db.clone(), error_count.clone());
        move || {
            let (db, error_count) = (db.clone(), error_count.clone());
            async move {
                db.execute(SLEEP).await.unwrap_err();
                error_count.fetch_add(1, Ordering::Relaxed);
                http::StatusCode::UNAUTHORIZED
            }
        }
    };
    drop_during_sleep(&db, call_handler(DeadlineLayer, "60S", log_in.clone())).await;
    db.assert_clean().await;
    assert_eq!(error_count.load(Ordering::Relaxed), 0);
    assert_eq!(call_handler(DeadlineLayer, "300m", log_in).await, 504);
    assert_eq!(error_count.load(Ordering::Relaxed), 1);
}

async fn a_lock_wait_is_logged_once(setup: Setup) {
    let settings = "ALTER ROLE {role} SET log_lock_waits = on; \
        ALTER ROLE {role} SET deadlock_timeout = 50;";
    let db = Database::start_with(setup, 2, &format!("{settings}{NO_SOCKET_CHECK}")).await;
    let mut blocker = db.observer.begin().await.unwrap();
    blocker.execute("LOCK TABLE marks").await.unwrap();
    let in_transaction = async { db.with_one_mark().await.commit().await };
    let inserts =
        with_deadline(TEST_TIMEOUT, async { tokio::try_join!(db.execute(INSERT), in_transaction) });
    let unlock = async {
        wait_until("the waits", async || db.sessions("wait_event_type = 'Lock'").await == 2).await;
        sleep(ms(1000)).await;
        blocker.rollback().await.unwrap();
    };
    tokio::join!(inserts, unlock).0.unwrap();
    let count =
        "SELECT regexp_count(pg_read_file('../log'), $1 || ' LOG: +process \\d+ still waiting')";
    let count = sqlx::query_scalar::<_, i32>(count).bind(&db.role);
    assert_eq!(count.fetch_one(&db.observer).await.unwrap(), 2);
}

async fn varied_budgets_add_no_statistics_entries(setup: Setup) {
    let db = Database::start_with(setup, 1, NO_SOCKET_CHECK).await;
    let count_entries_after = async |transaction_count: u64| {
        for index in 0..transaction_count {
            let commit = async { db.with_one_mark().await.commit().await };
            with_deadline(TEST_TIMEOUT + ms(index * 100), commit).await.unwrap();
        }
        db.assert_clean().await;
        let count = "SELECT count(*) FROM public.pg_stat_statements WHERE userid = to_regrole($1)";
        sqlx::query_scalar::<_, i64>(count).bind(&db.role).fetch_one(&db.observer).await.unwrap()
    };
    assert_eq!(count_entries_after(1).await, count_entries_after(30).await);
}

async fn a_transaction_outlives_the_deadline_that_it_began_under(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let begin = async {
        let mut tx = db.with_one_mark().await;
        tx.execute("SAVEPOINT s").await.map(|()| tx)
    };
    let mut tx = timeout(ms(1000), begin).await.unwrap().unwrap();
    tx.execute("ROLLBACK TO s").await.unwrap();
    tx.raw(async |db| db.execute("SELECT pg_sleep(1.2)").await).await.unwrap();
    sleep(ms(1600)).await;
    tx.commit().await.unwrap();
    db.assert_settles_with(1).await;
}

async fn the_users_statement_timeout_is_the_servers_error(setup: Setup) {
    let db = Database::start_with(setup, 1, "ALTER ROLE {role} SET statement_timeout = '1s'").await;
    let work = async { db.begin().await?.execute(SLEEP).await };
    assert_eq!(sqlstate(with_deadline(TEST_TIMEOUT, work).await), "57014");
    db.assert_clean().await;
}

async fn a_custom_begin_keeps_its_mode_and_its_errors(setup: Setup) {
    let db = Database::start_with(setup, 1, NO_SOCKET_CHECK).await;
    let work = async {
        let begin = "BEGIN ISOLATION LEVEL SERIALIZABLE; -- {it's} $1";
        let mut tx = db.begin_with(begin).await.unwrap();
        let level = sqlx::query_scalar::<_, String>("SHOW transaction_isolation");
        assert_eq!(tx.raw(async |db| level.fetch_one(db).await).await.unwrap(), "serializable");
        tx.commit().await.unwrap();
        assert_eq!(sqlstate(db.begin_with("BEGIN; SELECT 1 / 0").await), "22012");
        let error = db.begin_with("SELECT").await.unwrap_err();
        assert!(matches!(error.as_sqlx(), Some(sqlx::Error::BeginFailed)));
    };
    with_deadline(TEST_TIMEOUT, work).await;
    db.assert_clean().await;
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn connect_with_opens_min_connections() {
    let options = env::var("DATABASE_URL").unwrap().parse().unwrap();
    let pool = Pool::connect_with(PgPoolOptions::new().min_connections(8), options).await.unwrap();
    assert!(pool.size() >= 8, "{}", pool.size());
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn hooks_run_on_the_callers_task() {
    tokio::task_local!(static TENANT: u32);
    static UNSET_COUNT: AtomicUsize = AtomicUsize::new(0);
    let count_unset = || UNSET_COUNT.fetch_add(TENANT.try_get().is_err().into(), Ordering::Relaxed);
    let db = Database::unconnected(DIRECT, 1, "").await;
    db.relay.set_round_trip(5);
    let options = PgPoolOptions::new()
        .max_connections(1)
        .after_connect(move |_, _| Box::pin(async move { Ok(_ = count_unset()) }))
        .before_acquire(move |_, _| Box::pin(async move { Ok((count_unset(), true).1) }));
    let pool = Pool::connect_lazy_with(options, db.url.parse().unwrap());
    let calls = (1..=100).map(|index| {
        TENANT.scope(
            index,
            with_deadline(ms((index * 10).into()), pool.execute("SELECT pg_sleep(0.02)")),
        )
    });
    assert!(join_all(calls).await.iter().any(Result::is_err));
    TENANT.scope(0, pool.execute("SELECT")).await.unwrap();
    assert_eq!(UNSET_COUNT.load(Ordering::Relaxed), 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn an_existing_pool_stops_statements_and_keeps_its_session_state() {
    let db = Database::unconnected(DIRECT, 1, "").await;
    let existing = PgPoolOptions::new().max_connections(1).after_connect(|connection, _| {
        Box::pin(async {
            connection.execute("SELECT pg_advisory_lock(pg_backend_pid())").await.map(drop)
        })
    });
    let pool = Pool::from(existing.connect(&db.url).await.unwrap());
    for _ in 0..20 {
        disconnect_at(db.wait_for_sleepers(1), pool.execute(SLEEP)).await.0.unwrap_err();
        db.wait_for_sleepers(0).await;
    }
    pool.execute("SELECT").await.unwrap();
    assert_eq!(
        db.sessions("pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory')").await,
        1
    );
    // The pool's connection, and the control connection.
    assert_eq!(db.relay.connections(), 2);
    // `#[sqlx::test]` drops its database next.
    pool.close().await;
    sleep(ms(1000)).await;
    assert_eq!(db.sessions("true").await, 0);
}

#[tokio::test]
#[ignore = "needs PostgreSQL: run interop-tests/postgres"]
async fn a_signal_that_aborts_an_unlock_leaves_no_lock() {
    const LOCKED_SLEEP: &str = "SELECT pg_advisory_lock(1, pg_backend_pid()); SELECT pg_sleep(30); \
        SELECT pg_advisory_unlock(1, pg_backend_pid())";
    for on_connect in ["SELECT", "SELECT pg_advisory_lock(pg_backend_pid())"] {
        let db = Database::unconnected(DIRECT, 1, "").await;
        let options =
            PgPoolOptions::new().max_connections(1).after_connect(move |connection, _| {
                Box::pin(async move { connection.execute(on_connect).await.map(drop) })
            });
        let pool = Pool::connect_with(options, db.url.parse().unwrap()).await.unwrap();
        disconnect_at(db.wait_for_sleepers(1), pool.execute(LOCKED_SLEEP)).await.0.unwrap_err();
        let has_lock =
            "pid IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory' AND classid = 1)";
        wait_until("the unlock", async || db.sessions(has_lock).await == 0).await;
    }
}

async fn cancelled_statements_keep_their_backend(setup: Setup) {
    // Behind a pooler, sqlx can stop a statement only by closing its connection.
    if (setup.route, setup.interface) == (Route::PgBouncer, Interface::Pool) {
        let db = Database::start_with(setup, 1, NO_SOCKET_CHECK).await;
        return assert_backend_is_kept(&db, "SELECT pg_sleep(0.2)").await;
    }
    assert_backend_is_kept(&Database::start(setup, 1).await, SLEEP).await;
}

async fn assert_backend_is_kept(db: &Database, sql: &'static str) {
    let pids = db.get_pids().await;
    for _ in 0..20 {
        db.expire(ms(50), sql).await;
        db.execute("SELECT").await.unwrap();
    }
    assert!(db.get_pids().await.contains(&pids[0]));
}

on_each_route! {
    [Pool]
    a_statement_with_no_deadline_outlives_its_socket,
    a_lock_wait_is_logged_once,
}

on_each_route! {
    [Pool, Guard]
    a_statement_that_is_dropped_without_a_cancellation_finishes,
    observe_mode_stops_only_at_the_handlers_own_limit,
    a_handler_gets_an_error_at_an_expiry_and_none_at_a_disconnect,
    cancelled_statements_keep_their_backend,
}

on_each_route! {
    [Pool, Closures]
    varied_budgets_add_no_statistics_entries,
    a_transaction_outlives_the_deadline_that_it_began_under,
    the_users_statement_timeout_is_the_servers_error,
    a_custom_begin_keeps_its_mode_and_its_errors,
}
