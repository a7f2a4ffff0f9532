//! gRPC calls through the layers with no socket between them, and a tally of how work ended.

use std::{
    collections::BTreeMap,
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use tonic::{Code, Status};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_deadline::{Cause, DeadlineLayer, server::ResponseBody};

const EMPTY_MESSAGE: Bytes = Bytes::from_static(&[0; 5]);

/// `handler` behind the server layer.
pub fn layered<F: Future<Output = Response<Body>> + Send + 'static>(
    handler: impl FnOnce() -> F + Clone + Send + 'static,
) -> impl Service<
    Request<Body>,
    Response = Response<ResponseBody>,
    Error = Infallible,
    Future: Send + 'static,
> + Clone
+ Send {
    DeadlineLayer.layer(service_fn(move |_| {
        let response = handler.clone()();
        async { Ok(response.await) }
    }))
}

/// A reply with a message for each of `ticks`, and then OK.
pub fn reply(ticks: impl Stream<Item = ()> + Send + 'static) -> Response<Body> {
    let ok = HeaderMap::from_iter([(Status::GRPC_STATUS, 0.into())]);
    let frames = ticks.map(|()| Frame::data(EMPTY_MESSAGE));
    let frames = frames.chain(stream::iter([Frame::trailers(ok)])).map(Ok::<_, Infallible>);
    let head = Response::builder().header("content-type", "application/grpc");
    head.body(Body::new(StreamBody::new(frames))).unwrap()
}

/// Makes a call, and returns its status and how many messages came before it.
pub async fn call<S, B>(service: S, budget: Duration) -> (Code, usize)
where
    S: Service<Request<Body>, Response = Response<B>, Error: Into<BoxError>>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Unpin,
{
    let code_of = |error: BoxError| Status::from_error(error).code();
    let code_in = |headers: &HeaderMap| Status::from_header_map(headers).map(|it| it.code());
    let request = Request::post("/")
        .header("content-type", "application/grpc")
        .header("grpc-timeout", format!("{}u", budget.as_micros()));
    let (head, mut body) = match service.oneshot(request.body(Body::empty()).unwrap()).await {
        Ok(response) => response.into_parts(),
        Err(error) => return (code_of(error.into()), 0),
    };
    let (mut code, mut messages) = (code_in(&head.headers), 0);
    while let Some(frame) = body.frame().await {
        assert_eq!(code, None, "a frame came after the status");
        match frame.map(Frame::into_trailers) {
            Ok(Ok(trailers)) => code = code_in(&trailers),
            Ok(Err(_data)) => messages += 1,
            Err(error) => return (code_of(error.into()), messages),
        }
    }
    (code.expect("the call ended with no status"), messages)
}

/// Counts what happened, from any task.
#[derive(Clone, Default)]
pub struct Tally(Arc<Mutex<BTreeMap<&'static str, usize>>>);

impl Tally {
    pub fn add(&self, what: &'static str) {
        *self.0.lock().unwrap().entry(what).or_default() += 1;
    }

    pub fn count(&self, what: &str) -> usize {
        self.0.lock().unwrap().get(what).copied().unwrap_or(0)
    }

    pub fn all(&self) -> Vec<(&'static str, usize)> {
        self.0.lock().unwrap().iter().map(|(&what, &count)| (what, count)).collect()
    }

    /// Counts the cause under which the result is dropped, or "uncancelled".
    pub fn on_drop(&self) -> impl Send + use<> {
        struct OnDrop(Tally);

        impl Drop for OnDrop {
            fn drop(&mut self) {
                self.0.add(Cause::current().map_or("uncancelled", Cause::as_str));
            }
        }
        OnDrop(self.clone())
    }
}
