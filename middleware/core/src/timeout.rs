//! The three ways to narrow the deadline for a future.

use std::{
    future::Future,
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use pin_project_lite::pin_project;
use tokio::time::Instant;

use crate::{
    deadline::Deadline,
    error::Cancelled,
    event::Outcome,
    race::{DropPolicy, Race},
};

/// Runs `future` until `limit` or any outer cancellation, whichever comes first.
///
/// This replaces `tokio::time::timeout`. Inside, [`Deadline::current`] is no later than `limit`,
/// and outgoing calls carry what is left of it. A duration counts from this call.
///
/// On cancellation the future is polled again, so waits that know about deadlines fail and its error
/// path runs. If it is then still pending, outside any [`shield`](crate::shield) or
/// [grace](Timeout::grace), it is dropped. Either way it has ended when this returns.
///
/// A client's disconnect drops the handler around this, so it returns no error unless it has a grace.
///
/// # Errors
///
/// [`Cancelled`], if the future was dropped or if anything inside it was given the cancellation as
/// an error, because its value may then be partial. Otherwise a late value is kept.
///
/// # Cancel safety
///
/// Dropping this drops `future` at once, with [`Cause::REQUESTED`](crate::Cause::REQUESTED).
///
/// # Panics
///
/// Like every wait under a deadline, if it has to wait outside a tokio runtime with timers enabled.
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tower_deadline::timeout;
///
/// let query = tokio::time::sleep(Duration::from_secs(5));
/// let error = timeout(Duration::from_secs(1), query).label("db").await.unwrap_err();
/// assert_eq!(error.label(), Some("db"));
/// # }
/// ```
#[inline]
pub fn timeout<F: IntoFuture>(limit: impl Into<Deadline>, future: F) -> Timeout<F::IntoFuture> {
    Timeout { race: Race::new(Some(limit.into()), future.into_future()), grace: Duration::ZERO }
}

/// Like [`timeout`], for a future with an error type of its own.
///
/// # Errors
///
/// Once `limit` has fired, a late `Ok` is kept and anything else becomes `Err(timed_out)`.
///
/// After an outer cancellation, which includes an earlier outer deadline, the result is the
/// future's own, unless the future is still pending at `limit`.
///
/// # Cancel safety
///
/// As for [`timeout`].
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::{future::pending, time::Duration};
/// use tower_deadline::try_timeout;
///
/// let lookup = pending::<Result<u32, &str>>();
/// assert_eq!(try_timeout(Duration::from_secs(1), "too slow", lookup).await, Err("too slow"));
/// # }
/// ```
pub fn try_timeout<F, T, E>(
    limit: impl Into<Deadline>,
    timed_out: E,
    future: F,
) -> TryTimeout<F::IntoFuture, E>
where
    F: IntoFuture<Output = Result<T, E>>,
{
    let limit = limit.into();
    TryTimeout { inner: timeout(limit, future), limit, timed_out: Some(timed_out), was_kept: false }
}

/// Narrows the deadline for `future`, and leaves it to the future to stop.
///
/// At `limit`, waits that know about deadlines fail, and whatever the future makes of that is the
/// result. This never drops the future; an outer race may.
///
/// # Cancel safety
///
/// As for [`timeout`].
///
/// ```
/// # use tower_deadline_core as tower_deadline;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
/// use std::time::Duration;
/// use tokio::time::sleep;
/// use tower_deadline::{until_cancelled, with_deadline};
///
/// let pages = with_deadline(Duration::from_millis(350), async {
///     let mut pages = 0;
///     while until_cancelled(sleep(Duration::from_millis(100))).await.is_ok() {
///         pages += 1;
///     }
///     pages
/// });
/// assert_eq!(pages.await, 3);
/// # }
/// ```
pub fn with_deadline<F: IntoFuture>(
    limit: impl Into<Deadline>,
    future: F,
) -> WithDeadline<F::IntoFuture> {
    WithDeadline { race: Race::new(Some(limit.into()), future.into_future()) }
}

pin_project! {
    /// The future of [`timeout`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct Timeout<F> {
        #[pin]
        race: Race<F>,
        grace: Duration,
    }
}

impl<F> Timeout<F> {
    /// Names the limit, in its error and in its `deadline.expired` event.
    pub fn label(mut self, label: &'static str) -> Self {
        self.race.set_label(label);
        self
    }

    /// Keeps polling the future for this long after a cancellation. Outer races wait too.
    pub fn grace(mut self, grace: Duration) -> Self {
        self.grace = grace;
        self
    }
}

impl<F: Future> Future for Timeout<F> {
    type Output = Result<F::Output, Cancelled>;

    #[inline]
    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        this.race.poll_result(cx, *this.grace)
    }
}

pin_project! {
    /// The future of [`try_timeout`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct TryTimeout<F, E> {
        #[pin]
        inner: Timeout<F>,
        limit: Deadline,
        timed_out: Option<E>,
        // Whether the work went on waiting after it was cancelled.
        was_kept: bool,
    }
}

impl<F, E> TryTimeout<F, E> {
    /// See [`Timeout::label`].
    pub fn label(self, label: &'static str) -> Self {
        Self { inner: self.inner.label(label), ..self }
    }

    /// See [`Timeout::grace`].
    pub fn grace(self, grace: Duration) -> Self {
        Self { inner: self.inner.grace(grace), ..self }
    }
}

impl<F: Future<Output = Result<T, E>>, T, E> Future for TryTimeout<F, E> {
    type Output = Result<T, E>;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let this = self.project();
        let mut inner = this.inner.project();
        // `timed_out` is not a valid result before the limit, so the work is kept until then.
        let policy = DropPolicy::NotBefore(*this.limit);
        let polled = inner.race.as_mut().poll_with(cx, *inner.grace, policy);
        let is_cancelled = inner.race.scope().is_cancelled();
        let Poll::Ready(output) = polled else {
            *this.was_kept = is_cancelled;
            return Poll::Pending;
        };
        // An error at the very instant of the limit, and not because of it, wins the tie.
        let is_overdue = || this.limit.instant() < Instant::now();
        let (outcome, is_timed_out) = match &output {
            None => (Outcome::Dropped, true),
            Some(Ok(_)) => (Outcome::LateOk, false),
            Some(Err(_)) if inner.race.own_expiry().is_some() => {
                (Outcome::LateError, inner.race.scope().was_observed() || is_overdue())
            }
            Some(Err(_)) => (Outcome::LateError, (!is_cancelled || *this.was_kept) && is_overdue()),
        };
        inner.race.finish(outcome);
        let timed_out = this.timed_out.take().expect("a future finishes once");
        Poll::Ready(output.filter(|_| !is_timed_out).unwrap_or(Err(timed_out)))
    }
}

pin_project! {
    /// The future of [`with_deadline`].
    #[derive(Debug)]
    #[must_use = "futures do nothing unless polled"]
    pub struct WithDeadline<F> {
        #[pin]
        race: Race<F>,
    }
}

impl<F> WithDeadline<F> {
    /// See [`Timeout::label`].
    pub fn label(mut self, label: &'static str) -> Self {
        self.race.set_label(label);
        self
    }
}

impl<F: Future> Future for WithDeadline<F> {
    type Output = F::Output;

    fn poll(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        let mut race = self.project().race;
        let output = ready!(race.as_mut().poll_without_dropping(cx, Duration::ZERO));
        race.finish(Outcome::LateOk);
        Poll::Ready(output)
    }
}
