//! Reads metadata, and sends it back.

use std::future::ready;

use axum::{body::Body, extract::Request, middleware::Next, response::Response};
use http::{HeaderMap, HeaderName};
use http_body_util::BodyExt;
use tonic::metadata::MetadataMap;

use crate::protocol::{ECHO_INITIAL, ECHO_TRAILING};

/// This is middleware because tonic's unary handlers cannot write trailers.
pub async fn echo(request: Request, next: Next) -> Response {
    let initial = only(request.headers(), ECHO_INITIAL);
    let trailing = only(request.headers(), ECHO_TRAILING);
    let mut response = next.run(request).await;
    response.headers_mut().extend(initial);
    if trailing.is_empty() {
        return response;
    }
    response.map(|body| Body::new(body.with_trailers(ready(Some(Ok(trailing))))))
}

pub fn text<'a>(metadata: &'a MetadataMap, name: &str) -> Option<&'a str> {
    metadata.get(name)?.to_str().ok()
}

/// The entries of `headers` under `name`.
pub fn only(headers: &HeaderMap, name: &'static str) -> HeaderMap {
    let values = headers.get_all(name).iter();
    values.map(|value| (HeaderName::from_static(name), value.clone())).collect()
}
