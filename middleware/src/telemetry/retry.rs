//! The events of retries and hedges.

use std::time::Duration;

use super::{event::event, policy};

pub(crate) const SUPERSEDED: &str = crate::Cause::SUPERSEDED.as_str();

/// An attempt has started, after `earlier` others.
#[inline]
pub(crate) fn attempt(earlier: usize, backoff: Duration) {
    match earlier {
        0 => event!(DEBUG, "retry.attempt", attempts = 0_u32, backoff_ms = 0.0),
        _ => policy::retrying(saturated(earlier), backoff),
    }
}

#[inline]
pub(crate) fn attempt_ended(earlier: usize, outcome: &'static str, grpc_status: Option<i32>) {
    event!(DEBUG, "retry.attempt_ended", attempts = earlier, outcome, grpc_status);
}

pub(crate) fn gave_up(attempts: usize, reason: &'static str) {
    policy::retry_gave_up(saturated(attempts), reason);
}

#[cfg(feature = "tonic")]
pub(crate) fn report_ignored_field(field: &str) {
    event!(WARN, "retry.config_field_ignored", field);
}

fn saturated(count: usize) -> u32 {
    count.try_into().unwrap_or(u32::MAX)
}
