//! A role, a schema and a pool for each test, and a view of what the server is doing for them.

use std::{
    env, process,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use futures_util::future::try_join_all;
use sqlx::{
    AssertSqlSafe, Executor, PgPool, Row, SqlSafeStr, SqlStr,
    postgres::{PgConnectOptions, PgPoolOptions, PgSslMode},
};
use tokio::time::{sleep, timeout};
use tokio_postgres::SimpleQueryMessage;
use tower_deadline::{CancelScope, Cancelled, Cause, postgres, with_deadline};
pub use tower_deadline_interop::ms;

use crate::{
    guarded::GuardedPool,
    relay::Relay,
    setup::{Interface, Route, Setup, Tx},
};

/// Longer than any stall of a busy machine, and shorter than [`SLEEP`].
pub const TEST_TIMEOUT: Duration = Duration::from_secs(20);
pub const SLEEP: &str = "SELECT pg_sleep(30)";
pub const INSERT: &str = "INSERT INTO marks VALUES (1)";
/// Undoes the setting that each test's role has behind PgBouncer.
pub const NO_SOCKET_CHECK: &str = "ALTER ROLE {role} RESET client_connection_check_interval";
/// Makes a COMMIT sleep for a second after an [`INSERT`].
pub const SLOW_COMMIT: &str = "
    CREATE FUNCTION nap() RETURNS trigger LANGUAGE plpgsql
        AS 'BEGIN PERFORM pg_sleep(1); RETURN NULL; END';
    CREATE CONSTRAINT TRIGGER nap AFTER INSERT ON marks INITIALLY DEFERRED
        FOR EACH ROW EXECUTE FUNCTION nap()";
/// A condition for [`Database::sessions`]: it holds a writer's lock on a table.
pub const HAS_WRITTEN: &str = "pid IN (SELECT pid FROM pg_locks WHERE mode = 'RowExclusiveLock')";

pub struct Database {
    /// The pool under test, which goes through `relay`. It is the one inside `ours`, if any.
    pub pool: PgPool,
    pub ours: Option<postgres::Pool>,
    pub guarded: Option<GuardedPool>,
    /// The role's login through `relay`, as a URL and for tokio-postgres.
    pub url: String,
    pub config: tokio_postgres::Config,
    interface: Interface,
    pub relay: Arc<Relay>,
    /// Goes straight to the server, as its superuser.
    pub observer: PgPool,
    pub role: String,
}

impl Database {
    pub async fn start(setup: Setup, size: u32) -> Self {
        Self::start_with(setup, size, "").await
    }

    /// Runs `sql` before the first connection. In it, `{role}` stands for the test's role.
    pub async fn start_with(setup: Setup, size: u32, sql: &str) -> Self {
        let database = Self::unconnected(setup, size, sql).await;
        database.assert_clean().await;
        database
    }

    pub async fn unconnected(setup: Setup, size: u32, sql: &str) -> Self {
        static TESTS: AtomicUsize = AtomicUsize::new(0);
        let role = format!("test_{}_{}", process::id(), TESTS.fetch_add(1, Ordering::Relaxed));
        let variable = |name| env::var(name).expect("interop-tests/postgres sets it");
        let direct: PgConnectOptions = variable("DATABASE_URL").parse().unwrap();
        let observer = PgPool::connect_lazy_with(direct.clone().options([("search_path", &role)]));

        let password = fastrand::u128(..).to_string();
        let mut prepare = format!(
            "CREATE ROLE {role} LOGIN PASSWORD '{password}'; CREATE SCHEMA AUTHORIZATION {role};
             ALTER DEFAULT PRIVILEGES IN SCHEMA {role} GRANT ALL ON TABLES TO {role};
             CREATE TABLE marks (id int);"
        );
        let mut options = direct.clone().username(&role).password(&password);
        if setup.route == Route::PgBouncer {
            // This PgBouncer cannot keep named statements. It has as many slots as the pool.
            options = options.statement_cache_capacity(0).database(&format!("slots_{size}"));
            options = options.port(variable("PGBOUNCER_PORT").parse().unwrap());
            if setup.interface == Interface::Pool {
                prepare += "ALTER ROLE {role} SET client_connection_check_interval = 200;";
            }
        }
        observer.execute(AssertSqlSafe((prepare + sql).replace("{role}", &role))).await.unwrap();

        let (relay, port) = Relay::start((options.get_host().into(), options.get_port())).await;
        let tls = if setup.has_tls { PgSslMode::Require } else { PgSslMode::Disable };
        let options = options.port(port).ssl_mode(tls);
        let database = options.get_database().unwrap().to_owned();
        let sized = PgPoolOptions::new().max_connections(size).acquire_timeout(TEST_TIMEOUT);
        let (pool, ours) = match setup.interface {
            Interface::Closures | Interface::Guard => (sized.connect_lazy_with(options), None),
            Interface::Pool => {
                let ours = postgres::Pool::connect_lazy_with(sized, options);
                (PgPool::clone(&ours), Some(ours))
            }
        };
        let url = format!("postgres://{role}:{password}@127.0.0.1:{port}/{database}");
        let config = url.parse().unwrap();
        let guarded = (setup.interface == Interface::Guard)
            .then(|| GuardedPool::new(&config, size, setup.has_tls));
        Self { pool, ours, guarded, url, config, interface: setup.interface, relay, observer, role }
    }

    /// Runs one statement in the simplest way that the interface has.
    pub async fn execute(&self, sql: impl SqlSafeStr) -> Result<(), postgres::Error> {
        let sql = sql.into_sql_str();
        if let Some(guarded) = &self.guarded {
            return guarded.execute(sql.as_str()).await;
        }
        match &self.ours {
            Some(pool) => pool.execute(sql).await?,
            None => postgres::run(&self.pool, async |db| db.execute(sql).await).await?,
        };
        Ok(())
    }

    /// Does what [`execute`](Self::execute) does with the bare driver. Returns whether it succeeded.
    pub async fn execute_bare(&self, sql: SqlStr) -> bool {
        if let Some(guarded) = &self.guarded {
            let Ok(client) = guarded.pool.get().await else { return false };
            return client.batch_execute(sql.as_str()).await.is_ok();
        }
        if self.interface == Interface::Pool {
            return self.pool.execute(sql).await.is_ok();
        }
        let Ok(mut tx) = self.pool.begin().await else { return false };
        tx.execute(sql).await.is_ok() && tx.commit().await.is_ok()
    }

    pub async fn get_pids(&self) -> Vec<i32> {
        let pids = sqlx::query_scalar("SELECT pid FROM pg_stat_activity WHERE usename = $1");
        pids.bind(&self.role).fetch_all(&self.observer).await.unwrap()
    }

    pub async fn terminate_sessions(&self) {
        let terminate = "SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE usename = $1";
        sqlx::query(terminate).bind(&self.role).execute(&self.observer).await.unwrap();
    }

    pub async fn begin(&self) -> Result<Tx, postgres::Error> {
        self.begin_with("BEGIN").await
    }

    pub async fn begin_with(&self, sql: &'static str) -> Result<Tx, postgres::Error> {
        Ok(match &self.ours {
            Some(pool) => Tx::Pool(pool.begin_with(sql).await?),
            None => Tx::Closures(postgres::begin_with(&self.pool, sql).await?),
        })
    }

    pub async fn with_one_mark(&self) -> Tx {
        let mut tx = self.begin().await.unwrap();
        tx.execute(INSERT).await.unwrap();
        tx
    }

    /// Asserts that `sql` ends as an expiry of `budget`.
    pub async fn expire(&self, budget: Duration, sql: &'static str) -> Cancelled {
        let cancelled = cancellation(with_deadline(budget, self.execute(sql)).await);
        assert_eq!(cancelled.cause(), Cause::DEADLINE);
        cancelled
    }

    /// Runs `sql` until `moment`, when its caller disconnects.
    pub async fn disconnect_during<T>(
        &self,
        sql: &'static str,
        moment: impl Future<Output = T>,
    ) -> T {
        let (result, output) = disconnect_at(moment, self.execute(sql)).await;
        assert_eq!(cancellation(result).cause(), Cause::CALLER_GONE);
        output
    }

    pub async fn marks(&self) -> i64 {
        sqlx::query_scalar("SELECT count(*) FROM marks").fetch_one(&self.observer).await.unwrap()
    }

    /// How many of this test's sessions in `pg_stat_activity` meet `condition`.
    pub async fn sessions(&self, condition: &'static str) -> i64 {
        let count =
            format!("SELECT count(*) FROM pg_stat_activity WHERE usename = $1 AND ({condition})");
        let count = sqlx::query_scalar(AssertSqlSafe(count)).bind(&self.role);
        count.fetch_one(&self.observer).await.unwrap()
    }

    pub async fn wait_for_sleepers(&self, count: i64) {
        wait_until("sleepers", async || self.sessions("wait_event = 'PgSleep'").await == count)
            .await;
    }

    /// Asserts that every slot can be taken, that each borrower gets its own row and finds nothing
    /// left behind, and that the server is doing nothing else.
    pub async fn assert_clean(&self) {
        let size = self.pool.options().get_max_connections();
        let number = fastrand::i32(0..);
        let sql = format!("SELECT {number}, {LEFT_BEHIND}");
        if let Some(guarded) = &self.guarded {
            let clients =
                timeout(TEST_TIMEOUT, try_join_all((0..size).map(|_| guarded.pool.get())));
            for client in clients.await.unwrap().unwrap() {
                let messages = client.simple_query(&sql).await.unwrap();
                let SimpleQueryMessage::Row(row) = &messages[1] else { panic!("{messages:?}") };
                assert_eq!((row.get(0), row.get(1)), (Some(&*number.to_string()), None));
            }
        } else {
            // This identifies each connection's backend, which takes two round trips once.
            let ours = postgres::Pool::from(self.pool.clone());
            drop(try_join_all((0..size).map(|_| ours.acquire())).await.unwrap());
            for mut db in try_join_all((0..size).map(|_| self.pool.acquire())).await.unwrap() {
                assert!(!sqlx::Connection::is_in_transaction(&*db));
                let row = db.fetch_one(AssertSqlSafe(&*sql)).await.unwrap();
                assert_eq!((row.get(0), row.get(1)), (number, None::<String>));
            }
            wait_until("an idle pool", async || self.pool.num_idle() == size as usize).await;
        }
        let is_busy =
            "state <> 'idle' OR pid IN (SELECT pid FROM pg_locks WHERE objid IS NOT NULL)";
        wait_until("idle sessions", async || self.sessions(is_busy).await == 0).await;
        // One more is the control connection.
        let max_count = i64::from(size) + 1;
        wait_until("only the pool's sessions", async || self.sessions("true").await <= max_count)
            .await;
    }

    pub async fn assert_settles_with(&self, marks: i64) {
        self.assert_clean().await;
        assert_eq!(self.marks().await, marks);
    }
}

/// The name of anything that an earlier borrower left in the session, or NULL.
///
/// The settings that it passes over are the server's own, and those that PgBouncer sets.
const LEFT_BEHIND: &str = "(
    SELECT name FROM pg_settings WHERE source = 'session' AND name NOT LIKE 'transaction%'
        AND name NOT IN ('application_name', 'client_encoding', 'DateStyle', 'TimeZone')
    UNION SELECT 'a lock' FROM pg_locks WHERE locktype = 'advisory' AND pid = pg_backend_pid()
    UNION SELECT 'a transaction' WHERE now() <> statement_timestamp()
    LIMIT 1
)";

