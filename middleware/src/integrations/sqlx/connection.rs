//! A pooled connection that knows how its work ended, and cleans up accordingly.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    time::Duration,
};

use async_stream::try_stream;
use futures_util::{Stream, TryStreamExt, future::BoxFuture};
use sqlx::{
    Connection as _, Either, Execute, Executor, PgConnection, PgPool, Postgres, SqlSafeStr, SqlStr,
    postgres::{PgQueryResult, PgRow},
};
use tokio::runtime::Handle;

use super::{
    Error,
    error::from_cancelled,
    lease::{Lease, execute_in_step},
    server::{LOCAL_CHECK_INTERVAL, add_local_check},
    state::PoolState,
    stop::{StopMethod, Stopper, spawn_release},
    wait::{before_start, finish_on_drop, finish_or},
};
use crate::{
    Deadline,
    integrations::postgres::{CallTimer, check_scope, is_scope_cancelled, is_scope_enforced},
    request::{check_before_start, wait_in_scope},
    shield,
};

/// How long a transaction that is dropped in a live scope gets before its statement is stopped.
const ROLLBACK_GRACE: Duration = Duration::from_millis(500);

/// A connection of a [`Pool`](super::Pool): an `Executor` whose statements end with the scope.
///
/// It dereferences to a `PgConnection`, for COPY and for functions that take one. Statements on
/// that do not return a cancellation themselves, and end when the race around them drops them.
///
/// Either way, a cancelled statement is stopped on the server once this is dropped.
pub struct Connection {
    /// `None` only while a method that consumes `self` runs.
    lease: Option<Lease>,
    stopper: Stopper,
    _timer: CallTimer,
    can_set_check: bool,
    is_transaction: bool,
    is_single_statement: bool,
    /// Whether any statement may have been sent.
    is_used: bool,
    /// Whether the last wait for the server ended with a cancellation.
    is_cancelled: bool,
    /// How many statements have started and not succeeded.
    unfinished: usize,
    /// Whether the `PgConnection` was lent out. Anything may have been done with it.
    is_exposed: bool,
}

const LEASED: &str = "a connection has its lease until it is consumed";

impl Connection {
    pub(super) async fn take_from(pool: &PgPool) -> sqlx::Result<Self> {
        let state = PoolState::of_pool(pool);
        let mut timer = CallTimer::new(&state.load);
        let (connection, server, backend) = state.acquire(pool).await?;
        let method = match (backend, server.check_interval) {
            (Some(backend), _) => StopMethod::Signal(backend),
            (None, Some(interval)) => StopMethod::Close(interval),
            (None, None) => StopMethod::Unavailable,
        };
        Ok(Self {
            lease: Some(Lease::new(connection)),
            stopper: Stopper { pool: pool.clone(), state, method, acquired_at: timer.start() },
            _timer: timer,
            can_set_check: server.can_set_check,
            is_transaction: false,
            is_single_statement: false,
            is_used: false,
            is_cancelled: false,
            unfinished: 0,
            is_exposed: false,
        })
    }

    /// Takes a connection for a statement on the pool itself, which expects to leave no state.
    pub(super) async fn take_for_statement(pool: &PgPool) -> sqlx::Result<Self> {
        let mut connection = before_start(Self::take_from(pool)).await?;
        connection.is_single_statement = true;
        Ok(connection)
    }

    /// Closes the connection, in place of returning it to the pool.
    ///
    /// # Errors
    ///
    /// sqlx's, if the server could not be told.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe: the connection is closed all the same.
    pub async fn close(mut self) -> sqlx::Result<()> {
        self.lease.take().expect(LEASED).into_pooled().close().await
    }

    /// Takes the connection out of the pool, which may open another. It then knows no deadline.
    #[must_use]
    pub fn detach(mut self) -> PgConnection {
        self.lease.take().expect(LEASED).into_pooled().detach()
    }

    fn raw(lease: &mut Option<Lease>) -> &mut PgConnection {
        lease.as_mut().expect(LEASED).get_mut()
    }

