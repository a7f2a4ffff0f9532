//! Calls the inner service once it is ready, so that the wait counts against the request's budget.

use std::{
    future::{pending, poll_fn, ready},
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, Waker},
};

use http::{Request, Response};
use tower_deadline_core::{Phase, raw::Node};
use tower_service::Service;

use crate::{polled::take_polled, request::PhaseGuard, wire::hash_path};

/// It is boxed so that it can move to another task after it has been polled.
pub(super) type Handler<B, E> = Pin<Box<dyn Future<Output = Result<Response<B>, E>> + Send>>;

/// Starts the handler in `scope`. If `enforced_scope` is cancelled first, it never starts.
#[inline(always)]
pub(super) fn start_handler<S, ReqBody, ResBody>(
    inner: &mut S,
    request: Request<ReqBody>,
    scope: &Arc<Node>,
    enforced_scope: &Arc<Node>,
) -> Handler<ResBody, S::Error>
where
    S: Service<Request<ReqBody>, Response = Response<ResBody>> + Clone + Send + 'static,
    S::Future: Send + 'static,
    S::Error: Send + 'static,
    ReqBody: Send + 'static,
    ResBody: Send + 'static,
{
    scope.enter(|| -> Handler<_, _> {
        match inner.poll_ready(&mut Context::from_waker(Waker::noop())) {
            Poll::Ready(Ok(())) => Box::pin(inner.call(request)),
            Poll::Ready(Err(error)) => Box::pin(ready(Err(error))),
            Poll::Pending => {
                set_unstarted_path_hash(scope, Some(hash_path(request.uri().path())));
                let scopes = (scope.clone(), enforced_scope.clone());
                Box::pin(call_when_ready(take_polled(inner), request, scopes))
            }
        }
    })
}

async fn call_when_ready<S: Service<R>, R>(
    mut inner: S,
    request: R,
    (scope, enforced_scope): (Arc<Node>, Arc<Node>),
) -> Result<S::Response, S::Error> {
    let queued = PhaseGuard::new(&scope, Phase::Queue);
    let readiness = poll_fn(|cx| match enforced_scope.check_deadline() {
        true => Poll::Ready(None),
        false => inner.poll_ready(cx).map(Some),
    });
    let Some(readiness) = readiness.await else {
        // A cancelled request never runs. It leaves the queue, and waits for its race to drop it.
        drop((inner, request));
        return pending().await;
    };
    readiness?;
    drop(queued);
    set_unstarted_path_hash(&scope, None);
    inner.call(request).await
}

fn set_unstarted_path_hash(scope: &Arc<Node>, path_hash: Option<u32>) {
    if let Some((_, request)) = scope.find_request() {
        request.set_unstarted_path_hash(path_hash);
    }
}
