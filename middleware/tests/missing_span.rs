//! The warning for a misplaced request span. It comes once a process, so it has one to itself.

use std::{convert::Infallible, future::pending};

use http::{Request, Response};
use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::trace::{InMemorySpanExporter, SdkTracerProvider};
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::DeadlineLayer;
use tracing::{Instrument, Level, info_span};
use tracing_subscriber::{filter::Targets, prelude::*};

#[tokio::test(start_paused = true)]
async fn lost_attributes_are_warned_of_once_where_only_the_applications_info_is_kept() {
    let exporter = InMemorySpanExporter::default();
    let provider = SdkTracerProvider::builder().with_simple_exporter(exporter.clone()).build();
    tracing_subscriber::registry()
        .with(Targets::new().with_default(Level::WARN).with_target(module_path!(), Level::INFO))
        .with(tracing_opentelemetry::layer().with_tracer(provider.tracer("test")))
        .init();
    let warnings = || {
        let spans = exporter.get_finished_spans().unwrap();
        let events = spans.iter().flat_map(|span| span.events.iter());
        events.filter(|event| event.name == "deadline.no_request_span").count()
    };
    let call = || {
        let request = Request::builder().header("grpc-timeout", "100m").body(String::new());
        ServiceBuilder::new()
            .layer(DeadlineLayer)
            .service_fn(|_| pending::<Result<Response<String>, Infallible>>())
            .oneshot(request.unwrap())
    };

    call().instrument(info_span!("request")).await.unwrap();
    assert_eq!(warnings(), 0);
    for _ in 0..2 {
        call().await.unwrap();
        assert_eq!(warnings(), 1);
    }
}