    /// Runs one statement under the current scope.
    pub(super) async fn call<'e, T>(
        &'e mut self,
        statement: impl FnOnce(&'e mut PgConnection) -> BoxFuture<'e, sqlx::Result<T>>,
    ) -> sqlx::Result<T> {
        self.start().await?;
        let result = wait_in_scope(statement(Self::raw(&mut self.lease))).await;
        self.is_cancelled = result.is_err();
        let result = result.map_err(from_cancelled)?;
        self.unfinished -= usize::from(result.is_ok());
        result
    }

    /// Notes that the user gets the `PgConnection` itself.
    pub(super) fn exposed(&mut self) -> &mut Self {
        (self.is_used, self.is_exposed) = (true, true);
        self
    }

    /// Runs one statement, and waits for each of its rows under the scope that is then current.
    pub(super) fn stream<'e, 'q: 'e>(
        &'e mut self,
        query: impl Execute<'q, Postgres> + 'q,
    ) -> impl Stream<Item = sqlx::Result<Either<PgQueryResult, PgRow>>> + 'e {
        try_stream! {
            self.start().await?;
            let mut steps = Self::raw(&mut self.lease).fetch_many(query);
            let mut is_after_row = false;
            loop {
                // Rows that are always ready would hide the cancellation.
                let checked = if is_after_row { check_scope().await } else { Ok(()) };
                let step = match checked {
                    Ok(()) => wait_in_scope(steps.try_next()).await,
                    Err(cancelled) => Err(cancelled),
                };
                self.is_cancelled = step.is_err();
                let Some(step) = step.map_err(from_cancelled)?? else { break };
                is_after_row = step.is_right();
                yield step;
            }
            self.unfinished -= 1;
        }
    }

    /// Runs a closure of the user's under the current scope.
    pub(super) async fn lend<T>(
        &mut self,
        work: impl AsyncFnOnce(&mut PgConnection) -> T,
    ) -> Result<T, Error> {
        self.start().await?;
        let output = wait_in_scope(work(&mut **self)).await;
        self.is_cancelled = output.is_err();
        // A cancelled savepoint ends the transaction too, but sqlx has not sent that ROLLBACK yet.
        if output.is_ok() || !self.should_flush() {
            self.check_in_transaction()?;
        }
        Ok(output?)
    }

    /// Counts a statement as unfinished, unless it must not be sent.
    async fn start(&mut self) -> Result<(), Error> {
        self.check_in_transaction()?;
        check_scope().await?;
        self.is_used = true;
        self.unfinished += 1;
        Ok(())
    }

    /// When sqlx fails to make a savepoint, it rolls everything back, and then autocommits.
    fn check_in_transaction(&self) -> Result<(), Error> {
        if self.is_transaction && !self.is_in_transaction() {
            let ended = "the transaction ended early, so any later statement was autocommitted";
            return Err(Error::CommitUnknown(sqlx::Error::Protocol(ended.into())));
        }
        Ok(())
    }

    pub(super) async fn into_transaction(mut self, mut statement: SqlStr) -> sqlx::Result<Self> {
        check_before_start().await.map_err(from_cancelled)?;
        if self.can_set_check && is_scope_enforced() {
            statement = add_local_check(statement.as_str()).into_sql_str();
            self.stopper.method = StopMethod::Close(LOCAL_CHECK_INTERVAL);
        }
        let begin = Box::pin(self.lease.take().expect(LEASED).begin(statement));
        let (lease, begun) =
            finish_or(begin, |begin| Self::abandon(&self.stopper, async { Some(begin.await.0) }))
                .await;
        (self.lease, self.is_transaction) = (Some(lease), begun.is_ok());
        begun.map(|()| self)
    }

    pub(super) async fn commit_transaction(mut self, limit: Deadline) -> Result<(), Error> {
        self.check_in_transaction()?;
        check_scope().await?;
        if self.is_in_doubt() {
            // A stream that was left unread is still running. It must not wait inside the shield.
            let flushed = wait_in_scope(Self::raw(&mut self.lease).flush()).await;
            self.is_cancelled = flushed.is_err();
            flushed??;
            check_scope().await?;
        }
        let (is_in_doubt, lease) = (self.is_in_doubt(), self.lease.take().expect(LEASED));
        // Past `limit` the COMMIT keeps its slot, because its backend may never notice a close.
        let commit = finish_on_drop(send_commit(lease, is_in_doubt));
        match shield(limit, commit).label("commit").await {
            Ok(answer) => answer.map_err(Error::of_commit),
            Err(gave_up) => Err(Error::CommitUnknown(from_cancelled(gave_up))),
        }
    }

    pub(super) async fn roll_back_transaction(mut self) -> Result<(), Error> {
        check_scope().await?;
        if self.is_cancelled {
            // The drop stops the statement, which a ROLLBACK would wait for.
            return Ok(());
        }
        let reset = Box::pin(self.lease.take().expect(LEASED).reset(None));
        let reset =
            finish_or(reset, |reset| Self::abandon(&self.stopper, async { reset.await.ok() }));
        wait_in_scope(reset).await??.release();
        Ok(())
    }

    /// Takes over a BEGIN or a ROLLBACK whose caller has stopped waiting.
    fn abandon(stopper: &Stopper, idle: impl Future<Output = Option<Lease>> + Send + 'static) {
        if is_scope_cancelled() {
            stopper.clone().spawn_stop(ROLLBACK_GRACE, idle);
        } else {
            spawn_release(idle);
        }
    }

    /// Whether a statement may still be running, or may have aborted the transaction.
    fn is_in_doubt(&self) -> bool {
        self.is_exposed || self.unfinished > 0
    }
}

