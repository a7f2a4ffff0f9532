//! The length prefix that gRPC, gRPC-Web and Connect streams put before each message.

use bytes::Bytes;

/// A flag byte and a big-endian length.
pub(super) const PREFIX: usize = 5;

pub(super) fn encode(flag: u8, payload: &[u8]) -> Bytes {
    let length = u32::try_from(payload.len()).expect("a status is far below 4 GiB");
    [&[flag][..], &length.to_be_bytes(), payload].concat().into()
}
