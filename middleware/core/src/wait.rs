//! How work inside a scope learns that it is cancelled.

use std::{
    future::{Future, Pending, pending},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use pin_project_lite::pin_project;

use crate::{error::Cancelled, hold::ExplicitWait, tree::Node, waiter::Waiter};

/// Fails if the current scope is cancelled.
///
/// It reads the clock, so it also stops a loop that never yields. Once it has failed, an enclosing
/// [`timeout`](crate::timeout) returns `Err` even if the work finishes.
///
/// # Errors
///
/// The scope's [`Cancelled`]. Outside any scope it never fails.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// fn index(documents: &[String]) -> Result<usize, tower_deadline::Cancelled> {
///     let mut words = 0;
///     for document in documents {
///         tower_deadline::check()?;
///         words += document.split_whitespace().count();
///     }
///     Ok(words)
/// }
/// ```
pub fn check() -> Result<(), Cancelled> {
    Node::current().map_or(Ok(()), |scope| scope.check())
}

/// Waits until the current scope is cancelled, by a client's disconnect too.
///
/// Outside any scope it waits forever.
///
/// # Cancel safety
///
/// It is cancel safe.
pub fn cancelled() -> WaitForCancellation {
    WaitForCancellation(until_cancelled(pending()))
}

/// Makes a wait that knows nothing of deadlines fail when the current scope is cancelled.
///
/// Without it the future around the wait is simply dropped, and the code after it never runs. It is
/// also how an outgoing call or a query gets an error when the server's own client disconnects.
///
/// # Errors
///
/// [`Cancelled`], if the scope is cancelled while `future` is pending. A ready future wins.
///
/// # Cancel safety
///
/// It is as cancel safe as `future`, which is left unfinished on cancellation.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # async fn example(mut jobs: tokio::sync::mpsc::Receiver<u32>) {
/// match tower_deadline::until_cancelled(jobs.recv()).await {
///     Ok(job) => println!("got {job:?}"),
///     Err(cancelled) => println!("stopped: {cancelled}"),
/// }
/// # }
/// ```
pub fn until_cancelled<F: IntoFuture>(future: F) -> UntilCancelled<F::IntoFuture> {
    UntilCancelled {
        future: future.into_future(),
        waiter: None,
        explicit_wait: None,
        has_started: false,
    }
}

pin_project! {
    /// The future of [`until_cancelled`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct UntilCancelled<F> {
        #[pin]
        future: F,
        waiter: Option<Waiter>,
        explicit_wait: Option<ExplicitWait>,
        has_started: bool,
    }
}

impl<F: Future> Future for UntilCancelled<F> {
    type Output = Result<F::Output, Cancelled>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        if !*this.has_started {
            *this.has_started = true;
            *this.waiter = this.waiter.take().or_else(|| Node::current().map(Waiter::new));
            if let Some(waiter) = this.waiter {
                waiter.scope().check_deadline();
            }
        }
        let Some(waiter) = this.waiter else { return this.future.poll(cx).map(Ok) };
        let result = match waiter.poll(cx, |cx| this.future.poll(cx)) {
            Poll::Ready(Some(output)) => Poll::Ready(Ok(output)),
            Poll::Ready(None) => waiter.poll_error(cx).map(Err),
            Poll::Pending => Poll::Pending,
        };
        ExplicitWait::update(this.explicit_wait, result.is_pending());
        let result = ready!(result);
        *this.waiter = None;
        Poll::Ready(result)
    }
}

/// The future of [`cancelled`] and [`CancelScope::cancelled`](crate::CancelScope::cancelled).
#[derive(Debug)]
#[must_use = "futures do nothing unless polled"]
pub struct WaitForCancellation(UntilCancelled<Pending<std::convert::Infallible>>);

impl WaitForCancellation {
    pub(crate) fn of(scope: Arc<Node>) -> Self {
        let mut wait = cancelled();
        wait.0.waiter = Some(Waiter::new(scope));
        wait
    }
}

impl Future for WaitForCancellation {
    type Output = Cancelled;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Cancelled> {
        let Err(cancelled) = ready!(Pin::new(&mut self.0).poll(cx));
        Poll::Ready(cancelled)
    }
}
