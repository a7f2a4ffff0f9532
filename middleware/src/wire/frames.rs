//! Follows the length-prefixed frames of a body, to know where it may be ended.

use bytes::Bytes;
use http::{HeaderMap, header::CONTENT_ENCODING};
use http_body::Frame;

use super::{connect, envelope::PREFIX, grpc, grpc_web, protocol::Protocol, refusal::Refusal};

/// Tracks a body's position in its sequence of messages, however its chunks split them.
#[derive(Debug)]
pub(crate) struct FrameTracker {
    /// `Http` where the body has no frames, or none that can be read.
    protocol: Protocol,
    text: Option<Box<grpc_web::TextDecoder>>,
    prefix: [u8; PREFIX],
    prefix_seen: u8,
    payload_left: u32,
    messages: u32,
    has_last_frame: bool,
}

impl FrameTracker {
    /// Starts on the body that follows a head with these headers.
    pub(crate) fn new(headers: &HeaderMap) -> Self {
        let is_compressed = headers.get(CONTENT_ENCODING).is_some_and(|name| name != "identity");
        Self::of(if is_compressed { Protocol::Http } else { Protocol::of_body(headers) })
    }

    /// A position at which no ending is valid.
    pub(crate) fn unframed() -> Self {
        Self::of(Protocol::Http)
    }

    #[inline]
    fn of(protocol: Protocol) -> Self {
        Self {
            protocol,
            text: (protocol == Protocol::GrpcWebText).then(Box::default),
            prefix: [0; PREFIX],
            prefix_seen: 0,
            payload_left: 0,
            messages: 0,
            has_last_frame: false,
        }
    }

    pub(crate) fn advance(&mut self, chunk: &[u8]) {
        match (self.protocol, &mut self.text) {
            (Protocol::Http, _) => {}
            (_, None) => self.advance_binary(chunk),
            (_, Some(text)) => match text.decode(chunk) {
                Some(bytes) => self.advance_binary(&bytes),
                None => self.protocol = Protocol::Http,
            },
        }
    }

    fn advance_binary(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = bytes.len().min(self.payload_left as usize);
            self.payload_left -= skipped as u32;
            bytes = &bytes[skipped..];
            let Some((&byte, rest)) = bytes.split_first() else { return };
            if let (0, Some((prefix, rest))) = (self.prefix_seen, bytes.split_first_chunk()) {
                self.start_frame(*prefix);
                bytes = rest;
                continue;
            }
            self.prefix[usize::from(self.prefix_seen)] = byte;
            self.prefix_seen += 1;
            bytes = rest;
            if usize::from(self.prefix_seen) == PREFIX {
                self.start_frame(self.prefix);
            }
        }
    }

    fn start_frame(&mut self, [flag, length @ ..]: [u8; PREFIX]) {
        let last_frame_flag = match self.protocol {
            Protocol::GrpcWeb | Protocol::GrpcWebText => grpc_web::TRAILER_FLAG,
            Protocol::ConnectStream => connect::END_OF_STREAM_FLAG,
            _ => 0,
        };
        self.prefix_seen = 0;
        self.payload_left = u32::from_be_bytes(length);
        if flag & last_frame_flag == 0 {
            self.messages = self.messages.saturating_add(1);
        } else {
            self.has_last_frame = true;
        }
    }

    pub(crate) fn is_between_frames(&self) -> bool {
        self.protocol != Protocol::Http
            && self.prefix_seen == 0
            && self.payload_left == 0
            && self.text.as_ref().is_none_or(|text| text.is_between_groups())
    }

    /// Whether the frame that carries the body's own status has begun.
    pub(crate) fn has_status(&self) -> bool {
        self.has_last_frame
    }

    /// Whether the body has carried its own status, after which nothing may follow.
    pub(crate) fn has_ended(&self) -> bool {
        self.has_last_frame && self.is_between_frames()
    }

    /// Whether the body so far is one whole message, as a unary reply is.
    pub(crate) fn is_one_message(&self) -> bool {
        self.messages == 1 && self.is_between_frames()
    }

    /// The frame that ends the body with `refusal`, if one is valid at this position.
    pub(crate) fn ending(&self, refusal: &Refusal) -> Option<Frame<Bytes>> {
        if !self.is_between_frames() {
            return None;
        }
        match self.protocol {
            Protocol::Grpc => Some(Frame::trailers(grpc::trailers(refusal))),
            Protocol::GrpcWeb => Some(Frame::data(grpc_web::trailer_frame(refusal))),
            Protocol::GrpcWebText => Some(Frame::data(grpc_web::text_trailer_frame(refusal))),
            Protocol::ConnectStream => Some(Frame::data(connect::end_of_stream_frame(refusal))),
            Protocol::ConnectUnary | Protocol::Http => None,
        }
    }
}
