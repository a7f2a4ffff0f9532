//! What happens to a handler whose response future is dropped.

use std::{
    convert::Infallible,
    future::pending,
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::SeqCst},
    },
    task::Poll,
};

use futures_util::{FutureExt, StreamExt, future::BoxFuture, stream};
use http::{Request, Response};
use http_body::Frame;
use tokio::{
    sync::{OnceCell, oneshot},
    time::sleep,
};
use tower::{Layer, Service, ServiceBuilder, ServiceExt, service_fn, util::BoxCloneService};
use tower_deadline::{
    Cause, DeadlineLayer, PropagateDeadlineLayer, Tracker, admission::Semaphore, cancelled,
    inherit, shield, spawn, timeout, until_cancelled, with_deadline,
};

use crate::support::*;

#[test]
fn no_poll_during_runtime_shutdown() {
    let polls = Arc::new(AtomicUsize::new(0));
    let count = polls.clone();
    let handler = std::future::poll_fn(move |_| {
        count.fetch_add(1, SeqCst);
        Poll::Pending
    });
    block_on_paused(async {
        tokio::spawn(serve_request(DeadlineLayer, make_request(&[]), |_| handler));
        run_ready_tasks().await;
    });
    assert_eq!(polls.load(SeqCst), 1);
}

#[tokio::test(start_paused = true)]
async fn cause_is_deadline_within_expiry_tolerance() {
    let cases = [
        (Some("200m"), 100, "caller_gone"),
        (Some("200m"), 184, "deadline"),
        (None, 184, "caller_gone"),
    ];
    for (budget, disconnect_after, cause) in cases {
        let log = Log::default();
        let (handler_log, request) =
            (log.clone(), budget.map_or_else(|| make_request(&[]), make_request_with_timeout));
        let call = serve_request(DeadlineLayer, request, |_| async move {
            handler_log.push(cancelled().await.cause());
            shield(secs(1), handler_log.push_after(ms(50), "returned the connection"))
                .await
                .unwrap();
            make_ok_response()
        });
        assert!(tokio::time::timeout(ms(disconnect_after), call).await.is_err());
        sleep(ms(51)).await;
        assert_eq!(log.entries(), [cause, "returned the connection"]);
    }
}

#[tokio::test(start_paused = true)]
async fn unpolled_handler_never_runs() {
    let log = Log::default();
    let handler_log = log.clone();
    let inner = service_fn(move |_| {
        let log = handler_log.clone();
        async move {
            log.push("ran");
            Ok::<_, Infallible>(make_ok_response())
        }
    });
    drop(DeadlineLayer.layer(inner).call(make_request_with_timeout("1S")));
    run_ready_tasks().await;
    assert!(log.entries().is_empty());
}

#[test]
fn drop_without_runtime() {
    let log = Log::default();
    let handler = log.pend_forever();
    {
        let mut call =
            pin!(serve_request(DeadlineLayer, make_request_with_timeout("1S"), |_| handler));
        block_on_paused(async { assert!(poll_once(call.as_mut()).is_pending()) });
    }
    assert_eq!(log.entries(), ["dropped: caller_gone"]);
}

#[tokio::test(start_paused = true)]
async fn hedged_attempt_is_superseded() {
    let log = Log::default();
    let handler = log.pend_forever();
    let hedged = make_request(&[("deadline-hedged", "1")]);
    assert!(
        tokio::time::timeout(ms(10), serve_request(DeadlineLayer, hedged, |_| handler))
            .await
            .is_err()
    );
    run_ready_tasks().await;
    assert_eq!(log.entries(), ["dropped: superseded"]);
}

#[tokio::test(start_paused = true)]
async fn untrusted_hedged_header_is_ignored() {
    let (log, request) = (Log::default(), make_request(&[("deadline-hedged", "1")]));
    drop(start_request(DeadlineLayer.trust(|_| false), request, log.pend_forever::<()>()));
    assert_eq!(log.entries(), ["dropped: caller_gone"]);
}

