//! Reads the spans that the OpenTelemetry SDK exported.

use std::collections::BTreeMap;

use opentelemetry::{
    Context, KeyValue,
    trace::{FutureExt, Status, TraceContextExt, Tracer, TracerProvider},
};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider, SpanData};
use tokio::time::sleep;
use tracing::{Instrument, info_span};
use tracing_subscriber::prelude::*;

use super::*;

/// Runs `work` with an SDK behind `tracing`, and returns the spans once all have ended.
pub async fn export_spans(work: impl AsyncFnOnce(&SdkTracerProvider)) -> Vec<SpanData> {
    // With one subscriber alive, `tracing` asks only the calling thread's whether a callsite is on.
    static SECOND: std::sync::OnceLock<tracing::Dispatch> = std::sync::OnceLock::new();
    SECOND.get_or_init(|| tracing::Dispatch::new(tracing_subscriber::registry()));

    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    let _subscriber = tracing_subscriber::registry().with(layer).set_default();
    work(&provider).await;
    sleep(secs(60)).await;
    exporter.get_finished_spans().unwrap()
}

pub fn find_span<'a>(spans: &'a [SpanData], name: &str) -> &'a SpanData {
    spans.iter().find(|span| span.name == name).unwrap_or_else(|| panic!("no span {name}"))
}

pub fn format_attributes(attributes: &[KeyValue], is_included: impl Fn(&str) -> bool) -> String {
    let mut found = BTreeMap::new();
    for KeyValue { key, value, .. } in
        attributes.iter().filter(|pair| is_included(pair.key.as_str()))
    {
        let name = key.as_str().rsplit('.').next().unwrap();
        assert!(found.insert(name, value).is_none(), "{key} was written twice");
    }
    found.iter().map(|(name, value)| format!("{name}={value}")).collect::<Vec<_>>().join(" ")
}

pub fn format_deadline_attributes(span: &SpanData) -> String {
    format_attributes(&span.attributes, |key| {
        key.starts_with("deadline.") || key.starts_with("cancellation.")
    })
}

pub fn format_events(span: &SpanData) -> Vec<String> {
    let is_field = |key: &str| {
        !["level", "target", "advice", "spawned_at"].contains(&key) && !key.contains('.')
    };
    span.events
        .iter()
        .map(|event| format!("{} {}", event.name, format_attributes(&event.attributes, is_field)))
        .collect()
}

/// Checks the attributes that `call` leaves on a `tracing` span and on a native one.
pub async fn assert_span<F: Future>(call: impl Fn() -> F, expected: &str, is_error: bool) {
    let spans = export_spans(async |provider| {
        drop(call().instrument(info_span!("traced")).await);
        let native = Context::current_with_span(provider.tracer("test").start("native"));
        drop(call().with_context(native).await);
    });
    let spans = spans.await;
    for span in [find_span(&spans, "traced"), find_span(&spans, "native")] {
        assert_eq!(format_deadline_attributes(span), expected, "{}", span.name);
        assert_eq!(matches!(span.status, Status::Error { .. }), is_error, "{}", span.name);
    }
}

pub fn format_expired_attributes(phase: &str, outcome: &str, late_ms: u32) -> String {
    format!(
        "budget_ms=100 cause=deadline cleanup_ms={late_ms} origin=caller outcome={outcome} \
         overrun_ms={late_ms} phase={phase} remaining_ms=0"
    )
}
