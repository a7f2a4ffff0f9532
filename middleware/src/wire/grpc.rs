//! gRPC: the status travels in trailers, or in the head of a reply that has no messages.

use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, percent_decode, utf8_percent_encode};

use super::refusal::Refusal;

/// The message with which a stock tonic server answers CANCELLED when its own timer fires.
pub(crate) const CANCELLED_BY_TONIC: &str = "Timeout expired";
/// The message with which Envoy answers UNAVAILABLE when its own timer fires.
pub(crate) const TIMED_OUT_BY_ENVOY: &str = "upstream request timeout";

static STATUS: HeaderName = HeaderName::from_static("grpc-status");
static MESSAGE: HeaderName = HeaderName::from_static("grpc-message");

/// The protocol requires all but the colon, which would confuse some gRPC-Web trailer parsers.
const ESCAPED: &AsciiSet = &CONTROLS.add(b'%').add(b':');

pub(super) fn trailers(refusal: &Refusal) -> HeaderMap {
    let message = utf8_percent_encode(&refusal.message, ESCAPED).to_string();
    let message = HeaderValue::try_from(message).expect("percent-encoded text is a valid value");
    HeaderMap::from_iter([(STATUS.clone(), refusal.code.grpc().into()), (MESSAGE.clone(), message)])
}

/// The status in `headers` and its message, unless it is absent or OK.
#[inline]
pub(crate) fn grpc_failure(headers: &HeaderMap) -> Option<(i32, String)> {
    let (_, status) = headers.iter().find(|(name, status)| **name == STATUS && *status != "0")?;
    Some(parse_failure(status, headers))
}

#[cold]
fn parse_failure(status: &HeaderValue, headers: &HeaderMap) -> (i32, String) {
    const UNKNOWN: i32 = 2;
    let status = status.to_str().ok().and_then(|text| text.parse().ok()).unwrap_or(UNKNOWN);
    let message = headers.get(&MESSAGE).map_or(&[][..], HeaderValue::as_bytes);
    (status, percent_decode(message).decode_utf8_lossy().into_owned())
}
