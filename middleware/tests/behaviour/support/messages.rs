//! Builds requests and responses, and reads bodies.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use http::{HeaderMap, Request, Response};
use http_body::{Body, Frame};
use http_body_util::{BodyExt, StreamBody};
use tower::BoxError;
use tower_deadline::server::ResponseBody;

pub type AnyBody = axum::body::Body;

pub const GRPC: (&str, &str) = ("content-type", "application/grpc");

pub fn make_full_body(bytes: impl Into<Bytes>) -> AnyBody {
    AnyBody::from(bytes.into())
}

pub fn make_stream_body(frames: impl Stream<Item = Frame<Bytes>> + Send + 'static) -> AnyBody {
    AnyBody::new(StreamBody::new(frames.map(Ok::<_, Infallible>)))
}

/// Encodes `payload` as a length-prefixed gRPC message.
pub fn encode_message(payload: &[u8]) -> Bytes {
    [&[0][..], &u32::try_from(payload.len()).unwrap().to_be_bytes(), payload].concat().into()
}

pub fn make_ok_trailers() -> Frame<Bytes> {
    Frame::trailers(HeaderMap::from_iter([("grpc-status".parse().unwrap(), 0.into())]))
}

pub fn make_request(headers: &[(&str, &str)]) -> Request<AnyBody> {
    let request = headers
        .iter()
        .fold(Request::post("/"), |builder, (name, value)| builder.header(*name, *value));
    request.body(make_full_body("")).unwrap()
}

pub fn make_response(content_type: &str, body: AnyBody) -> Response<AnyBody> {
    Response::builder().header("content-type", content_type).body(body).unwrap()
}

pub fn make_ok_response() -> Response<AnyBody> {
    Response::new(make_full_body("ok"))
}

/// Everything that a body delivered.
#[derive(Debug, Default)]
pub struct Received {
    pub data: Vec<u8>,
    pub trailers: Option<HeaderMap>,
    pub error: Option<BoxError>,
}

impl Received {
    pub async fn collect(body: impl Body<Data = Bytes, Error: Into<BoxError>>) -> Self {
        let (mut body, mut received) = (Box::pin(body), Self::default());
        while let Some(frame) = body.frame().await {
            match frame.map(Frame::into_data) {
                Ok(Ok(data)) => received.data.extend(data),
                Ok(Err(frame)) => received.trailers = frame.into_trailers().ok(),
                Err(error) => return Self { error: Some(error.into()), ..received },
            }
        }
        received
    }

    pub fn text(&self) -> String {
        String::from_utf8_lossy(&self.data).into()
    }

    pub fn grpc_status(&self) -> Option<&str> {
        self.trailers.as_ref()?.get("grpc-status")?.to_str().ok()
    }
}

pub async fn read_text(
    response: Response<impl Body<Data = Bytes, Error: Into<BoxError>>>,
) -> String {
    Received::collect(response.into_body()).await.text()
}

pub fn make_request_with_timeout(budget: &str) -> Request<AnyBody> {
    make_request(&[("grpc-timeout", budget)])
}

/// Returns a gRPC response whose body is `messages` followed by OK trailers.
pub fn make_grpc_response(
    messages: impl Stream<Item = Frame<Bytes>> + Send + 'static,
) -> Response<AnyBody> {
    let frames = messages.chain(stream::iter([make_ok_trailers()]));
    make_response("application/grpc", make_stream_body(frames))
}

pub fn make_status_response(status: u16) -> Response<AnyBody> {
    Response::builder().status(status).body(make_full_body("")).unwrap()
}

/// Returns the `grpc-status`, from the trailers or a trailers-only head, and the body's data.
pub async fn read_grpc_reply(response: Response<ResponseBody>) -> (String, Vec<u8>) {
    let (head, body) = response.into_parts();
    let received = Received::collect(body).await;
    let trailers = received.trailers.unwrap_or(head.headers);
    (trailers["grpc-status"].to_str().unwrap().into(), received.data)
}
