//! What the library measures, for whichever backends are enabled.

#![cfg_attr(not(any(feature = "metrics", feature = "opentelemetry")), allow(unused_variables))]

use tower_deadline_core::{Cause, Origin};

pub(super) use super::instruments::{Counter, Level};
use super::instruments::{Histogram, Labels};
#[cfg(feature = "opentelemetry")]
use super::otel_metrics;
use crate::report::{OutgoingReport, RequestReport};

/// Whether anything receives the metrics. If not, calls are spared the cost of a report.
#[inline]
pub(crate) fn is_collected() -> bool {
    #[cfg(feature = "opentelemetry")]
    return cfg!(feature = "metrics") || otel_metrics::is_enabled();
    #[cfg(not(feature = "opentelemetry"))]
    return cfg!(feature = "metrics");
}

pub(super) fn record_admission(report: &RequestReport) {
    if let Some((budget, origin)) = report.budget.zip(report.origin) {
        observe(Histogram::Budget, budget.as_secs_f64(), &[("deadline.origin", origin.as_str())]);
    }
}

pub(super) fn record_answer(report: &RequestReport) {
    let [route, label, mode] = request_labels(report);
    count(Counter::Requests, &[route, label, mode]);
    if let Some((budget, remaining)) =
        report.budget.filter(|it| !it.is_zero()).zip(report.remaining)
    {
        let used = budget.saturating_sub(remaining).div_duration_f64(budget);
        observe(Histogram::BudgetUsed, used, &[route, label, mode]);
    }
    if let Some(cancellation) = &report.cancellation {
        let cause = ("cancellation.cause", cancellation.error.cause().as_str());
        let phase = ("cancellation.phase", cancellation.phase.as_str());
        count(Counter::Cancellations, &[cause, phase, route, label, mode]);
    }
}

pub(super) fn record_end(report: &RequestReport) {
    if let Some(overrun) = report.overrun() {
        observe(Histogram::Overrun, overrun.as_secs_f64(), &request_labels(report));
    }
}

fn request_labels(report: &RequestReport) -> [(&'static str, &'static str); 3] {
    let label = report.label.unwrap_or("none");
    [
        ("deadline.route", report.route),
        ("deadline.label", label),
        ("deadline.mode", report.mode.as_str()),
    ]
}

pub(crate) fn record_outgoing(report: &OutgoingReport) {
    let outcome = match report.error {
        Some(error) if error.cause() == Cause::DEADLINE => "expired",
        Some(_) => "cancelled",
        None if report.has_deadline => "in_time",
        None => "no_deadline",
    };
    let origin = report.error.and_then(|error| error.origin()).map_or("none", Origin::as_str);
    let labels = [
        ("deadline.target", report.target),
        ("deadline.route", report.route),
        ("deadline.outcome", outcome),
        ("deadline.origin", origin),
    ];
    count(Counter::Outgoing, &labels);
}

pub(super) fn count(counter: Counter, labels: Labels<'_>) {
    #[cfg(feature = "opentelemetry")]
    otel_metrics::count(counter, labels);
    #[cfg(feature = "metrics")]
    metrics::counter!(counter.definition().prometheus_name, prometheus_labels(labels)).increment(1);
}

fn observe(histogram: Histogram, value: f64, labels: Labels<'_>) {
    #[cfg(feature = "opentelemetry")]
    otel_metrics::observe(histogram, value, labels);
    #[cfg(feature = "metrics")]
    metrics::histogram!(histogram.definition().prometheus_name, prometheus_labels(labels))
        .record(value);
}

pub(super) fn adjust(level: Level, label: Option<&'static str>, change: i64) {
    #[cfg(feature = "opentelemetry")]
    otel_metrics::adjust(level, label, change);
    #[cfg(feature = "metrics")]
    {
        let labels = prometheus_labels(label.map(|it| ("deadline.label", it)).as_slice());
        metrics::gauge!(level.definition().prometheus_name, labels).increment(change as f64);
    }
}

/// Its exporter turns the dots in each key into underscores, as OpenTelemetry's does.
#[cfg(feature = "metrics")]
fn prometheus_labels(labels: Labels<'_>) -> Vec<metrics::Label> {
    labels.iter().map(|&(key, value)| metrics::Label::from_static_parts(key, value)).collect()
}
