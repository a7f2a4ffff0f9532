//! The requests, the replies and the downstream service that every contender is given.

use std::{convert::Infallible, hint::black_box, pin::pin, sync::LazyLock};

use bytes::Bytes;
use futures_util::{FutureExt, stream};
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, Uri, header};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, Empty, StreamBody};
use tokio::sync::OnceCell;
use tonic::transport::{Channel, Server, server::TcpIncoming};
use tower::{ServiceExt, service_fn};

/// The name of gRPC's timeout header.
pub static GRPC_TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Budgets in no order, as several kinds of caller write them.
static BUDGETS: LazyLock<[HeaderValue; 7]> = LazyLock::new(|| {
    ["29999871u", "45S", "12000m", "99994682u", "20S", "601S", "14999938u"]
        .map(HeaderValue::from_static)
});

static URI: LazyLock<Uri> = LazyLock::new(|| Uri::from_static("/probe.Probe/Unary"));

/// With the content type and the timeout, these make the dozen headers of a call in a service mesh.
static USUAL_HEADERS: LazyLock<[(HeaderName, HeaderValue); 10]> = LazyLock::new(|| {
    [
        ("te", "trailers"),
        ("user-agent", "grpc-go/1.61.0"),
        ("grpc-accept-encoding", "gzip"),
        ("authorization", "Bearer 0123456789abcdef0123456789abcdef"),
        ("traceparent", "00-4bf92f3577b34da6a3ce929d0e0e4736-00f067aa0ba902b7-01"),
        ("tracestate", "shop=1"),
        ("x-request-id", "f058ebd6-02f7-4d3f-942e-904344e8cde5"),
        ("x-forwarded-for", "192.0.2.1"),
        ("x-forwarded-proto", "https"),
        ("x-tenant", "7"),
    ]
    .map(|(name, value)| (HeaderName::from_static(name), HeaderValue::from_static(value)))
});

/// What a call carries each way.
pub trait Payload:
    Body<Data = Bytes, Error: Into<tower::BoxError> + Send> + Send + 'static
{
    /// A request's body.
    fn request() -> Self;
    /// A reply's body.
    fn reply() -> Self;
    /// A reply's body that came through a channel.
    fn received(body: Unary) -> Self;
}

/// No bodies, so that only the deadline's own cost is left.
pub type Bodiless = Empty<Bytes>;

impl Payload for Bodiless {
    fn request() -> Self {
        Self::new()
    }

    fn reply() -> Self {
        Self::new()
    }

    fn received(_: Unary) -> Self {
        Self::new()
    }
}

/// One small message each way, of unknown length, as tonic sends them.
pub type Unary = tonic::body::Body;

/// A small gRPC message.
#[must_use]
pub fn message() -> Frame<Bytes> {
    Frame::data(Bytes::from_static(b"\0\0\0\0\x07\x1a\x05hello"))
}

/// A tonic body of `frames`.
pub fn tonic_body(
    frames: impl IntoIterator<Item = Frame<Bytes>, IntoIter: Send + 'static>,
) -> Unary {
    Unary::new(StreamBody::new(stream::iter(frames.into_iter().map(Ok::<_, Infallible>))))
}

impl Payload for Unary {
    fn request() -> Self {
        tonic_body([message()])
    }

    fn reply() -> Self {
        tonic_body([message(), Frame::trailers(HeaderMap::new())])
    }

    fn received(body: Unary) -> Self {
        body
    }
}

fn grpc_headers() -> HeaderMap {
    let mut headers = HeaderMap::with_capacity(16);
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers
}

/// A gRPC request with no deadline.
#[must_use]
pub fn outgoing<B: Payload>() -> Request<B> {
    let mut request = Request::new(B::request());
    *request.headers_mut() = grpc_headers();
    *request.uri_mut() = URI.clone();
    for (name, value) in &*USUAL_HEADERS {
        request.headers_mut().insert(name, value.clone());
    }
    request
}

/// A gRPC request with a deadline, and with the extension that a server leaves on each.
#[must_use]
pub fn incoming<B: Payload>(turn: u32) -> Request<B> {
    let mut request = outgoing();
    request.headers_mut().insert(&GRPC_TIMEOUT, BUDGETS[turn as usize % BUDGETS.len()].clone());
    request.extensions_mut().insert(turn);
    request
}

/// A gRPC reply.
#[must_use]
pub fn reply<B: Payload>() -> Response<B> {
    let mut response = Response::new(B::reply());
    *response.headers_mut() = grpc_headers();
    response
}

/// Reads a body to its end.
pub async fn drain(body: impl Body) {
    let mut body = pin!(body);
    while !body.is_end_stream() {
        match body.frame().await {
            Some(frame) => drop(black_box(frame.ok().expect("no body fails"))),
            None => break,
        }
    }
}

/// How the downstream service spends its time.
pub trait Wait: Copy + Send + Sync + 'static {
    /// Waits.
    fn wait(self) -> impl Future<Output = ()> + Send;

    /// Takes a request, waits, and replies.
    fn answer<B: Payload>(self, request: Request<B>) -> impl Future<Output = Response<B>> + Send {
        let body = black_box(request).into_body();
        async move {
            drain(body).await;
            self.wait().await;
            reply()
        }
    }
}

/// Sends the request through a real `Channel`, to a tonic server on the same runtime.
#[derive(Clone, Copy, Debug)]
pub struct ThroughChannel(pub &'static OnceCell<Channel>);

impl Wait for ThroughChannel {
    async fn wait(self) {}

    async fn answer<B: Payload>(self, request: Request<B>) -> Response<B> {
        let channel = self.0.get_or_init(|| Box::pin(connect())).await.clone();
        let response = channel.oneshot(request.map(Unary::new)).await;
        response.expect("the server answers").map(B::received)
    }
}

async fn connect() -> Channel {
    let incoming = TcpIncoming::bind(([127, 0, 0, 1], 0).into()).expect("a free port");
    let url = format!("http://{}", incoming.local_addr().expect("it is bound"));
    let server = Server::builder().serve_with_incoming(
        service_fn(|request| answer::<Unary>(request, Yields(0))),
        incoming.with_nodelay(Some(true)),
    );
    tokio::spawn(server);
    Channel::from_shared(url).expect("a valid URL").connect().await.expect("it is listening")
}

/// Gives way to the other tasks this many times.
#[derive(Clone, Copy, Debug)]
pub struct Yields(pub u8);

impl Wait for Yields {
    async fn wait(self) {
        for _ in 0..self.0 {
            tokio::task::yield_now().await;
        }
    }
}

/// Never answers.
#[derive(Clone, Copy, Debug)]
pub struct Forever;

impl Wait for Forever {
    fn wait(self) -> impl Future<Output = ()> {
        std::future::pending()
    }
}

/// Takes a request, waits, and replies.
pub fn answer<B: Payload>(
    request: Request<B>,
    wait: impl Wait,
) -> impl Future<Output = Result<Response<B>, Infallible>> + Send {
    wait.answer(request).map(Ok)
}
