//! The attributes with a `tracing` subscriber that knows nothing of OpenTelemetry.
//!
//! CI runs this with and without the `opentelemetry` feature, which must make no difference.

use std::{
    convert::Infallible,
    fmt::Debug,
    future::pending,
    sync::{Arc, Mutex},
};

use http::{Request, Response};
use tower::{Layer as _, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, server::request_span};
use tracing::{
    Event, Instrument, Span, Subscriber,
    field::Field,
    span::{Id, Record},
};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

/// Keeps each field that is recorded on a span, and those of `deadline.cancelled` events.
#[derive(Clone, Default)]
struct Fields(Arc<Mutex<Vec<String>>>);

impl Fields {
    fn keep(&self, place: &'static str) -> impl FnMut(&Field, &dyn Debug) {
        move |field, value| self.0.lock().unwrap().push(format!("{place} {field}={value:?}"))
    }
}

impl<S: Subscriber> Layer<S> for Fields {
    fn on_record(&self, _: &Id, values: &Record<'_>, _: Context<'_, S>) {
        values.record(&mut self.keep("span"));
    }

    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        if event.metadata().name() == "deadline.cancelled" {
            event.record(&mut self.keep("event"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn attributes_go_on_a_span_that_declares_them_and_otherwise_on_an_event() {
    let fields = Fields::default();
    tracing_subscriber::registry().with(fields.clone()).init();
    let request = || Request::builder().header("grpc-timeout", "100m").body(String::new()).unwrap();
    let expected = [
        "cancellation.cause=\"deadline\"",
        "cancellation.cleanup_ms=0.0",
        "cancellation.outcome=\"dropped\"",
        "cancellation.phase=\"handler\"",
        "deadline.budget_ms=100.0",
        "deadline.origin=\"caller\"",
        "deadline.overrun_ms=0.0",
        "deadline.remaining_ms=0.0",
    ];
    let cases = [
        (request_span(&request()), "span", "otel.status_code=\"error\""),
        (tracing::info_span!("own"), "event", "message=deadline.cancelled"),
        (Span::none(), "event", "message=deadline.cancelled"),
    ];
    for (span, place, last) in cases {
        let hangs = service_fn(|_| pending::<Result<Response<String>, Infallible>>());
        DeadlineLayer.layer(hangs).oneshot(request()).instrument(span).await.unwrap();
        let mut found = std::mem::take(&mut *fields.0.lock().unwrap());
        found.sort();
        let expected = expected.into_iter().chain([last]).map(|field| format!("{place} {field}"));
        assert_eq!(found, expected.collect::<Vec<_>>());
    }
}
