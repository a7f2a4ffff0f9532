//! A service's usual tracing: a span for each request, its context sent on, and an exporter.

use std::{
    sync::atomic::{AtomicUsize, Ordering},
    time::Duration,
};

use anyhow::bail;
use http::{HeaderMap, Request};
use opentelemetry::{propagation::TextMapPropagator, trace::TracerProvider};
use opentelemetry_http::{HeaderExtractor, HeaderInjector};
use opentelemetry_sdk::{
    propagation::TraceContextPropagator,
    trace::{InMemorySpanExporter, SdkTracerProvider, SpanData},
};
use tower_http::trace::MakeSpan;
use tracing::{Level, Span};
use tracing_opentelemetry::OpenTelemetrySpanExt;
use tracing_subscriber::{filter::Targets, prelude::*};

static STARTED: AtomicUsize = AtomicUsize::new(0);

pub fn install() -> InMemorySpanExporter {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    tracing_subscriber::registry()
        .with(Targets::new().with_target("adopter", Level::INFO))
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("adopter")))
        .init();
    exporter
}

/// Waits for every request's span, since a hop may end after its caller has been answered.
pub async fn take_finished(exporter: &InMemorySpanExporter) -> anyhow::Result<Vec<SpanData>> {
    for _ in 0..500 {
        let spans = exporter.get_finished_spans()?;
        if spans.len() == STARTED.load(Ordering::SeqCst) {
            exporter.reset();
            STARTED.store(0, Ordering::SeqCst);
            return Ok(spans);
        }
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    bail!("a hop is still working long after the deadline")
}

/// Makes spans that are named for a service.
#[derive(Clone)]
pub struct RequestSpan(pub &'static str);

impl<B> MakeSpan<B> for RequestSpan {
    fn make_span(&mut self, request: &Request<B>) -> Span {
        STARTED.fetch_add(1, Ordering::SeqCst);
        let span = tracing::info_span!("request", otel.name = self.0);
        let caller = TraceContextPropagator::new().extract(&HeaderExtractor(request.headers()));
        span.set_parent(caller).expect("the span is enabled and has not started");
        span
    }
}

pub fn context_headers() -> HeaderMap {
    let mut headers = HeaderMap::new();
    TraceContextPropagator::new().inject(&mut HeaderInjector(&mut headers));
    headers
}

pub fn with_context<B>(mut request: Request<B>) -> Request<B> {
    request.headers_mut().extend(context_headers());
    request
}
