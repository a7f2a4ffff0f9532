//! The arithmetic of `retryThrottling` in gRFC A6.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

/// Tokens are counted in thousandths, the precision that gRPC gives them.
const TOKEN: u32 = 1000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenSettings {
    max: u32,
    per_success: u32,
}

impl TokenSettings {
    /// An error is the name that a service config gives the bad value, and what it must be.
    pub(crate) fn new(
        max_tokens: f64,
        token_ratio: f64,
    ) -> Result<Self, (&'static str, &'static str)> {
        // Rounded down, but not for the error in a product such as 1.001 * 1000.
        let thousandths = |tokens: f64| (tokens * f64::from(TOKEN) + 1e-6) as u32;
        match (thousandths(max_tokens), thousandths(token_ratio)) {
            (0 | 1_000_001.., _) => Err(("maxTokens", "must be above 0 and at most 1000")),
            (_, 0) => Err(("tokenRatio", "must be at least 0.001")),
            (max, per_success) => Ok(Self { max, per_success }),
        }
    }
}

#[derive(Debug)]
pub(super) struct Tokens {
    count: AtomicU32,
    settings: TokenSettings,
}

impl Tokens {
    pub(super) fn new(settings: TokenSettings) -> Self {
        Self { count: AtomicU32::new(settings.max), settings }
    }

    pub(super) fn allows_retry(&self) -> bool {
        self.count.load(Relaxed) > self.settings.max / 2
    }

    pub(super) fn record_success(&self) {
        let TokenSettings { max, per_success } = self.settings;
        // A healthy dependency's count is full, so its callers only read it.
        let add = |count: u32| (count < max).then(|| count.saturating_add(per_success).min(max));
        let _ = self.count.fetch_update(Relaxed, Relaxed, add);
    }

    pub(super) fn record_failure(&self) {
        let take = |count: u32| (count > 0).then(|| count.saturating_sub(TOKEN));
        let _ = self.count.fetch_update(Relaxed, Relaxed, take);
    }
}