async fn send_commit(mut lease: Lease, is_in_doubt: bool) -> sqlx::Result<()> {
    if !is_in_doubt {
        return lease.commit().await;
    }
    // The SELECT fails in an aborted transaction, where a bare COMMIT would roll back and report
    // success. AND CHAIN leaves an empty transaction for sqlx to end, as it counts one as open.
    let committed = execute_in_step(lease.get_mut(), "", "; COMMIT AND CHAIN").await;
    match committed {
        Ok(()) => drop(tokio::spawn(lease.commit())),
        Err(_) => spawn_release(async { lease.reset(None).await.ok() }),
    }
    committed
}

impl Drop for Connection {
    fn drop(&mut self) {
        let (Some(mut lease), Ok(_)) = (self.lease.take(), Handle::try_current()) else { return };
        let is_cancelled = self.is_cancelled || self.is_used && is_scope_cancelled();
        // The borrower may have begun a transaction in SQL, or have taken a lock.
        let needs_reset = self.is_exposed || is_cancelled && !self.is_single_statement;
        if !needs_reset && !self.is_in_doubt() {
            return lease.release();
        }
        let unlock = match self.stopper.method {
            StopMethod::Signal(backend) if is_cancelled => Some(backend.build_unlock_condition()),
            _ => None,
        };
        let idle = async move {
            // A signal that aborts a statement skips the COMMIT or the unlock that follows in it.
            let needs_reset = needs_reset || lease.drain().await.ok()? && is_cancelled;
            if needs_reset { lease.reset(unlock).await.ok() } else { Some(lease) }
        };
        if is_cancelled {
            self.stopper.clone().spawn_stop(Duration::ZERO, idle);
        } else if self.is_transaction && is_scope_enforced() {
            // Its effects are rolled back, so nothing is lost by stopping it.
            self.stopper.clone().spawn_stop(ROLLBACK_GRACE, idle);
        } else {
            spawn_release(idle);
        }
    }
}

impl Deref for Connection {
    type Target = PgConnection;

    fn deref(&self) -> &PgConnection {
        self.lease.as_ref().expect(LEASED).get()
    }
}

impl DerefMut for Connection {
    fn deref_mut(&mut self) -> &mut PgConnection {
        Self::raw(&mut self.exposed().lease)
    }
}

/// For `PgAdvisoryLock::acquire`.
impl AsMut<PgConnection> for Connection {
    fn as_mut(&mut self) -> &mut PgConnection {
        self
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Connection")
            .field("stop_method", &self.stopper.method)
            .finish_non_exhaustive()
    }
}
