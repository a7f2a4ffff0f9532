//! The attributes on the request's span.

use std::future::pending;

use futures_util::stream;
use http::{Request, Response};
use tokio::time::sleep;
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::{DeadlineLayer, cancelled, shield, spawn, timeout};
use tracing::{Instrument, info_span};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn peer_text_is_escaped_and_truncated() {
    let hostile = format!("%0A%1B[2J%E2%80%AE\t{}", "x".repeat(10_000));
    let spans = export_spans(async |_| {
        for name in ["grpc-timeout", "connect-timeout-ms"] {
            let refused =
                serve_request(DeadlineLayer, make_request(&[(name, &hostile)]), |_| async {
                    make_ok_response()
                });
            refused.instrument(info_span!("malformed")).await;
        }
        // A proxy's handler passes on whatever its own peer said.
        let failure = Response::builder().header("grpc-status", 2).header("grpc-message", &hostile);
        let late = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async {
            cancelled().await;
            failure.body(make_full_body("")).unwrap()
        });
        late.instrument(info_span!("late")).await;
    });
    let spans = spans.await;
    assert!(
        format_events(find_span(&spans, "malformed"))[0].contains("malformed grpc-timeout header")
    );
    assert!(
        format_deadline_attributes(find_span(&spans, "late")).contains(r"\n\u{1b}[2J\u{202e}\txxx")
    );
    for text in spans
        .iter()
        .flat_map(|span| format_events(span).into_iter().chain([format_deadline_attributes(span)]))
    {
        assert!(text.len() < 600 && text.bytes().all(|byte| matches!(byte, b' '..=b'~')), "{text}");
    }
}

#[tokio::test(start_paused = true)]
async fn success_has_budget_and_no_cause() {
    let handler = |_| async {
        let _ = timeout(ms(30), pending::<()>()).label("cache").await;
        make_ok_response()
    };
    let call = || {
        serve_request(
            DeadlineLayer.default_timeout(ms(100)).label("api"),
            make_request(&[]),
            handler,
        )
    };
    assert_span(call, "budget_ms=100 label=api origin=default remaining_ms=70", false).await;
    assert_span(|| serve_request(DeadlineLayer, make_request(&[]), handler), "", false).await;
}

#[tokio::test(start_paused = true)]
async fn expiry_records_phase() {
    let types =
        ["text/plain", "application/grpc", "application/grpc-web-text", "application/connect+json"];
    for content_type in types {
        let make_typed_request =
            |budget| make_request(&[("content-type", content_type), ("grpc-timeout", budget)]);
        let spent = || serve_request(DeadlineLayer, make_typed_request("0m"), |_| pending());
        assert_span(
            spent,
            &format_expired_attributes("arrival", "refused", 0).replace("=100", "=0"),
            true,
        )
        .await;

        let stalled = || serve_request(DeadlineLayer, make_typed_request("100m"), |_| pending());
        assert_span(stalled, &format_expired_attributes("handler", "dropped", 0), true).await;

        let calling =
            || serve_request(DeadlineLayer, make_typed_request("100m"), |_| call_stalled_peer());
        assert_span(calling, &format_expired_attributes("outbound", "dropped", 0), true).await;

        let upload = || make_typed_request("100m").map(|_| make_stream_body(stream::pending()));
        let read = |request: Request<AnyBody>| async {
            Received::collect(request.into_body()).await;
            pending().await
        };
        let reading = || serve_request(DeadlineLayer, upload(), read);
        assert_span(reading, &format_expired_attributes("request_body", "dropped", 0), true).await;

        let full_queue = ServiceBuilder::new().layer(DeadlineLayer).concurrency_limit(0);
        let full_queue = full_queue.service_fn(|_| async { Ok::<_, ()>(make_ok_response()) });
        let queued = || full_queue.clone().oneshot(make_typed_request("100m"));
        assert_span(queued, &format_expired_attributes("queue", "refused", 0), true).await;

        let stalls = move |_| async move {
            make_response(content_type, make_stream_body(stream::pending()))
        };
        let streaming = || async {
            Received::collect(
                serve_request(DeadlineLayer, make_typed_request("100m"), stalls).await.into_body(),
            )
            .await
        };
        assert_span(streaming, &format_expired_attributes("response_body", "cut_off", 0), true)
            .await;
    }
}

#[tokio::test(start_paused = true)]
async fn hand_off_records_outcome() {
    let commit = |_| async {
        shield(secs(9), async { sleep(ms(250)).await }).await.map(|()| make_ok_response()).unwrap()
    };
    let call = || serve_request(DeadlineLayer, make_request_with_timeout("100m"), commit);
    assert_span(call, &format_expired_attributes("handler", "late_ok", 150), true).await;
}

