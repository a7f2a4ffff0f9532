//! Runs a handler in a narrower scope, and leaves dropping it to the race around that.
//!
//! A second layer on a request does no more than this. Its expiry cancels the whole request, and
//! the first layer answers, hands off and reports.

use std::{
    future::{pending, poll_fn, ready},
    pin::{Pin, pin},
    sync::Arc,
    task::{Context, Poll, Waker},
    time::Duration,
};

use bytes::Bytes;
use http::{Request, Response};
use http_body::{Body, SizeHint};
use tokio::time::Instant;
use tower_deadline_core::{
    Cause, Phase,
    raw::{Limits, Node, Race, Waiter},
};
use tower_service::Service;

use super::{
    admit::find_insufficient_budget,
    body::ResponseBody,
    caller::compute_limits,
    future::ResponseFuture,
    policy::Policy,
    readiness::{Handler, start_handler},
};
use crate::{
    BoxError,
    body::{BoxedBody, Next, ReadAhead, is_last_frame},
    config::Mode,
    request::refuse_request,
    wire::{Budget, Protocol},
};

/// Wraps `handler` so that the expiry of `scope` fails its waits, and does not drop it.
pub(super) fn signal_only<B: 'static, E: 'static>(
    handler: Handler<B, E>,
    scope: &Arc<Node>,
) -> Handler<B, E> {
    Box::pin(run_in_scope(handler, scope.clone(), Duration::ZERO))
}

fn run_in_scope<B, E>(
    handler: Handler<B, E>,
    scope: Arc<Node>,
    grace: Duration,
) -> impl Future<Output = Result<Response<B>, E>> {
    let mut race = Race::in_scope(scope, handler);
    poll_fn(move |cx| Pin::new(&mut race).poll_without_dropping(cx, grace))
}

/// Serves a request that an outer layer has admitted. `parent` is the current scope.
pub(super) fn serve_again<S, ReqBody, ResBody>(
    inner: &mut S,
    request: Request<ReqBody>,
    policy: &Policy,
    parent: Arc<Node>,
) -> ResponseFuture<ResBody, S::Error>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let (_, outer) = parent.find_request().expect("the scope is a request's");
    if policy.endless {
        parent.mark_endless();
        if parent.cancellation().is_some_and(|found| found.error.cause() == Cause::SHUTDOWN) {
            return ResponseFuture::from_future(pending());
        }
    }
    // An observed request gets no race, because dropping one would cancel its scope.
    if outer.observed_limits.is_some() {
        let handler = start_handler(inner, request, &parent, &parent);
        return ResponseFuture::from_future(async move {
            Ok(handler.await?.map(ResponseBody::from_body))
        });
    }
    // An inner layer is never stricter than the outer one.
    let mode = match policy.draw_mode() {
        Mode::Enforce if !outer.is_enforced => Mode::Signal,
        mode => mode,
    };
    let now = Instant::now().into();
    let own = compute_limits(policy, now, Budget::default(), outer.budget.is_none());
    let own_head_limit = own.head().copied().filter(|_| mode != Mode::Observe);
    let limits =
        parent.limits().earlier_by(policy.reserve.saturating_sub(outer.reserve)).narrowed_by(own);
    let (scope, grace) = match mode {
        Mode::Enforce => (parent.clone().narrow_request(limits), policy.grace),
        // The request's scope only signals too, so cancelling it drops nothing.
        Mode::Signal if !outer.is_enforced => (parent.clone().narrow_request(limits), policy.grace),
        Mode::Signal => (Node::new(Some(parent.clone()), limits), policy.grace),
        Mode::Observe => (Node::new(Some(parent.clone()), Limits::default()), Duration::ZERO),
    };
    let has_own_head_limit =
        own_head_limit.is_some() && scope.limits().head() == own_head_limit.as_ref();

    if let Some(limit) = scope.limits().current().filter(|_| mode == Mode::Enforce)
        && find_insufficient_budget(limit, now, policy.min_budget).is_some()
    {
        let error = limit.error().before_start();
        refuse_request(&scope, error, request.uri().path(), Phase::Arrival);
        // The first layer replaces this response with its own.
        let protocol = Protocol::of_request(request.headers(), request.uri());
        let response = protocol.refuse(&error.into(), None, policy.http_status);
        let response = response.map(|bytes| ResponseBody::new(ReadAhead::from_bytes(bytes)));
        return ResponseFuture::from_future(ready(Ok(response)));
    }
    let enforced_scope = match mode {
        Mode::Enforce => &scope,
        _ if outer.is_enforced => &parent,
        _ => &Node::new(None, Limits::default()),
    };
    let handler =
        run_in_scope(start_handler(inner, request, &scope, enforced_scope), scope.clone(), grace);
    let guard = ScopeGuard(Waiter::new(scope));
    ResponseFuture::from_future(async move {
        let response = pin!(handler).await?;
        let scope = guard.0.scope();
        if !scope.check_deadline() && has_own_head_limit {
            scope.limits().clear_head();
        }
        Ok(response.map(|body| NarrowedBody::wrap(BoxedBody::new(body), guard)))
    })
}

/// Ends the narrower scope when it is dropped.
struct ScopeGuard(Waiter);

impl Drop for ScopeGuard {
    fn drop(&mut self) {
        self.0.scope().end();
    }
}

/// Keeps the narrower scope current, and its timer running, while the response is produced.
struct NarrowedBody {
    body: BoxedBody,
    guard: ScopeGuard,
}

impl NarrowedBody {
    fn wrap(body: BoxedBody, mut guard: ScopeGuard) -> ResponseBody {
        if body.is_end_stream() {
            return ResponseBody::default();
        }
        guard.0.register(Waker::noop());
        ResponseBody::new(ReadAhead::new(BoxedBody::new(Self { body, guard })))
    }
}

impl Body for NarrowedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Next> {
        let Self { body, guard } = self.get_mut();
        let scope = guard.0.scope();
        let polled = scope.enter(|| Pin::new(&mut *body).poll_frame(cx));
        // The first layer judges this frame, and must know if the narrower deadline has passed.
        if scope.check_deadline()
            && scope.was_observed()
            && matches!(&polled, Poll::Ready(next) if is_last_frame(next, || body.is_end_stream()))
            && let Some(((request_scope, _), cancellation)) =
                scope.find_request().zip(scope.cancellation())
        {
            // A deadline that only signals has not reached the request, but may have ended this body early.
            request_scope.cancel_with(*cancellation);
            request_scope.observe();
        }
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
