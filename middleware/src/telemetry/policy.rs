//! The events and metrics of the policies.

use std::{fmt::Display, panic::Location, time::Duration};

use super::{
    event::{event, millis},
    metric::{Counter, Level, adjust, count},
};

pub(crate) fn cleanup_failed(label: &'static str, error: &dyn Display) {
    event!(ERROR, "scope.cleanup_failed", label, error = %error);
    count(Counter::Finalizers, &[(LABEL, label), (OUTCOME, "failed")]);
}

pub(crate) fn release_quarantined(label: &'static str, abandoned: usize) {
    event!(WARN, "scope.release_quarantined", label, abandoned);
    count(Counter::Finalizers, &[(LABEL, label), (OUTCOME, "quarantined")]);
}

pub(crate) fn released(label: &'static str) {
    count(Counter::Finalizers, &[(LABEL, label), (OUTCOME, "ok")]);
}

pub(crate) fn abandoned(label: &'static str, call_site: &Location<'_>) {
    event!(WARN, "abandoned.started", label, call_site = %call_site);
    adjust(Level::Abandoned, Some(label), 1);
}

pub(crate) fn abandoned_completed(
    label: &'static str,
    call_site: &Location<'_>,
    lateness: Duration,
) {
    event!(
        INFO,
        "abandoned.completed",
        label,
        call_site = %call_site,
        lateness_ms = millis(lateness)
    );
    adjust(Level::Abandoned, Some(label), -1);
}

pub(crate) fn wedged(label: &'static str) {
    event!(ERROR, "abandoned.wedged", label);
    count(Counter::Wedged, &[(LABEL, label)]);
}

pub(crate) fn shared_job_joined(is_first: bool) {
    count(Counter::SharedCalls, &[(OUTCOME, if is_first { "started" } else { "joined" })]);
}

pub(crate) fn shared_job_deserted() {
    event!(DEBUG, "shared.deserted");
}

#[cfg(feature = "retry")]
pub(crate) fn retrying(attempts: u32, backoff: Duration) {
    event!(DEBUG, "retry.attempt", attempts, backoff_ms = millis(backoff));
    count(Counter::Retries, &[(OUTCOME, "started")]);
}

#[cfg(feature = "retry")]
pub(crate) fn retry_gave_up(attempts: u32, reason: &'static str) {
    event!(INFO, "retry.gave_up", attempts, reason);
    count(Counter::Retries, &[(OUTCOME, reason)]);
}

pub(crate) fn admission_refused(reason: &'static str, error: &dyn Display) {
    // Under overload there is one of these for most requests.
    event!(DEBUG, "admission.refused", reason, error = %error);
    count(Counter::Refusals, &[(OUTCOME, reason)]);
}

pub(crate) fn queue_changed(change: i64) {
    adjust(Level::Queued, None, change);
}

const LABEL: &str = "deadline.label";
const OUTCOME: &str = "deadline.outcome";
