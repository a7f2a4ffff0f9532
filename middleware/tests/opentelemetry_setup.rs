//! OpenTelemetry with settings other than its defaults. The providers are global to the process.

use std::{convert::Infallible, time::Duration};

use http::{Request, Response};
use opentelemetry::{global, metrics::noop::NoopMeterProvider, trace::TracerProvider};
use opentelemetry_sdk::{
    metrics::{Aggregation, InMemoryMetricExporter, Instrument, SdkMeterProvider, Stream},
    trace::{InMemorySpanExporter, SdkTracerProvider},
};
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::{DeadlineLayer, detach};
use tracing::info_span;
use tracing_subscriber::prelude::*;

async fn send_request() {
    let service = ServiceBuilder::new()
        .layer(DeadlineLayer)
        .service_fn(|_| async { Ok::<_, Infallible>(Response::new(String::new())) });
    service.oneshot(Request::new(String::new())).await.unwrap();
}

/// Sets a provider that keeps only `deadline.requests`, and returns the names that it exports.
async fn export_metric_names(request_count: usize) -> Vec<String> {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder()
        .with_periodic_exporter(exporter.clone())
        .with_view(|instrument: &Instrument| {
            let dropped = Stream::builder().with_aggregation(Aggregation::Drop).build().unwrap();
            (instrument.name() != "deadline.requests").then_some(dropped)
        })
        .build();
    global::set_meter_provider(provider.clone());
    for _ in 0..request_count {
        send_request().await;
    }
    provider.force_flush().unwrap();
    let exports = exporter.get_finished_metrics().unwrap();
    let scopes = exports.iter().flat_map(|export| export.scope_metrics());
    scopes.flat_map(|scope| scope.metrics()).map(|metric| metric.name().to_owned()).collect()
}

#[tokio::test]
async fn a_new_provider_gets_the_metrics_that_its_view_keeps() {
    for _ in 0..2000 {
        send_request().await;
    }
    assert_eq!(export_metric_names(1).await, ["deadline.requests"]);

    let _previous_provider = global::meter_provider();
    assert_eq!(export_metric_names(257).await, ["deadline.requests"]);
}

/// The layers skip their reports for a provider only if it is zero-sized.
#[test]
fn the_no_op_provider_is_zero_sized() {
    assert_eq!(size_of::<NoopMeterProvider>(), 0);
}

#[tokio::test]
async fn detached_work_stays_in_the_trace_without_context_activation() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry().with(layer.with_context_activation(false)).init();

    let work = async { drop(info_span!("audit")) };
    let task = info_span!("request").in_scope(|| detach(Duration::from_secs(9), work));
    task.await.unwrap().unwrap();

    let spans = exporter.get_finished_spans().unwrap();
    let [request, detached, audit] = ["request", "detached", "audit"]
        .map(|name| spans.iter().find(|span| span.name == name).unwrap());
    assert_eq!(detached.parent_span_id, request.span_context.span_id());
    assert_eq!(audit.span_context.trace_id(), request.span_context.trace_id());
}
