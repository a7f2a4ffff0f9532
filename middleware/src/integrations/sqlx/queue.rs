//! The wait in sqlx's queue. A waiter that leaves it before it has a slot costs the pool nothing.

use std::{
    future::poll_fn,
    pin::pin,
    sync::atomic::{AtomicU32, Ordering},
};

use futures_util::{StreamExt, stream::FuturesUnordered};
use sqlx::{PgPool, Postgres, pool::PoolConnection};
use tokio::time::{Instant, timeout_at};

use crate::Deadline;

/// Takes a connection, and moves to the back of the queue at each time that `get_requeue_time` gives.
pub(super) async fn acquire(
    pool: &PgPool,
    get_requeue_time: impl Fn() -> Option<Instant>,
) -> sqlx::Result<PoolConnection<Postgres>> {
    // Each new wait would restart an `acquire_timeout` that is the stricter limit.
    let ends_at_deadline = Deadline::current()
        .is_some_and(|deadline| deadline.remaining() <= pool.options().get_acquire_timeout());
    while ends_at_deadline
        && pool.num_idle() == 0
        && pool.size() == pool.options().get_max_connections()
        && let Some(requeue_at) = get_requeue_time()
    {
        if let Some(acquired) = Box::pin(queue_until(pool, requeue_at)).await {
            return acquired;
        }
    }
    pool.acquire().await
}

/// Takes a connection, or leaves the queue and returns `None` if it has no slot at `limit`.
async fn queue_until(
    pool: &PgPool,
    limit: Instant,
) -> Option<sqlx::Result<PoolConnection<Postgres>>> {
    let (mut acquire, poll_count) = (pin!(pool.acquire()), AtomicU32::new(0));
    // This polls `acquire` only when it is woken, and the first wake-up gives it a slot.
    let mut counted = FuturesUnordered::from_iter([poll_fn(|cx| {
        poll_count.fetch_add(1, Ordering::Relaxed);
        acquire.as_mut().poll(cx)
    })]);
    match timeout_at(limit, counted.next()).await {
        Ok(acquired) => acquired,
        Err(_) if poll_count.load(Ordering::Relaxed) > 1 => counted.next().await,
        Err(_) => None,
    }
}
