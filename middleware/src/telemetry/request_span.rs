//! Writes a request's report on its span.
//!
//! A field that the `tracing` span declares is recorded, which any subscriber sees. Any other is
//! set through OpenTelemetry, if the program exports spans with the version that this crate uses.

use http::Request;
use tower_deadline_core::raw::Spans;
use tracing::{Span, field::Empty, level_filters::LevelFilter};

use super::event::millis;
use crate::{config::Mode, report::RequestReport};

/// The moments at which a request is reported on, in order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Stage {
    /// Its limit is known.
    Admitted,
    /// Its caller has had all that it will get. Any cancellation's cause and phase are known.
    Answered,
    /// Its work has really ended.
    Ended,
}

/// Makes a span for `request` that declares every attribute that the server layer writes.
///
/// With it the attributes reach any `tracing` subscriber, and any version of OpenTelemetry. Give it
/// to the layer that makes your request spans, which goes outside `DeadlineLayer`:
///
/// ```
/// use tower_deadline::{DeadlineLayer, server::request_span};
/// use tower_http::trace::TraceLayer;
///
/// let router: axum::Router = axum::Router::new()
///     .layer(DeadlineLayer)
///     .layer(TraceLayer::new_for_http().make_span_with(request_span));
/// ```
///
/// The span is named `request`, is at INFO level with the target `tower_deadline`, and also has the
/// request's `method` and `path`.
pub fn request_span<B>(request: &Request<B>) -> Span {
    tracing::info_span!(
        target: "tower_deadline",
        "request",
        method = %request.method(),
        path = request.uri().path(),
        otel.kind = "server",
        otel.status_code = Empty,
        deadline.budget_ms = Empty,
        deadline.remaining_ms = Empty,
        deadline.overrun_ms = Empty,
        deadline.origin = Empty,
        deadline.label = Empty,
        deadline.observe_only = Empty,
        cancellation.cause = Empty,
        cancellation.inferred = Empty,
        cancellation.phase = Empty,
        cancellation.outcome = Empty,
        cancellation.cleanup_ms = Empty,
        cancellation.original_error = Empty,
    )
}

/// The user's span around a request. It is captured early, because a destructor cannot look it up.
#[derive(Debug, Default)]
pub(crate) struct RequestSpan(Option<Box<Captured>>);

#[derive(Debug)]
struct Captured {
    spans: Spans,
    /// Whether the layer made the span itself, so that no middleware enters it around each poll.
    is_fallback: bool,
}

