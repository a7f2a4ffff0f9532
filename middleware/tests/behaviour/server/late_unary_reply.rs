//! A late reply of one message is OK only if no other work was live in the scope at the cancellation.

use std::future::pending;

use futures_util::{FutureExt, future::BoxFuture, stream};
use http::Response;
use http_body::Frame;
use tokio::{sync::oneshot, time::sleep};
use tower_deadline::{CancelScope, DeadlineLayer, Tracker, cancelled, inherit, shield, spawn};

use crate::support::*;

/// The handler's first step. The handler keeps its output until the cancellation.
type Setup = BoxFuture<'static, Option<CancelScope>>;

/// Setups that leave nothing that could produce the reply.
fn make_finished_setups() -> Vec<(&'static str, Setup)> {
    vec![
        ("nothing", async { None }.boxed()),
        ("finished spawn", async { spawn(async { None }).await.unwrap().unwrap() }.boxed()),
        (
            "finished inherit",
            async { tokio::spawn(inherit(async { None })).await.unwrap() }.boxed(),
        ),
        ("dropped handle", make_setup(|| drop(CancelScope::new()))),
        ("dropped token", make_setup(|| drop(CancelScope::new().token()))),
    ]
}

/// Setups that leave a task or a handle live at the cancellation.
fn make_live_setups() -> Vec<(&'static str, Setup)> {
    vec![
        ("spawn", make_setup(|| drop(spawn(pending::<()>())))),
        ("inherit", make_setup(|| drop(tokio::spawn(inherit(pending::<()>()))))),
        ("run", make_setup(|| drop(tokio::spawn(CancelScope::new().run(pending::<()>()))))),
        ("handle", async { Some(CancelScope::new()) }.boxed()),
    ]
}

fn make_setup(step: fn()) -> Setup {
    Box::pin(async move {
        step();
        None
    })
}

fn make_unary_response() -> Response<AnyBody> {
    make_grpc_response(stream::iter([Frame::data(encode_message(b"done"))]))
}

/// Returns the status of a unary reply that is returned within the layer's `reserve`.
async fn get_status_at_expiry(setup: Setup) -> String {
    let request = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let response = serve_request(DeadlineLayer.reserve(ms(50)), request, async |_| {
        let handle = setup.await;
        cancelled().await;
        drop(handle);
        make_unary_response()
    });
    read_grpc_reply(response.await).await.0
}

/// Returns the status of a unary reply whose shielded commit is interrupted by a shutdown.
async fn get_status_at_shutdown(setup: Setup) -> String {
    let tracker = Tracker::new();
    let ((start_sender, started), (finish_sender, finished)) =
        (oneshot::channel(), oneshot::channel());
    let layer = DeadlineLayer.tracker(tracker.clone());
    let response = tokio::spawn(serve_request(layer, make_request(&[GRPC]), async |_| {
        let handle = setup.await;
        let commit = async {
            start_sender.send(()).unwrap();
            finished.await.unwrap()
        };
        shield(secs(60), commit).await.unwrap();
        drop(handle);
        make_unary_response()
    }));
    started.await.unwrap();
    tracker.shutdown();
    // Cancelled tasks end before the reply here, and after it in `get_status_at_expiry`.
    run_ready_tasks().await;
    finish_sender.send(()).unwrap();
    read_grpc_reply(response.await.unwrap()).await.0
}

async fn assert_statuses(
    setups: Vec<(&'static str, Setup)>,
    get_status: impl AsyncFn(Setup) -> String,
    expected: &str,
) {
    let mut mismatches = Vec::new();
    for (name, setup) in setups {
        let status = get_status(setup).await;
        if status != expected {
            mismatches.push((name, status));
        }
    }
    assert_eq!(mismatches, [], "expected grpc-status {expected}");
}

#[tokio::test(start_paused = true)]
async fn expiry_without_live_work_is_ok() {
    assert_statuses(make_finished_setups(), get_status_at_expiry, "0").await;
}

#[tokio::test(start_paused = true)]
async fn expiry_with_live_work_is_deadline_exceeded() {
    assert_statuses(make_live_setups(), get_status_at_expiry, "4").await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_without_live_work_is_ok() {
    assert_statuses(make_finished_setups(), get_status_at_shutdown, "0").await;
}

#[tokio::test(start_paused = true)]
async fn shutdown_with_live_work_is_not_retryable() {
    assert_statuses(make_live_setups(), get_status_at_shutdown, "1").await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn status_is_the_same_on_two_workers() {
    for _ in 0..25 {
        assert_statuses(make_finished_setups(), get_status_at_shutdown, "0").await;
        assert_statuses(make_live_setups(), get_status_at_shutdown, "1").await;
    }
}

#[tokio::test(start_paused = true)]
async fn getter_in_handler_or_body_keeps_ok() {
    for (name, is_cancelled) in GETTERS {
        let request = make_request(&[GRPC, ("grpc-timeout", "100m")]);
        let response = serve_request(DeadlineLayer.reserve(ms(50)), request, async move |_| {
            shield(secs(9), sleep(ms(70))).await.unwrap();
            assert!(is_cancelled());
            make_grpc_response(stream::once(async move {
                assert!(is_cancelled());
                Frame::data(encode_message(b"done"))
            }))
        });
        let expected = ("0".into(), encode_message(b"done").into());
        assert_eq!(read_grpc_reply(response.await).await, expected, "{name}");
    }
}
