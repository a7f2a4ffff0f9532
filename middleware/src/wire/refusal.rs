//! What the server says in place of a reply, before it is encoded for a protocol.

use tower_deadline_core::{Cancelled, raw::Code};

use super::header::MalformedTimeout;

#[derive(Debug)]
pub(crate) struct Refusal {
    pub(crate) code: Code,
    pub(crate) message: String,
}

impl From<Cancelled> for Refusal {
    fn from(cancelled: Cancelled) -> Self {
        Self { code: Code::of(cancelled.cause()), message: cancelled.with_blame(None).to_string() }
    }
}

impl From<MalformedTimeout> for Refusal {
    fn from(malformed: MalformedTimeout) -> Self {
        Self { code: Code::Malformed, message: malformed.to_string() }
    }
}
