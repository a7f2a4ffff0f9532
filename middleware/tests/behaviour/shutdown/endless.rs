//! Routes that are marked `endless`.

use std::{convert::Infallible, future::pending};

use futures_util::stream;
use http::{Request, Response};
use tokio::{sync::oneshot, time::sleep};
use tower::{ServiceBuilder, ServiceExt};
use tower_deadline::{CancelScope, Cause, DeadlineLayer, Tracker, config::Mode, shield};

use crate::support::*;

fn make_layer(tracker: &Tracker) -> DeadlineLayer {
    DeadlineLayer.tracker(tracker.clone()).route("/events", DeadlineLayer.endless(true))
}

fn make_request_for(path: &str, content_type: &str) -> Request<AnyBody> {
    Request::post(path).header("content-type", content_type).body(AnyBody::empty()).unwrap()
}

#[tokio::test(start_paused = true)]
async fn stream_fails_when_listener_closes() {
    for (path, expected_end) in [("/events", secs(4)), ("/download", secs(6))] {
        for content_type in ["application/grpc", "text/event-stream"] {
            let tracker = Tracker::new();
            let server = async |stop| {
                let body = make_stream_body(stream::pending());
                let handler = async move |_| make_response(content_type, body);
                let request = make_request_for(path, content_type);
                let response = serve_request(make_layer(&tracker), request, handler).await;
                let (received, ()) = tokio::join!(Received::collect(response.into_body()), stop);
                match content_type {
                    "application/grpc" => assert_eq!(received.grpc_status(), Some("14")),
                    _ => assert!(received.error.is_some()),
                }
                Ok::<_, ()>(())
            };
            let serving = make_shutdown(&tracker).drain_delay(secs(3)).serve(server);
            let (report, elapsed) = measure_time(serving).await;
            assert_eq!((report.unwrap().has_open_connections, elapsed), (false, expected_end));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn late_request_is_refused_until_reopen() {
    let tracker = Tracker::new();
    let get_status = async |path| {
        let (request, handler) =
            (make_request_for(path, "text/plain"), async |_| make_ok_response());
        serve_request(make_layer(&tracker), request, handler).await.status().as_u16()
    };
    let calls = async {
        sleep(secs(2)).await;
        assert_eq!((get_status("/events").await, get_status("/orders").await), (503, 200));
    };
    assert_eq!(run_shutdown(&tracker, calls).await.1, secs(2));
    assert_eq!(get_status("/events").await, 200);
}

#[tokio::test(start_paused = true)]
async fn applies_in_every_mode_and_in_either_layer() {
    for mode in [Mode::Enforce, Mode::Signal, Mode::Observe] {
        for is_outer in [false, true] {
            let (log, tracker) = (Log::default(), Tracker::new());
            let handler_log = log.clone();
            let service = ServiceBuilder::new()
                .layer(DeadlineLayer.tracker(tracker.clone()).mode(mode).endless(is_outer))
                .layer(DeadlineLayer.endless(!is_outer))
                .service_fn(move |_: Request<AnyBody>| {
                    handler_log.push("called");
                    pending::<Result<Response<AnyBody>, Infallible>>()
                });
            // The first call is in flight when the listener closes, and the second comes later.
            let calls = async {
                for _ in 0..2 {
                    let response = service.clone().oneshot(make_request(&[])).await.unwrap();
                    assert_eq!(response.status(), 503);
                }
            };
            assert_eq!(run_shutdown(&tracker, calls).await.1, secs(1), "{mode:?}, {is_outer}");
            assert_eq!(log.entries(), ["called"]);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn long_poll_is_answered_after_its_shield() {
    let tracker = Tracker::new();
    let handler = async |_| {
        shield(secs(9), sleep(ms(1500))).await.unwrap();
        pending().await
    };
    let request = make_request_for("/events", "text/plain");
    let call = async {
        assert_eq!(serve_request(make_layer(&tracker), request, handler).await.status(), 503);
    };
    let (report, elapsed) = run_shutdown(&tracker, call).await;
    assert_eq!((report.remaining.is_empty(), elapsed), (true, ms(1500)));
}

#[tokio::test(start_paused = true)]
async fn upgrade_is_cancelled_while_other_calls_run() {
    let (tracker, (sender, receiver)) = (Tracker::new(), oneshot::channel());
    let handler = async move |_| {
        sender.send(CancelScope::new()).unwrap();
        Response::builder().status(101).body(AnyBody::empty()).unwrap()
    };
    serve_request(make_layer(&tracker), make_request_for("/events", "text/plain"), handler).await;
    let socket = async { receiver.await.unwrap().cancelled().await.cause() };
    let (_, ended) = tokio::join!(run_shutdown(&tracker, sleep(ms(2500))), measure_time(socket));
    assert_eq!(ended, (Cause::SHUTDOWN, secs(1)));
}
