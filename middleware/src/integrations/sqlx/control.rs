//! One extra connection for each pool, which acts on the pool's backends while they are busy.
//!
//! It is opened on demand and closed when idle. It runs none of the pool's hooks.

use std::{
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::select};
use sqlx::{
    AssertSqlSafe, Connection, Executor, PgConnection, PgPool, Row, pool::CloseEvent,
    postgres::PgConnectOptions,
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, sleep, timeout},
};

use super::latency::Latency;
use crate::{integrations::postgres::PendingCancels, lock::lock, telemetry::postgres as event};

const IDLE_TIMEOUT: Duration = Duration::from_secs(5);
/// Bounds the rate of logins that a server refuses.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// Each request is one column, and a query has at most 1,664.
const MAX_BATCH_SIZE: usize = 256;

#[derive(Default)]
pub(super) struct Control {
    requests: Mutex<Option<mpsc::UnboundedSender<Request>>>,
}

struct Request {
    query: String,
    /// Present if the query sends a signal.
    cancels: Option<PendingCancels>,
    reply: oneshot::Sender<Vec<i64>>,
}

impl Control {
    /// Whether a request would be served without another login.
    pub(super) fn is_open(&self) -> bool {
        lock(&self.requests).as_ref().is_some_and(|sender| !sender.is_closed())
    }

    /// Runs `query`, which selects one `int8` column. Returns `None` on any failure.
    pub(super) async fn select(
        &self,
        pool: &PgPool,
        latency: &Arc<Latency>,
        query: String,
        cancels: Option<PendingCancels>,
    ) -> Option<Vec<i64>> {
        let (reply, rows) = oneshot::channel();
        self.get_sender(pool, latency).send(Request { query, cancels, reply }).ok()?;
        rows.await.ok()
    }

    fn get_sender(&self, pool: &PgPool, latency: &Arc<Latency>) -> mpsc::UnboundedSender<Request> {
        let mut current = lock(&self.requests);
        if let Some(sender) = current.as_ref().filter(|sender| !sender.is_closed()) {
            return sender.clone();
        }
        let (sender, mut requests) = mpsc::unbounded_channel();
        let (latency, options) = (latency.clone(), pool.connect_options());
        let (pool_closed, limit) = (pool.close_event(), pool.options().get_acquire_timeout());
        tokio::spawn(async move {
            if let Err(error) =
                serve(&options, &latency, limit, pool_closed, &mut requests).boxed().await
            {
                event::cancel_failed(&error);
                sleep(RETRY_DELAY).await;
            }
        });
        current.insert(sender).clone()
    }
}

/// Serves requests until none has come for [`IDLE_TIMEOUT`], or none waits and the pool is closed.
async fn serve(
    options: &PgConnectOptions,
    latency: &Latency,
    limit: Duration,
    mut pool_closed: CloseEvent,
    requests: &mut mpsc::UnboundedReceiver<Request>,
) -> sqlx::Result<()> {
    let started_at = Instant::now();
    let mut connection = limit_io(limit, PgConnection::connect_with(options)).await?;
    latency.record_login(started_at.elapsed());
    loop {
        let mut batch = Vec::new();
        let receive = timeout(IDLE_TIMEOUT, requests.recv_many(&mut batch, MAX_BATCH_SIZE));
        select(pin!(receive), &mut pool_closed).await;
        if batch.is_empty() {
            return limit_io(limit, connection.close()).await;
        }
        batch.retain(|request| request.cancels.as_ref().is_none_or(PendingCancels::try_add));
        if !batch.is_empty() {
            limit_io(limit, send_batch(&mut connection, batch)).await?;
        }
    }
}

async fn send_batch(connection: &mut PgConnection, batch: Vec<Request>) -> sqlx::Result<()> {
    let columns: Vec<_> = batch.iter().map(|request| format!("ARRAY({})", request.query)).collect();
    // A login's default role may neither see nor signal the login's own backends.
    let sql = format!("SET LOCAL ROLE NONE; SELECT {}", columns.join(", "));
    let row = connection.fetch_one(AssertSqlSafe(sql)).await;
    // After any other error the query may yet run.
    if let Ok(_) | Err(sqlx::Error::Database(_)) = row {
        batch.iter().flat_map(|request| &request.cancels).for_each(PendingCancels::acknowledge);
    }
    let row = row?;
    for (index, request) in batch.into_iter().enumerate() {
        _ = request.reply.send(row.try_get(index)?);
    }
    Ok(())
}

async fn limit_io<T>(
    limit: Duration,
    io: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    timeout(limit, io).await.map_err(std::io::Error::from)?
}
