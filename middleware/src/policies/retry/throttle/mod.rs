//! Stops retries while most calls to a dependency fail.

mod budget;
mod tokens;

use std::sync::Arc;

pub(super) use self::tokens::TokenSettings;
use self::{budget::Budget, tokens::Tokens};

/// Limits the retries and hedges that are sent to one dependency. Clones share it.
///
/// Without it, each hop that retries multiplies the load on a dependency that is already failing.
/// First attempts are always sent.
///
/// The [default](Self::default) is a retry budget, which does not interfere with a short outage.
/// [`new`](Self::new) makes gRPC's `retryThrottling`, which is much stricter.
#[derive(Clone, Debug)]
pub struct Throttle(Arc<Algorithm>);

#[derive(Debug)]
enum Algorithm {
    Budget(Budget),
    Tokens(Tokens),
    #[cfg(feature = "tonic")]
    Unlimited,
}

impl Throttle {
    /// gRPC's throttle, which starts with `max_tokens` and does not refill with time.
    ///
    /// Each retryable failure takes one token, and each success returns `token_ratio`. While half
    /// of the tokens or fewer are left, no retry or hedge is sent.
    ///
    /// # Panics
    ///
    /// Unless `max_tokens` is from 1 to 1000 and `token_ratio` is at least 0.001.
    #[must_use]
    #[track_caller]
    pub fn new(max_tokens: u32, token_ratio: f64) -> Self {
        match TokenSettings::new(max_tokens.into(), token_ratio) {
            Ok(settings) => Self::from_tokens(settings),
            Err((name, rule)) => panic!("Throttle: {name} {rule}"),
        }
    }

    pub(super) fn from_tokens(settings: TokenSettings) -> Self {
        Self(Arc::new(Algorithm::Tokens(Tokens::new(settings))))
    }

    #[cfg(feature = "tonic")]
    pub(super) fn unlimited() -> Self {
        Self(Arc::new(Algorithm::Unlimited))
    }

    /// Whether a retry may be sent. `is_acquired` is true if this retry was allowed once before.
    pub(super) fn try_acquire_retry(&self, is_acquired: bool) -> bool {
        match &*self.0 {
            Algorithm::Budget(budget) => is_acquired || budget.try_withdraw(),
            Algorithm::Tokens(tokens) => tokens.allows_retry(),
            #[cfg(feature = "tonic")]
            Algorithm::Unlimited => true,
        }
    }

    pub(super) fn record_success(&self) {
        match &*self.0 {
            Algorithm::Budget(budget) => budget.record_success(),
            Algorithm::Tokens(tokens) => tokens.record_success(),
            #[cfg(feature = "tonic")]
            Algorithm::Unlimited => {}
        }
    }

    /// Records an attempt that failed with a retryable error.
    pub(super) fn record_failure(&self) {
        if let Algorithm::Tokens(tokens) = &*self.0 {
            tokens.record_failure();
        }
    }

    /// Records a call that got a response after it had acquired `retry_count` retries.
    pub(super) fn record_recovery(&self, retry_count: u32) {
        if let Algorithm::Budget(budget) = &*self.0 {
            budget.refund(retry_count);
        }
    }

    /// Records a call that failed on every attempt that its schedule allows.
    pub(super) fn record_exhaustion(&self) {
        if let Algorithm::Budget(budget) = &*self.0 {
            budget.record_exhaustion();
        }
    }
}

impl Default for Throttle {
    /// A budget of 1,000 retries, which gains 10 a second and one for every 10 successes.
    ///
    /// A call that succeeds returns the retries that it took. One that fails on every attempt that
    /// its schedule allows takes 10 more, because that outage is too long for retries to help.
    fn default() -> Self {
        Self(Arc::new(Algorithm::Budget(Budget::new())))
    }
}
