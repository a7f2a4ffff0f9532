//! Which service in a chain spent a budget.

use std::{fmt, time::Duration};

use crate::phase::Phase;

const MAX_NAME: usize = 32;

/// The service at which a deadline ran out, as that service reported it.
///
/// It is shown as "stock got 437 ms and spent it in its handler".
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Blame {
    /// The name is stored inline, so that [`Cancelled`](crate::Cancelled) stays `Copy`.
    name: [u8; MAX_NAME],
    name_length: u8,
    phase: Phase,
    budget_ms: u32,
}

impl Blame {
    /// Returns `None` unless `service` is 1 to 32 ASCII letters, digits, dots, hyphens and underscores.
    #[must_use]
    pub fn new(service: &str, budget: Duration, phase: Phase) -> Option<Self> {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b".-_".contains(&byte);
        if service.is_empty() || !service.bytes().all(is_allowed) {
            return None;
        }
        let mut name = [0; MAX_NAME];
        name.get_mut(..service.len())?.copy_from_slice(service.as_bytes());
        let budget_ms = budget.as_millis().try_into().unwrap_or(u32::MAX);
        Some(Self { name, name_length: service.len() as u8, phase, budget_ms })
    }

    /// The name that the service was given.
    #[must_use]
    pub fn service(&self) -> &str {
        str::from_utf8(&self.name[..self.name_length.into()]).expect("it is ASCII")
    }

    /// The budget that the service had, in whole milliseconds.
    #[must_use]
    pub fn budget(&self) -> Duration {
        Duration::from_millis(self.budget_ms.into())
    }

    /// What the service was doing when the budget ran out.
    #[must_use]
    pub fn phase(&self) -> Phase {
        self.phase
    }
}

impl fmt::Display for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let what_happened = match self.phase {
            Phase::Arrival => ", which was too little to start",
            Phase::Queue => " and spent it in its queue",
            Phase::Handler => " and spent it in its handler",
            Phase::RequestBody => " and spent it reading the request",
            Phase::ResponseBody => " and spent it sending the reply",
            Phase::Outbound => " and spent it on an outgoing call",
        };
        write!(f, "{} got {} ms{what_happened}", self.service(), self.budget_ms)
    }
}

impl fmt::Debug for Blame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Blame({self})")
    }
}