#[tokio::test(start_paused = true)]
async fn hand_off_records_original_error() {
    let fails = |_| async {
        shield(secs(9), async { sleep(ms(250)).await }).await.unwrap();
        Response::builder().status(502).body(make_full_body("")).unwrap()
    };
    let original = "original_error=HTTP 502 Bad Gateway outcome";
    let expected =
        format_expired_attributes("handler", "late_error", 150).replace("outcome", original);
    assert_span(
        || serve_request(DeadlineLayer, make_request_with_timeout("100m"), fails),
        &expected,
        true,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn replaced_error_is_escaped() {
    let fails = |_| async {
        cancelled().await;
        let head = Response::builder().header("grpc-status", 13).header("grpc-message", "a%0Ab");
        head.body(make_full_body("")).unwrap()
    };
    let original = r#"original_error=gRPC status 13: "a\nb" outcome"#;
    let expected =
        format_expired_attributes("handler", "late_error", 0).replace("outcome", original);
    assert_span(
        || serve_request(DeadlineLayer, make_request_with_timeout("100m"), fails),
        &expected,
        true,
    )
    .await;
}

#[tokio::test(start_paused = true)]
async fn disconnect_is_error_only_if_inferred_expiry() {
    let disconnect_after = |after| {
        tokio::time::timeout(
            ms(after),
            serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| pending()),
        )
    };
    let gone = "budget_ms=100 cause=caller_gone cleanup_ms=0 origin=caller outcome=dropped \
                phase=handler remaining_ms=60";
    assert_span(|| disconnect_after(40), gone, false).await;
    let inferred = format_expired_attributes("handler", "dropped", 0)
        .replace("origin", "inferred=true origin")
        .replace("remaining_ms=0", "remaining_ms=5");
    assert_span(|| disconnect_after(95), &inferred, true).await;
}

#[tokio::test(start_paused = true)]
async fn disconnect_during_call_is_outbound() {
    let call = || {
        tokio::time::timeout(
            ms(40),
            serve_request(DeadlineLayer, make_request(&[]), |_| call_stalled_peer()),
        )
    };
    assert_span(call, "cause=caller_gone cleanup_ms=0 outcome=dropped phase=outbound", false).await;
}

#[tokio::test(start_paused = true)]
async fn spawned_call_is_outbound() {
    let handler = |_| async { spawn(call_stalled_peer()).await.unwrap().unwrap() };
    let call = || serve_request(DeadlineLayer, make_request_with_timeout("100m"), handler);
    assert_span(call, &format_expired_attributes("outbound", "dropped", 0), true).await;
}

#[tokio::test(start_paused = true)]
async fn second_layer_writes_no_duplicates() {
    let service = ServiceBuilder::new()
        .layer(DeadlineLayer)
        .layer(DeadlineLayer.max_timeout(ms(40)))
        .service_fn(|_| pending::<Result<Response<AnyBody>, ()>>());
    let spans = export_spans(async |_| {
        drop(
            service
                .oneshot(make_request_with_timeout("100m"))
                .instrument(info_span!("request"))
                .await,
        )
    });
    let attributes = format_deadline_attributes(find_span(&spans.await, "request"));
    assert!(attributes.starts_with("budget_ms=100 cause=deadline"), "{attributes}");
}

#[tokio::test(start_paused = true)]
async fn observe_mode_records_expiry() {
    let slow = |_| async {
        sleep(ms(250)).await;
        make_ok_response()
    };
    let call =
        || serve_request(DeadlineLayer.observe_only(true), make_request_with_timeout("100m"), slow);
    let expected = format_expired_attributes("handler", "late_ok", 150)
        .replace("origin", "observe_only=true origin");
    assert_span(call, &expected, false).await;

    let spans = export_spans(async |_| drop(call().instrument(info_span!("request")).await)).await;
    assert!(format_events(find_span(&spans, "request"))[0].contains("observe_only=true"));
}

#[tokio::test(start_paused = true)]
async fn disconnect_after_completed_call_is_handler() {
    let handler = |_| async {
        make_call(&Log::default(), ms(10)).await.unwrap();
        pending().await
    };
    let call =
        || tokio::time::timeout(ms(40), serve_request(DeadlineLayer, make_request(&[]), handler));
    assert_span(call, "cause=caller_gone cleanup_ms=0 outcome=dropped phase=handler", false).await;
}

#[tokio::test(start_paused = true)]
async fn disconnect_drops_handler_that_would_return_error() {
    let handler = |_| async { make_status_response(make_slow_call().await.map_or(500, |()| 200)) };
    let call =
        || tokio::time::timeout(ms(40), serve_request(DeadlineLayer, make_request(&[]), handler));
    assert_span(call, "cause=caller_gone cleanup_ms=0 outcome=dropped phase=outbound", false).await;
}
