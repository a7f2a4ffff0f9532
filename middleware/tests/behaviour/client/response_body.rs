//! The response body of an outgoing call.

use std::convert::Infallible;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{
    CancelScope, Cause, DeadlineLayer, Origin, PropagateDeadlineLayer, shield, timeout,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn shielded_handler_releases_unread_response() {
    let log = Log::default();
    let peer_log = log.clone();
    let peer = service_fn(move |_: Request<AnyBody>| {
        let guard = peer_log.make_drop_guard();
        let download = stream::pending().map(move |frame| (&guard, frame).1);
        async { Ok::<_, Infallible>(Response::new(make_stream_body(download))) }
    });
    let call = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async {
        let _unread = PropagateDeadlineLayer.layer(peer).oneshot(make_request(&[])).await;
        shield(secs(9), sleep(secs(5))).await.map(|()| make_ok_response()).unwrap()
    });
    assert_eq!(call.await.status(), 504);
    run_ready_tasks().await;
    assert_eq!(log.entries().len(), 1, "the response is still held");
}

#[tokio::test(start_paused = true)]
async fn fully_read_body_ends_after_cancellation() {
    let log = Log::default();
    let reader_log = log.clone();
    let peer = service_fn(|_: Request<AnyBody>| async {
        Ok::<_, Infallible>(Response::new(make_full_body(vec![7; 100_000])))
    });
    let call =
        serve_request(DeadlineLayer, make_request_with_timeout("100m"), move |_| async move {
            let response = PropagateDeadlineLayer.layer(peer).oneshot(make_request(&[])).await;
            let mut body = response.unwrap().into_body();
            assert!(body.frame().await.is_some());
            let read_end = async move {
                sleep(ms(200)).await;
                reader_log.push(body.frame().await.is_none());
            };
            shield(secs(9), read_end).await.map(|()| make_ok_response()).unwrap()
        });
    assert_eq!(call.await.status(), 504);
    sleep(ms(101)).await;
    assert_eq!(log.entries(), ["true"]);
}

#[tokio::test(start_paused = true)]
async fn body_keeps_deadline_after_scope_ends() {
    let subscribe = call_peer(
        PropagateDeadlineLayer,
        make_peer(&Log::default(), ms(10), make_stalled_response),
        make_request(&[]),
    );
    let mut body = timeout(secs(1), subscribe).await.unwrap().unwrap().into_body();
    let (received, elapsed) = measure_time(Received::collect(&mut body)).await;
    assert_eq!(
        (find_cancelled(received.error.unwrap()).cause(), elapsed),
        (Cause::DEADLINE, ms(990))
    );
    assert!(
        Received::collect(&mut body).await.error.is_some(),
        "the body ended cleanly after its error"
    );
}

#[tokio::test(start_paused = true)]
async fn body_follows_nearest_live_ancestor() {
    let ancestor = CancelScope::new();
    let subscribe = call_peer(
        PropagateDeadlineLayer,
        make_peer(&Log::default(), ms(10), make_stalled_response),
        make_request(&[]),
    );
    let response = ancestor.run(timeout(secs(1), subscribe)).await.unwrap().unwrap().unwrap();
    let reader = tokio::spawn(Received::collect(response.into_body()));
    run_ready_tasks().await;
    ancestor.cancel(Cause::SHUTDOWN);
    assert_eq!(find_cancelled(reader.await.unwrap().error.unwrap()).cause(), Cause::SHUTDOWN);
}

#[tokio::test(start_paused = true)]
async fn relay_ends_at_max_timeout_not_default() {
    for (reserve, ends_at) in [(0, 5000), (100, 4900)] {
        let log = Log::default();
        let upstream = make_peer(&log, ms(10), make_stalled_response);
        let layer = DeadlineLayer.default_timeout(secs(1)).max_timeout(secs(5));
        let proxy = serve_request(layer, make_request(&[]), move |_| async move {
            let layer = PropagateDeadlineLayer.reserve(ms(reserve));
            call_peer(layer, upstream, make_request(&[])).await.unwrap().map(AnyBody::new)
        });
        let (received, elapsed) =
            measure_time(async { Received::collect(proxy.await.into_body()).await }).await;
        assert_eq!(
            (find_cancelled(received.error.unwrap()).origin(), elapsed),
            (Some(Origin::Max), ms(ends_at))
        );
        assert_eq!(log.entries(), [format!("grpc-timeout: {}m", 1000 - reserve)]);
    }
}

#[tokio::test(start_paused = true)]
async fn always_ready_body_expires() {
    struct Download(u64);

    impl http_body::Body for Download {
        type Data = Bytes;
        type Error = Infallible;

        fn poll_frame(
            mut self: std::pin::Pin<&mut Self>,
            _: &mut std::task::Context<'_>,
        ) -> std::task::Poll<Option<Result<Frame<Bytes>, Infallible>>> {
            let chunk = (self.0 > 0).then(|| Ok(Frame::data(Bytes::from("x"))));
            self.0 = self.0.saturating_sub(1);
            chunk.into()
        }

        fn size_hint(&self) -> http_body::SizeHint {
            http_body::SizeHint::with_exact(self.0)
        }
    }

    let peer = make_peer(&Log::default(), ms(0), || Response::new(AnyBody::new(Download(100))));
    let response =
        call_peer(PropagateDeadlineLayer.max_timeout(ms(95)), peer, make_request(&[])).await;
    let (mut body, mut chunks) = (response.unwrap().into_body(), 0);
    while http_body_util::BodyExt::frame(&mut body).await.expect("the body ended cleanly").is_ok() {
        chunks += 1;
        sleep(ms(10)).await;
    }
    assert!((10..18).contains(&chunks), "{chunks}");
}
