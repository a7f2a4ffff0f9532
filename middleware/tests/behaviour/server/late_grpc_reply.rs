//! A gRPC reply that completes after its cancellation is OK only if it cannot be a truncated stream.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    sync::{Arc, Mutex},
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use tokio::{
    sync::mpsc,
    time::{advance, sleep},
};
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{
    CancelScope, DeadlineLayer, Tracker, cancelled, shield, spawn, timeout, until_cancelled,
};

use crate::support::*;

type Start = fn(mpsc::Sender<Frame<Bytes>>);

/// The status of a stream that has sent one message, and whose producer `start` starts.
async fn get_stream_status(start: Start) -> String {
    let grpc = make_request(&[GRPC, ("grpc-timeout", "1S")]);
    let response = serve_request(DeadlineLayer.reserve(ms(900)), grpc, move |_| async move {
        let (sender, mut receiver) = mpsc::channel(1);
        sender.send(Frame::data(encode_message(b"1"))).await.unwrap();
        start(sender);
        cancelled().await;
        shield(secs(9), sleep(ms(10))).await.unwrap();
        let messages = stream::poll_fn(move |cx| receiver.poll_recv(cx));
        make_response(
            "application/grpc",
            make_stream_body(messages.chain(stream::iter([make_ok_trailers()]))),
        )
    });
    read_grpc_reply(response.await).await.0
}

async fn hold_sender<T>(_sender: T) {
    pending().await
}

