//! The metadata in which a server says whose limit ran out, and whether its handler had started.
//!
//! It looks like `deadline-expiry: limit=caller, started=false, budget=437000000, path=9f3c61d2`, and
//! names no service. `budget` repeats the budget that the server received, in nanoseconds, and `path`
//! is a hash of the request's path, or zero if the handler had started. A service without our layers may copy this metadata from its own
//! backend's reply, where it describes another call. So a client believes it only if `budget` is
//! what that client sent, and believes `started=false` only if `path` matches too.

use std::time::Duration;

use http::{HeaderMap, HeaderName, HeaderValue};

static EXPIRY: HeaderName = HeaderName::from_static("deadline-expiry");

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Expiry {
    /// Whether it was the caller's budget that ran out, and not a limit of the server's own.
    pub(crate) is_callers_limit: bool,
    pub(crate) budget: Option<Duration>,
    /// It is `None` if the handler had started.
    pub(crate) unstarted_path_hash: Option<u32>,
}

/// Both ends compute this, so it must stay the same in every version.
pub(crate) fn hash_path(path: &str) -> u32 {
    let mix =
        |hash: u64, word: u64| (hash.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    let (words, tail) = path.as_bytes().as_chunks();
    let hash = words.iter().copied().map(u64::from_be_bytes).fold(0, mix);
    let last = tail.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
    (mix(hash, last) >> 32) as u32
}

impl Expiry {
    pub(crate) fn write(&self, headers: &mut HeaderMap) {
        let limit = if self.is_callers_limit { "caller" } else { "server" };
        let budget = self.budget.map(|budget| format!(", budget={}", budget.as_nanos()));
        let (has_started, path_hash) =
            (self.unstarted_path_hash.is_none(), self.unstarted_path_hash);
        let (budget, path_hash) = (budget.unwrap_or_default(), path_hash.unwrap_or_default());
        let value = format!("limit={limit}, started={has_started}{budget}, path={path_hash:08x}");
        headers.insert(&EXPIRY, HeaderValue::try_from(value).expect("it is plain ASCII"));
    }

    pub(crate) fn remove(headers: &mut HeaderMap) {
        headers.remove(&EXPIRY);
    }

    /// Returns `None` if the metadata is absent or cannot be read. Unknown keys are ignored.
    pub(crate) fn read(headers: &HeaderMap) -> Option<Self> {
        let text = headers.get(&EXPIRY)?.to_str().ok()?;
        let value = |key| value_of(text, key);
        let has_started: bool = value("started")?.parse().ok()?;
        let path_hash = u32::from_str_radix(value("path")?, 16).ok()?;
        Some(Self {
            is_callers_limit: value("limit")? == "caller",
            unstarted_path_hash: (!has_started).then_some(path_hash),
            budget: value("budget").map(str::parse).transpose().ok()?.map(Duration::from_nanos),
        })
    }
}

/// Finds `key` in a list such as `a=1, b=2`.
pub(super) fn value_of<'a>(list: &'a str, key: &str) -> Option<&'a str> {
    list.split(',').find_map(|pair| pair.trim().strip_prefix(key)?.strip_prefix('='))
}
