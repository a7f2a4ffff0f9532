//! Waits that end with the current scope, and that lose no connection when they do.

use futures_util::future::BoxFuture;
use tokio::runtime::Handle;

use super::error::from_cancelled;
use crate::integrations::postgres::wait_before_start;

/// Runs work that precedes the caller's first statement, unless the scope is cancelled.
pub(super) async fn before_start<T>(
    work: impl Future<Output = sqlx::Result<T>>,
) -> sqlx::Result<T> {
    wait_before_start(work).await.map_err(from_cancelled)?
}

/// Awaits `future`. If this is dropped first, `on_drop` gets the unfinished future.
pub(super) async fn finish_or<T, D: FnOnce(BoxFuture<'static, T>)>(
    future: BoxFuture<'static, T>,
    on_drop: D,
) -> T {
    struct Unfinished<T, D: FnOnce(BoxFuture<'static, T>)>(Option<(BoxFuture<'static, T>, D)>);

    impl<T, D: FnOnce(BoxFuture<'static, T>)> Drop for Unfinished<T, D> {
        fn drop(&mut self) {
            if let Some((future, on_drop)) = self.0.take()
                && Handle::try_current().is_ok()
                && !std::thread::panicking()
            {
                on_drop(future);
            }
        }
    }

    let mut unfinished = Unfinished(None);
    let output = (&mut unfinished.0.insert((future, on_drop)).0).await;
    unfinished.0 = None;
    output
}

/// Awaits `future`. If this is dropped first, `future` finishes on a task.
pub(super) async fn finish_on_drop<T: Send + 'static>(
    future: impl Future<Output = T> + Send + 'static,
) -> T {
    finish_or(Box::pin(future), |future| drop(tokio::spawn(future))).await
}
