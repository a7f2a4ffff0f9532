//! Carries the current scope into work that runs elsewhere, without changing when that work ends.

use std::{
    future::Future,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;

use crate::{current::enter_inherited, request::ConcurrentWork, simulation, tree::Node};

/// Gives `future` the deadline and the cancellation that are current at this call, wherever it runs.
///
/// Inside it, outgoing calls carry the budget, and waits that know about deadlines fail once the
/// scope is cancelled, by a client's disconnect too.
///
/// Unlike [`spawn`](crate::spawn), this keeps the output type and never drops the future, and the
/// normal end of the scope cancels neither it nor the tasks that it spawns.
/// The deadline still applies after that end, so use [`detach`](crate::detach) for work that
/// needs a budget of its own. A server's `default_timeout` is the exception: it is cleared at the
/// response head, for inherited work too.
///
/// With no current scope it changes nothing. It carries no span. A [`Tracker`](crate::Tracker)
/// waits for it only while it is in a [`shield`](crate::shield) or a grace.
///
/// # Cancel safety
///
/// Dropping this drops `future` at once. It does not cancel the scope.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tower_deadline::{Deadline, inherit, timeout};
///
/// let limit = Deadline::after(Duration::from_secs(1));
/// let handler = async { tokio::spawn(inherit(async { Deadline::current() })).await.unwrap() };
/// assert_eq!(timeout(limit, handler).await, Ok(Some(limit)));
/// # }
/// ```
#[inline]
pub fn inherit<F: IntoFuture>(future: F) -> Inherit<F::IntoFuture> {
    let scope = Node::current();
    let counted = scope.as_ref().and_then(ConcurrentWork::new);
    Inherit { work: Some(future.into_future()), scope, counted }
}

/// Like [`inherit`], for a closure that goes to `spawn_blocking`, rayon or a thread.
///
/// Nothing interrupts the closure, so a long one should call [`check`](crate::check). If no scope
/// is current at this call, the closure sees none, even if a pool runs it inside another job.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// use tower_deadline::{CancelScope, Cause, check, inherit_fn};
///
/// let scope = CancelScope::new();
/// scope.cancel(Cause::SHUTDOWN);
/// let thread = scope.enter(|| std::thread::spawn(inherit_fn(check)));
/// assert_eq!(thread.join().unwrap().unwrap_err().cause(), Cause::SHUTDOWN);
/// ```
#[inline]
pub fn inherit_fn<F: FnOnce() -> R, R>(work: F) -> impl FnOnce() -> R {
    let mut scope = Node::current();
    let counted = scope.as_ref().and_then(ConcurrentWork::new);
    move || {
        let _counted = counted;
        enter_inherited(&mut scope, work)
    }
}

pin_project! {
    /// The future of [`inherit`].
    // It registers no waker and no timer: each wait inside that knows about deadlines has its own.
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Inherit<F> {
        // All are `None` once the work has finished.
        #[pin]
        work: Option<F>,
        scope: Option<Arc<Node>>,
        counted: Option<ConcurrentWork>,
    }

    impl<F> PinnedDrop for Inherit<F> {
        fn drop(this: Pin<&mut Self>) {
            let mut this = this.project();
            if this.scope.is_some() {
                enter_inherited(this.scope, || this.work.set(None));
            }
        }
    }
}

impl<F: Future> Future for Inherit<F> {
    type Output = F::Output;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let mut this = self.project();
        let mut poll_work = || {
            let work = this.work.as_mut().as_pin_mut().expect("polled after it finished");
            let output = ready!(work.poll(cx));
            this.work.set(None);
            Poll::Ready(output)
        };
        if this.scope.is_none() {
            return poll_work();
        }
        let polled = enter_inherited(this.scope, poll_work);
        if polled.is_ready() {
            (*this.scope, *this.counted) = (None, None);
        }
        if let Some(scope) = this.scope {
            simulation::note_wait(scope);
        }
        polled
    }
}
