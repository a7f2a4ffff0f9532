//! What is known of each pool, and how a connection is taken from one.

use std::sync::{Arc, Mutex, OnceLock, Weak};

use sqlx::{Connection as _, PgPool, Postgres, pool::PoolConnection, postgres::PgConnectOptions};
use tokio::{sync::Semaphore, time::Instant};

use super::{
    backend::{Backend, Backends},
    control::Control,
    latency::Latency,
    queue,
    server::Server,
    wait::finish_on_drop,
};
use crate::{integrations::postgres::Load, lock::lock, telemetry::postgres as event};

/// A `PgPool` has no room for state. Its connect options identify it, and are freed with it.
static STATES: Mutex<Vec<(Weak<PgConnectOptions>, Arc<PoolState>)>> = Mutex::new(Vec::new());

pub(super) struct PoolState {
    pub(super) control: Control,
    pub(super) load: Arc<Load>,
    pub(super) latency: Arc<Latency>,
    /// One permit for each closed connection whose backend may still exist.
    pub(super) close_permits: Semaphore,
    /// Stands for one more closed connection while the control connection has no backend.
    pub(super) reserve_permit: Semaphore,
    server: OnceLock<Server>,
    backends: Backends,
}

impl PoolState {
    pub(super) fn of_pool(pool: &PgPool) -> Arc<Self> {
        let options = Arc::downgrade(&pool.connect_options());
        let mut states = lock(&STATES);
        if let Some((_, state)) = states.iter().find(|(key, _)| key.ptr_eq(&options)) {
            return state.clone();
        }
        // With the control connection, this makes twice the pool's size.
        let close_limit = pool.options().get_max_connections().saturating_sub(1).max(1);
        let state = Arc::new(Self {
            control: Control::default(),
            load: Arc::default(),
            latency: Arc::default(),
            close_permits: Semaphore::new(close_limit as usize),
            reserve_permit: Semaphore::new(1),
            server: OnceLock::new(),
            backends: Backends::default(),
        });
        states.retain(|(key, _)| key.strong_count() > 0);
        states.push((options, state.clone()));
        state
    }

    /// Keeps the state, and so the bound on sessions, if only the credentials change.
    pub(super) fn set_connect_options(pool: &PgPool, options: PgConnectOptions) {
        let (state, previous) = (Self::of_pool(pool), pool.connect_options());
        let is_same_server = (previous.get_host(), previous.get_port(), previous.get_socket())
            == (options.get_host(), options.get_port(), options.get_socket());
        let mut states = lock(&STATES);
        pool.set_connect_options(options);
        if is_same_server {
            states.retain(|(key, _)| key.strong_count() > 0);
            states.insert(0, (Arc::downgrade(&pool.connect_options()), state));
        }
    }

    /// Takes a connection on the caller's task, where the pool's hooks expect to run.
    pub(super) async fn acquire(
        self: &Arc<Self>,
        pool: &PgPool,
    ) -> sqlx::Result<(PoolConnection<Postgres>, Server, Option<Backend>)> {
        let started_at = Instant::now();
        self.latency.record_current_budget();
        // A slot that has lost its connection stays empty until a caller has the time to log in.
        let get_requeue_time = || self.load.get_requeue_time(|| self.latency.get_login_time());
        let mut connection = queue::acquire(pool, get_requeue_time).await?;
        if pool.options().get_test_before_acquire() {
            self.latency.record_round_trip(started_at.elapsed());
        }
        let server = match self.server.get() {
            Some(server) => *server,
            None => {
                // Otherwise callers with short budgets would each start it, and none finish it.
                let probed = finish_on_drop(self.clone().probe(connection)).await?;
                connection = probed.0;
                probed.1
            }
        };
        let capacity = 2 * pool.options().get_max_connections() as usize;
        let backend = match server.can_signal {
            true => self.backends.identify(&mut connection, capacity).await?,
            false => None,
        };
        Ok((connection, server, backend))
    }

    async fn probe(
        self: Arc<Self>,
        mut connection: PoolConnection<Postgres>,
    ) -> sqlx::Result<(PoolConnection<Postgres>, Server)> {
        let server = Server::probe(&mut connection).await?;
        let started_at = Instant::now();
        connection.ping().await?;
        self.latency.record_round_trip(started_at.elapsed());
        if self.server.set(server).is_ok() && !server.can_signal && server.check_interval.is_none()
        {
            event::socket_not_watched();
        }
        Ok((connection, server))
    }
}
