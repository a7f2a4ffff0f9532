//! The metadata that retries read and write.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue, Uri};
use tower_deadline_core::raw::Node;

use crate::{Deadline, policies::retry::attempts::Verdict, wire};

static PREVIOUS_ATTEMPTS: HeaderName = HeaderName::from_static("grpc-previous-rpc-attempts");
static PUSHBACK: HeaderName = HeaderName::from_static("grpc-retry-pushback-ms");
static TIMEOUT: HeaderName = HeaderName::from_static("grpc-timeout");

/// Tells a layered server that a reset of this call most likely means that another attempt won.
/// The reset itself cannot say so, because hyper chooses its code.
static HEDGED: HeaderName = HeaderName::from_static("deadline-hedged");

/// What a server says about trying again.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pushback {
    None,
    After(Duration),
    Never,
}

impl Pushback {
    /// Anything but one whole number that is not negative means "do not retry".
    pub(super) fn read(headers: &HeaderMap) -> Self {
        let mut values = headers.get_all(&PUSHBACK).iter();
        let Some(value) = values.next() else { return Self::None };
        let millis = value.to_str().ok().and_then(|text| text.parse::<i32>().ok());
        match (millis.map(u64::try_from), values.next()) {
            (Some(Ok(millis)), None) => Self::After(Duration::from_millis(millis)),
            _ => Self::Never,
        }
    }

    /// What follows from a status that the policy retries.
    pub(super) fn verdict(self) -> Verdict {
        match self {
            Self::None => Verdict::Retry { pushback: None },
            Self::After(pause) => Verdict::Retry { pushback: Some(pause) },
            Self::Never => Verdict::Stop { reason: "pushback" },
        }
    }
}

/// When a call that starts now must end, by its own header and its method's `timeout`.
///
/// A malformed header is left as it is, for the client layer to refuse.
pub(super) fn own_deadline(headers: &HeaderMap, timeout: Option<Duration>) -> Option<Deadline> {
    let head = wire::RequestHead::read(headers, &Uri::default(), &[]);
    let budget = head.malformed.is_none().then_some(head.budget)?;
    // As in the client layer: a forwarded budget that ends at the response head is the scope's to enforce.
    let own = if Node::current().is_some() { budget.whole_call } else { budget.shortest() };
    own.into_iter().chain(timeout).min().map(Deadline::after)
}

/// Writes what is left of `deadline` as the request's own timeout, for the client layer to enforce.
pub(super) fn set_timeout(headers: &mut HeaderMap, deadline: Deadline) {
    // A forwarded one would say that this timeout does not cover the whole call.
    wire::remove_whole_call(headers);
    if wire::GRPC_TIMEOUT.stamp(headers, deadline.remaining()).is_none() {
        headers.insert(&TIMEOUT, HeaderValue::from_static("0n"));
    }
}

pub(super) fn set_previous_attempts(headers: &mut HeaderMap, previous: u32) {
    if previous > 0 {
        headers.insert(&PREVIOUS_ATTEMPTS, previous.into());
    }
}

pub(super) fn set_hedged(headers: &mut HeaderMap) {
    headers.insert(&HEDGED, HeaderValue::from_static("1"));
}
