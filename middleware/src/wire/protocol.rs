//! Tells the protocols apart, and encodes a refusal for each.

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response, StatusCode, header::CONTENT_TYPE};
use tower_deadline_core::raw::Code;

use super::{connect, grpc, refusal::Refusal};

/// The most of a peer's or a handler's message that is worth keeping.
const MAX_QUOTED_CHARS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Protocol {
    Grpc,
    GrpcWeb,
    GrpcWebText,
    ConnectUnary,
    ConnectStream,
    Http,
}

impl Protocol {
    /// How the body under these headers is framed.
    pub(super) fn of_body(headers: &HeaderMap) -> Self {
        Self::named_by(headers.get(CONTENT_TYPE))
    }

    pub(super) fn named_by(media_type: Option<&HeaderValue>) -> Self {
        let media_type = media_type.map_or(&[][..], HeaderValue::as_bytes);
        if media_type == b"application/grpc" {
            return Self::Grpc;
        }
        let is = |name: &str| match media_type.split_at_checked(name.len()) {
            Some((start, [] | [b'+' | b';' | b' ', ..])) => {
                start.eq_ignore_ascii_case(name.as_bytes())
            }
            _ => false,
        };
        [
            ("application/grpc", Self::Grpc),
            ("application/grpc-web", Self::GrpcWeb),
            ("application/grpc-web-text", Self::GrpcWebText),
            ("application/connect", Self::ConnectStream),
        ]
        .into_iter()
        .find_map(|(name, protocol)| is(name).then_some(protocol))
        .unwrap_or(Self::Http)
    }

    #[inline]
    pub(crate) fn is_grpc(self) -> bool {
        matches!(self, Self::Grpc | Self::GrpcWeb | Self::GrpcWebText)
    }

    /// Whether a reply's status travels as data, so that any chunk may be its end.
    #[inline]
    pub(crate) fn ends_in_data(self) -> bool {
        matches!(self, Self::GrpcWeb | Self::GrpcWebText | Self::ConnectStream)
    }

    #[inline]
    pub(crate) fn is_connect(self) -> bool {
        matches!(self, Self::ConnectUnary | Self::ConnectStream)
    }

    /// Whether bodies are sequences of length-prefixed messages.
    #[inline]
    pub(crate) fn is_framed(self) -> bool {
        self.is_grpc() || self == Self::ConnectStream
    }

    /// The content type for a refusal, if it must repeat the codec that the request named.
    ///
    /// Returns `None` for `proto`, which is what a refusal names otherwise.
    pub(crate) fn content_type_to_echo(self, headers: &HeaderMap) -> Option<HeaderValue> {
        const MAX_CODEC: usize = 32;
        let framing = match self {
            Self::Grpc => "application/grpc",
            Self::GrpcWeb => "application/grpc-web",
            Self::GrpcWebText => "application/grpc-web-text",
            Self::ConnectStream => "application/connect",
            Self::ConnectUnary | Self::Http => return None,
        };
        let media_type = headers.get(CONTENT_TYPE)?.to_str().ok()?.split(';').next()?;
        let codec = media_type.split_once('+')?.1.trim();
        let is_token = |byte: u8| byte.is_ascii_alphanumeric() || b"-._+".contains(&byte);
        let is_plain = (1..=MAX_CODEC).contains(&codec.len()) && codec.bytes().all(is_token);
        (is_plain && codec != "proto").then(|| format!("{framing}+{codec}").try_into().ok())?
    }

    /// The whole reply to a call that has had no response head yet.
    pub(crate) fn refuse(
        self,
        refusal: &Refusal,
        echoed_content_type: Option<HeaderValue>,
        http_expiry_status: StatusCode,
    ) -> Response<Bytes> {
        let ok = StatusCode::OK;
        let (status, content_type, body) = match self {
            Self::Grpc => (ok, "application/grpc", Bytes::new()),
            Self::GrpcWeb => (ok, "application/grpc-web+proto", Bytes::new()),
            Self::GrpcWebText => (ok, "application/grpc-web-text+proto", Bytes::new()),
            Self::ConnectStream => {
                (ok, "application/connect+proto", connect::end_of_stream_frame(refusal))
            }
            Self::ConnectUnary => {
                (refusal.code.http(), "application/json", connect::unary_error(refusal))
            }
            Self::Http => {
                let status = match refusal.code {
                    Code::Expired => http_expiry_status,
                    code => code.http(),
                };
                (status, "text/plain; charset=utf-8", format!("{}\n", refusal.message).into())
            }
        };
        let mut response = Response::new(body);
        *response.status_mut() = status;
        if self.is_grpc() {
            *response.headers_mut() = grpc::trailers(refusal);
        }
        let content_type = echoed_content_type.unwrap_or(HeaderValue::from_static(content_type));
        response.headers_mut().insert(CONTENT_TYPE, content_type);
        response
    }
}

/// Describes the failure that a response head reports, in bounded and escaped text.
pub(crate) fn describe_failure(status: StatusCode, headers: &HeaderMap) -> Option<String> {
    if status.is_server_error() {
        return Some(format!("HTTP {status}"));
    }
    let (status, message) = grpc::grpc_failure(headers)?;
    let message: String = message.chars().take(MAX_QUOTED_CHARS).collect();
    Some(format!("gRPC status {status}: {message:?}"))
}
