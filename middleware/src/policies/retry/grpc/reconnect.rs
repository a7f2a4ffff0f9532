//! Paces the connection attempts of calls with `waitForReady`.
//!
//! A tonic `Channel` does not expose its state. It connects once for each request that finds it
//! disconnected, one at a time, so a call can wait for a connection only by sending again.

use std::{sync::Mutex, time::Duration};

use tokio::time::{Instant, sleep};

use super::method::Pauses;
use crate::lock::lock;

const BACKOFF: Pauses = Pauses::Backoff {
    initial: Duration::from_millis(10),
    max: Duration::from_millis(200),
    multiplier: 2.0,
};

/// How long one call's connection failure keeps the channel's waiting calls from trying too.
const FAILURE_TTL: Duration = Duration::from_millis(50);

/// The state that the calls of one channel share.
#[derive(Debug, Default)]
pub(super) struct Reconnect {
    last_failure: Mutex<Option<Instant>>,
}

impl Reconnect {
    pub(super) fn record_failure(&self) {
        *lock(&self.last_failure) = Some(Instant::now());
    }

    /// A channel that balances over several endpoints can fail and respond at the same time.
    pub(super) fn record_response(&self) {
        *lock(&self.last_failure) = None;
    }

    /// Waits until a call that has failed to connect `earlier_failures` times before may try again.
    pub(super) async fn wait_for_backoff(&self, earlier_failures: i32) {
        let mut exponent = earlier_failures;
        loop {
            sleep(BACKOFF.after(exponent)).await;
            if lock(&self.last_failure).is_none_or(|failure| failure.elapsed() >= FAILURE_TTL) {
                return;
            }
            exponent = exponent.saturating_add(1);
        }
    }
}
