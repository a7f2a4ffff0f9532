//! Synchronous work that its caller can walk away from.
//!
//! A timeout around `spawn_blocking` returns on time, but the thread runs on unseen. If the work
//! hangs, each retry takes one more thread, and the runtime can no longer shut down. Here each
//! kind of work has a label and a few threads, and what is left running stays in a [`ledger`].
//!
//! ```
//! # #[tokio::main(flavor = "current_thread")] async fn main() {
//! use tower_deadline::{Cancelled, blocking, check};
//!
//! let sum = blocking::run("sum", || (1..=100).try_fold(0, |sum, n| check().map(|()| sum + n)));
//! assert_eq!(sum.await.unwrap(), Ok::<u32, Cancelled>(5050));
//! # }
//! ```
//!
//! In tests, tokio's paused clock waits up to 250 ms of real time for each closure. So a quick one
//! takes no time, and a hung one still meets its deadline.

mod error;
mod label;
mod paused_clock;
mod threads;

use std::panic::{AssertUnwindSafe, Location, catch_unwind, resume_unwind};

use futures_util::future::BoxFuture;
use tokio::{runtime::Handle, sync::oneshot};
use tower_deadline_core::raw::Spans;

use self::label::{LabelPool, ThreadPermit};
pub use self::{error::Error, label::Abandoned};
use super::check_before_start;
use crate::CancelScope;

/// Calls `work` on another thread, where [`check`](crate::check) sees the caller's scope.
///
/// If the caller is cancelled first it returns at once, and the work is *abandoned*: it is listed
/// in the [`ledger`] until it ends, and its value is dropped. The thread is no part of the
/// runtime, so it delays no shutdown.
///
/// A label has two threads unless [`set_limit`] says otherwise, abandoned ones included. Callers
/// over that wait in turn. When all of a label's threads have been abandoned for 5 s, and for twice
/// its longest run, they count as hung and callers get [`Error::Wedged`]. An idle thread is kept
/// for 10 s.
///
/// # Errors
///
/// See [`Error`].
///
/// # Panics
///
/// Outside a tokio runtime, and if `work` panics while its caller is still waiting.
///
/// # Cancel safety
///
/// Dropping this while it waits for a thread means that `work` never runs. Dropping it later
/// cancels the work's scope and abandons it.
#[track_caller]
pub fn run<F, T>(label: &'static str, work: F) -> BoxFuture<'static, Result<T, Error>>
where
    F: FnOnce() -> T + Send + 'static,
    T: Send + 'static,
{
    let call_site = Location::caller();
    Box::pin(async move {
        check_before_start().await?;
        let permit = LabelPool::of(label).acquire().await?;
        super::new_local_scope(None).run(dispatch(permit, call_site, work)).await?
    })
}

async fn dispatch<T: Send + 'static>(
    permit: ThreadPermit,
    call_site: &'static Location<'static>,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, Error> {
    let (scope, runtime) = (CancelScope::new(), Handle::current());
    let caller = permit.abandon_on_drop(scope.clone(), call_site);
    // The work gets a span of its own, or a hung thread would keep the request's from being exported.
    let spans = Spans::detached();
    let (sender, result) = oneshot::channel();

    let (label, threads) = (permit.label(), permit.threads());
    let start = |clock_hold| {
        let job = move || {
            // The runtime is entered for its clock.
            let entered = runtime.enter();
            // A value that nobody takes is dropped here, before the work leaves the ledger.
            spans.in_scope(|| {
                drop(sender.send(catch_unwind(AssertUnwindSafe(|| scope.enter(work)))))
            });
            drop(entered);
            Box::new(Release { permit: Some(permit), spans, runtime, _clock_hold: clock_hold }) as _
        };
        threads.run(label, Box::new(job))
    };
    paused_clock::held_by(start).map_err(Error::NoThread)?;

    let result = result.await.expect("the thread sends even a panic");
    caller.finish();
    Ok(result.unwrap_or_else(|panic| resume_unwind(panic)))
}

/// Returns a finished closure's permit, in the span and on the clock that its events belong to.
struct Release {
    permit: Option<ThreadPermit>,
    spans: Spans,
    runtime: Handle,
    /// It is dropped last, after the caller and the next in line have been woken.
    _clock_hold: paused_clock::Hold,
}

impl Drop for Release {
    fn drop(&mut self) {
        let _runtime = self.runtime.enter();
        self.spans.in_scope(|| self.permit = None);
    }
}

/// Sets how many threads `label` may hold, in the whole process.
///
/// A lower limit takes effect as the threads over it end.
///
/// # Panics
///
/// If `limit` is zero, or more than tokio's `Semaphore::MAX_PERMITS`.
pub fn set_limit(label: &'static str, limit: usize) {
    assert!(limit > 0, "a label needs at least one thread");
    LabelPool::of(label).set_limit(limit);
}

/// All abandoned work that is still running in this process.
#[must_use]
pub fn ledger() -> Vec<Abandoned> {
    label::abandoned(|_| true)
}

pub(super) fn abandoned_in(scope: &CancelScope) -> usize {
    label::abandoned(|other| scope.contains(other)).len()
}
