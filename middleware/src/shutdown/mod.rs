//! Graceful shutdown in one call.
//!
//! The graceful shutdown of tonic and axum stops accepting, and then waits for every connection.
//! It tells no handler, it has no limit, and it does not wait for work that has outlived its
//! caller. So one endless stream keeps the process alive until it is killed, while a commit whose
//! caller has gone is cut short. [`Shutdown`] runs the server, and on a signal it
//!
//! 1. reports that it is [draining](Readiness), and keeps accepting for a [delay](Shutdown::drain_delay);
//! 2. stops accepting, cancels [endless](struct@crate::DeadlineLayer#method.endless) calls, and [waits](Shutdown::wait_for_calls) for the others;
//! 3. cancels those that are left, and upgraded connections, with [`Cause::SHUTDOWN`](crate::Cause::SHUTDOWN);
//! 4. [waits](Shutdown::wait_for_cleanup) for shields, finalizers, tasks and the last replies;
//! 5. returns a [`Report`] of what remained.
//!
//! ```no_run
//! use tower_deadline::{DeadlineLayer, shutdown::Shutdown};
//!
//! # async fn example(router: axum::Router) -> std::io::Result<()> {
//! let listener = tokio::net::TcpListener::bind("127.0.0.1:8080").await?;
//! let server = axum::serve(listener, router.layer(DeadlineLayer));
//! let report = Shutdown::on_signal()?.serve(|stop| server.with_graceful_shutdown(stop)).await?;
//! println!("{report}");
//! # Ok(()) }
//! ```

mod handles;
mod linger;
mod report;
mod signals;

use std::{fmt, pin::pin, time::Duration};

use futures_util::{
    StreamExt,
    future::{Either, maybe_done, select},
};
use tokio::{sync::watch, time::timeout_at};
#[doc(inline)]
pub use tower_deadline_core::Remaining;
use tower_deadline_core::{Deadline, Tracker};

use self::signals::Signals;
pub use self::{
    handles::{Readiness, Stop},
    linger::{LingeringListener, LingeringStream},
    report::Report,
};

/// Runs a server until a signal, and then shuts it down within a limit.
///
/// The limit is the sum of the drain delay and the two waits. By default that is at most 29 s, and
/// Kubernetes allows a pod 30 s. See the [module's page](self) for the steps.
#[must_use = "nothing happens until `serve` is awaited"]
pub struct Shutdown {
    signals: Signals,
    ready_sender: watch::Sender<()>,
    /// `None` leaves it to the signal.
    drain_delay: Option<Duration>,
    wait_for_calls: Duration,
    wait_for_cleanup: Duration,
    tracker: Tracker,
}

impl Shutdown {
    /// Shuts down when `signal` finishes, with no [drain delay](Self::drain_delay) unless one is set.
    pub fn on(signal: impl Future<Output = ()> + Send + 'static) -> Self {
        Self::new(signals::from_future(signal))
    }

    fn new(signals: Signals) -> Self {
        Self {
            signals,
            ready_sender: watch::Sender::new(()),
            drain_delay: None,
            wait_for_calls: Duration::from_secs(15),
            wait_for_cleanup: Duration::from_secs(10),
            tracker: Tracker::global(),
        }
    }

    /// Shuts down on SIGTERM or SIGINT, or on Windows on Ctrl-C.
    ///
    /// The default [drain delay](Self::drain_delay) is 4 s after SIGTERM, and zero after the others.
    /// Each further signal skips what is left of the current delay or wait.
    ///
    /// It listens from this call on, so a signal that comes while the server starts is not lost.
    /// tokio never removes a handler, so these signals no longer end the process by themselves.
    ///
    /// # Errors
    ///
    /// If a signal handler cannot be installed.
    ///
    /// # Panics
    ///
    /// Outside a tokio runtime with I/O enabled.
    #[cfg(all(any(feature = "axum", feature = "tonic"), any(unix, windows)))]
    pub fn on_signal() -> std::io::Result<Self> {
        signals::install_handlers().map(Self::new)
    }

    /// Sets how long the server keeps accepting after any signal, while [`Readiness`] is draining.
    ///
    /// Make it longer than your load balancer takes to stop routing to the process.
    pub fn drain_delay(self, delay: Duration) -> Self {
        Self { drain_delay: Some(delay), ..self }
    }

