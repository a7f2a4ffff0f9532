//! Connect: an error is JSON, as a unary reply's body or in a stream's last frame.

use bytes::Bytes;
use serde_json::{Value, json};
use tower_deadline_core::raw::Code;

use super::{envelope, refusal::Refusal};

pub(super) const END_OF_STREAM_FLAG: u8 = 0x02;

pub(super) fn unary_error(refusal: &Refusal) -> Bytes {
    error(refusal).to_string().into()
}

pub(super) fn end_of_stream_frame(refusal: &Refusal) -> Bytes {
    let end = json!({ "error": error(refusal) });
    envelope::encode(END_OF_STREAM_FLAG, end.to_string().as_bytes())
}

fn error(refusal: &Refusal) -> Value {
    let code = match refusal.code {
        Code::Expired => "deadline_exceeded",
        Code::Cancelled => "canceled",
        Code::Unavailable => "unavailable",
        Code::Malformed => "invalid_argument",
    };
    json!({ "code": code, "message": refusal.message })
}
