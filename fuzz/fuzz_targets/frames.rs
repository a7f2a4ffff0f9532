//! Any bytes in any chunks as a response body, which then stalls until its deadline.

#![no_main]

use std::convert::Infallible;

use arbitrary::Arbitrary;
use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::{BodyExt, Empty, StreamBody};
use libfuzzer_sys::fuzz_target;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::DeadlineLayer;
use tower_deadline_fuzz::on_a_paused_clock;

#[derive(Arbitrary, Clone, Copy, Debug, PartialEq)]
enum Protocol {
    Grpc,
    GrpcWeb,
    GrpcWebText,
    Connect,
}

/// Where a reader stands after some bytes.
#[derive(Debug, PartialEq)]
enum Position {
    Lost,
    BetweenMessages,
    AfterTheStatus,
}

impl Protocol {
    fn content_type(self) -> &'static str {
        match self {
            Self::Grpc => "application/grpc",
            Self::GrpcWeb => "application/grpc-web",
            Self::GrpcWebText => "application/grpc-web-text",
            Self::Connect => "application/connect+proto",
        }
    }

    fn decode(self, wire: &[u8]) -> Option<Vec<u8>> {
        if self != Self::GrpcWebText {
            return Some(wire.to_vec());
        }
        let groups = wire.chunks(4).map(|group| STANDARD.decode(group).ok());
        Some(groups.collect::<Option<Vec<_>>>()?.concat())
    }

    /// Reads the whole body at once, unlike the tracker.
    fn position(self, wire: &[u8]) -> Position {
        let status_flag = match self {
            Self::Grpc => 0,
            Self::GrpcWeb | Self::GrpcWebText => 0x80,
            Self::Connect => 0x02,
        };
        let Some(bytes) = self.decode(wire) else { return Position::Lost };
        let (mut rest, mut position) = (&bytes[..], Position::BetweenMessages);
        while let Some((&[flag, a, b, c, d], after)) = rest.split_first_chunk() {
            let Some(after) = after.get(u32::from_be_bytes([a, b, c, d]) as usize..) else { break };
            rest = after;
            if flag & status_flag != 0 {
                position = Position::AfterTheStatus;
            }
        }
        if rest.is_empty() { position } else { Position::Lost }
    }
}

#[derive(Arbitrary, Debug)]
enum Piece {
    Frame { flag: u8, payload: Vec<u8> },
    Noise(Vec<u8>),
}

#[derive(Arbitrary, Debug)]
struct Input {
    protocol: Protocol,
    chunk_sizes: Vec<u8>,
    pieces: Vec<Piece>,
}

impl Input {
    fn chunks(&self) -> Vec<Bytes> {
        let encode = |piece: &Piece| match piece {
            Piece::Noise(bytes) => bytes.clone(),
            Piece::Frame { flag, payload } => {
                let frame = [&[*flag][..], &(payload.len() as u32).to_be_bytes(), payload].concat();
                match self.protocol {
                    Protocol::GrpcWebText => STANDARD.encode(frame).into(),
                    _ => frame,
                }
            }
        };
        let mut wire: Bytes = self.pieces.iter().flat_map(encode).collect();
        let sizes = self.chunk_sizes.iter().map(|&size| usize::from(size)).chain([usize::MAX]);
        sizes.map(|size| wire.split_to(size.min(wire.len()))).collect()
    }
}

/// The data that the caller gets, the status in the trailers, and whether the body failed.
async fn receive(protocol: Protocol, chunks: Vec<Bytes>) -> (Vec<u8>, Option<String>, bool) {
    let handler = service_fn(move |_| {
        let frames = stream::iter(chunks.clone()).chain(stream::pending());
        let body = StreamBody::new(frames.map(|chunk| Ok::<_, Infallible>(Frame::data(chunk))));
        async move { Response::builder().header("content-type", protocol.content_type()).body(body) }
    });
    let request = Request::post("/").header("grpc-timeout", "1m").body(Empty::<Bytes>::new());
    let response = DeadlineLayer.layer(handler).oneshot(request.unwrap()).await.unwrap();
    let (mut body, mut data, mut status) = (response.into_body(), Vec::new(), None);
    while let Some(frame) = body.frame().await {
        match frame.map(Frame::into_trailers) {
            Ok(Ok(trailers)) => status = Some(trailers["grpc-status"].to_str().unwrap().into()),
            Ok(Err(frame)) => data.extend(frame.into_data().unwrap()),
            Err(_) => return (data, status, true),
        }
    }
    (data, status, false)
}

fuzz_target!(|input: Input| {
    let (protocol, chunks) = (input.protocol, input.chunks());
    let sent = chunks.concat();
    let (data, status, has_failed) = on_a_paused_clock(receive(protocol, chunks));

    // A body that carries its own status ends there, and nothing is added to it.
    if !has_failed
        && sent.starts_with(&data)
        && protocol.position(&data) == Position::AfterTheStatus
    {
        return;
    }
    let ending = data.strip_prefix(&sent[..]).expect("the handler's bytes pass unchanged");
    match protocol.position(&sent) {
        Position::Lost => assert!(has_failed && ending.is_empty() && status.is_none()),
        Position::AfterTheStatus => panic!("the body went on after its status"),
        Position::BetweenMessages if protocol == Protocol::Grpc => {
            assert!(!has_failed && ending.is_empty() && status.as_deref() == Some("4"));
        }
        Position::BetweenMessages => {
            assert!(!has_failed && protocol.position(ending) == Position::AfterTheStatus);
            let text = String::from_utf8_lossy(&protocol.decode(ending).unwrap()).into_owned();
            assert!(text.contains("grpc-status:4\r\n") || text.contains("\"deadline_exceeded\""));
        }
    }
});
