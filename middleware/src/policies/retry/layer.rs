//! Retries in a Tower stack.
//!
//! Tower's own `Retry` discards a result before it backs off, and then must call again. So it can
//! neither stop in a backoff nor return the last error, and only its `Policy` is used here.

use std::{
    pin::Pin,
    task::{Context, Poll, ready},
    time::Duration,
};

use backon::BackoffBuilder;
use futures_util::future::BoxFuture;
use tower::retry::Policy;
use tower_layer::Layer;
use tower_service::Service;

use super::{
    RetryAfter, Throttle, Unset,
    attempts::{self, Call, Verdict},
    outcome::{Evidence, Outcome},
    schedule::{Schedule, Turn},
};
use crate::{
    CancelScope, Cancelled, Deadline, client::capture_header_deadline, policies::new_local_scope,
    polled::take_polled,
};

/// The layer of [`Retry::layer`](super::Retry::layer).
///
/// The policy says which results to retry, and clones the requests. Leave the pauses to the
/// schedule and to [`retry_after`](super::Retry::retry_after): a wait that the policy returns is
/// added to them, and is ended by a cancellation, but its length cannot be known beforehand.
///
/// Put it outside [`PropagateDeadlineLayer`](struct@crate::PropagateDeadlineLayer), which stamps
/// each attempt with what is left. A timeout header on the request covers all of its attempts.
///
/// It keeps the inner error type, which must be `From<Cancelled>` so that a first attempt that
/// cannot fit is refused. That layer's is, as are `BoxError`, `io::Error` and `tonic::Status`.
#[derive(Clone, Debug)]
pub struct RetryLayer<B, P, W = Unset> {
    pub(super) backoff: B,
    pub(super) min_attempt: Duration,
    pub(super) throttle: Option<Throttle>,
    pub(super) retry_after: W,
    pub(super) policy: P,
}

impl<B: Clone, P: Clone, W: Clone, S> Layer<S> for RetryLayer<B, P, W> {
    type Service = RetryService<B, P, S, W>;

    fn layer(&self, inner: S) -> Self::Service {
        RetryService { layer: self.clone(), inner }
    }
}

/// The service of [`RetryLayer`].
///
/// # Cancel safety
///
/// Dropping a call drops the attempt in flight, and starts no other.
#[derive(Clone, Debug)]
pub struct RetryService<B, P, S, W = Unset> {
    layer: RetryLayer<B, P, W>,
    inner: S,
}

impl<B, P, S, W> RetryService<B, P, S, W> {
    /// Returns a reference to the inner service.
    pub fn get_ref(&self) -> &S {
        &self.inner
    }

    /// Returns the inner service.
    pub fn into_inner(self) -> S {
        self.inner
    }
}

impl<B, P, S, W, R> Service<R> for RetryService<B, P, S, W>
where
    B: BackoffBuilder<Backoff: 'static> + Clone,
    P: Policy<R, S::Response, S::Error, Future: Send> + Clone + Send + 'static,
    S: Service<R, Response: Send, Error: From<Cancelled> + Send, Future: Send>
        + Clone
        + Send
        + 'static,
    W: RetryAfter<Result<S::Response, S::Error>> + Clone + Send + 'static,
    R: Send + 'static,
{
    type Response = S::Response;
    type Error = S::Error;
    type Future = BoxFuture<'static, Result<S::Response, S::Error>>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: R) -> Self::Future {
        let RetryLayer { backoff, min_attempt, throttle, retry_after, policy } = self.layer.clone();
        let mut call = PolicyCall {
            inner: take_polled(&mut self.inner),
            request: Some(request),
            policy,
            policy_wait: None,
            pauses: backoff.build(),
            retry_after,
            deadline: None,
        };
        Box::pin(async move {
            let mut schedule = Schedule::new(false, min_attempt, throttle.as_ref());
            schedule.may_begin()?;
            attempts::run(&mut call, &mut schedule).await
        })
    }
}

struct PolicyCall<S, R, P, Wait, I, W> {
    inner: S,
    /// The request for the next attempt.
    request: Option<R>,
    policy: P,
    policy_wait: Option<Pin<Box<Wait>>>,
    pauses: I,
    retry_after: W,
    /// When the request's own timeout header runs out, counted from the first attempt.
    deadline: Option<Deadline>,
}

impl<S, R, P, I, W> Call<S::Future, S::Response, S::Error> for PolicyCall<S, R, P, P::Future, I, W>
where
    S: Service<R>,
    P: Policy<R, S::Response, S::Error>,
    I: Iterator<Item = Duration>,
    W: RetryAfter<Result<S::Response, S::Error>>,
{
    const KEEPS_RESPONSES: bool = false;

    fn start(&mut self, _: Turn, _: Option<&CancelScope>) -> Option<S::Future> {
        let request = self.request.take()?;
        self.request = self.policy.clone_request(&request);
        let call = || self.inner.call(request);
        Some(match self.deadline {
            // Each clone carries the whole timeout again, so a scope has to hold it to the first.
            Some(deadline) => new_local_scope(Some(deadline)).enter(call),
            None => {
                let attempt;
                (attempt, self.deadline) = capture_header_deadline(call);
                attempt
            }
        })
    }

    fn judge(&mut self, _: usize, outcome: &mut Outcome<S::Response, S::Error>) -> Verdict {
        let result = &mut outcome.result;
        if result.is_err() && self.deadline.is_some_and(Deadline::has_passed) {
            outcome.evidence = outcome.evidence.min(Evidence::Unclear);
        }
        let wait = self.request.as_mut().and_then(|request| self.policy.retry(request, result));
        self.policy_wait = wait.map(Box::pin);
        match (&self.policy_wait, &*result) {
            (Some(_), _) => Verdict::Retry { pushback: self.retry_after.retry_after(result) },
            (None, Ok(_)) => {
                // The policy may have put a response in place of an error.
                (outcome.evidence, outcome.refusal) = (Evidence::Real, None);
                Verdict::Succeeded
            }
            (None, Err(_)) => Verdict::Final,
        }
    }

    fn next_pause(&mut self, pushback: Option<Duration>) -> Option<Duration> {
        self.pauses.next().map(|pause| pushback.unwrap_or(pause))
    }

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<bool> {
        if let Some(wait) = &mut self.policy_wait {
            ready!(wait.as_mut().poll(cx));
            self.policy_wait = None;
        }
        self.inner.poll_ready(cx).map(|ready| ready.is_ok())
    }

    fn deadline(&self) -> Option<Deadline> {
        self.deadline
    }
}
