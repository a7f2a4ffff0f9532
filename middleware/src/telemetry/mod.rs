//! The backends that receive each request's report, and the library's other events.

pub(crate) mod admission;
pub(crate) mod event;
mod instruments;
pub(crate) mod metric;
#[cfg(feature = "opentelemetry")]
mod otel_metrics;
pub(crate) mod policy;
#[cfg(any(feature = "sqlx", feature = "tokio-postgres"))]
pub(crate) mod postgres;
mod request_span;
#[cfg(feature = "retry")]
pub(crate) mod retry;

use tower_deadline_core::raw::Cancellation;

pub use self::request_span::request_span;
pub(crate) use self::request_span::{RequestSpan, Stage};
use crate::{config::Mode, report::RequestReport};

/// Passes the facts that `stage` adds to the span and the metrics.
///
/// They are passed on as soon as they are known, because middleware may end a span at the response.
pub(crate) fn publish(
    stage: Stage,
    report: &RequestReport,
    source: Option<&Cancellation>,
    span: &RequestSpan,
) {
    span.record(stage, report);
    match stage {
        Stage::Admitted => metric::record_admission(report),
        Stage::Answered => metric::record_answer(report),
        Stage::Ended => metric::record_end(report),
    }
    if let (Stage::Ended, Some(cancellation)) = (stage, &report.cancellation) {
        span.in_scope(|| {
            if let Some(expiry) = source.filter(|source| source.is_expiry()) {
                expiry.report_expiry(
                    report.budget,
                    cancellation.outcome,
                    report.mode == Mode::Observe,
                );
            }
            if !span.takes_attributes() {
                event::cancelled(report, cancellation);
            }
        });
    }
}
