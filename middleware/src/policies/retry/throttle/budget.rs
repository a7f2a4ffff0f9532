//! The default throttle: a token bucket that only unsuccessful retries drain.
//!
//! Tower's `TpsBudget` locks a mutex on each success, cannot refund a retry, and restores its whole
//! reserve once per `ttl`, so a lasting outage would get a new burst of retries each time.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tokio::time::Instant;

// Amounts are in milliseconds of refill time, so that the bucket is a single timestamp.
const RETRY_COST: u64 = 100;
const CAPACITY: u64 = 1000 * RETRY_COST;
const SUCCESS_DEPOSIT: u64 = RETRY_COST / 10;
const EXHAUSTION_COST: u64 = 10 * RETRY_COST;

#[derive(Debug)]
pub(super) struct Budget {
    origin: Instant,
    /// When the bucket will be full, in milliseconds from `origin`. Zero if it is known to be full.
    full_at: AtomicU64,
}

impl Budget {
    pub(super) fn new() -> Self {
        Self { origin: Instant::now(), full_at: AtomicU64::new(0) }
    }

    pub(super) fn try_withdraw(&self) -> bool {
        self.update_deficit(|deficit| Some(deficit + RETRY_COST).filter(|&sum| sum <= CAPACITY))
    }

    pub(super) fn refund(&self, retry_count: u32) {
        self.deposit(u64::from(retry_count) * RETRY_COST);
    }

    pub(super) fn record_success(&self) {
        self.deposit(SUCCESS_DEPOSIT);
    }

    pub(super) fn record_exhaustion(&self) {
        self.update_deficit(|deficit| Some((deficit + EXHAUSTION_COST).min(CAPACITY)));
    }

    fn deposit(&self, amount: u64) {
        // A healthy dependency's bucket is full, so its callers neither write nor read the clock.
        if self.full_at.load(Relaxed) != 0 {
            self.update_deficit(|deficit| Some(deficit.saturating_sub(amount)));
        }
    }

    /// Replaces the amount that the bucket lacks. False if `update` returns `None`.
    fn update_deficit(&self, update: impl Fn(u64) -> Option<u64>) -> bool {
        let now = self.origin.elapsed().as_millis() as u64;
        let update_full_at = |full_at: u64| {
            let deficit = update(full_at.saturating_sub(now))?;
            Some(if deficit == 0 { 0 } else { now + deficit })
        };
        self.full_at.fetch_update(Relaxed, Relaxed, update_full_at).is_ok()
    }
}
