//! The upload of a cancelled request.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use tokio::time::sleep;
use tower::ServiceExt;
use tower_deadline::{DeadlineLayer, shield};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn shielded_handler_releases_unread_body() {
    for disconnect_after in [ms(40), secs(1)] {
        let log = Log::default();
        let guard = log.make_drop_guard();
        let upload = stream::pending().map(move |frame| (&guard, frame).1);
        let call = serve_request(
            DeadlineLayer,
            make_request_with_timeout("100m").map(|_| make_stream_body(upload)),
            |request| async {
                shield(secs(9), sleep(secs(5))).await.unwrap();
                drop(request);
                make_ok_response()
            },
        );
        let _ = tokio::time::timeout(disconnect_after, call).await;
        assert_eq!(log.entries().len(), 1, "the body is still held");
    }
}

#[tokio::test(start_paused = true)]
async fn axum_extractors() {
    use axum::{Router, body::Body, routing::post};

    let get_budget = |scope: tower_deadline::CancelScope| async move {
        format!("{:?}", scope.deadline().unwrap().remaining())
    };
    let router = Router::new()
        .route("/", post(get_budget))
        .route("/upload", post(|body: bytes::Bytes| async { body }))
        .layer(DeadlineLayer);
    let response = router.clone().oneshot(make_request_with_timeout("100m")).await.unwrap();
    assert_eq!(axum::body::to_bytes(response.into_body(), 99).await.unwrap(), "100ms");

    let stalled = make_stream_body(stream::pending());
    let upload = Request::post("/upload").header("grpc-timeout", "100m").body(stalled).unwrap();
    assert_eq!(router.clone().oneshot(upload).await.unwrap().status(), 504);

    let limited = Body::new(http_body_util::Limited::new(make_full_body("too long"), 1));
    let upload = Request::post("/upload").body(limited).unwrap();
    assert_eq!(router.oneshot(upload).await.unwrap().status(), 413);
}

#[tokio::test(start_paused = true)]
async fn expired_upload_fails_shielded_reader() {
    let log = Log::default();
    let ends_late = stream::once(sleep(ms(200))).map(|()| Frame::data(Bytes::from("rest")));
    let upload = make_request_with_timeout("100m").map(|_| make_stream_body(ends_late));
    let reader_log = log.clone();
    let response = serve_request(DeadlineLayer, upload, |request| async move {
        let received = shield(secs(9), Received::collect(request.into_body())).await.unwrap();
        reader_log.push(received.error.unwrap());
        Response::builder().status(500).body(make_full_body("")).unwrap()
    });
    assert_eq!(response.await.status(), 504);
    assert_eq!(log.entries(), ["the caller's deadline was exceeded"]);
}
