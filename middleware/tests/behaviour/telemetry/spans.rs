//! The spans that the library creates, and their parents.

use std::future::pending;

use tokio::time::sleep;
use tower_deadline::{CancelScope, DeadlineLayer, detach};
use tracing::{Instrument, info_span};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn layer_creates_missing_span() {
    let spans = export_spans(async |_| {
        let inner_span = |_| async { pending().instrument(info_span!("inner")).await };
        drop(serve_request(DeadlineLayer, make_request_with_timeout("100m"), inner_span).await);
    });
    let spans = spans.await;
    assert_eq!(
        format_deadline_attributes(find_span(&spans, "deadline")),
        format_expired_attributes("handler", "dropped", 0)
    );
    assert_eq!(
        find_span(&spans, "inner").parent_span_id,
        find_span(&spans, "deadline").span_context.span_id()
    );
}

#[tokio::test(start_paused = true)]
async fn detach_keeps_trace_and_root_leaves_it() {
    let spans = export_spans(async |_| {
        let work = async {
            detach(secs(9), sleep(secs(1)));
            CancelScope::root().run(async { info_span!("connection") }).await
        };
        let long_lived = work.instrument(info_span!("request")).await;
        sleep(secs(2)).await;
        drop(long_lived);
    });
    let spans = spans.await;
    assert_eq!(spans[0].name, "request", "something kept the request's span open");
    assert_eq!(find_span(&spans, "detached").parent_span_id, spans[0].span_context.span_id());
    assert_ne!(
        find_span(&spans, "connection").span_context.trace_id(),
        spans[0].span_context.trace_id()
    );
}

#[tokio::test(start_paused = true)]
async fn detach_without_span_is_exported() {
    let spans = export_spans(async |_| {
        detach(secs(9), async { drop(info_span!("audit")) }).await.unwrap().unwrap();
    });
    let spans = spans.await;
    assert_eq!(
        find_span(&spans, "audit").parent_span_id,
        find_span(&spans, "detached").span_context.span_id()
    );
}
