//! Runs handlers behind the server layer, and peers behind the client layer.

use std::{
    convert::Infallible,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture, stream};
use http::{Request, Response};
use tokio::time::sleep;
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_deadline::{
    Cancelled, Cause, DeadlineLayer, PropagateDeadlineLayer, server::ResponseBody,
};

use super::*;

/// Sends `request` through `layer` to a handler that is called at most once.
pub async fn serve_request<F>(
    layer: DeadlineLayer,
    request: Request<AnyBody>,
    handler: impl FnOnce(Request<AnyBody>) -> F + Send + 'static,
) -> Response<ResponseBody>
where
    F: Future<Output = Response<AnyBody>> + Send + 'static,
{
    let handler = Arc::new(Mutex::new(Some(handler)));
    let inner = service_fn(move |request| {
        let response = handler.lock().unwrap().take().unwrap()(request);
        async { Ok::<_, Infallible>(response.await) }
    });
    let Ok(response) = layer.layer(inner).oneshot(request).await;
    response
}

pub type Peer = BoxCloneService<Request<AnyBody>, Response<AnyBody>, Infallible>;

pub type CallResult = Result<Response<tower_deadline::client::ResponseBody<AnyBody>>, BoxError>;

/// A peer that logs the budget that it was sent, and answers after `delay`.
pub fn make_peer(log: &Log, delay: Duration, answer: fn() -> Response<AnyBody>) -> Peer {
    let log = log.clone();
    BoxCloneService::new(service_fn(move |request: Request<AnyBody>| {
        let stamps = request.headers().iter().filter(|(name, _)| name.as_str().contains("timeout"));
        let stamps: Vec<_> = stamps.map(|(name, value)| format!("{name}: {value:?}")).collect();
        log.push(stamps.join(", ").replace('"', ""));
        async move {
            sleep(delay).await;
            Ok(answer())
        }
    }))
}

pub async fn call_peer(
    layer: PropagateDeadlineLayer,
    peer: Peer,
    request: Request<AnyBody>,
) -> CallResult {
    layer.layer(peer).oneshot(request).await
}

pub fn find_cancelled(error: BoxError) -> Cancelled {
    Cancelled::find(error.as_ref()).unwrap()
}

pub fn make_stalled_response() -> Response<AnyBody> {
    Response::new(make_stream_body(stream::pending()))
}

pub async fn call_stalled_peer() -> Response<AnyBody> {
    let stalled = service_fn(|_| pending::<Result<Response<AnyBody>, std::io::Error>>());
    let _ = PropagateDeadlineLayer.layer(stalled).oneshot(make_request(&[])).await;
    pending().await
}

/// Calls `handler` through both layers. The server runs on a task, so it inherits no scope.
pub async fn call_through_layers<F>(
    server: DeadlineLayer,
    request: Request<AnyBody>,
    handler: fn() -> F,
) -> Result<Response<AnyBody>, BoxError>
where
    F: Future<Output = Response<AnyBody>> + Send + 'static,
{
    let peer = service_fn(move |request| {
        let served = tokio::spawn(serve_request(server.clone(), request, move |_| handler()));
        async { Ok::<_, Infallible>(served.await.unwrap()) }
    });
    Ok(PropagateDeadlineLayer.layer(peer).oneshot(request).await?.map(AnyBody::new))
}

/// Polls a request once, and returns its response future. Dropping that is a client's disconnect.
pub fn start_request(
    layer: DeadlineLayer,
    request: Request<AnyBody>,
    handler: impl Future<Output: Send> + Send + 'static,
) -> BoxFuture<'static, Response<ResponseBody>> {
    let handler = handler.map(|_| make_ok_response());
    let mut response = Box::pin(serve_request(layer, request, |_| handler));
    assert!(poll_once(response.as_mut()).is_pending());
    response
}

/// Makes an outgoing call that the peer answers after `delay`, and returns the cause if it fails.
///
/// It logs `sent` when the peer gets the request, and `reset` if the peer's future is then dropped
/// before it completes.
pub fn make_call(log: &Log, delay: Duration) -> BoxFuture<'static, Result<(), Cause>> {
    struct ResetGuard(Option<Log>);

    impl Drop for ResetGuard {
        fn drop(&mut self) {
            if let Some(log) = &self.0 {
                log.push("reset");
            }
        }
    }

    let log = log.clone();
    let peer = BoxCloneService::new(service_fn(move |_| {
        log.push("sent");
        let mut guard = ResetGuard(Some(log.clone()));
        sleep(delay).map(move |()| {
            Option::take(&mut guard.0);
            drop(guard);
            Ok(make_ok_response())
        })
    }));
    call_peer(PropagateDeadlineLayer, peer, make_request(&[]))
        .map(|result| result.map(drop).map_err(|error| find_cancelled(error).cause()))
        .boxed()
}

/// Makes an outgoing call that is answered after an hour, and returns the cause if it fails.
pub fn make_slow_call() -> BoxFuture<'static, Result<(), Cause>> {
    make_call(&Log::default(), secs(3600))
}
