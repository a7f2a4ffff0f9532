//! Reports which messages were compressed, which tonic hides from handlers and callers.

use std::mem;

use axum::{extract::Request, middleware::Next, response::Response};
use bytes::Bytes;
use http_body_util::BodyExt;
use tonic::body::Body;
use tower::BoxError;

use crate::protocol::{CALL_ID, Event, GZIP, Messages};

/// The first byte of a compressed gRPC message.
pub const COMPRESSED: u8 = 0x01;

/// Lets the server compress only the replies that the runner asks for.
pub async fn on_request(mut request: Request, next: Next) -> Response {
    let headers = request.headers_mut();
    if headers.get(GZIP).is_none_or(|messages| messages != Messages::Replies.as_str()) {
        headers.remove("grpc-accept-encoding");
    }
    if !headers.contains_key(GZIP) {
        return next.run(request).await;
    }
    let id = String::from_utf8_lossy(headers[CALL_ID].as_bytes()).into_owned();
    let watched = |body, messages| axum::body::Body::new(watch(body, id.clone(), messages));
    let response = next.run(request.map(|body| watched(body, Messages::Tasks))).await;
    response.map(|body| watched(body, Messages::Replies))
}

/// Reports it if the first message of `body` is compressed.
pub fn watch<B>(body: B, id: String, messages: Messages) -> Body
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let mut is_first = true;
    Body::new(body.map_frame(move |frame| {
        if let Some(&flag) = frame.data_ref().and_then(|data| data.first())
            && mem::take(&mut is_first)
            && flag == COMPRESSED
        {
            Event::Compressed { id: id.clone(), messages }.report();
        }
        frame
    }))
}
