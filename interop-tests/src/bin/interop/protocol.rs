//! What the runner and a peer's driver say to each other, one JSON object a line.
//!
//! A driver reads [`Order`]s on standard input, writes [`Event`]s on standard output, and exits when
//! its input ends. It judges nothing. The values of binary metadata are in base64.

use std::{collections::HashMap, net::SocketAddr, time::Duration};

use serde::{Deserialize, Serialize};

/// Names a call, so that the client's events, the server's events and the span can be joined.
pub const CALL_ID: &str = "x-call-id";
/// The addresses, separated by spaces, that a unary call travels on to after its wait.
pub const NEXT_HOPS: &str = "x-next-hops";
/// Asks the layered server to apply [`SERVER_LIMIT`].
pub const CAPPED: &str = "x-capped";
pub const SERVER_LIMIT: Duration = Duration::from_secs(2);
/// The size of each reply's payload, separated by spaces. Further replies are empty.
pub const REPLY_SIZES: &str = "x-reply-sizes";
/// Asks the handler to answer its first task with UNKNOWN and this message.
pub const FAIL_WITH: &str = "x-fail-with-bin";
/// Holds [`Call::gzip`]. The server compresses its replies if this is `replies`.
pub const GZIP: &str = "x-gzip";
/// The server sends this back in its initial metadata.
pub const ECHO_INITIAL: &str = "x-grpc-test-echo-initial";
/// The server sends this back in its trailing metadata.
pub const ECHO_TRAILING: &str = "x-grpc-test-echo-trailing-bin";

/// The name under which a hop forwards the call `id`.
pub fn onward_id(id: &str) -> String {
    format!("{id}+")
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "order", rename_all = "snake_case")]
pub enum Order {
    Call {
        id: String,
        target: SocketAddr,
        metadata: HashMap<String, String>,
        #[serde(flatten)]
        call: Call,
    },
    Cancel {
        id: String,
    },
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(default)]
pub struct Call {
    pub method: Method,
    /// Replaces the method's own path.
    pub path: Option<String>,
    pub budget_ms: Option<u64>,
    pub wait_ms: u64,
    /// How many replies a download asks for.
    pub count: u64,
    /// The client sends one task for each of these, with a payload of that many zeros.
    pub sizes: Vec<usize>,
    /// Whether the client waits for a reply after each task.
    pub in_turns: bool,
    /// Whether the client leaves its stream of tasks unfinished.
    pub hold_open: bool,
    /// The messages that must be compressed. The client compresses its tasks in either case,
    /// because grpc-go compresses replies only then.
    pub gzip: Option<Messages>,
}

impl Default for Call {
    fn default() -> Self {
        Self {
            method: Method::Unary,
            path: None,
            budget_ms: None,
            wait_ms: 0,
            count: 0,
            sizes: vec![0],
            in_turns: false,
            hold_open: false,
            gzip: None,
        }
    }
}

/// One direction of a call.
#[derive(Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Messages {
    Tasks,
    Replies,
}

impl Messages {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Tasks => "tasks",
            Self::Replies => "replies",
        }
    }
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub enum Method {
    Unary,
    Download,
    Upload,
    Chat,
}

#[derive(Serialize, Deserialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    /// The driver is ready. One that is only a client has no port.
    Listening { port: Option<u16> },
    /// A handler began, with this much of its deadline left.
    Started { id: String, budget_ms: Option<f64> },
    /// A handler received a task with a payload of this size.
    Received { id: String, size: usize },
    /// A handler ran to its end, or was stopped.
    Ended { id: String, finished: bool },
    /// The client received a reply with a payload of this size.
    Reply { id: String, size: usize },
    /// The first of these messages was marked as compressed. Only the Rust peers report this.
    Compressed { id: String, messages: Messages },
    /// The client's call is over.
    Status {
        id: String,
        code: i32,
        message: String,
        #[serde(flatten)]
        echoes: Echoes,
    },
}

/// What a client that succeeded found under [`ECHO_INITIAL`] and [`ECHO_TRAILING`].
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Echoes {
    pub initial: Option<String>,
    pub trailing: Option<String>,
}

impl Event {
    pub fn report(&self) {
        println!("{}", serde_json::json!(self));
    }
}
