//! Retries and hedges that fit the deadline.
//!
//! A retry loop that knows no deadline sleeps through the last of the budget, and its caller hears
//! "deadline exceeded" in place of what went wrong. Here no backoff and no attempt starts that
//! cannot fit, and the last real error is returned as soon as that is known.
//!
//! | to retry or hedge | use |
//! |---|---|
//! | the calls of a tonic client, by gRPC's service config | `ServiceConfig`, with the `tonic` feature |
//! | any future | [`Retry::run`], [`Retry::hedge`] |
//! | a Tower service whose requests can be cloned | [`Retry::layer`] |
//!
//! ```
//! # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
//! use std::{io, time::Duration};
//! use tower_deadline::{retry::{ExponentialBuilder, Retry}, timeout};
//!
//! let retry = Retry::new(ExponentialBuilder::new().with_jitter());
//! let connect = || async { Err::<(), _>(io::Error::from(io::ErrorKind::ConnectionRefused)) };
//!
//! let result = timeout(Duration::from_millis(2500), retry.run(connect)).await.unwrap();
//! assert_eq!(result.unwrap_err().kind(), io::ErrorKind::ConnectionRefused);
//! # }
//! ```
//!
//! Schedules come from [`backon`].

mod attempts;
#[cfg(feature = "tonic")]
mod grpc;
mod layer;
mod options;
mod outcome;
mod plain;
mod running;
mod schedule;
mod throttle;

use std::time::Duration;

#[doc(no_inline)]
pub use backon::{BackoffBuilder, ConstantBuilder, ExponentialBuilder, FibonacciBuilder};

#[cfg(feature = "tonic")]
pub use self::grpc::{Configured, ResponseBody, ServiceConfig};
pub use self::{
    layer::{RetryLayer, RetryService},
    options::{RetryAfter, Unset},
    throttle::Throttle,
};
use self::{
    plain::Plain,
    schedule::{MIN_ATTEMPT, Schedule},
};
use crate::Cancelled;

/// When to try again: a backoff schedule, cut to the current deadline.
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Retry<B, L = Unset, W = Unset> {
    backoff: B,
    min_attempt: Duration,
    throttle: L,
    retry_after: W,
}

impl<B: BackoffBuilder + Clone> Retry<B> {
    /// `backoff` is one of `backon`'s builders, or any iterator of pauses.
    pub const fn new(backoff: B) -> Self {
        Self { backoff, min_attempt: MIN_ATTEMPT, throttle: Unset, retry_after: Unset }
    }
}

impl<B: BackoffBuilder + Clone, L: Into<Option<Throttle>> + Clone, W> Retry<B, L, W> {
    /// The least budget that is worth an attempt: 1 ms unless set.
    pub fn min_attempt(self, min_attempt: Duration) -> Self {
        Self { min_attempt, ..self }
    }

    /// Counts each attempt in `throttle`, and makes no retry or hedge while it says not to.
    ///
    /// Give a clone of one throttle to everything that calls the same dependency.
    pub fn throttle(self, throttle: Throttle) -> Retry<B, Throttle, W> {
        let Self { backoff, min_attempt, retry_after, .. } = self;
        Retry { backoff, min_attempt, throttle, retry_after }
    }

    /// Takes the next pause from the failure, when `read` finds one there.
    ///
    /// `read` is given the error or, in a [layer](Self::layer), the whole `Result`. A pause that
    /// does not fit the deadline returns that failure at once. The schedule still limits the
    /// number of attempts.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use std::time::Duration;
    /// use tower_deadline::{Cancelled, retry::{ExponentialBuilder, Retry}, with_deadline};
    ///
    /// enum Error { TooManyRequests { retry_after: Duration }, Cancelled(Cancelled) }
    /// # impl From<Cancelled> for Error { fn from(it: Cancelled) -> Self { Self::Cancelled(it) } }
    ///
    /// let retry = Retry::new(ExponentialBuilder::new()).retry_after(|error: &Error| match error {
    ///     Error::TooManyRequests { retry_after } => Some(*retry_after),
    ///     Error::Cancelled(_) => None,
    /// });
    /// let fetch = async || Err::<(), _>(Error::TooManyRequests { retry_after: Duration::from_secs(60) });
    /// let result = with_deadline(Duration::from_secs(10), retry.run(fetch)).await;
    /// assert!(matches!(result, Err(Error::TooManyRequests { .. })));
    /// # }
    /// ```
    pub fn retry_after<X, R: Fn(&X) -> Option<Duration>>(self, read: R) -> Retry<B, L, R> {
        let Self { backoff, min_attempt, throttle, .. } = self;
        Retry { backoff, min_attempt, throttle, retry_after: read }
    }

