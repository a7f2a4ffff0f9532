//! What the PostgreSQL adapters share: their waits, and when and how they cancel a statement.

mod load;

use std::{pin::pin, sync::Arc, time::Duration};

use futures_util::future::{Either, select};
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{sleep, timeout},
};

pub(super) use self::load::{CallTimer, Load};
use crate::{
    Cancelled, Cause, detach,
    request::{check_before_start, is_observed, wait_in_scope},
};

/// The least time that a cancelled statement gets to finish by itself.
pub(super) const MIN_GRACE: Duration = Duration::from_millis(20);
/// The longest grace that leaves time to stop the statement within a second.
pub(super) const MAX_GRACE: Duration = Duration::from_millis(400);
const FIRST_RETRY_DELAY: Duration = Duration::from_millis(50);
const MAX_RETRY_DELAY: Duration = Duration::from_secs(1);
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a shutdown waits for one statement to stop.
const TRACKING_LIMIT: Duration = Duration::from_secs(2);

/// Like [`check`](crate::check), but reports a cancellation only where [`wait_in_scope`] would.
#[cfg(feature = "sqlx")]
pub(super) async fn check_scope() -> Result<(), Cancelled> {
    match Cause::current() {
        Some(_) => wait_in_scope(std::future::pending()).await,
        None => Ok(()),
    }
}

/// Runs work that precedes the caller's first statement, unless the scope is cancelled.
pub(super) async fn wait_before_start<T>(future: impl Future<Output = T>) -> Result<T, Cancelled> {
    check_before_start().await?;
    wait_in_scope(future).await.map_err(Cancelled::record_refusal)
}

/// Whether a statement that is dropped here was cancelled. Any other runs on, as with the driver.
pub(super) fn is_scope_cancelled() -> bool {
    // An observed request's disconnect drops the handler's own races, which records `REQUESTED`.
    Cause::current().is_some_and(|cause| cause == Cause::DEADLINE || !is_observed())
}

/// Whether a deadline or a disconnect may cancel the current scope.
#[cfg(feature = "sqlx")]
pub(super) fn is_scope_enforced() -> bool {
    crate::Deadline::current().is_some()
        || tower_deadline_core::raw::Node::current().is_some() && !is_observed()
}

/// Runs `cleanup` to its end in the background. A shutdown waits for it up to [`TRACKING_LIMIT`].
pub(super) fn spawn_cleanup(cleanup: impl Future<Output = ()> + Send + 'static) {
    if let Ok(runtime) = Handle::try_current() {
        detach(Duration::MAX, timeout(TRACKING_LIMIT, runtime.spawn(cleanup)));
    }
}

/// The cancel requests for one connection that have been sent and not acknowledged.
///
/// A request names a backend and not a statement, so the connection is unusable while there is one.
#[derive(Clone)]
pub(super) struct PendingCancels(Arc<Semaphore>);

impl PendingCancels {
    const CAPACITY: u32 = 1 << 16;

    /// Counts a request that is about to be sent. If this returns `false`, it must not be sent.
    pub(super) fn try_add(&self) -> bool {
        self.0.try_acquire().map(|permit| permit.forget()).is_ok()
    }

    /// Records that one request can have no further effect.
    pub(super) fn acknowledge(&self) {
        self.0.add_permits(1);
    }

    /// Refuses further requests, and returns whether all earlier ones were acknowledged in time.
    async fn close(&self) -> bool {
        let permits = timeout(ACKNOWLEDGEMENT_TIMEOUT, self.0.acquire_many(Self::CAPACITY)).await;
        self.0.close();
        permits.is_ok()
    }
}

/// Awaits `idle`, and from `grace` on calls `send_cancel` repeatedly with the attempt's index.
///
/// One request may arrive between two statements, or be caught. Also returns whether the
/// connection is safe from every request.
pub(super) async fn cancel_until<T, F: Future>(
    idle: impl Future<Output = T>,
    grace: Duration,
    send_cancel: impl Fn(PendingCancels, u32) -> F,
) -> (T, bool) {
    let cancels = PendingCancels(Arc::new(Semaphore::new(PendingCancels::CAPACITY as usize)));
    let settle = pin!(async { (idle.await, cancels.close().await) });
    let repeat = pin!(async {
        sleep(grace).await;
        let mut delay = FIRST_RETRY_DELAY;
        for attempt in 0.. {
            send_cancel(cancels.clone(), attempt).await;
            sleep(delay).await;
            delay = MAX_RETRY_DELAY.min(delay * 2);
        }
    });
    match select(settle, repeat).await {
        Either::Left((output, _)) => output,
        Either::Right(((), settle)) => settle.await,
    }
}
