//! gRPC-Web: the trailers travel as the body's last frame, in base64 for the text variant.

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;

use super::{envelope, grpc, refusal::Refusal};

pub(super) const TRAILER_FLAG: u8 = 0x80;

pub(super) fn trailer_frame(refusal: &Refusal) -> Bytes {
    let mut lines = Vec::new();
    for (name, value) in &grpc::trailers(refusal) {
        lines.extend([name.as_str().as_bytes(), b":", value.as_bytes(), b"\r\n"].concat());
    }
    envelope::encode(TRAILER_FLAG, &lines)
}

pub(super) fn text_trailer_frame(refusal: &Refusal) -> Bytes {
    STANDARD.encode(trailer_frame(refusal)).into()
}

/// Decodes a text body, whose chunks split groups of four and whose padding can come anywhere.
#[derive(Debug, Default)]
pub(super) struct TextDecoder {
    partial_group: Vec<u8>,
}

impl TextDecoder {
    /// The bytes that `chunk` completes, or `None` if it is not base64.
    pub(super) fn decode(&mut self, chunk: &[u8]) -> Option<Vec<u8>> {
        let text = [&self.partial_group, chunk].concat();
        let (mut groups, partial_group) = text.split_at(text.len() - text.len() % 4);
        self.partial_group = partial_group.to_vec();

        let mut bytes = Vec::new();
        while !groups.is_empty() {
            let padded = groups.chunks_exact(4).position(|group| group[3] == b'=');
            let (run, rest) = groups.split_at(padded.map_or(groups.len(), |index| (index + 1) * 4));
            STANDARD.decode_vec(run, &mut bytes).ok()?;
            groups = rest;
        }
        Some(bytes)
    }

    pub(super) fn is_between_groups(&self) -> bool {
        self.partial_group.is_empty()
    }
}
