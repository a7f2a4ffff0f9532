//! Runs a closure on a connection, and cleans the connection up if the closure is cancelled.

use std::{
    fmt,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use tokio::time::{Instant, timeout};
use tokio_postgres::{
    CancelToken, Client, Config,
    tls::{MakeTlsConnect, TlsConnect},
};

use super::cancel::{CancelStream, send_cancel};
use crate::{
    Cancelled,
    integrations::postgres::{
        CallTimer, Load, MAX_GRACE, MIN_GRACE, PendingCancels, cancel_until, is_scope_cancelled,
        spawn_cleanup, wait_before_start,
    },
    lock::lock,
    request::{check_before_start, wait_in_scope},
    telemetry::postgres as event,
};

/// After this long a connection that is still busy returns to its pool, whose health check may
/// replace it. Otherwise a failover would take every slot until TCP gave up.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(30);
/// PgBouncer 1.18 crashes if the sender of a cancel request that it is forwarding disconnects.
const CANCEL_SOCKET_TIMEOUT: Duration = Duration::from_secs(300);
const TERMINATE_TIMEOUT: Duration = Duration::from_secs(1);

tokio::task_local! {
    static IS_COMMITTING: Arc<AtomicBool>;
}

type GetToken<C> = dyn Fn(&C) -> CancelToken + Send + Sync;
type Execute<C> = dyn for<'c> Fn(&'c mut C, &'static str) -> BoxFuture<'c, bool> + Send + Sync;
type SendCancel = dyn Fn(CancelToken, PendingCancels) -> BoxFuture<'static, ()> + Send + Sync;

/// Stops the statements of a cancelled scope, on connections of type `C`.
///
/// `C` is what a pool lends, such as `deadpool_postgres::Object`. It must give exclusive use of its
/// connection, because a cancel request stops whichever statement is running. Make one guard for
/// each pool. Clones are cheap.
pub struct Guard<C>(Arc<Shared<C>>);

struct Shared<C> {
    get_token: Box<GetToken<C>>,
    execute: Box<Execute<C>>,
    send_cancel: Box<SendCancel>,
    load: Arc<Load>,
    /// How long the last cancel request took.
    cancel_duration: Mutex<Duration>,
}

impl<C: Send + 'static> Guard<C> {
    /// Makes a guard for connections that were opened with `config` and `tls`.
    ///
    /// `get_client` is `|client| client` for any `C` that dereferences to a `Client`.
    pub fn new<T>(config: &Config, tls: T, get_client: fn(&C) -> &Client) -> Self
    where
        T: MakeTlsConnect<CancelStream, Stream: Send> + Clone + Send + Sync + 'static,
        T::TlsConnect: TlsConnect<CancelStream, Future: Send> + Send,
    {
        let get_token = move |connection: &C| get_client(connection).cancel_token();
        Self::with_driver(config, tls, get_token, move |connection, sql| {
            let client = get_client(connection);
            Box::pin(async move { client.batch_execute(sql).await.is_ok() })
        })
    }

    /// Like [`new`](Self::new), for a library that hides its `Client`, as diesel-async does.
    ///
    /// `execute` runs SQL with the simple query protocol, and returns whether it succeeded.
    pub fn with_driver<T>(
        config: &Config,
        tls: T,
        get_token: impl Fn(&C) -> CancelToken + Send + Sync + 'static,
        execute: impl for<'c> Fn(&'c mut C, &'static str) -> BoxFuture<'c, bool> + Send + Sync + 'static,
    ) -> Self
    where
        T: MakeTlsConnect<CancelStream, Stream: Send> + Clone + Send + Sync + 'static,
        T::TlsConnect: TlsConnect<CancelStream, Future: Send> + Send,
    {
        let server = Arc::new((config.clone(), tls));
        Self(Arc::new(Shared {
            get_token: Box::new(get_token),
            execute: Box::new(execute),
            send_cancel: Box::new(move |token, cancels| {
                let server = server.clone();
                Box::pin(async move { send_cancel(&server.0, &server.1, &token, &cancels).await })
            }),
            load: Arc::default(),
            cancel_duration: Mutex::default(),
        }))
    }

    /// Takes a connection with `get`, such as `|| pool.get()`, under the current deadline.
    ///
    /// While the pool is overloaded, a caller that has waited until it has little time left passes
    /// its connection to the next waiter, and calls `get` again.
    ///
    /// # Errors
    ///
    /// A cancellation which says that the work [never started](Cancelled::never_started).
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as `get`.
    pub async fn acquire<F: Future>(&self, get: impl Fn() -> F) -> Result<F::Output, Cancelled> {
        let _timer = CallTimer::new(&self.0.load);
        wait_before_start(async {
            loop {
                let requeue_at = self.0.load.get_requeue_time(|| Duration::ZERO);
                let connection = get().await;
                if requeue_at.is_none_or(|requeue_at| Instant::now() < requeue_at) {
                    return connection;
                }
            }
        })
        .await
    }

    /// Runs `work` on `connection` under the current deadline, and then drops the connection.
    ///
    /// If the scope is cancelled, a task keeps the connection until its statement has stopped and
    /// any transaction has been rolled back. Call [`protect_commit`] before a COMMIT.
    ///
    /// # Errors
    ///
    /// The scope's cancellation. A statement outside a transaction may have taken effect, as may a
    /// COMMIT, unless the error says that the work [never started](Cancelled::never_started).
    ///
    /// # Cancel safety
    ///
    /// Dropping it in a cancelled scope stops the statement. Any other drop lets the statement run
    /// on, as the driver does, and a task keeps the connection until the statement ends.
    pub async fn run<T>(
        &self,
        connection: C,
        work: impl AsyncFnOnce(&mut C) -> T,
    ) -> Result<T, Cancelled> {
        check_before_start().await?;
        let mut timer = CallTimer::new(&self.0.load);
        timer.start();
        let is_committing = Arc::new(AtomicBool::new(false));
        let mut lease = Lease {
            shared: &self.0,
            connection: None,
            is_committing: is_committing.clone(),
            is_cancelled: false,
            is_finished: false,
        };
        let work = work(lease.connection.insert(connection));
        let result = wait_in_scope(IS_COMMITTING.scope(is_committing, work)).await;
        (lease.is_cancelled, lease.is_finished) = (result.is_err(), result.is_ok());
        result
    }
}

