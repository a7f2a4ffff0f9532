//! What a shutdown tells the server and its health checks.

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{
    FutureExt,
    future::{FusedFuture, Shared},
};
use tokio::sync::{oneshot, watch};

/// Tells a readiness check that the shutdown has begun, so that a load balancer stops routing here.
///
/// ```
/// use axum::{Router, http::StatusCode, routing::get};
/// use tower_deadline::shutdown::Readiness;
///
/// fn add_readiness_route(router: Router, readiness: Readiness) -> Router {
///     router.route("/ready", get(async move || match readiness.is_draining() {
///         true => StatusCode::SERVICE_UNAVAILABLE,
///         false => StatusCode::OK,
///     }))
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Readiness(watch::Receiver<()>);

impl Readiness {
    /// The handle is draining once `sender` is dropped.
    pub(super) fn new(sender: &watch::Sender<()>) -> Self {
        Self(sender.subscribe())
    }

    /// Whether the signal has come, the server has ended, or the [`Shutdown`](super::Shutdown) was dropped.
    #[must_use]
    pub fn is_draining(&self) -> bool {
        self.0.has_changed().is_err()
    }

    /// Waits until [`is_draining`](Self::is_draining) is true.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn wait_until_draining(&self) {
        _ = self.0.clone().changed().await;
    }
}

/// A future that finishes when the server should stop accepting.
///
/// # Cancel safety
///
/// It is cancel safe, and stays ready once it has finished.
#[derive(Clone, Debug)]
#[must_use = "the server stops only if it is given this"]
pub struct Stop(Shared<oneshot::Receiver<()>>);

impl Stop {
    /// The future finishes once the sender is dropped.
    pub(super) fn new() -> (oneshot::Sender<()>, Self) {
        let (sender, receiver) = oneshot::channel();
        (sender, Self(receiver.shared()))
    }
}

impl Future for Stop {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<()> {
        if self.0.is_terminated() { Poll::Ready(()) } else { self.0.poll_unpin(cx).map(drop) }
    }
}
