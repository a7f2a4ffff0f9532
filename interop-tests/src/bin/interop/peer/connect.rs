//! Serves the Connect protocol from a gRPC service, since tonic has no Connect server.
//!
//! Every failure is `unimplemented` or `unknown`, so a `deadline_exceeded` that a client reads is
//! the layer's own.

use std::future::ready;

use axum::{
    Json,
    body::{Body, to_bytes},
    extract::Request,
    middleware::Next,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{ACCEPT_ENCODING, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE},
};
use http_body::Frame;
use http_body_util::BodyExt;
use serde_json::{Value, json};
use tonic::{Code, Status};

use super::{compression::COMPRESSED, metadata::only};
use crate::protocol::{ECHO_INITIAL, ECHO_TRAILING};

const UNARY: &str = "application/proto";
const STREAMING: &str = "application/connect+proto";
const GRPC_ENCODING: &str = "grpc-encoding";
const STREAM_ENCODING: &str = "connect-content-encoding";
const MESSAGE: u8 = 0x00;
const END_OF_STREAM: u8 = 0x02;
const PREFIX_LENGTH: usize = 5;

pub async fn translate(request: Request, grpc: Next) -> Response {
    match request.headers().get(CONTENT_TYPE) {
        Some(kind) if kind == UNARY => unary(request, grpc).await.unwrap_or_else(|status| {
            let (http_status, error) = to_connect_error(&status);
            (http_status, Json(error)).into_response()
        }),
        Some(kind) if kind == STREAMING => streaming(request, grpc).await,
        _ => grpc.run(request).await,
    }
}

async fn unary(request: Request, grpc: Next) -> Result<Response, Status> {
    let broken = |error: axum::Error| Status::unknown(error.to_string());
    let (head, body) = request.into_parts();
    let flags = if head.headers.contains_key(CONTENT_ENCODING) { COMPRESSED } else { MESSAGE };
    let message = envelope(flags, &to_bytes(body, usize::MAX).await.map_err(broken)?);
    let request = Request::from_parts(head, message.into());
    let (head, mut headers, body) =
        call(request, grpc, CONTENT_ENCODING.as_str(), ACCEPT_ENCODING.as_str()).await;
    let reply = body.collect().await.map_err(broken)?;
    let trailers = reply.trailers().unwrap_or(&head);
    outcome(trailers)?;
    copy(trailers, ECHO_TRAILING, &mut headers, &format!("trailer-{ECHO_TRAILING}"));
    Ok((headers, [(CONTENT_TYPE, UNARY)], reply.to_bytes().slice(PREFIX_LENGTH..)).into_response())
}

async fn streaming(request: Request, grpc: Next) -> Response {
    let (head, headers, body) =
        call(request, grpc, STREAM_ENCODING, "connect-accept-encoding").await;
    let trailers_only = head.contains_key(Status::GRPC_STATUS).then_some(Ok(head));
    let frames =
        body.with_trailers(ready(trailers_only)).map_frame(|frame| match frame.trailers_ref() {
            Some(trailers) => Frame::data(end_of_stream(trailers)),
            None => frame,
        });
    // As a stream, since the empty body of a trailers-only reply claims a length of zero.
    let body = Body::from_stream(frames.into_data_stream());
    (headers, [(CONTENT_TYPE, STREAMING)], body).into_response()
}

/// Returns the gRPC reply's headers, the headers of the Connect reply, and the gRPC body.
///
/// Connect's names for the two compression headers differ between unary calls and streams.
async fn call(
    mut request: Request,
    grpc: Next,
    encoding: &str,
    accept_encoding: &str,
) -> (HeaderMap, HeaderMap, Body) {
    let connect = request.headers().clone();
    let headers = request.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/grpc"));
    headers.remove(CONTENT_LENGTH);
    copy(&connect, encoding, headers, GRPC_ENCODING);
    copy(&connect, accept_encoding, headers, "grpc-accept-encoding");

    let (head, body) = grpc.run(request).await.into_parts();
    let mut headers = only(&head.headers, ECHO_INITIAL);
    copy(&head.headers, GRPC_ENCODING, &mut headers, encoding);
    (head.headers, headers, body)
}

fn copy(from: &HeaderMap, name: &str, to: &mut HeaderMap, new_name: &str) {
    if let Some(value) = from.get(name) {
        to.insert(HeaderName::try_from(new_name).expect("a header's name"), value.clone());
    }
}

fn outcome(trailers: &HeaderMap) -> Result<(), Status> {
    match Status::from_header_map(trailers) {
        Some(status) if status.code() == Code::Ok => Ok(()),
        status => Err(status.unwrap_or_else(|| Status::unknown("no gRPC status"))),
    }
}

fn end_of_stream(trailers: &HeaderMap) -> Bytes {
    let mut end = json!({});
    if let Err(status) = outcome(trailers) {
        end["error"] = to_connect_error(&status).1;
    }
    if let Some(echo) = trailers.get(ECHO_TRAILING) {
        end["metadata"] = json!({ ECHO_TRAILING: [String::from_utf8_lossy(echo.as_bytes())] });
    }
    envelope(END_OF_STREAM, end.to_string().as_bytes())
}

fn to_connect_error(status: &Status) -> (StatusCode, Value) {
    let (http_status, code) = match status.code() {
        Code::Unimplemented => (StatusCode::NOT_IMPLEMENTED, "unimplemented"),
        _ => (StatusCode::INTERNAL_SERVER_ERROR, "unknown"),
    };
    (http_status, json!({ "code": code, "message": status.message() }))
}

fn envelope(flags: u8, payload: &[u8]) -> Bytes {
    [&[flags][..], &(payload.len() as u32).to_be_bytes(), payload].concat().into()
}