/// Exempts the rest of the enclosing [`Guard::run`] from cancel requests. Call it just before COMMIT.
///
/// The driver does not reveal which statement is running. Without this call, a COMMIT that is slow
/// at the cancellation, in a deferred trigger or a wait for a standby, is cancelled like any other.
pub fn protect_commit() {
    _ = IS_COMMITTING.try_with(|is_committing| is_committing.store(true, Ordering::Relaxed));
}

struct Lease<'a, C: Send + 'static> {
    shared: &'a Arc<Shared<C>>,
    connection: Option<C>,
    is_committing: Arc<AtomicBool>,
    is_cancelled: bool,
    is_finished: bool,
}

impl<C: Send + 'static> Drop for Lease<'_, C> {
    fn drop(&mut self) {
        let Some(connection) = self.connection.take() else { return };
        // Work that has finished may have dropped a statement, as `try_join!` does.
        if self.is_cancelled || is_scope_cancelled() {
            let is_committing = self.is_committing.load(Ordering::Relaxed);
            spawn_cleanup(self.shared.clone().clean_up(connection, is_committing));
        } else if !self.is_finished {
            spawn_cleanup(self.shared.clone().hold_until_idle(connection));
        }
    }
}

impl<C> Shared<C> {
    async fn clean_up(self: Arc<Self>, mut connection: C, is_committing: bool) {
        let token = (self.get_token)(&connection);
        let idle = timeout(CLEANUP_TIMEOUT, self.roll_back(&mut connection));
        if is_committing {
            _ = idle.await;
            return;
        }
        let grace = MAX_GRACE.min(MIN_GRACE + *lock(&self.cancel_duration));
        let send_cancel = |cancels, _| self.send_timed_cancel(token.clone(), cancels);
        if let (_, false) = cancel_until(idle, grace, send_cancel).await {
            event::connection_closed();
            // No pool reuses a closed connection. The late request may cancel one of the attempts.
            for _ in 0..3 {
                let sql = "SET LOCAL ROLE NONE; SELECT pg_terminate_backend(pg_backend_pid())";
                _ = timeout(TERMINATE_TIMEOUT, (self.execute)(&mut connection, sql)).await;
            }
        }
    }

    /// Keeps an uncancelled statement safe from the next borrower's cancel request.
    async fn hold_until_idle(self: Arc<Self>, mut connection: C) {
        _ = timeout(CLEANUP_TIMEOUT, (self.execute)(&mut connection, "")).await;
    }

    async fn send_timed_cancel(&self, token: CancelToken, cancels: PendingCancels) {
        let started_at = Instant::now();
        // The task keeps the socket open after the cleanup has stopped waiting for it.
        _ = tokio::spawn(timeout(CANCEL_SOCKET_TIMEOUT, (self.send_cancel)(token, cancels))).await;
        *lock(&self.cancel_duration) = started_at.elapsed();
    }

    /// Ends when every earlier statement has, because the server runs them in order.
    async fn roll_back(&self, connection: &mut C) {
        // A lone ROLLBACK outside a transaction logs a warning. BEGIN fails in an aborted one.
        for sql in ["BEGIN; ROLLBACK", "ROLLBACK", "ROLLBACK"] {
            if (self.execute)(connection, sql).await {
                return;
            }
        }
    }
}

impl<C> Clone for Guard<C> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

impl<C> fmt::Debug for Guard<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Guard").finish_non_exhaustive()
    }
}
