//! A second server layer on a request only narrows the deadline.

use std::{convert::Infallible, future::pending};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response};
use http_body::Frame;
use tokio::{sync::mpsc, time::sleep};
use tower::{Layer, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_deadline::{DeadlineLayer, Tracker, config::Mode, inherit, shield};

use crate::support::*;

/// The status of a request of 100 ms whose handler takes 200 ms, and whether that handler finished.
async fn run_slow_handler(outer: DeadlineLayer, inner: DeadlineLayer) -> (u16, bool) {
    let (log, tracker) = (Log::default(), Tracker::new());
    let handler_log = log.clone();
    let handler = service_fn(move |_| {
        let work = handler_log.push_after(ms(200), "finished");
        async {
            work.await;
            Ok::<_, Infallible>(make_ok_response())
        }
    });
    let service = outer.tracker(tracker.clone()).layer(inner.layer(handler));
    let status =
        service.oneshot(make_request_with_timeout("100m")).await.unwrap().status().as_u16();
    assert_eq!(tracker.drain(secs(9)).await, Ok(()));
    (status, log.entries() == ["finished"])
}

#[tokio::test(start_paused = true)]
async fn upload_survives_inner_tower_timeout() {
    let inner_timeout = tower::ServiceBuilder::new()
        .layer(DeadlineLayer)
        .map_result(|_: Result<_, tower::BoxError>| Ok::<_, tower::BoxError>(make_ok_response()))
        .timeout(ms(35))
        .layer(DeadlineLayer);
    let (sender, mut readers) = mpsc::unbounded_channel();
    let service = inner_timeout.service_fn(move |request: Request<AnyBody>| {
        sender.send(tokio::spawn(Received::collect(request.into_body()))).unwrap();
        pending::<Result<Response<AnyBody>, Infallible>>()
    });
    let chunks =
        stream::iter(0..10).then(|_| sleep(ms(10))).map(|()| Frame::data(Bytes::from("x")));
    service
        .oneshot(make_request_with_timeout("50m").map(|_| make_stream_body(chunks)))
        .await
        .unwrap();
    let received = readers.recv().await.unwrap().await.unwrap();
    assert_eq!((received.text().len(), received.error.is_some()), (10, false));
}

#[tokio::test(start_paused = true)]
async fn never_stricter_than_first_layer() {
    for mode in [Mode::Observe, Mode::Signal, Mode::Enforce] {
        let inner = || DeadlineLayer.mode(mode).max_timeout(secs(5));
        for lenient in [Mode::Observe, Mode::Signal] {
            assert_eq!(
                run_slow_handler(DeadlineLayer.mode(lenient), inner()).await,
                (200, true),
                "{mode:?}"
            );
        }
        assert_eq!(
            run_slow_handler(DeadlineLayer.grace(ms(500)), inner()).await,
            (504, true),
            "{mode:?}"
        );
        assert_eq!(run_slow_handler(DeadlineLayer, inner()).await, (504, false), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn queued_request_leaves_during_grace() {
    let handler = service_fn(|_| async {
        sleep(ms(200)).await;
        Ok::<_, Infallible>(make_ok_response())
    });
    let limited = DeadlineLayer.layer(ConcurrencyLimit::new(handler, 1));
    let service = DeadlineLayer.grace(secs(5)).tracker(Tracker::new()).layer(limited);
    let send = |budget| measure_time(service.clone().oneshot(make_request_with_timeout(budget)));
    let (_, _, (last, duration)) = tokio::join!(biased; send("9S"), send("100m"), send("9S"));
    assert_eq!((last.unwrap().status().as_u16(), duration), (200, ms(400)));
}

#[tokio::test(start_paused = true)]
async fn upload_outlives_response() {
    let (sender, mut uploads) = mpsc::unbounded_channel();
    let route = DeadlineLayer.grace(secs(1)).layer(service_fn(move |request: Request<AnyBody>| {
        sender.send(tokio::spawn(Received::collect(request.into_body()))).unwrap();
        pending::<Result<Response<AnyBody>, Infallible>>()
    }));
    let accept_at_once = ServiceBuilder::new().layer(DeadlineLayer).service_fn(move |request| {
        tokio::spawn(inherit(route.clone().oneshot(request)));
        async { Ok::<_, Infallible>(make_ok_response()) }
    });
    let chunks =
        stream::iter(0..10).then(|_| sleep(ms(30))).map(|()| Frame::data(Bytes::from("x")));
    accept_at_once
        .oneshot(make_request_with_timeout("100m").map(|_| make_stream_body(chunks)))
        .await
        .unwrap();
    let received = uploads.recv().await.unwrap().await.unwrap();
    assert_eq!((received.text().len(), received.error.is_some()), (10, false));
}

#[tokio::test(start_paused = true)]
async fn narrows_across_buffer() {
    let log = Log::default();
    for (inner_cap, duration) in [(100, 100), (900, 500)] {
        let (log, tracker) = (log.clone(), Tracker::new());
        let service = ServiceBuilder::new()
            .layer(DeadlineLayer.tracker(tracker.clone()))
            .buffer(1)
            .map_request(|mut request: Request<AnyBody>| {
                request.headers_mut().insert("grpc-timeout", "never read".parse().unwrap());
                request
            })
            .layer(DeadlineLayer.max_timeout(ms(inner_cap)).default_timeout(ms(1)))
            .service_fn(move |_| {
                let commit = shield(secs(9), log.push_after(secs(1), "committed"));
                async { commit.await.map(|()| make_ok_response()) }
            });
        let (response, elapsed) =
            measure_time(service.oneshot(make_request_with_timeout("500m"))).await;
        assert_eq!((response.unwrap().status().as_u16(), elapsed), (504, ms(duration)));
        run_ready_tasks().await;
        assert_eq!(tracker.remaining().handlers, 1);
        assert_eq!(tracker.drain(secs(9)).await, Ok(()));
    }
    assert_eq!(log.entries(), ["committed", "committed"]);
}

#[tokio::test(start_paused = true)]
async fn reserve_narrows_outer_deadline() {
    let cases = [
        ("caller", DeadlineLayer, make_request_with_timeout("1S")),
        ("max_timeout", DeadlineLayer.max_timeout(secs(1)), make_request(&[])),
        ("default_timeout", DeadlineLayer.default_timeout(secs(1)), make_request(&[])),
    ];
    for (name, outer, request) in cases {
        let handler = service_fn(|_| pending::<Result<Response<AnyBody>, Infallible>>());
        let service = outer.layer(DeadlineLayer.reserve(ms(200)).layer(handler));
        let (response, duration) = measure_time(service.oneshot(request)).await;
        assert_eq!((response.unwrap().status().as_u16(), duration), (504, ms(800)), "{name}");
    }
}
