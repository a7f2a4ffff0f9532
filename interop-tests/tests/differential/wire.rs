//! Reads the bytes that each end writes, to learn when a call was sent and reset.

use std::{collections::BTreeMap, mem, sync::Arc};

use http::{HeaderMap, HeaderValue};

use crate::{
    context::Context,
    scenario::{Protocol, RpcId},
    trace::{Event, Part},
};

const ID_HEADER: &str = "x-call";
/// A call's id is a marker and then its bits, written with the last two of these characters.
const PLAIN: [u8; 4] = *b"&*XZ";
/// HPACK's Huffman code gives each of them one whole byte, so finding an id needs no decoder.
const HUFFMAN: [u8; 4] = [0xf8, 0xf9, 0xfc, 0xfd];
const ID_BITS: usize = 8;

const PREFACE_LEN: usize = 24;
const FRAME_HEADER_LEN: usize = 9;
const DATA: u8 = 0;
const HEADERS: u8 = 1;
const RST_STREAM: u8 = 3;
const END_STREAM: u8 = 1;

pub fn write_id(headers: &mut HeaderMap, id: RpcId) {
    let number = id.index << 1 | id.hop;
    assert!(number < 1 << ID_BITS, "{id:?} does not fit in {ID_BITS} bits");
    let [a, b, digits @ ..] = PLAIN;
    let bits = (0..ID_BITS).rev().map(|bit| digits[number >> bit & 1]);
    let text: Vec<u8> = [a, b, a, b].into_iter().chain(bits).collect();
    let mut value = HeaderValue::from_bytes(&text).unwrap();
    // HPACK never replaces a sensitive value with an index.
    value.set_sensitive(true);
    headers.insert(ID_HEADER, value);
}

pub fn read_id(headers: &HeaderMap) -> RpcId {
    find_id(headers[ID_HEADER].as_bytes(), PLAIN)
}

fn find_id(head: &[u8], [a, b, _, one]: [u8; 4]) -> RpcId {
    let start =
        head.windows(4).position(|bytes| bytes == [a, b, a, b]).expect("a head has an id") + 4;
    let digits = head[start..start + ID_BITS].iter();
    let number = digits.fold(0, |number, &digit| number << 1 | usize::from(digit == one));
    RpcId { index: number >> 1, hop: number & 1 }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Server,
}

/// Parses one connection.
pub struct Tap {
    context: Arc<Context>,
    parsers: [Parser; 2],
    /// The open streams. Under HTTP/1.1 that is the latest request, as stream 0.
    streams: BTreeMap<u32, Stream>,
    is_client_blocked: bool,
}

#[derive(Default)]
struct Parser {
    /// The bytes to skip before the next frame.
    skip: usize,
    frame: Vec<u8>,
}

struct Stream {
    id: RpcId,
    sides: [Written; 2],
}

#[derive(Default)]
struct Written {
    head_count: usize,
    byte_count: usize,
    has_ended: bool,
}

impl Tap {
    pub fn new(context: Arc<Context>) -> Self {
        let client = Parser { skip: PREFACE_LEN, frame: Vec::new() };
        Self {
            context,
            parsers: [client, Parser::default()],
            streams: BTreeMap::new(),
            is_client_blocked: false,
        }
    }

    pub fn record_write(&mut self, side: Side, mut bytes: &[u8]) {
        if self.context.scenario.protocol != Protocol::Http1 {
            while let Some(frame) = self.parsers[side as usize].parse_frame(&mut bytes) {
                self.record_frame(side, &frame);
            }
        } else if bytes.starts_with(b"POST ") {
            self.open_stream(0, find_id(bytes, PLAIN));
        }
    }

    pub fn record_close(&mut self, side: Side) {
        while let Some((&stream, _)) = self.streams.first_key_value() {
            self.end_stream(stream, side);
        }
    }

    /// Only HTTP/1.1 sockets block, so the event belongs to the latest request.
    pub fn record_backpressure(&mut self, side: Side, is_blocked: bool) {
        if side == Side::Client
            && mem::replace(&mut self.is_client_blocked, is_blocked) != is_blocked
            && let Some(stream) = self.streams.get(&0)
        {
            let event = if is_blocked { Event::WriteBlocked } else { Event::WriteResumed };
            self.context.record_event(stream.id, event);
        }
    }

    fn open_stream(&mut self, stream: u32, id: RpcId) {
        self.context.record_event(id, Event::Sent);
        self.streams.insert(stream, Stream { id, sides: Default::default() });
    }

    fn end_stream(&mut self, stream: u32, side: Side) {
        let event = if side == Side::Client { Event::Reset } else { Event::Closed };
        self.context.record_event(self.streams.remove(&stream).unwrap().id, event);
    }

    fn record_frame(&mut self, side: Side, frame: &[u8]) {
        let (kind, flags) = (frame[3], frame[4]);
        let number = u32::from_be_bytes(frame[5..FRAME_HEADER_LEN].try_into().unwrap());
        // No request here has trailers.
        if (side, kind) == (Side::Client, HEADERS) {
            self.open_stream(number, find_id(&frame[FRAME_HEADER_LEN..], HUFFMAN));
        }
        let Some(stream) = self.streams.get_mut(&number) else { return };
        let written = &mut stream.sides[side as usize];
        match kind {
            HEADERS => written.head_count += 1,
            DATA => written.byte_count += read_payload_length(frame),
            RST_STREAM => return self.end_stream(number, side),
            _ => return,
        }
        if flags & END_STREAM != 0 {
            written.has_ended = true;
            let last = if kind == DATA { "DATA" } else { "HEADERS" };
            let text = format!(
                "{} HEADERS, {} bytes, {last} last",
                written.head_count, written.byte_count
            );
            let part = [Part::RequestFrames, Part::ResponseFrames][side as usize];
            self.context.record_event(stream.id, Event::Captured(part, text));
            if stream.sides.iter().all(|written| written.has_ended) {
                self.end_stream(number, Side::Server);
            }
        }
    }
}

impl Parser {
    /// Takes the next frame's header from `bytes`, and its payload too if it is HEADERS.
    fn parse_frame(&mut self, bytes: &mut &[u8]) -> Option<Vec<u8>> {
        let skipped = self.skip.min(bytes.len());
        (self.skip, *bytes) = (self.skip - skipped, &bytes[skipped..]);
        self.fill_frame(bytes, FRAME_HEADER_LEN)?;
        match self.frame[3] {
            HEADERS => {
                self.fill_frame(bytes, FRAME_HEADER_LEN + read_payload_length(&self.frame))?
            }
            _ => self.skip = read_payload_length(&self.frame),
        }
        Some(mem::take(&mut self.frame))
    }

    fn fill_frame(&mut self, bytes: &mut &[u8], len: usize) -> Option<()> {
        let (taken, rest) = bytes.split_at(len.saturating_sub(self.frame.len()).min(bytes.len()));
        self.frame.extend_from_slice(taken);
        *bytes = rest;
        (self.frame.len() >= len).then_some(())
    }
}

fn read_payload_length(frame: &[u8]) -> usize {
    u32::from_be_bytes([0, frame[0], frame[1], frame[2]]) as usize
}