#[derive(Clone, Copy)]
enum Value<'a> {
    Name(&'static str),
    Text(&'a str),
    Number(f64),
    True,
}

impl RequestSpan {
    #[inline]
    pub(crate) fn capture() -> Self {
        if LevelFilter::current() == LevelFilter::OFF && !otel::has_native_span() {
            return Self(None);
        }
        Self::capture_traced()
    }

    #[inline(never)]
    fn capture_traced() -> Self {
        let is_fallback = Span::current().is_disabled() && !otel::has_native_span();
        let spans = if is_fallback { otel::fallback_span() } else { Some(Spans::current()) };
        Self(spans.map(|spans| Box::new(Captured { spans, is_fallback })))
    }

    #[inline]
    pub(crate) fn exists(&self) -> bool {
        self.0.is_some()
    }

    #[inline]
    pub(crate) fn in_scope<R>(&self, work: impl FnOnce() -> R) -> R {
        match &self.0 {
            Some(captured) => captured.spans.in_scope(work),
            None => work(),
        }
    }

    /// Like [`Self::in_scope`], for a poll that the user's middleware has entered the span for.
    #[inline]
    pub(crate) fn in_fallback_span<R>(&self, work: impl FnOnce() -> R) -> R {
        match &self.0 {
            Some(captured) if captured.is_fallback => captured.spans.in_scope(work),
            _ => work(),
        }
    }

    /// Whether a cause that is written here goes anywhere.
    pub(super) fn takes_attributes(&self) -> bool {
        let Some(Captured { spans, .. }) = self.0.as_deref() else {
            otel::warn_if_exporting();
            return false;
        };
        spans.span().has_field("cancellation.cause") || otel::is_exported(spans)
    }

    pub(super) fn record(&self, stage: Stage, report: &RequestReport) {
        use Value::{Name, Number, Text, True};

        let Some(Captured { spans, .. }) = self.0.as_deref() else { return };
        let set =
            |key, value: Option<Value<'_>>| value.into_iter().for_each(|it| set(spans, key, it));
        let (cancel, is_observed) = (report.cancellation.as_ref(), report.mode == Mode::Observe);
        match stage {
            Stage::Admitted => {
                set("deadline.observe_only", is_observed.then_some(True));
                set("deadline.budget_ms", report.budget.map(millis).map(Number));
                set("deadline.origin", report.origin.map(|it| Name(it.as_str())));
                set("deadline.label", report.label.map(Name));
            }
            Stage::Answered => {
                set("deadline.remaining_ms", report.remaining.map(millis).map(Number));
                set("cancellation.cause", cancel.map(|it| Name(it.error.cause().as_str())));
                set("cancellation.inferred", cancel.filter(|it| it.is_inferred).map(|_| True));
                set("cancellation.phase", cancel.map(|it| Name(it.phase.as_str())));
                if report.is_expired() && !is_observed {
                    spans.span().record("otel.status_code", "error");
                    otel::mark_failed(spans, "deadline exceeded");
                }
            }
            Stage::Ended => {
                set("cancellation.outcome", cancel.map(|it| Name(it.outcome.as_str())));
                set("cancellation.cleanup_ms", cancel.map(|it| Number(millis(it.cleanup))));
                set("deadline.overrun_ms", report.overrun().map(millis).map(Number));
                let original = cancel.and_then(|it| it.original_error.as_deref());
                set("cancellation.original_error", original.map(Text));
            }
        }
    }
}

fn set(spans: &Spans, key: &'static str, value: Value<'_>) {
    let span = spans.span();
    let is_declared = span.has_field(key);
    if is_declared {
        match value {
            Value::Name(text) | Value::Text(text) => span.record(key, text),
            Value::Number(number) => span.record(key, number),
            Value::True => span.record(key, true),
        };
    }
    otel::set(spans, key, value, is_declared);
}

#[cfg(feature = "opentelemetry")]
mod otel {
    use std::sync::{Once, OnceLock};

    use opentelemetry::{
        Context, KeyValue,
        trace::{Status, TraceContextExt},
    };
    use tracing::{Span, subscriber::NoSubscriber};
    use tracing_opentelemetry::OpenTelemetrySpanExt;

    use super::{Spans, Value};
    use crate::telemetry::event;

    static ADVICE: Once = Once::new();

    #[inline]
    pub(super) fn has_native_span() -> bool {
        Context::map_current(Context::has_active_span)
    }

    pub(super) fn is_exported(spans: &Spans) -> bool {
        spans.context_0_33().has_active_span() || spans.span().context().has_active_span()
    }

    /// Creates spans at one callsite until one turns out not to be exported.
    ///
    /// Only a span can reveal whether the subscriber exports spans. The first that is not exported
    /// is stored and never closed, so a subscriber that logs closed spans logs nothing.
    struct ExportProbe(OnceLock<Span>);

    impl ExportProbe {
        fn create_exported_span(&self, create_span: impl FnOnce() -> Span) -> Option<Span> {
            // A thread with no subscriber creates enabled spans too, if another thread has one.
            let has_subscriber = |span: &Span| {
                span.with_subscriber(|(_, dispatch)| !dispatch.is::<NoSubscriber>()) == Some(true)
            };
            let span = self.0.get().is_none().then(create_span).filter(has_subscriber)?;
            if span.context().has_active_span() {
                return Some(span);
            }
            self.0.get_or_init(|| span);
            None
        }
    }

    /// Makes a span of our own, for when the user's is inside the layer or is filtered out.
    pub(super) fn fallback_span() -> Option<Spans> {
        static PROBE: ExportProbe = ExportProbe(OnceLock::new());
        let span = PROBE.create_exported_span(|| tracing::info_span!("deadline"))?;
        ADVICE.call_once(event::no_request_span);
        Some(Spans::of(span))
    }

    /// A filter that drops the fallback span usually keeps warnings, so this probes at that level.
    pub(super) fn warn_if_exporting() {
        static PROBE: ExportProbe = ExportProbe(OnceLock::new());
        if !ADVICE.is_completed()
            && let Some(span) =
                PROBE.create_exported_span(|| tracing::warn_span!(parent: None, "deadline"))
        {
            span.in_scope(|| ADVICE.call_once(event::no_request_span));
        }
    }

    /// Sets the attribute on the innermost span, unless recording the field has already done so.
    pub(super) fn set(spans: &Spans, key: &'static str, value: Value<'_>, is_recorded: bool) {
        let (span, context) = (spans.span(), spans.context_0_33());
        let is_native = || context.span().span_context() != span.context().span().span_context();
        if is_recorded && !(context.has_active_span() && is_native()) {
            return;
        }
        let value: opentelemetry::Value = match value {
            Value::Name(name) => name.into(),
            Value::Text(text) => text.to_owned().into(),
            Value::Number(number) => number.into(),
            Value::True => true.into(),
        };
        if context.has_active_span() {
            context.span().set_attribute(KeyValue::new(key, value));
        } else {
            span.set_attribute(key, value);
        }
    }

    pub(super) fn mark_failed(spans: &Spans, description: &'static str) {
        if spans.context_0_33().has_active_span() {
            spans.context_0_33().span().set_status(Status::error(description));
        } else {
            spans.span().set_status(Status::error(description));
        }
    }
}

#[cfg(not(feature = "opentelemetry"))]
mod otel {
    use super::{Spans, Value};

    pub(super) fn has_native_span() -> bool {
        false
    }

    pub(super) fn is_exported(_: &Spans) -> bool {
        false
    }

    pub(super) fn fallback_span() -> Option<Spans> {
        None
    }

    pub(super) fn warn_if_exporting() {}

    pub(super) fn set(_: &Spans, _: &'static str, _: Value<'_>, _: bool) {}

    pub(super) fn mark_failed(_: &Spans, _: &'static str) {}
}
