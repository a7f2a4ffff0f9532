//! Answers a refused request in its own protocol.

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Response, StatusCode, header::RETRY_AFTER, request::Parts};
use http_body_util::{Either, Full};

use super::{Refused, request::record_refusal};
use crate::wire::{Code, Protocol, Refusal};

const RETRY_PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");

/// The body of an [`AdmissionService`](super::AdmissionService)'s response: the inner service's,
/// or a refusal.
pub type ResponseBody<B> = Either<B, Full<Bytes>>;

pub(super) fn refuse<B>(head: &Parts, refused: Refused) -> Response<ResponseBody<B>> {
    record_refusal(head, refused);
    let protocol = Protocol::of_request(&head.headers, &head.uri);
    let refusal = Refusal { code: refused.code(), message: refused.to_string() };
    let content_type = protocol.content_type_to_echo(&head.headers);
    let mut response = protocol.refuse(&refusal, content_type, StatusCode::GATEWAY_TIMEOUT);
    if refusal.code == Code::Unavailable {
        // One second is the shortest pause that `Retry-After` can ask for.
        let (name, pause) =
            if protocol.is_grpc() { (RETRY_PUSHBACK, "1000") } else { (RETRY_AFTER, "1") };
        response.headers_mut().insert(name, HeaderValue::from_static(pause));
    }
    response.map(|body| Either::Right(Full::new(body)))
}