#[tokio::test(start_paused = true)]
async fn fallback_is_not_cached() {
    let cache = Arc::new(OnceCell::new());
    let load = |cache: Arc<OnceCell<&'static str>>| async move {
        let call = make_call(&Log::default(), ms(50));
        cache.get_or_init(|| call.map(|result| result.map_or("fallback", |()| "loaded"))).await;
    };
    drop(start_request(DeadlineLayer, make_request(&[]), load(cache.clone())));
    let next = serve_request(DeadlineLayer, make_request(&[]), {
        let cache = cache.clone();
        move |_| load(cache).map(|()| make_ok_response())
    });
    next.await;
    assert_eq!(cache.get(), Some(&"loaded"));
}

#[tokio::test(start_paused = true)]
async fn unwrapped_call_does_not_panic() {
    let log = Log::default();
    let handler = make_call(&log, secs(9)).map(Result::unwrap);
    drop(start_request(DeadlineLayer, make_request(&[]), handler));
    run_ready_tasks().await;
    assert_eq!(log.entries(), ["sent", "reset"]);
}

#[tokio::test(start_paused = true)]
async fn inner_middleware_records_no_status() {
    let log = Log::default();
    let service = ServiceBuilder::new()
        .layer(DeadlineLayer)
        .map_response({
            let log = log.clone();
            move |response: Response<AnyBody>| {
                log.push(response.status());
                response
            }
        })
        .service_fn(|_: Request<AnyBody>| async {
            let status = make_slow_call().await.map_or(500, |()| 200);
            Ok::<_, Infallible>(make_status_response(status))
        });
    assert!(tokio::time::timeout(ms(10), service.oneshot(make_request(&[]))).await.is_err());
    run_ready_tasks().await;
    assert_eq!(log.entries(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn item_that_arrives_with_disconnect_stays_queued() {
    let earlier_waits = [
        ("call", make_call(&Log::default(), ms(5)).map(drop).boxed()),
        ("until_cancelled", async { until_cancelled(sleep(ms(5))).await.unwrap() }.boxed()),
        ("cancelled", async { _ = tokio::time::timeout(ms(5), cancelled()).await }.boxed()),
        ("grace", async { timeout(secs(9), sleep(ms(5))).grace(secs(1)).await.unwrap() }.boxed()),
    ];
    for (name, earlier_wait) in earlier_waits {
        let (sender, jobs) = make_job_queue();
        let handler = earlier_wait.then({
            let frames = jobs.stream();
            |()| frames.count()
        });
        let mut response = start_request(DeadlineLayer, make_request(&[]), handler);
        assert!(tokio::time::timeout(ms(10), &mut response).await.is_err());
        sender.send(()).unwrap();
        drop(response);
        run_ready_tasks().await;
        assert_eq!(jobs.count_queued(), 1, "{name}");
    }
}

/// Waits that observe a deadline, and that a disconnect must drop without a poll.
fn make_unprotected_waits() -> [(&'static str, BoxFuture<'static, ()>); 5] {
    let read_response = async {
        let peer = service_fn(|_: Request<AnyBody>| async {
            Ok::<_, Infallible>(make_stalled_response())
        });
        let response =
            call_peer(PropagateDeadlineLayer, BoxCloneService::new(peer), make_request(&[]));
        let body = response.await.unwrap().into_body();
        Received::collect(body).await;
    };
    let acquire_twice = async {
        let semaphore = Semaphore::new(1);
        let _permit = semaphore.acquire(()).await.unwrap();
        _ = semaphore.acquire(()).await;
    };
    [
        ("call", make_slow_call().map(drop).boxed()),
        ("response body", read_response.boxed()),
        ("timeout", timeout(secs(9), make_slow_call()).map(drop).boxed()),
        ("with_deadline", with_deadline(secs(9), make_slow_call()).map(drop).boxed()),
        ("semaphore", acquire_twice.boxed()),
    ]
}

#[tokio::test(start_paused = true)]
async fn unprotected_handler_is_dropped_without_poll() {
    for (name, wait) in make_unprotected_waits() {
        let log = Log::default();
        let handler =
            log.record_repolls(futures_util::future::join(wait, log.pend_forever::<()>()));
        drop(start_request(DeadlineLayer, make_request(&[]), handler));
        assert_eq!(log.entries(), ["dropped: caller_gone"], "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn spawned_task_is_dropped_without_poll() {
    for (name, wait) in make_unprotected_waits() {
        let (log, tracker) = (Log::default(), Tracker::new());
        let task = log.record_repolls(futures_util::future::join(wait, log.pend_forever::<()>()));
        let layer = DeadlineLayer.tracker(tracker.clone());
        let response = start_request(layer, make_request(&[]), async { spawn(task).await });
        run_ready_tasks().await;
        drop(response);
        assert_eq!(tracker.drain(ms(1)).await, Ok(()), "{name}");
        assert_eq!(log.entries(), ["dropped: caller_gone"], "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn upload_read_returns_no_error() {
    let log = Log::default();
    let upload = make_request(&[]).map(|_| make_stream_body(stream::pending()));
    let handler_log = log.clone();
    let response = serve_request(DeadlineLayer, upload, |request| async move {
        let _guard = handler_log.make_drop_guard();
        Received::collect(request.into_body()).await;
        handler_log.push("read returned");
        make_ok_response()
    });
    assert!(tokio::time::timeout(ms(10), response).await.is_err());
    assert_eq!(log.entries(), ["dropped: caller_gone"]);
}

#[tokio::test(start_paused = true)]
async fn stream_producer_gets_no_error() {
    let log = Log::default();
    let item = log.record_output(make_call(&log, secs(9)));
    let frames = stream::once(item).map(|()| Frame::data(encode_message(b"item")));
    let response =
        serve_request(DeadlineLayer, make_request(&[GRPC]), async |_| make_grpc_response(frames));
    assert!(tokio::time::timeout(ms(10), read_text(response.await)).await.is_err());
    run_ready_tasks().await;
    assert_eq!(log.entries(), ["sent", "reset"]);
}

#[tokio::test(start_paused = true)]
async fn wait_on_other_task_does_not_poll_handler() {
    let spawners: [(&str, fn(_)); 2] = [
        ("spawn", |task: BoxFuture<'static, ()>| drop(spawn(task))),
        ("inherit", |task| drop(tokio::spawn(inherit(task)))),
    ];
    for (name, spawn_task) in spawners {
        let log = Log::default();
        let task = log.record_output(async { cancelled().await.cause().as_str() }).boxed();
        let handler = log.record_repolls(async move {
            spawn_task(task);
            pending::<()>().await;
        });
        let response = start_request(DeadlineLayer, make_request(&[]), handler);
        run_ready_tasks().await;
        drop(response);
        run_ready_tasks().await;
        assert_eq!(log.entries(), [r#""caller_gone""#], "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_fail_during_server_grace() {
    let (log, (sender, results)) = (Log::default(), oneshot::channel());
    let (pending_call, later_call) = (make_call(&log, secs(9)), make_call(&log, secs(9)));
    let handler = async { sender.send([pending_call.await, later_call.await]) };
    drop(start_request(DeadlineLayer.grace(secs(1)), make_request(&[]), handler));
    assert_eq!(measure_time(results).await, (Ok([Err(Cause::CALLER_GONE); 2]), ms(0)));
    assert_eq!(log.entries(), ["sent", "reset"]);
}

#[tokio::test(start_paused = true)]
async fn inherited_call_fails() {
    for (name, call) in [
        ("call", make_slow_call()),
        ("with_deadline", with_deadline(secs(9), make_slow_call()).boxed()),
    ] {
        let (sender, result) = oneshot::channel();
        let handler = async { tokio::spawn(inherit(async { sender.send(call.await) })).await };
        let response = start_request(DeadlineLayer, make_request(&[]), handler);
        run_ready_tasks().await;
        drop(response);
        assert_eq!(measure_time(result).await, (Ok(Err(Cause::CALLER_GONE)), ms(0)), "{name}");
    }
}

#[tokio::test(start_paused = true)]
async fn timeout_with_grace_fails_when_grace_ends() {
    let (sender, result) = oneshot::channel();
    let work = timeout(secs(9), pending::<()>()).grace(ms(50));
    let handler = async { sender.send(work.await.map_err(|error| error.cause())) };
    drop(start_request(DeadlineLayer, make_request(&[]), handler));
    assert_eq!(measure_time(result).await, (Ok(Err(Cause::CALLER_GONE)), ms(50)));
}
