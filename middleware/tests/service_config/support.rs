//! A channel that follows a script, and keeps a record of each attempt.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{BoxFuture, join, pending},
    stream,
};
use http::{HeaderMap, HeaderValue, Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use serde_json::{Value, json};
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, body::Body};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn};
use tower_deadline::{
    Cause, DeadlineLayer, PropagateDeadline, PropagateDeadlineLayer,
    retry::{Configured, ServiceConfig},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// A config with these settings for every method.
pub fn config(method: Value) -> ServiceConfig {
    parse_config(method, json!({}))
}

/// Like [`config`], with `retryThrottling` of 10 tokens and a ratio of 0.1.
pub fn throttled_config(method: Value) -> ServiceConfig {
    parse_config(method, json!({ "retryThrottling": { "maxTokens": 10, "tokenRatio": 0.1 } }))
}

fn parse_config(mut method: Value, mut config: Value) -> ServiceConfig {
    method["name"] = json!([{}]);
    config["methodConfig"] = json!([method]);
    ServiceConfig::from_json(&config.to_string()).unwrap()
}

/// Retries UNAVAILABLE after about 100, 200, 300 and 300 ms.
pub fn retry_policy(max_attempts: u32) -> Value {
    json!({
        "maxAttempts": max_attempts,
        "initialBackoff": "0.1s",
        "maxBackoff": "0.3s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    })
}

/// It has `retryThrottling`.
pub fn retrying(max_attempts: u32) -> ServiceConfig {
    throttled_config(json!({ "retryPolicy": retry_policy(max_attempts) }))
}

/// Hedges every 100 ms. It has `retryThrottling`.
pub fn hedging(max_attempts: u32) -> ServiceConfig {
    let policy =
        json!({ "maxAttempts": max_attempts, "hedgingDelay": "0.1s", "nonFatalStatusCodes": [14] });
    throttled_config(json!({ "hedgingPolicy": policy }))
}

/// How the channel answers one attempt, whose request it reads meanwhile.
#[derive(Clone, Copy)]
pub struct Step {
    code: Code,
    after: u64,
    pushback: Option<&'static str>,
    is_in_trailers: bool,
    /// Whether the handler had started, if a layered server's own limit ran out.
    expiry: Option<bool>,
}

pub const OK: Step =
    Step { code: Code::Ok, after: 1, pushback: None, is_in_trailers: true, expiry: None };
pub const DOWN: Step = fails(Code::Unavailable);
pub const EXPIRED: Step = Step { expiry: Some(true), ..fails(Code::DeadlineExceeded) };
pub const REFUSED: Step = Step { expiry: Some(false), ..EXPIRED };

pub const fn fails(code: Code) -> Step {
    Step { code, is_in_trailers: false, ..OK }
}

impl Step {
    pub const fn after(self, after: u64) -> Self {
        Self { after, ..self }
    }

    pub const fn pushback(self, value: &'static str) -> Self {
        Self { pushback: Some(value), ..self }
    }

    pub const fn in_trailers(self) -> Self {
        Self { is_in_trailers: true, ..self }
    }

    async fn response(self, request: Request<()>) -> Response<Body> {
        let mut status = HeaderMap::new();
        if let Some(has_started) = self.expiry {
            status.insert("deadline-expiry", expiry(request, has_started).await);
        }
        status.insert("grpc-status", i32::from(self.code).into());
        if let Some(pushback) = self.pushback {
            status.insert("grpc-retry-pushback-ms", pushback.parse().unwrap());
        }
        if self.is_in_trailers {
            let trailers = stream::iter([Ok::<Frame<Bytes>, Status>(Frame::trailers(status))]);
            return Response::new(Body::new(StreamBody::new(trailers)));
        }
        let mut response = Response::new(Body::empty());
        *response.headers_mut() = status;
        response
    }
}

/// What a layered server says when its own limit ends `request`.
async fn expiry(request: Request<()>, has_started: bool) -> HeaderValue {
    // The layer works out the budget and the path's hash, by which a client knows its own call.
    let handler = service_fn(|_| pending::<Result<Response<Body>, BoxError>>());
    // With no permit, the request expires in the queue.
    let handler = tower::limit::ConcurrencyLimit::new(handler, has_started.into());
    let server = DeadlineLayer.max_timeout(ms(1)).layer(handler);
    let reply = tokio::spawn(server.oneshot(request.map(|()| Body::empty()))).await;
    let (head, _) = reply.unwrap().unwrap().into_parts();
    head.headers["deadline-expiry"].clone()
}

#[derive(Clone, Debug, Default)]
pub struct Attempt {
    pub at: u128,
    pub headers: HeaderMap,
    /// The address and the length of each chunk. Holding the chunk itself would keep it alive.
    pub chunks: Vec<(usize, usize)>,
    /// How its request body ended, if it has.
    pub upload: Option<Result<(), Code>>,
    /// The cause under which its future was dropped.
    pub cause: Option<Cause>,
}

impl Attempt {
    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }
}

#[derive(Clone)]
pub struct Channel {
    steps: Arc<Mutex<VecDeque<Step>>>,
    attempts: Arc<Mutex<Vec<Attempt>>>,
    start: Instant,
}

pub type Client = Configured<PropagateDeadline<Channel>>;

/// A layered client of a channel that follows `steps`, and then repeats the last.
pub fn client(config: &ServiceConfig, steps: &[Step]) -> (Client, Channel) {
    let steps = Arc::new(Mutex::new(steps.iter().copied().collect()));
    let channel = Channel { steps, attempts: Arc::default(), start: Instant::now() };
    (config.layer(PropagateDeadlineLayer.layer(channel.clone())), channel)
}

impl Channel {
    pub fn attempts(&self) -> Vec<Attempt> {
        self.attempts.lock().unwrap().clone()
    }

    pub fn starts(&self) -> Vec<u128> {
        self.attempts().iter().map(|attempt| attempt.at).collect()
    }

    pub fn now(&self) -> u128 {
        self.start.elapsed().as_millis()
    }

    async fn read(self, index: usize, mut body: Body) {
        let upload = loop {
            match body.frame().await {
                Some(Ok(frame)) => {
                    let chunk = frame.into_data().unwrap();
                    let seen = (chunk.as_ptr().addr(), chunk.len());
                    self.attempts.lock().unwrap()[index].chunks.push(seen);
                }
                Some(Err(status)) => break Err(status.code()),
                None => break Ok(()),
            }
        };
        self.attempts.lock().unwrap()[index].upload = Some(upload);
    }
}

struct NoteCause(Channel, usize);

impl Drop for NoteCause {
    fn drop(&mut self) {
        self.0.attempts.lock().unwrap()[self.1].cause = Cause::current();
    }
}

impl Service<Request<Body>> for Channel {
    type Response = Response<Body>;
    type Error = BoxError;
    type Future = BoxFuture<'static, Result<Response<Body>, BoxError>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), BoxError>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<Body>) -> Self::Future {
        let mut steps = self.steps.lock().unwrap();
        let step = if steps.len() > 1 { steps.pop_front().unwrap() } else { steps[0] };
        let ((head, body), mut attempts) = (request.into_parts(), self.attempts.lock().unwrap());
        let index = attempts.len();
        attempts.push(Attempt {
            at: self.now(),
            headers: head.headers.clone(),
            ..Attempt::default()
        });
        // hyper too reads a request body on a task of its own.
        tokio::spawn(self.clone().read(index, body));
        let guard = NoteCause(self.clone(), index);
        join(sleep(ms(step.after)), step.response(Request::from_parts(head, ())))
            .map(move |((), response)| {
                drop(guard);
                Ok(response)
            })
            .boxed()
    }
}

pub fn request(path: &str, body: Body) -> Request<Body> {
    Request::post(path).header("content-type", "application/grpc").body(body).unwrap()
}

pub fn unary() -> Request<Body> {
    let message = stream::iter([Ok::<_, Status>(Frame::data(Bytes::from_static(b"\0\0\0\0\0")))]);
    request("/shop.Stock/Reserve", Body::new(StreamBody::new(message)))
}

/// Makes a call, and returns the status that a tonic client would.
pub async fn status<S, B>(client: &S, request: Request<Body>) -> Status
where
    S: Service<Request<Body>, Response = Response<B>, Error = BoxError> + Clone,
    B: http_body::Body<Error = BoxError>,
{
    let (head, body) = match client.clone().oneshot(request).await {
        Ok(response) => response.into_parts(),
        Err(error) => return Status::from_error(error),
    };
    match (Status::from_header_map(&head.headers), body.collect().await) {
        (Some(status), _) => status,
        (None, Ok(body)) => Status::from_header_map(body.trailers().unwrap()).unwrap(),
        (None, Err(error)) => Status::from_error(error),
    }
}

pub async fn call(client: &Client) -> Code {
    status(client, unary()).await.code()
}
