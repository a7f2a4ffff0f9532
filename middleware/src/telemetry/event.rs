//! The events, which go through `tracing` whatever the features.

use std::{fmt::Display, time::Duration};

use tower_deadline_core::Origin;

use crate::{
    config::Mode,
    report::{CancellationReport, RequestReport},
};

/// Emits an event whose message is its name, which is what OpenTelemetry shows as the name.
macro_rules! event {
    ($level:ident, $name:literal $(, $($fields:tt)+)?) => {
        tracing::event!(
            name: $name,
            target: "tower_deadline",
            tracing::Level::$level,
            { $($($fields)+)? },
            $name
        )
    };
}
pub(super) use event;

/// Carries the attributes of a cancelled request whose span cannot take them.
pub(super) fn cancelled(report: &RequestReport, cancellation: &CancellationReport) {
    event!(
        INFO,
        "deadline.cancelled",
        deadline.budget_ms = report.budget.map(millis),
        deadline.remaining_ms = report.remaining.map(millis),
        deadline.overrun_ms = report.overrun().map(millis),
        deadline.origin = report.origin.map(Origin::as_str),
        deadline.label = report.label,
        deadline.observe_only = (report.mode == Mode::Observe).then_some(true),
        cancellation.cause = cancellation.error.cause().as_str(),
        cancellation.inferred = cancellation.is_inferred.then_some(true),
        cancellation.phase = cancellation.phase.as_str(),
        cancellation.outcome = cancellation.outcome.as_str(),
        cancellation.cleanup_ms = millis(cancellation.cleanup),
        cancellation.original_error = cancellation.original_error.as_deref()
    );
}

pub(crate) fn missing_deadline(target: &'static str, route: &'static str) {
    event!(
        WARN,
        "deadline.missing",
        callee = target,
        route,
        advice =
            "this call has no deadline; if it is made on another task, wrap that work in `inherit`"
    );
}

/// An outgoing call was given `budget`, or would have been.
#[inline]
pub(crate) fn propagated(uri: &http::Uri, budget: Duration, observe_only: bool) {
    event!(
        DEBUG,
        "deadline.propagated",
        path = uri.path(),
        budget_ms = millis(budget),
        observe_only = observe_only.then_some(true)
    );
}

pub(crate) fn malformed(error: &dyn Display) {
    event!(INFO, "deadline.malformed", error = %error);
}

pub(crate) fn handed_off_cap_reached(cap: usize) {
    event!(WARN, "deadline.handed_off_cap_reached", cap);
}

#[cfg(feature = "opentelemetry")]
pub(super) fn no_request_span() {
    event!(
        WARN,
        "deadline.no_request_span",
        advice = "the deadline's attributes are not on your request span: put its layer outside \
                  `DeadlineLayer`, and give it a level that your filter keeps"
    );
}

/// Converts to milliseconds, keeping microseconds.
pub(super) fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