    /// Calls `attempt` until it succeeds, the schedule ends, or another would not fit.
    ///
    /// Attempts run in the caller's scope. To limit each one, put a [`timeout`](crate::timeout) in
    /// `attempt`.
    ///
    /// # Errors
    ///
    /// The last error that was neither a refusal nor came after a cancellation, if there is one.
    /// If not even the first attempt fits, a [`Cancelled`] that never started.
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as an attempt.
    pub async fn run<F, T, E>(&self, attempt: impl FnMut() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Cancelled>,
        W: RetryAfter<E>,
    {
        self.call(false, attempt, |_| true).await
    }

    /// Like [`run`](Self::run), but an error that is not `worth_retrying` is returned at once.
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run).
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as an attempt.
    pub async fn run_if<F, T, E>(
        &self,
        attempt: impl FnMut() -> F,
        worth_retrying: impl FnMut(&E) -> bool,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Cancelled>,
        W: RetryAfter<E>,
    {
        self.call(false, attempt, worth_retrying).await
    }

    /// Like [`run`](Self::run), but does not wait for a slow attempt before it starts the next.
    ///
    /// Each pause of the schedule counts from the start of an attempt, and a failure cuts it short.
    /// There are at most five attempts, each in a scope of its own, by the rules of
    /// [`timeout`](crate::timeout). The first success cancels the others with
    /// [`Cause::SUPERSEDED`](crate::Cause::SUPERSEDED). Hedge only what is safe to do twice.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)] async fn main() {
    /// use std::{io, iter, time::Duration};
    /// use tower_deadline::retry::Retry;
    ///
    /// let mut replicas = [("slow", 5000), ("quick", 10)].into_iter().cycle();
    /// let read = || {
    ///     let (name, millis) = replicas.next().unwrap();
    ///     async move {
    ///         tokio::time::sleep(Duration::from_millis(millis)).await;
    ///         io::Result::Ok(name)
    ///     }
    /// };
    /// let once_after_50_ms = Retry::new(iter::once(Duration::from_millis(50)));
    /// assert_eq!(once_after_50_ms.hedge(read).await.unwrap(), "quick");
    /// # }
    /// ```
    ///
    /// # Errors
    ///
    /// As for [`run`](Self::run), once every attempt has failed.
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as an attempt.
    pub async fn hedge<F, T, E>(&self, attempt: impl FnMut() -> F) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Cancelled>,
        W: RetryAfter<E>,
    {
        self.call(true, attempt, |_| true).await
    }

    /// Like [`hedge`](Self::hedge), but an error that is not `worth_retrying` ends the call.
    ///
    /// # Errors
    ///
    /// As for [`hedge`](Self::hedge).
    ///
    /// # Cancel safety
    ///
    /// It is as cancel safe as an attempt.
    pub async fn hedge_if<F, T, E>(
        &self,
        attempt: impl FnMut() -> F,
        worth_retrying: impl FnMut(&E) -> bool,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Cancelled>,
        W: RetryAfter<E>,
    {
        self.call(true, attempt, worth_retrying).await
    }

    /// A layer that retries what a Tower `policy` says to, on this schedule.
    pub fn layer<P>(self, policy: P) -> RetryLayer<B, P, W> {
        let Self { backoff, min_attempt, throttle, retry_after } = self;
        RetryLayer { backoff, min_attempt, throttle: throttle.into(), retry_after, policy }
    }

    async fn call<F, T, E>(
        &self,
        is_hedged: bool,
        attempt: impl FnMut() -> F,
        worth_retrying: impl FnMut(&E) -> bool,
    ) -> Result<T, E>
    where
        F: Future<Output = Result<T, E>>,
        E: From<Cancelled>,
        W: RetryAfter<E>,
    {
        let throttle = self.throttle.clone().into();
        let mut schedule = Schedule::new(is_hedged, self.min_attempt, throttle.as_ref());
        schedule.may_begin()?;
        let (pauses, retry_after) = (self.backoff.clone().build(), &self.retry_after);
        let mut call = Plain { attempt, worth_retrying, pauses, retry_after };
        attempts::run(&mut call, &mut schedule).await
    }
}
