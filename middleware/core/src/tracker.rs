//! Shutdown: cancelling the calls in flight, and waiting for the work that outlives them.

use std::{fmt, sync::Arc};

use crate::{
    cause::Cause,
    deadline::Deadline,
    handle::CancelScope,
    registry::{Registry, Remaining},
    settings::Settings,
    tree::ScopeOptions,
};

/// Shuts calls down, and waits for the work that outlives them.
///
/// Every `DeadlineLayer` and every task of the library reports to [`Tracker::global`], unless the
/// layer was given another tracker. `tower_deadline::shutdown` takes a server and its tracker
/// through a whole graceful shutdown. These methods are its steps.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # async fn example() {
/// use std::time::Duration;
/// use tower_deadline::Tracker;
///
/// let tracker = Tracker::global();
/// tracker.shutdown();
/// if let Err(remaining) = tracker.drain(Duration::from_secs(10)).await {
///     eprintln!("exiting with {remaining}");
/// }
/// # }
/// ```
#[derive(Clone)]
pub struct Tracker(pub(crate) Arc<Registry>);

impl Tracker {
    /// Makes a separate tracker, for a test or for one server among several.
    #[must_use]
    pub fn new() -> Self {
        Self(Arc::default())
    }

    /// Returns the process-wide tracker.
    #[must_use]
    pub fn global() -> Self {
        Self(Settings::standard().registry.clone())
    }

    /// Makes a scope with no deadline, whose tasks and shields report to this tracker.
    #[must_use]
    pub fn scope(&self) -> CancelScope {
        let settings = Some(Arc::new(Settings::standard().with(Some(self), None)));
        CancelScope::start(ScopeOptions { settings, ..ScopeOptions::default() }, None)
    }

    /// Cancels every call in flight with [`Cause::SHUTDOWN`], and refuses all later ones.
    ///
    /// Callers get UNAVAILABLE or 503. Shields and detached work run on. An upgraded connection
    /// that kept its request's scope is cancelled too, and from now on [`drain`](Self::drain)
    /// waits for it to drop that scope.
    pub fn shutdown(&self) {
        self.0.close().for_each(|scope| scope.cancel(Cause::SHUTDOWN));
    }

    /// Like [`shutdown`](Self::shutdown), but only for the calls of routes that are marked `endless`.
    pub fn shutdown_endless(&self) {
        self.0.close_to_endless().for_each(|scope| scope.cancel(Cause::SHUTDOWN));
    }

    /// Admits calls again after [`shutdown`](Self::shutdown). What was cancelled stays cancelled.
    pub fn reopen(&self) {
        self.0.reopen();
    }

    /// Waits until no call and no task is left. It cancels nothing.
    ///
    /// # Errors
    ///
    /// What is still running at `limit`.
    ///
    /// # Cancel safety
    ///
    /// It is cancel safe.
    pub async fn drain(&self, limit: impl Into<Deadline>) -> Result<(), Remaining> {
        self.0.drain(limit.into()).await
    }

    /// Counts what is running now.
    #[must_use]
    pub fn remaining(&self) -> Remaining {
        self.0.remaining()
    }
}

impl Default for Tracker {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Tracker {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Tracker").field(&self.remaining()).finish()
    }
}
