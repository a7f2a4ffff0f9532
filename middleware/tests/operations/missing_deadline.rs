//! What the client layer does with a call that has no deadline.

use std::fmt::Debug;

use tower_deadline::{
    DeadlineLayer, PropagateDeadlineLayer, client::MissingDeadline, config::Mode, timeout,
};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{Layer, layer::Context, prelude::*};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn a_refused_call_is_reported_and_never_sent() {
    let (client, reports) = reported_client(parse(
        r#"{ "missing_deadline": "refuse", "routes": { "/watch": { "missing_deadline": "allow" } } }"#,
    ));
    let (backend, served) = reported(DeadlineLayer);
    let backend = server(backend, tell_budget);

    let error = call(&client, &backend, "/", &[HTTP]).await.unwrap_err();
    assert_eq!(error.to_string(), "the call was not sent, because it has no deadline");
    let report = reports.take_one();
    assert_eq!((report.has_deadline, report.error), (false, None));
    let error = call(&client, &backend, "/", &[GRPC]).await.unwrap_err();
    assert_eq!(tonic::Status::from_error(error).code(), tonic::Code::FailedPrecondition);
    assert!(served.take().is_empty());

    assert_eq!(stamp(&client, "/watch").await, "None");
}

#[tokio::test(start_paused = true)]
async fn a_deadline_from_any_source_is_enough() {
    let client = PropagateDeadlineLayer.missing_deadline(MissingDeadline::Refuse);
    assert_eq!(timeout(ms(100), stamp(&client, "/")).await.unwrap(), "Some(100ms)");
    assert_eq!(stamp(&client.clone().max_timeout(ms(200)), "/").await, "Some(200ms)");
    let backend = server(DeadlineLayer, tell_budget);
    let response = call(&client, &backend, "/", &[("grpc-timeout", "300m")]).await.unwrap();
    assert_eq!(text(response).await, "Some(300ms)");
}

#[tokio::test(start_paused = true)]
async fn nothing_is_refused_for_a_request_that_is_only_observed() {
    let gateway = server(DeadlineLayer.mode(Mode::Observe), async |_| {
        stamp(&PropagateDeadlineLayer.missing_deadline(MissingDeadline::Refuse), "/").await
    });
    assert_eq!(text(send(&gateway, "/", &[]).await).await, "None");
}

/// Passes on the fields of each warning about the target `billing`.
struct Warnings<F>(F);

impl<S: Subscriber, F: Fn(&String) + 'static> Layer<S> for Warnings<F> {
    fn on_event(&self, event: &Event<'_>, _: Context<'_, S>) {
        let mut fields = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| {
            if ["callee", "route"].contains(&field.name()) {
                fields += &format!("{value:?}");
            }
        });
        if event.metadata().name() == "deadline.missing" && fields.contains("billing") {
            self.0(&fields);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_warning_comes_once_for_each_route() {
    let warnings = Log::new();
    tracing_subscriber::registry().with(Warnings(warnings.callback())).init();
    let client = parse(
        r#"{ "missing_deadline": "warn", "target": "billing", "routes": { "/a/{id}": {}, "/b": {} } }"#,
    );
    timeout(ms(100), stamp(&client, "/b")).await.unwrap();
    for path in ["/a/1", "/a/2", "/c", "/d"] {
        assert_eq!(stamp(&client, path).await, "None");
    }
    assert_eq!(warnings.take(), [r#""billing""/a/{id}""#, r#""billing""other""#]);
}
