//! The events of one run, and their times.

use std::{fmt, ops::Index};

use tonic::Code;

use crate::{
    limits::Limits,
    scenario::{ErrorHandling, Ms, RpcId},
};

#[derive(Clone, Debug, PartialEq)]
pub enum Event {
    /// The request's head was written to the socket.
    Sent,
    /// The client reset the stream, or closed its connection.
    Reset,
    /// The stream ended in another way, so it needs no reset.
    Closed,
    /// Under HTTP/1.1, the client's socket buffer became full.
    WriteBlocked,
    /// The client's first successful write after `WriteBlocked`.
    WriteResumed,

    /// The caller has its result, or has dropped the call.
    Ended(Outcome),
    /// The request reached the position of a server layer that acts on deadlines.
    Admitted {
        caller_limits: Limits,
        limits: Limits,
    },
    /// `is_cancelled` is the program's own view, which determines the order within a millisecond.
    Began {
        work: Work,
        is_cancelled: bool,
    },
    /// The handler returned its response head.
    Responded,
    /// The handler's response body yielded this many bytes.
    Produced(usize),
    /// The server's stack passed this many bytes of the handler's body to the transport.
    Forwarded(usize),
    /// The transport dropped the server's unfinished response.
    Disconnected,
    /// The handler, or a task that it started with `spawn`, was polled after `Disconnected`.
    PolledAfterDisconnect,
    /// The handler ran its error path for a failed outgoing call.
    HandledError(ErrorHandling),
    /// The response is built on a fallback value.
    UsedFallback,
    /// The handler read a clean end of a request body that had a part missing.
    RequestTruncated,
    ShieldStarted,
    ShieldFinished,
    Acquired(Resource),
    Released(Resource),
    Captured(Part, String),
}

#[derive(Clone, Debug, PartialEq)]
pub enum Outcome {
    /// The handler's whole response arrived: a success, or the application's own error.
    Answered,
    /// The response ended as a success, but part of it was missing.
    Truncated,
    Failed(Code, String),
    /// The caller dropped the call.
    Dropped,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Work {
    Handler,
    RequestItem,
    ResponseItem,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Resource {
    ClientPermit,
    ServerPermit,
    /// The server's unread request body.
    RequestBody,
    /// The server's unfinished response.
    Response,
    /// A task that the handler started with `spawn`.
    SpawnedTask,
}

/// A part of an RPC that must be the same as on the baseline.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    RequestHead,
    RequestFrames,
    ResponseHead,
    ResponseFrames,
    Trailers,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Trace {
    /// Indexed by call, and then by hop.
    pub timelines: Vec<[Timeline; 2]>,
    /// Whether the servers' tracker still had work long after the last call.
    pub has_tracked_work: bool,
}

impl Index<RpcId> for Trace {
    type Output = Timeline;

    fn index(&self, id: RpcId) -> &Timeline {
        &self.timelines[id.index][id.hop]
    }
}

/// The events of one RPC, in order.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Timeline(pub Vec<(Ms, Event)>);

impl Timeline {
    pub fn list_times<'a>(&'a self, expected: &'a Event) -> impl Iterator<Item = Ms> + 'a {
        self.0.iter().filter(move |(_, event)| event == expected).map(|(time, _)| *time)
    }

    pub fn find_time(&self, expected: &Event) -> Option<Ms> {
        self.list_times(expected).next()
    }

    pub fn count_events(&self, expected: &Event) -> usize {
        self.list_times(expected).count()
    }

    pub fn find_outcome(&self) -> Option<(Ms, &Outcome)> {
        self.0.iter().find_map(|(time, event)| match event {
            Event::Ended(outcome) => Some((*time, outcome)),
            _ => None,
        })
    }

    /// When the caller had the whole response, unless that was built on a fallback value.
    pub fn find_answer_time(&self) -> Option<Ms> {
        let time = self.find_time(&Event::Ended(Outcome::Answered))?;
        self.find_time(&Event::UsedFallback).is_none().then_some(time)
    }

    /// When the caller dropped the call, or received an error.
    pub fn find_failure_time(&self) -> Option<Ms> {
        let (time, outcome) = self.find_outcome()?;
        matches!(outcome, Outcome::Failed(..) | Outcome::Dropped).then_some(time)
    }

    /// The caller's limits and the handler's, as of the innermost layer that the request reached.
    pub fn find_limits(&self) -> Option<(Limits, Limits)> {
        self.0.iter().rev().find_map(|(_, event)| match event {
            Event::Admitted { caller_limits, limits } => Some((*caller_limits, *limits)),
            _ => None,
        })
    }

    /// When the handler's deadline passes.
    pub fn find_expiry(&self) -> Option<Ms> {
        self.find_limits()?.1.compute_expiry(self.find_time(&Event::Responded))
    }

    /// When the caller's deadline passes, as the server knows it from the request's headers.
    pub fn find_caller_expiry(&self) -> Option<Ms> {
        self.find_limits()?.0.compute_expiry(self.find_time(&Event::Responded))
    }

    pub fn count_unfinished_shields(&self) -> usize {
        self.count_events(&Event::ShieldStarted) - self.count_events(&Event::ShieldFinished)
    }

    pub fn find_part(&self, expected: Part) -> Option<(Ms, &str)> {
        self.0.iter().find_map(|(time, event)| match event {
            Event::Captured(part, text) if *part == expected => Some((*time, text.as_str())),
            _ => None,
        })
    }
}

impl fmt::Display for Trace {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (index, hops) in self.timelines.iter().enumerate() {
            for (hop, timeline) in hops.iter().enumerate().filter(|(_, hop)| !hop.0.is_empty()) {
                write!(f, "  {index}, hop {hop}:")?;
                for (time, event) in &timeline.0 {
                    match event {
                        Event::Captured(part, _) => write!(f, " {time} {part:?};")?,
                        Event::Admitted { limits, .. } => write!(f, " {time} {limits:?};")?,
                        Event::Began { work, is_cancelled: false } => {
                            write!(f, " {time} {work:?};")?
                        }
                        _ => write!(f, " {time} {event:?};")?,
                    }
                }
                writeln!(f)?;
            }
        }
        Ok(())
    }
}