#[tokio::test(start_paused = true)]
async fn truncated_stream_is_never_ok() {
    let starts: [(&str, Start); 6] = [
        ("spawn", |sender| drop(spawn(hold_sender(sender)))),
        ("a scope on a plain task", |sender| {
            drop(tokio::spawn(CancelScope::new().run(hold_sender(sender))))
        }),
        ("a token", |sender| {
            tokio::spawn(CancelScope::new().token().run_until_cancelled_owned(hold_sender(sender)));
        }),
        ("a wait on a handle", |sender| {
            let wait = CancelScope::new().cancelled();
            tokio::spawn(async move { (wait.await, drop(sender)) });
        }),
        ("a loop that peeks", |sender| {
            let scope = CancelScope::new();
            tokio::spawn(async move {
                while scope.peek().is_none() && !sender.is_closed() {
                    sleep(ms(1)).await;
                }
            });
        }),
        ("a wait that was moved to a task", |sender| {
            let mut wait = Box::pin(until_cancelled(hold_sender(sender)));
            assert!(poll_once(wait.as_mut()).is_pending());
            tokio::spawn(async move { wait.await.is_ok() });
        }),
    ];
    for (name, start) in starts {
        assert_eq!(get_stream_status(start).await, "4", "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn partial_unary_reply_is_ok() {
    let grpc = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let response = serve_request(DeadlineLayer.reserve(ms(30)), grpc, |_| async {
        spawn(async {}).await.unwrap().unwrap();
        let _ = timeout(secs(9), pending::<()>()).await;
        let unary = [Frame::data(encode_message(b"partial")), make_ok_trailers()];
        make_response("application/grpc", make_stream_body(stream::iter(unary)))
    });
    assert_eq!(Received::collect(response.await.into_body()).await.grpc_status(), Some("0"));
}

#[tokio::test(start_paused = true)]
async fn expired_stream_takes_no_job() {
    let (queue, jobs) = mpsc::channel(9);
    queue.send(Frame::data(encode_message(b"job"))).await.unwrap();
    let jobs = Arc::new(Mutex::new(jobs));
    let shared = jobs.clone();
    let frames = stream::poll_fn(move |cx| shared.lock().unwrap().poll_recv(cx));
    let response =
        serve_request(DeadlineLayer, make_request(&[GRPC, ("grpc-timeout", "100m")]), |_| async {
            cancelled().await;
            make_response("application/grpc", make_stream_body(frames))
        });
    assert_eq!(response.await.headers()["grpc-status"], "4");
    assert_eq!(jobs.lock().unwrap().len(), 1);
    assert_eq!(Arc::strong_count(&jobs), 1);
}

#[tokio::test(start_paused = true)]
async fn unary_reply_at_max_timeout_is_ok() {
    let grpc = make_request(&[GRPC, ("grpc-timeout", "1S")]);
    let response = serve_request(DeadlineLayer.max_timeout(ms(100)), grpc, |_| async {
        cancelled().await;
        let unary = [Frame::data(encode_message(b"partial")), make_ok_trailers()];
        make_response("application/grpc", make_stream_body(stream::iter(unary)))
    });
    assert_eq!(Received::collect(response.await.into_body()).await.grpc_status(), Some("0"));
}

#[tokio::test(start_paused = true)]
async fn unary_reply_after_long_poll_is_ok() {
    let handler = service_fn(|_| async {
        // The clock moves within this one poll, and another worker's timer notices.
        assert!(poll_once(pin!(advance(ms(200)))).is_pending());
        assert!(CancelScope::new().peek().is_some());
        let unary = [Frame::data(encode_message(b"done")), make_ok_trailers()];
        Ok::<_, Infallible>(make_response(
            "application/grpc",
            make_stream_body(stream::iter(unary)),
        ))
    });
    let stacked = DeadlineLayer.layer(DeadlineLayer.layer(handler));
    let response = stacked.oneshot(make_request(&[GRPC, ("grpc-timeout", "100m")])).await.unwrap();
    assert_eq!(Received::collect(response.into_body()).await.grpc_status(), Some("0"));
}

#[tokio::test(start_paused = true)]
async fn partial_reply_within_reserve_is_ok() {
    let grpc = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let (response, elapsed) =
        measure_time(serve_request(DeadlineLayer.reserve(ms(30)), grpc, |_| async {
            cancelled().await;
            let unary = [Frame::data(encode_message(b"partial")), make_ok_trailers()];
            make_response("application/grpc", make_stream_body(stream::iter(unary)))
        }))
        .await;
    sleep(secs(1)).await;
    let received = Received::collect(response.into_body()).await;
    assert_eq!((elapsed, received.grpc_status()), (ms(70), Some("0")));
    assert_eq!(received.data, encode_message(b"partial"));
}

#[tokio::test(start_paused = true)]
async fn stream_truncated_by_body_is_not_ok() {
    let response =
        serve_request(DeadlineLayer, make_request(&[GRPC, ("grpc-timeout", "100m")]), |_| async {
            cancelled().await;
            let clean_end = stream::once(cancelled()).map(|_| make_ok_trailers());
            make_response(
                "application/grpc",
                make_stream_body(
                    stream::iter([Frame::data(encode_message(b"1"))]).chain(clean_end),
                ),
            )
        });
    assert_eq!(response.await.headers()["grpc-status"], "4");
}

#[tokio::test(start_paused = true)]
async fn stream_truncated_by_spawn_is_not_ok() {
    let (sender, jobs) = make_job_queue();
    let (layer, frames) = (DeadlineLayer.reserve(ms(50)), jobs.stream());
    let request = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let response = serve_request(layer, request, |_| async {
        spawn(async move {
            sender.send(()).unwrap();
            pending::<()>().await;
        });
        shield(secs(9), sleep(ms(70))).await.unwrap();
        make_grpc_response(frames)
    });
    let (status, data) = read_grpc_reply(response.await).await;
    assert_eq!(
        (status.as_str(), data),
        ("4", encode_message(b"job").repeat(1 - jobs.count_queued()))
    );
}

#[tokio::test(start_paused = true)]
async fn taken_jobs_are_sent_before_error() {
    let cases = [
        ("default_timeout", DeadlineLayer.default_timeout(ms(100)), &[GRPC][..]),
        ("max_timeout", DeadlineLayer.max_timeout(ms(100)), &[GRPC]),
        ("reserve", DeadlineLayer.reserve(ms(900)), &[GRPC, ("grpc-timeout", "1S")]),
    ];
    for (name, layer, headers) in cases {
        for job_count in [2, 500] {
            let (sender, jobs) = make_job_queue();
            (0..job_count).for_each(|_| sender.send(()).unwrap());
            drop(sender);
            let frames = jobs.stream();
            let response = serve_request(layer.clone(), make_request(headers), async |_| {
                _ = make_slow_call().await;
                make_grpc_response(frames)
            });
            let (status, data) = read_grpc_reply(response.await).await;
            let sent_count = data.len() / encode_message(b"job").len();
            let taken_count = job_count - jobs.count_queued();
            assert_eq!(
                (status.as_str(), sent_count),
                ("4", taken_count),
                "{name}, {job_count} jobs"
            );
        }
    }
}

#[tokio::test(start_paused = true)]
async fn stream_truncated_by_body_within_reserve_is_not_ok() {
    let (sender, jobs) = make_job_queue();
    sender.send(()).unwrap();
    let frames = jobs.stream().take(1).chain(stream::pending().take_until(cancelled()));
    let request = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let response = serve_request(DeadlineLayer.reserve(ms(50)), request, async |_| {
        cancelled().await;
        make_grpc_response(frames)
    });
    let (status, data) = read_grpc_reply(response.await).await;
    assert_eq!(
        (status.as_str(), data),
        ("4", encode_message(b"job").repeat(1 - jobs.count_queued()))
    );
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn stream_truncated_by_token_is_not_ok_on_two_workers() {
    for _ in 0..50 {
        let (tracker, (sender, jobs)) = (Tracker::new(), make_job_queue());
        let (layer, frames) = (DeadlineLayer.tracker(tracker.clone()), jobs.stream());
        sender.send(()).unwrap();
        let response = serve_request(layer, make_request(&[GRPC]), async move |_| {
            let token = CancelScope::new().token();
            let producer = tokio::spawn(token.run_until_cancelled_owned(hold_sender(sender)));
            tracker.shutdown();
            shield(secs(60), producer).await.unwrap().unwrap();
            make_grpc_response(frames)
        });
        let (status, data) = read_grpc_reply(response.await).await;
        assert_ne!(status, "0");
        assert_eq!(data, encode_message(b"job").repeat(1 - jobs.count_queued()));
    }
}
