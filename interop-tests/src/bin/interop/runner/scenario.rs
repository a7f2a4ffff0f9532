//! The contents of `scenarios.json`.

use base64::{Engine, prelude::BASE64_STANDARD};
use serde::Deserialize;
use tonic::Code;

use super::kind::Kind;
use crate::{
    Result,
    protocol::{CAPPED, Call, ECHO_INITIAL, ECHO_TRAILING, Echoes, FAIL_WITH, GZIP, REPLY_SIZES},
};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Catalogue {
    /// Ours, about deadlines and cancellation.
    pub scenarios: Vec<Scenario>,
    /// The cases of gRPC's published interop list.
    pub published: Vec<Scenario>,
    pub deviations: Vec<Deviation>,
}

impl Catalogue {
    pub fn load() -> Result<Self> {
        Ok(serde_json::from_str(include_str!("../../../../scenarios.json"))?)
    }

    /// The deviations that apply, each with the number of its footnote.
    pub fn deviations(
        &self,
        scenario: &Scenario,
        client: Kind,
        server: Kind,
    ) -> impl Iterator<Item = (usize, &Deviation)> {
        (1..).zip(&self.deviations).filter(move |(_, deviation)| {
            deviation.scenarios.contains(&scenario.name)
                && deviation.client.is_none_or(|kind| kind == client)
                && deviation.server.is_none_or(|kind| kind == server)
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Scenario {
    pub name: String,
    pub call: Call,
    /// The server's own limit ends the call, so the status cannot come from the client's timer.
    #[serde(default)]
    pub capped: bool,
    pub expect: Expect,
    /// Exact for a call that succeeds, and otherwise the least.
    #[serde(default)]
    pub replies: usize,
    /// The size of each reply's payload. Further replies are empty.
    #[serde(default)]
    pub reply_sizes: Vec<usize>,
    /// Metadata that the client sends, and must get back.
    #[serde(default)]
    pub echoes: Echoes,
    /// The message that the handler fails with, and that the client must get.
    pub message: Option<String>,
}

impl Scenario {
    /// The metadata that tells the server its part.
    pub fn metadata(&self) -> Vec<(&'static str, String)> {
        let sizes: Vec<_> = self.reply_sizes.iter().map(usize::to_string).collect();
        let entries = [
            (CAPPED, self.capped.then(|| "true".to_owned())),
            (REPLY_SIZES, (!sizes.is_empty()).then(|| sizes.join(" "))),
            (FAIL_WITH, self.message.as_ref().map(|message| BASE64_STANDARD.encode(message))),
            (GZIP, self.call.gzip.map(|messages| messages.as_str().to_owned())),
            (ECHO_INITIAL, self.echoes.initial.clone()),
            (ECHO_TRAILING, self.echoes.trailing.clone()),
        ];
        entries.into_iter().filter_map(|(name, value)| Some((name, value?))).collect()
    }
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Expect {
    /// The handler finishes.
    Ok,
    /// The handler is stopped at the deadline.
    Expired,
    /// The client cancels once the handler has started and `replies` have come. The handler is stopped.
    Cancelled,
    /// The handler never starts.
    Refused,
    RefusedOrExpired,
    /// The handler fails, with `message`.
    Failed,
    /// The server has no handler for the path.
    Unimplemented,
}

impl Expect {
    pub fn code(self) -> Code {
        match self {
            Self::Ok => Code::Ok,
            Self::Failed => Code::Unknown,
            Self::Unimplemented => Code::Unimplemented,
            Self::Cancelled => Code::Cancelled,
            Self::Expired | Self::Refused | Self::RefusedOrExpired => Code::DeadlineExceeded,
        }
    }

    pub fn cause(self) -> Option<&'static str> {
        match self {
            Self::Ok | Self::Failed | Self::Unimplemented => None,
            Self::Cancelled => Some("caller_gone"),
            Self::Expired | Self::Refused | Self::RefusedOrExpired => Some("deadline"),
        }
    }
}

/// A peer's own behaviour that no layer on the other end can change. The other checks still apply.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Deviation {
    client: Option<Kind>,
    server: Option<Kind>,
    scenarios: Vec<String>,
    pub allows: Allowance,
    pub why: String,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Allowance {
    /// The client may report this status instead.
    Code(i32),
    /// The handler may start although the budget was spent.
    HandlerStarts,
    /// The handler may read an unfinished upload as a finished one.
    CleanEnd,
}
