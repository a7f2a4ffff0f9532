//! The `tokio-postgres` feature's own cases. Most modules also run theirs on it.

use std::sync::Arc;

use diesel_async::{
    AsyncConnection, AsyncPgConnection, RunQueryDsl, SimpleAsyncConnection,
    pooled_connection::{AsyncDieselConnectionManager, deadpool},
};
use futures_util::future::try_join_all;
use sqlx::Executor;
use tokio::{
    net::TcpListener,
    sync::{Mutex, OwnedMutexGuard},
    time::{Instant, sleep},
};
use tokio_postgres::{Client, Config, NoTls};
use tower_deadline::{
    cancelled,
    tokio_postgres::{Guard, protect_commit},
    with_deadline,
};

use crate::{
    database::{Database, INSERT, SLEEP, SLOW_COMMIT, disconnect_at, ms},
    guarded::insert_with_protected_commit,
    setup::{Route, Setup},
};

/// The end of a cancel request's code.
const CANCEL_REQUEST: &str = "\x16\x2e";

async fn assert_stops_on_plain_client(db: &Database, config: &Config) {
    let (client, connection) = config.connect(NoTls).await.unwrap();
    tokio::spawn(connection);
    let client = Arc::new(Mutex::new(client));
    let guard = Guard::<OwnedMutexGuard<Client>>::new(config, NoTls, |client| client);
    let work = guard
        .run(client.clone().lock_owned().await, async |client| client.batch_execute(SLEEP).await);
    assert!(!disconnect_at(db.wait_for_sleepers(1), work).await.0.unwrap_err().never_started());
    let started_at = Instant::now();
    client.lock().await.batch_execute("SELECT").await.unwrap();
    assert!(started_at.elapsed() < ms(5000), "{:?}", started_at.elapsed());
}

async fn a_plain_client_is_reused(setup: Setup) {
    let db = Database::unconnected(setup, 1, "").await;
    assert_stops_on_plain_client(&db, &db.config).await;
}

async fn a_cancel_reaches_the_second_host_and_a_unix_socket(setup: Setup) {
    let db = Database::unconnected(setup, 1, "").await;
    let mut credentials = Config::new();
    credentials.user(&db.role).password(db.config.get_password().unwrap());
    credentials.dbname(db.config.get_dbname().unwrap());

    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut config = credentials.clone();
    config.host("127.0.0.1").port(listener.local_addr().unwrap().port());
    config.host("localhost").port(db.config.get_ports()[0]);
    tokio::spawn(async move { while listener.accept().await.is_ok() {} });
    assert_stops_on_plain_client(&db, &config).await;

    if setup.route == Route::Direct {
        let socket = "SELECT current_setting('unix_socket_directories'), inet_server_port()";
        let (directory, port): (String, i32) =
            sqlx::query_as(socket).fetch_one(&db.observer).await.unwrap();
        credentials.host_path(directory).port(port.try_into().unwrap());
        assert_stops_on_plain_client(&db, &credentials).await;
    }
}

async fn a_transaction_is_rolled_back(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let guarded = db.guarded.as_ref().unwrap();
    let work = guarded.guard.run(guarded.pool.get().await.unwrap(), async |client| {
        let tx = client.transaction().await?;
        tx.batch_execute(INSERT).await?;
        tx.batch_execute(SLEEP).await
    });
    disconnect_at(db.wait_for_sleepers(1), work).await.0.unwrap_err();
    db.assert_settles_with(0).await;
}

async fn pipelined_statements_that_the_closure_drops_are_stopped(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let guarded = db.guarded.as_ref().unwrap();
    let work = guarded.guard.run(guarded.pool.get().await.unwrap(), async |client| {
        tokio::select! {
            result = try_join_all([SLEEP; 3].map(|sql| client.batch_execute(sql))) => panic!("{result:?}"),
            _ = cancelled() => {}
        }
    });
    _ = disconnect_at(db.wait_for_sleepers(1), work).await;
    db.assert_clean().await;
}

async fn a_protected_commit_finishes(setup: Setup) {
    let db = Database::start_with(setup, 1, SLOW_COMMIT).await;
    let guarded = db.guarded.as_ref().unwrap();
    let work = guarded.guard.run(guarded.pool.get().await.unwrap(), insert_with_protected_commit);
    disconnect_at(db.wait_for_sleepers(1), work).await.0.unwrap_err();
    db.assert_settles_with(1).await;
}

async fn a_spent_budget_sends_nothing_on_a_connection(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let guarded = db.guarded.as_ref().unwrap();
    let work = guarded
        .guard
        .run(guarded.pool.get().await.unwrap(), async |client| client.batch_execute(INSERT).await);
    assert!(with_deadline(ms(0), work).await.unwrap_err().never_started());
    db.assert_settles_with(0).await;
}

async fn a_connection_whose_cancel_is_never_acknowledged_is_not_reused(setup: Setup) {
    let db = Database::start(setup, 1).await;
    let request = db.relay.hold(CANCEL_REQUEST);
    db.disconnect_during("SELECT pg_sleep(1)", db.wait_for_sleepers(1)).await;
    let request = request.await;
    let deliver = async {
        db.wait_for_sleepers(0).await;
        db.wait_for_sleepers(1).await;
        drop(request);
    };
    tokio::join!(db.execute("SELECT pg_sleep(1)"), deliver).0.unwrap();
}

async fn diesel_statements_are_stopped_and_its_commit_finishes(setup: Setup) {
    type Object = deadpool::Object<AsyncPgConnection>;
    let db = Database::unconnected(setup, 1, "").await;
    let pool = deadpool::Pool::builder(AsyncDieselConnectionManager::new(&db.url));
    let pool = pool.max_size(1).build().unwrap();
    let guard = Guard::<Object>::with_driver(
        &db.config,
        NoTls,
        |connection| connection.cancel_token(),
        |connection, sql| Box::pin(async move { connection.batch_execute(sql).await.is_ok() }),
    );
    // This PgBouncer keeps a prepared statement only within a transaction.
    let insert = async |last_sql: &'static str| {
        let connection = guard.acquire(|| pool.get()).await?.unwrap();
        let work = guard.run(connection, async |connection| {
            let transaction = connection.transaction(async |connection| {
                diesel::sql_query(INSERT).execute(connection).await?;
                diesel::sql_query(last_sql).execute(connection).await?;
                protect_commit();
                diesel::QueryResult::Ok(())
            });
            transaction.await
        });
        work.await
    };
    disconnect_at(db.wait_for_sleepers(1), insert(SLEEP)).await.0.unwrap_err();
    db.wait_for_sleepers(0).await;
    insert("SELECT").await.unwrap().unwrap();
    assert_eq!(db.marks().await, 1);

    db.observer.execute(SLOW_COMMIT).await.unwrap();
    disconnect_at(db.wait_for_sleepers(1), insert("SELECT")).await.0.unwrap_err();
    db.wait_for_sleepers(0).await;
    sleep(ms(500)).await;
    assert_eq!(db.marks().await, 2);
}

on_each_route! {
    [Guard]
    a_plain_client_is_reused,
    a_cancel_reaches_the_second_host_and_a_unix_socket,
    a_transaction_is_rolled_back,
    pipelined_statements_that_the_closure_drops_are_stopped,
    a_protected_commit_finishes,
    a_spent_budget_sends_nothing_on_a_connection,
    a_connection_whose_cancel_is_never_acknowledged_is_not_reused,
    diesel_statements_are_stopped_and_its_commit_finishes,
}
