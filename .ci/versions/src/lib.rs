//! Tests that need other versions of crates than the workspace has.

#![cfg(test)]

use std::{convert::Infallible, future::pending, time::Duration};

use http::{Request, Response};
use opentelemetry::{KeyValue, trace::TracerProvider};
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use tokio::time::{Instant, sleep};
use tower::{Layer, ServiceExt, service_fn};
use tracing::Instrument;
use tracing_subscriber::prelude::*;

fn within_100_ms() -> Request<String> {
    Request::builder().header("grpc-timeout", "100m").body(String::new()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn two_versions_share_a_deadline_and_a_drain() {
    let handler = service_fn(async |_: Request<String>| {
        let peer = service_fn(async |request: Request<String>| {
            assert_eq!(request.headers()["grpc-timeout"], "100m");
            pending::<Result<Response<String>, Infallible>>().await
        });
        let call = next::PropagateDeadlineLayer.layer(peer).oneshot(Request::new(String::new()));
        let error = call.await.unwrap_err();
        let origin = current::Cancelled::find(error.as_ref()).unwrap().origin();
        assert_eq!(origin, Some(current::Origin::Caller));
        next::shield(Duration::from_secs(9), sleep(Duration::from_secs(1))).await.unwrap();
        Ok::<_, Infallible>(Response::new(String::new()))
    });
    let start = Instant::now();
    let response = current::DeadlineLayer.layer(handler).oneshot(within_100_ms()).await.unwrap();
    assert_eq!((response.status().as_u16(), start.elapsed().as_millis()), (504, 100));

    assert_eq!(next::Tracker::global().remaining().handlers, 1);
    next::Tracker::global().drain(Duration::from_secs(9)).await.unwrap();
    assert_eq!(start.elapsed().as_millis(), 1100);
}

#[tokio::test(start_paused = true)]
async fn the_cause_reaches_another_version_of_opentelemetry() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    let layer = tracing_opentelemetry::layer().with_tracer(provider.tracer("test"));
    tracing_subscriber::registry().with(layer).init();

    for span in [current::server::request_span(&within_100_ms()), tracing::info_span!("own")] {
        let hangs = service_fn(|_| pending::<Result<Response<String>, Infallible>>());
        // A tracker of its own keeps these calls out of the other test's drain.
        let layer = current::DeadlineLayer.tracker(current::Tracker::new());
        layer.layer(hangs).oneshot(within_100_ms()).instrument(span).await.unwrap();
    }

    let cause = KeyValue::new("cancellation.cause", "deadline");
    let spans = exporter.get_finished_spans().unwrap();
    let named = |name| spans.iter().find(|span| span.name == name).unwrap();
    assert!(named("request").attributes.contains(&cause));
    let event = named("own").events.iter().find(|event| event.name == "deadline.cancelled");
    assert!(event.unwrap().attributes.contains(&cause));
}
