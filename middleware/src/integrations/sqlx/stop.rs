//! Stops a cancelled statement: by a signal to its backend, or else by closing its connection.

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use sqlx::PgPool;
use tokio::time::{Instant, sleep, timeout};

use super::{backend::Backend, lease::Lease, state::PoolState};
use crate::integrations::postgres::{
    MAX_GRACE, MIN_GRACE, PendingCancels, cancel_until, spawn_cleanup,
};

/// A statement that has survived this many cancel requests has its backend terminated.
const MAX_CANCEL_ATTEMPTS: u32 = 3;
/// Opening the control connection costs a session, which a statement that is barely late is not worth.
const CONTROL_SESSION_DELAY: Duration = Duration::from_millis(200);
/// A control query that takes this much longer than a login is queued in the pooler.
const QUEUED_QUERY_DELAY: Duration = Duration::from_millis(150);
const MAX_POLL_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Copy, Debug)]
pub(super) enum StopMethod {
    /// `pg_cancel_backend`, from the control connection. The connection is kept.
    Signal(Backend),
    /// The backend checks its socket at this interval.
    Close(Duration),
    /// The statement keeps its slot until it ends, as with bare sqlx.
    Unavailable,
}

/// What it takes to stop the statement of one borrowed connection.
#[derive(Clone)]
pub(super) struct Stopper {
    pub(super) pool: PgPool,
    pub(super) state: Arc<PoolState>,
    pub(super) method: StopMethod,
    pub(super) acquired_at: Instant,
}

impl Stopper {
    /// Stops the statement unless `idle` ends first, and then releases the lease that it yields.
    ///
    /// `idle` owns the lease, so dropping it closes the connection. It gets at least `min_grace`.
    pub(super) fn spawn_stop(
        self,
        min_grace: Duration,
        idle: impl Future<Output = Option<Lease>> + Send + 'static,
    ) {
        let latency = &self.state.latency;
        let to_grace = |cost: Duration| (MIN_GRACE + cost).min(MAX_GRACE).max(min_grace);
        match self.method {
            StopMethod::Signal(backend) => {
                let is_open = self.state.control.is_open();
                let cost = if is_open { latency.get_round_trip() } else { CONTROL_SESSION_DELAY };
                let grace = to_grace(cost);
                spawn_cleanup(self.signal_after(grace, backend, idle));
            }
            StopMethod::Close(check_interval) if latency.can_afford_login() => {
                let grace = to_grace(latency.get_login_time());
                spawn_cleanup(self.close_after(grace, check_interval, idle));
            }
            _ => spawn_release(idle),
        }
    }

    async fn signal_after(
        self,
        grace: Duration,
        backend: Backend,
        idle: impl Future<Output = Option<Lease>>,
    ) {
        let send_signal = |cancels, attempt| {
            let is_cancel = attempt < MAX_CANCEL_ATTEMPTS;
            let function = if is_cancel { "pg_cancel_backend" } else { "pg_terminate_backend" };
            self.select(backend.build_signal_query(function), Some(cancels))
        };
        if let (Some(lease), true) = cancel_until(idle, grace, send_signal).await {
            lease.release();
        }
    }

    async fn close_after(
        self,
        grace: Duration,
        check_interval: Duration,
        idle: impl Future<Output = Option<Lease>>,
    ) {
        let permit = async {
            sleep(grace).await;
            self.state.close_permits.acquire().await.expect("it is never closed").forget();
        };
        if let Either::Left((lease, _)) = select(pin!(idle), pin!(permit)).await {
            return lease.map_or((), Lease::release);
        }
        tokio::spawn(self.return_permit_after_exit(Instant::now(), check_interval));
    }

    /// Returns the permit once no backend runs a statement that may have been this connection's.
    ///
    /// A pooler does not say which backend that was, so it is known only by when it started.
    async fn return_permit_after_exit(self, closed_at: Instant, check_interval: Duration) {
        // A backend in one of these waits checks its socket, so it belongs to an open connection.
        const AGES: &str = "\
            SELECT coalesce(extract(epoch FROM clock_timestamp() - query_start) * 1e6, -1)::int8 \
            FROM pg_stat_activity WHERE usename = session_user AND pid <> pg_backend_pid() \
            AND backend_type = 'client backend' AND state IN ('active', 'disabled') \
            AND coalesce(wait_event_type, '') NOT IN ('Lock', 'Timeout')";
        let mut delay = check_interval + MIN_GRACE;
        let mut reserve = None;
        while !self.pool.is_closed() {
            sleep(delay).await;
            delay = MAX_POLL_INTERVAL.min(delay * 2);
            let min_age = closed_at.elapsed().saturating_sub(self.state.latency.get_round_trip());
            let mut query = pin!(self.select(AGES.into(), None));
            let limit = QUEUED_QUERY_DELAY + self.state.latency.get_login_time();
            let ages = match timeout(limit, &mut query).await {
                Ok(ages) => ages,
                Err(_) => {
                    // Cancelled statements may hold all of the pooler's slots. Let one more close.
                    if let (None, Ok(permit)) = (&reserve, self.state.reserve_permit.try_acquire())
                    {
                        reserve = Some(permit);
                        self.state.close_permits.add_permits(1);
                    }
                    query.await
                }
            };
            let Some(ages) = ages else { continue };
            let own_ages = min_age..=self.acquired_at.elapsed();
            // The age is unknown, and negative, if `track_activities` is off.
            let is_foreign = |age| {
                u64::try_from(age).is_ok_and(|age| !own_ages.contains(&Duration::from_micros(age)))
            };
            if ages.into_iter().all(is_foreign) {
                return self.state.close_permits.add_permits(reserve.is_none().into());
            }
        }
    }

    async fn select(&self, query: String, cancels: Option<PendingCancels>) -> Option<Vec<i64>> {
        self.state.control.select(&self.pool, &self.state.latency, query, cancels).await
    }
}

/// Releases the lease that `idle` yields, however long that takes, as sqlx does.
pub(super) fn spawn_release(idle: impl Future<Output = Option<Lease>> + Send + 'static) {
    tokio::spawn(async { idle.await.map(Lease::release) });
}