pub async fn wait_until(what: &str, holds: impl AsyncFn() -> bool) {
    let poll = async {
        while !holds().await {
            sleep(ms(2)).await;
        }
    };
    timeout(TEST_TIMEOUT, poll).await.unwrap_or_else(|_| panic!("timed out waiting for {what}"));
}

/// Cancels `work` at `moment`, and returns what each of them gave.
pub async fn disconnect_at<T, U>(
    moment: impl Future<Output = U>,
    work: impl Future<Output = T>,
) -> (T, U) {
    let scope = CancelScope::new();
    let disconnect = async {
        let output = moment.await;
        scope.cancel(Cause::CALLER_GONE);
        output
    };
    let mut result = None;
    let work = scope.run(async { result = Some(work.await) });
    let (_, output) = tokio::join!(work, disconnect);
    (result.expect("the work heeds its cancellation"), output)
}

#[track_caller]
pub fn cancellation<T: std::fmt::Debug>(result: Result<T, postgres::Error>) -> Cancelled {
    match result {
        Err(postgres::Error::Cancelled(cancelled)) => cancelled,
        other => panic!("expected a cancellation, got {other:?}"),
    }
}

#[track_caller]
pub fn sqlstate<T: std::fmt::Debug>(result: Result<T, postgres::Error>) -> String {
    match result {
        Err(postgres::Error::Sqlx(sqlx::Error::Database(error))) => error.code().unwrap().into(),
        other => panic!("expected the server's error, got {other:?}"),
    }
}
