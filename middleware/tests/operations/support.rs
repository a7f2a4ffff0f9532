//! Servers and clients that are joined in memory.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::response::IntoResponse;
pub use axum::{body::Body, extract::Request, response::Response};
use futures_util::{StreamExt, stream};
use http::header::CONTENT_TYPE;
use http_body_util::BodyExt;
use serde::de::DeserializeOwned;
use tokio::{
    task::JoinSet,
    time::{Instant, sleep},
};
use tower::{BoxError, Layer, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_deadline::{
    Cancelled, Deadline, DeadlineLayer, PropagateDeadlineLayer,
    report::{OutgoingReport, RequestReport},
};

pub type Headers<'a> = &'a [(&'a str, &'a str)];
pub type Server = BoxCloneSyncService<Request, Response, Infallible>;

pub const GRPC: (&str, &str) = ("content-type", "application/grpc");
pub const HTTP: (&str, &str) = ("content-type", "text/plain");

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub fn parse<L: DeserializeOwned>(json: &str) -> L {
    serde_json::from_str(json).unwrap()
}

pub fn request(path: &str, headers: Headers) -> Request {
    let request =
        headers.iter().fold(Request::post(path), |it, &(name, value)| it.header(name, value));
    request.body(Body::empty()).unwrap()
}

/// Serves each request on a task, and passes on no extensions, as if it were another process.
pub fn server<F>(
    layer: DeadlineLayer,
    handler: impl Fn(Request) -> F + Clone + Send + Sync + 'static,
) -> Server
where
    F: Future<Output: IntoResponse> + Send + 'static,
{
    let service = layer.layer(service_fn(move |request| {
        let response = handler(request);
        async { Ok::<_, Infallible>(response.await.into_response()) }
    }));
    Server::new(service_fn(move |request: Request| {
        let mut task = JoinSet::new();
        task.spawn(service.clone().oneshot(request));
        async move {
            let Ok(mut response) = task.join_next().await.unwrap().unwrap();
            response.extensions_mut().clear();
            Ok(response.map(Body::new))
        }
    }))
}

/// A server that calls `next` in its caller's protocol, and returns the reply or the error.
pub fn relay(layer: DeadlineLayer, next: Server) -> Server {
    server(layer, move |incoming| {
        let (next, content_type) = (next.clone(), incoming.headers()[CONTENT_TYPE].clone());
        async move {
            let headers = [("content-type", content_type.to_str().unwrap())];
            match call(&PropagateDeadlineLayer, &next, "/", &headers).await {
                Ok(response) => response,
                Err(error) if content_type == GRPC.1 => {
                    tonic::Status::from_error(error).into_http()
                }
                Err(error) => Cancelled::find(error.as_ref()).unwrap().into_response(),
            }
        }
    })
}

/// Calls `server` as a client without the library does.
pub async fn send(server: &Server, path: &str, headers: Headers<'_>) -> Response {
    let Ok(response) = server.clone().oneshot(request(path, headers)).await;
    response
}

pub async fn call(
    layer: &PropagateDeadlineLayer,
    server: &Server,
    path: &str,
    headers: Headers<'_>,
) -> Result<Response, BoxError> {
    let response = layer.layer(server.clone()).oneshot(request(path, headers));
    Ok(response.await?.map(Body::new))
}

pub async fn text(response: Response) -> String {
    String::from_utf8(response.into_body().collect().await.unwrap().to_bytes().into()).unwrap()
}

/// A handler that answers with the time that it has.
pub async fn tell_budget(_: Request) -> String {
    format!("{:?}", Deadline::current().map(Deadline::remaining))
}

/// A handler that knows nothing of deadlines.
pub async fn take_a_second(_: Request) -> &'static str {
    sleep(ms(1000)).await;
    "done"
}

/// A handler that streams ten dots in a second.
pub async fn stream_for_a_second(_: Request) -> Body {
    let dots = stream::iter(0..10).then(|_| sleep(ms(100)));
    Body::from_stream(dots.map(|()| Ok::<_, Infallible>(".")))
}

/// The time that `layer` gives the handler of a request.
pub async fn budget(layer: &DeadlineLayer, path: &str, headers: Headers<'_>) -> String {
    text(send(&server(layer.clone(), tell_budget), path, headers).await).await
}

/// The time that a call through `layer` gives its server.
pub async fn stamp(layer: &PropagateDeadlineLayer, path: &str) -> String {
    text(call(layer, &server(DeadlineLayer, tell_budget), path, &[]).await.unwrap()).await
}

pub async fn timed<F: Future>(future: F) -> (F::Output, Duration) {
    let start = Instant::now();
    (future.await, start.elapsed())
}

#[derive(Clone)]
pub struct Log<T>(Arc<Mutex<Vec<T>>>);

impl<T: Clone + Send + 'static> Log<T> {
    pub fn new() -> Self {
        Self(Arc::default())
    }

    pub fn callback(&self) -> impl Fn(&T) + Send + Sync + use<T> {
        let log = self.clone();
        move |entry| log.0.lock().unwrap().push(entry.clone())
    }

    pub fn take(&self) -> Vec<T> {
        std::mem::take(&mut self.0.lock().unwrap())
    }

    #[track_caller]
    pub fn take_one(&self) -> T {
        let mut entries = self.take();
        assert_eq!(entries.len(), 1);
        entries.remove(0)
    }
}

pub fn reported(layer: DeadlineLayer) -> (DeadlineLayer, Log<RequestReport>) {
    let log = Log::new();
    (layer.on_report(log.callback()), log)
}

pub fn reported_client(
    layer: PropagateDeadlineLayer,
) -> (PropagateDeadlineLayer, Log<OutgoingReport>) {
    let log = Log::new();
    (layer.on_report(log.callback()), log)
}