    /// Returns a handle for a readiness check.
    #[must_use]
    pub fn readiness(&self) -> Readiness {
        Readiness::new(&self.ready_sender)
    }

    /// Sets how long calls may run after the listener closes. The default is 15 s.
    pub fn wait_for_calls(self, limit: Duration) -> Self {
        Self { wait_for_calls: limit, ..self }
    }

    /// Sets how long to wait after the cancellation. The default is 10 s.
    ///
    /// Make it longer than your longest [`shield`](crate::shield), which may have only just begun.
    pub fn wait_for_cleanup(self, limit: Duration) -> Self {
        Self { wait_for_cleanup: limit, ..self }
    }

    /// Shuts down `tracker` rather than [`Tracker::global`]. Give the server's layer the same one.
    ///
    /// A shutdown cancels every call of its tracker, so servers that stop separately need one each.
    pub fn tracker(self, tracker: Tracker) -> Self {
        Self { tracker, ..self }
    }

    /// Runs the server that `start` returns, and shuts down on the signal or when the server ends.
    ///
    /// Pass the [`Stop`] to axum's `with_graceful_shutdown` or tonic's `serve_with_shutdown`. For
    /// several servers, clone it and return their `try_join`.
    ///
    /// The tracker admits calls when this starts and again once it has returned, so a later server
    /// in the same process serves.
    ///
    /// # Errors
    ///
    /// The server's own error, after the same shutdown.
    ///
    /// # Cancel safety
    ///
    /// Dropping it drops the server and finishes the [`Stop`]. It then cancels nothing more and
    /// waits for nothing.
    pub async fn serve<S, T, E>(self, start: impl FnOnce(Stop) -> S) -> Result<Report, E>
    where
        S: IntoFuture<Output = Result<T, E>>,
    {
        let Self { mut signals, drain_delay, wait_for_calls, wait_for_cleanup, .. } = self;
        let tracker = self.tracker;
        tracker.reopen();
        let (accepting, stop) = Stop::new();
        let mut server = pin!(maybe_done(start(stop).into_future()));
        let default_delay = match select(server.as_mut(), signals.next()).await {
            Either::Left(_) => None,
            Either::Right((default_delay, _)) => default_delay,
        };

        drop(self.ready_sender);
        match default_delay.map(|default| drain_delay.unwrap_or(default)) {
            Some(Duration::ZERO) => {}
            Some(delay) => wait_until(Deadline::after(delay), &mut signals, server.as_mut()).await,
            // The server ended by itself. The first signal asks for a shutdown, and skips nothing.
            None => signals = signals.skip(1).boxed(),
        }

        drop(accepting);
        let _reopen = ReopenOnDrop(&tracker);
        tracker.shutdown_endless();
        let cancel_at = Deadline::after(wait_for_calls);
        wait_until(cancel_at, &mut signals, drain(server.as_mut(), &tracker)).await;

        // A timer that fired late must not move the end.
        let end = (cancel_at + wait_for_cleanup).min(Deadline::after(wait_for_cleanup));
        let cancelled_calls = tracker.remaining().calls;
        tracker.shutdown();
        wait_until(end, &mut signals, drain(server.as_mut(), &tracker)).await;

        let has_open_connections = server.take_output().transpose()?.is_none();
        Ok(Report { cancelled_calls, remaining: tracker.remaining(), has_open_connections })
    }
}

/// Waits until `work` finishes, `limit` passes or another signal arrives.
async fn wait_until(limit: Deadline, signals: &mut Signals, work: impl Future) {
    _ = timeout_at(limit.instant(), select(pin!(work), signals.next())).await;
}

/// Waits for the server and then for the tracker, which a live server can still add work to.
async fn drain(server: impl Future, tracker: &Tracker) {
    server.await;
    _ = tracker.drain(Duration::MAX).await;
}

struct ReopenOnDrop<'a>(&'a Tracker);

impl Drop for ReopenOnDrop<'_> {
    fn drop(&mut self) {
        self.0.reopen();
    }
}

impl fmt::Debug for Shutdown {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Shutdown")
            .field("drain_delay", &self.drain_delay)
            .field("wait_for_calls", &self.wait_for_calls)
            .field("wait_for_cleanup", &self.wait_for_cleanup)
            .finish_non_exhaustive()
    }
}
