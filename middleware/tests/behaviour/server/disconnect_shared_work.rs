//! Work that other code still polls survives the disconnect of the request that started it.

use std::{future::pending, time::Duration};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use http::Response;
use http_body::Frame;
use tokio::{sync::oneshot, time::sleep};
use tower_deadline::{Cause, DeadlineLayer, PropagateDeadlineLayer, timeout};

use crate::support::*;

/// Starts `work` in a request with a 500 ms budget, which disconnects after 10 ms.
///
/// Returns the result that a second request gets from the same `Shared`, and the total duration.
async fn share_between_requests(
    work: BoxFuture<'static, Result<(), Cause>>,
) -> (Result<(), Cause>, Duration) {
    let (work, (sender, result)) = (work.shared(), oneshot::channel());
    let first = start_request(DeadlineLayer, make_request_with_timeout("500m"), work.clone());
    let second = serve_request(DeadlineLayer, make_request(&[]), async |_| {
        sender.send(work.await).unwrap();
        make_ok_response()
    });
    let requests =
        async { tokio::join!(tokio::time::timeout(ms(10), first), tokio::spawn(second)) };
    let (_, duration) = measure_time(requests).await;
    (result.await.unwrap(), duration)
}

#[tokio::test(start_paused = true)]
async fn shared_call_completes() {
    let log = Log::default();
    assert_eq!(share_between_requests(make_call(&log, ms(50))).await, (Ok(()), ms(50)));
    assert_eq!(log.entries(), ["sent"]);
}

#[tokio::test(start_paused = true)]
async fn shared_call_keeps_deadline() {
    assert_eq!(share_between_requests(make_slow_call()).await, (Err(Cause::DEADLINE), ms(500)));
}

#[tokio::test(start_paused = true)]
async fn shared_timeout_completes() {
    let work = timeout(ms(100), make_call(&Log::default(), ms(50)));
    let work = work.map(|result| result.unwrap_or_else(|error| Err(error.cause())));
    assert_eq!(share_between_requests(work.boxed()).await, (Ok(()), ms(50)));
}

#[tokio::test(start_paused = true)]
async fn shared_timeout_keeps_deadline() {
    for (limit, expected) in [(ms(100), ms(100)), (secs(9), ms(500))] {
        let work = timeout(limit, pending()).map(|result| result.map_err(|error| error.cause()));
        assert_eq!(share_between_requests(work.boxed()).await, (Err(Cause::DEADLINE), expected));
    }
}

/// Moves a response body of ten chunks, 30 ms apart, to a plain task, and disconnects after 10 ms.
async fn read_moved_body(budget: &str) -> (Received, Duration) {
    let peer = make_peer(&Log::default(), ms(0), || {
        let chunks = stream::iter(0..10).then(|_| sleep(ms(30)));
        Response::new(make_stream_body(chunks.map(|()| Frame::data("x".into()))))
    });
    let (sender, reader) = oneshot::channel();
    let handler = async {
        let response = call_peer(PropagateDeadlineLayer, peer, make_request(&[])).await.unwrap();
        sender.send(tokio::spawn(measure_time(Received::collect(response.into_body())))).unwrap();
        pending::<()>().await;
    };
    let response = start_request(DeadlineLayer, make_request_with_timeout(budget), handler);
    assert!(tokio::time::timeout(ms(10), response).await.is_err());
    reader.await.unwrap().await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn moved_body_completes() {
    let (received, _) = read_moved_body("1S").await;
    assert_eq!((received.text(), received.error.map(find_cancelled)), ("x".repeat(10), None));
}

#[tokio::test(start_paused = true)]
async fn moved_body_keeps_deadline() {
    let (received, duration) = read_moved_body("100m").await;
    assert_eq!((received.text().as_str(), duration), ("xxx", ms(100)));
    assert_eq!(find_cancelled(received.error.unwrap()).cause(), Cause::DEADLINE);
}
