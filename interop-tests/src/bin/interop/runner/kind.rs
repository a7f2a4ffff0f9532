//! The implementations under test: how each is started, and what it can do.

use std::{env, fmt, path::Path};

use serde::Deserialize;
use tokio::process::Command;

use crate::{
    Result,
    protocol::{Call, Messages, Method},
};

#[derive(Clone, Copy, PartialEq, Eq, Hash, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Kind {
    /// tonic with this library's layers.
    Layers,
    Tonic,
    Go,
    Java,
    Python,
    Node,
    Connect,
    Web,
    WebText,
}

impl Kind {
    pub const CLIENTS: [Self; 9] = [
        Self::Layers,
        Self::Tonic,
        Self::Go,
        Self::Java,
        Self::Python,
        Self::Node,
        Self::Connect,
        Self::Web,
        Self::WebText,
    ];
    pub const OTHER_SERVERS: [Self; 5] =
        [Self::Tonic, Self::Go, Self::Java, Self::Python, Self::Node];

    /// `built` is the directory that `peers/install` filled.
    pub fn command(self, built: &Path) -> Result<Command> {
        let (program, arguments): (_, &[&str]) = match self {
            Self::Layers => (env::current_exe()?, &["peer", "--layers"]),
            Self::Tonic => (env::current_exe()?, &["peer"]),
            Self::Go => (built.join("go/driver"), &[]),
            Self::Java => {
                ("java".into(), &["-XX:TieredStopAtLevel=1", "-classpath", "java:java/*", "Driver"])
            }
            Self::Python => ("python3".into(), &["python/driver.py"]),
            Self::Node => ("node".into(), &["node/grpc-js.mjs"]),
            Self::Connect => ("node".into(), &["node/connect.mjs", "connect"]),
            Self::Web => ("node".into(), &["node/connect.mjs", "grpc-web"]),
            Self::WebText => ("node".into(), &["node/grpc-web.mjs"]),
        };
        let mut command = Command::new(program);
        command.args(arguments).current_dir(built);
        Ok(command)
    }

    pub fn is_grpc_web(self) -> bool {
        matches!(self, Self::Web | Self::WebText)
    }

    /// gRPC-Web has no client streams, and neither of its clients has compression.
    pub fn can_call(self, call: &Call) -> bool {
        !self.is_grpc_web()
            || matches!(call.method, Method::Unary | Method::Download) && call.gzip.is_none()
    }

    /// A grpc-js server cannot compress its replies.
    pub fn can_serve(self, call: &Call) -> bool {
        self != Self::Node || call.gzip != Some(Messages::Replies)
    }

    /// The least and the most that this client may write for a budget.
    pub fn stamp_range_ms(self, budget_ms: f64) -> (f64, f64) {
        match self {
            Self::Layers => (budget_ms.min(f64::from(i32::MAX)), budget_ms),
            Self::Python => (budget_ms, budget_ms * 1.025 + 2.0),
            // The rest round up to the unit that fits eight digits: seconds, for 30 days.
            _ if budget_ms >= 1e8 => (budget_ms, budget_ms + 1e3),
            _ => (budget_ms, budget_ms + 1.0),
        }
    }
}

impl fmt::Display for Kind {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Layers => "layers",
            Self::Tonic => "tonic",
            Self::Go => "grpc-go",
            Self::Java => "grpc-java",
            Self::Python => "grpcio",
            Self::Node => "grpc-js",
            Self::Connect => "Connect",
            Self::Web => "gRPC-Web",
            Self::WebText => "gRPC-Web text",
        })
    }
}
