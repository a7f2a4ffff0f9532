//! What a service config says about each method.

use std::{collections::HashMap, time::Duration};

use tonic::Code;

/// The settings under each name. An empty method stands for a whole service, and an empty service
/// for every call.
#[derive(Debug, Default)]
pub(super) struct Methods(HashMap<String, HashMap<String, Method>>);

impl Methods {
    /// False if the name was taken.
    pub(super) fn insert(&mut self, service: String, name: String, method: Method) -> bool {
        self.0.entry(service).or_default().insert(name, method).is_none()
    }

    /// The settings of the most specific name that matches. They are not merged with any others.
    pub(super) fn find(&self, path: &str) -> Method {
        // From the end, because a client's origin may put a prefix on the path.
        let mut segments = path.rsplit('/');
        let (name, service) = (segments.next().unwrap_or(""), segments.next().unwrap_or(""));
        let own = self.0.get(service).and_then(|it| it.get(name).or_else(|| it.get("")));
        own.or_else(|| self.0.get("")?.get("")).copied().unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Method {
    pub(super) timeout: Option<Duration>,
    pub(super) wait_for_ready: bool,
    pub(super) policy: Option<Policy>,
}

impl Method {
    pub(super) fn is_hedged(&self) -> bool {
        self.policy.is_some_and(|policy| matches!(policy.pauses, Pauses::Hedging(_)))
    }

    pub(super) fn retried_codes(&self) -> Codes {
        self.policy.map(|policy| policy.codes).unwrap_or_default()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Policy {
    pub(super) max_attempts: u32,
    /// The retryable codes or, for hedging, the non-fatal ones.
    pub(super) codes: Codes,
    pub(super) pauses: Pauses,
    /// How long each attempt may wait for its response head.
    pub(super) recv_timeout: Option<Duration>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Pauses {
    Backoff { initial: Duration, max: Duration, multiplier: f64 },
    Hedging(Duration),
}

impl Pauses {
    /// The pause that follows `earlier` others.
    pub(super) fn after(self, earlier: i32) -> Duration {
        match self {
            Self::Hedging(delay) => delay,
            Self::Backoff { initial, max, multiplier } => {
                let seconds = initial.as_secs_f64() * multiplier.powi(earlier);
                let jitter = 0.8 + 0.4 * fastrand::f64();
                Duration::from_secs_f64(seconds.min(max.as_secs_f64()) * jitter)
            }
        }
    }
}

/// A set of status codes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Codes(u32);

impl Codes {
    pub(super) fn contains(self, code: Code) -> bool {
        self.0 & (1 << code as u32) != 0
    }
}

impl FromIterator<Code> for Codes {
    fn from_iter<I: IntoIterator<Item = Code>>(codes: I) -> Self {
        Self(codes.into_iter().fold(0, |set, code| set | (1 << code as u32)))
    }
}
