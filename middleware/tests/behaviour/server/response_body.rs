//! The response body, and the lifetime of its producer.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
};

use futures_util::{StreamExt, stream};
use http::Response;
use http_body::{Body, Frame};
use http_body_util::BodyExt;
use tokio::{sync::mpsc, time::sleep};
use tower_deadline::{DeadlineLayer, Tracker, cancelled, shield, spawn, until_cancelled};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn dropped_stream_takes_no_jobs() {
    let (queue, mut jobs) = mpsc::unbounded_channel();
    let taken = Arc::new(AtomicUsize::new(0));
    let count = taken.clone();
    let frames = stream::poll_fn(move |cx| jobs.poll_recv(cx)).map(move |()| {
        count.fetch_add(1, SeqCst);
        Frame::data(encode_message(b"job"))
    });
    let handler = |_| async { make_response("application/grpc", make_stream_body(frames)) };
    let response =
        serve_request(DeadlineLayer.grace(secs(1)), make_request(&[GRPC]), handler).await;
    (0..100).for_each(|_| queue.send(()).unwrap());
    drop(response);
    sleep(secs(2)).await;
    assert_eq!(taken.load(SeqCst), 0);
}

#[tokio::test(start_paused = true)]
async fn dropped_stream_finishes_only_shielded_item() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let item_log = log.clone();
    let items = stream::repeat(()).then(move |()| {
        item_log.push("started");
        shield(secs(9), item_log.push_after(ms(7), "finished"))
    });
    let frames = items.map(|_| Frame::data(encode_message(b"item")));
    let layer = DeadlineLayer.tracker(tracker.clone());
    let response = serve_request(layer, make_request(&[]), |_| async {
        Response::new(make_stream_body(frames))
    });
    let mut body = response.await.into_body();
    for _ in 0..5 {
        body.frame().await.unwrap().unwrap();
    }
    assert!(poll_once(pin!(body.frame())).is_pending());
    drop(body);
    assert_eq!(tracker.drain(secs(60)).await, Ok(()));
    assert_eq!(log.entries(), ["started", "finished"].repeat(6));
}

#[tokio::test(start_paused = true)]
async fn complete_body_keeps_length() {
    let response = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async {
        make_ok_response()
    })
    .await;
    sleep(secs(1)).await;
    assert_eq!(response.body().size_hint().exact(), Some(2));
    assert_eq!(read_text(response).await, "ok");
}

#[tokio::test(start_paused = true)]
async fn cancelled_producer_is_not_ok() {
    let in_the_body = || stream::once(cancelled()).map(|_| make_ok_trailers()).boxed();
    let on_a_task = || {
        let (sender, mut receiver) = mpsc::channel::<()>(1);
        spawn(async move { until_cancelled(sender.closed()).await });
        stream::once(async move { receiver.recv().await }).map(|_| make_ok_trailers()).boxed()
    };
    for ending in [in_the_body as fn() -> _, on_a_task] {
        let response =
            serve_request(DeadlineLayer, make_request_with_timeout("100m"), move |_| async move {
                let first = stream::iter([Frame::data(encode_message(b"1"))]);
                make_response("application/grpc", make_stream_body(first.chain(ending())))
            });
        assert_eq!(Received::collect(response.await.into_body()).await.grpc_status(), Some("4"));
    }
}

#[tokio::test(start_paused = true)]
async fn stream_in_time_keeps_trailers() {
    let tracker = Tracker::new();
    let response = serve_request(
        DeadlineLayer.tracker(tracker.clone()),
        make_request_with_timeout("100m"),
        |_| async {
            let budgets = stream::iter(0..3).then(|_| async {
                sleep(ms(10)).await;
                Frame::data(format!("{:?} ", get_remaining_budget().unwrap()).into())
            });
            Response::new(make_stream_body(budgets.chain(stream::iter([make_ok_trailers()]))))
        },
    );
    let received = Received::collect(response.await.into_body()).await;
    assert_eq!((received.text().as_str(), received.grpc_status()), ("90ms 80ms 70ms ", Some("0")));
    assert!(tracker.remaining().is_empty());
}

#[tokio::test]
async fn always_ready_body_expires() {
    let response = serve_request(DeadlineLayer, make_request_with_timeout("50m"), |_| async {
        make_response(
            "application/grpc",
            make_stream_body(stream::repeat_with(|| Frame::data(encode_message(b"")))),
        )
    });
    let response = response.await;
    let in_head = response.headers().contains_key("grpc-status") || response.status() == 504;
    assert!(in_head || Received::collect(response.into_body()).await.grpc_status() == Some("4"));
}

#[tokio::test(start_paused = true)]
async fn idle_or_dropped_reader_releases_producer() {
    for (is_dropped, cause) in [(false, "dropped: deadline"), (true, "dropped: caller_gone")] {
        let (log, tracker) = (Log::default(), Tracker::new());
        let (commit, never_ready) = (log.push_after(ms(150), "committed"), log.pend_forever());
        let guard = log.make_drop_guard();
        let producer = stream::once(async {
            let _guard = guard;
            let _ = shield(secs(9), commit).await;
            never_ready.await
        });
        let layer = DeadlineLayer.tracker(tracker.clone());
        let response = serve_request(layer, make_request_with_timeout("100m"), |_| async {
            Response::new(make_stream_body(producer))
        });
        let mut body = response.await.into_body();
        assert!(poll_once(std::pin::pin!(Received::collect(&mut body))).is_pending());
        let _unread = Some(body).filter(|_| !is_dropped);
        assert_eq!(measure_time(tracker.drain(secs(9))).await, (Ok(()), ms(150)));
        assert_eq!(log.entries(), [cause, "committed"]);
    }
}
