//! Which statuses are replaced when a handler returns after its deadline.

use std::future::pending;

use futures_util::FutureExt;
use http::Response;
use tokio::time::{advance, sleep};
use tower_deadline::{
    DeadlineLayer, cancelled, check, config::Mode, shield, timeout, until_cancelled,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn late_error_is_replaced() {
    let status = |code| Response::builder().status(code).body(make_full_body("own")).unwrap();
    for (code, overrun, expected) in [(500, 1, 504), (500, 0, 500), (404, 1, 404), (200, 1, 200)] {
        let response =
            serve_request(DeadlineLayer, make_request_with_timeout("100m"), move |_| async move {
                advance(ms(100 + overrun)).await;
                status(code)
            });
        assert_eq!(response.await.status(), expected, "{code}, {overrun} ms late");
    }
    let grpc = make_request(&[GRPC, ("grpc-timeout", "100m")]);
    let response = serve_request(DeadlineLayer, grpc, |_| async {
        cancelled().await;
        Response::builder().header("grpc-status", 13).body(make_full_body("")).unwrap()
    });
    assert_eq!(response.await.headers()["grpc-status"], "4");
}

/// Returns the HTTP status that the caller gets if a handler runs `work` and then returns `status`.
///
/// The caller's budget is 100 ms.
async fn get_status_after(
    layer: DeadlineLayer,
    work: impl Future<Output: Send> + Send + 'static,
    status: u16,
) -> u16 {
    let handler = move |_| work.map(move |_| make_status_response(status));
    serve_request(layer, make_request_with_timeout("100m"), handler).await.status().as_u16()
}

#[tokio::test(start_paused = true)]
async fn client_error_after_delivered_expiry_is_replaced() {
    for layer in [DeadlineLayer, DeadlineLayer.reserve(ms(50))] {
        let check_late = async {
            advance(ms(101)).await;
            check().unwrap_err();
        };
        let waits = [
            ("call", make_slow_call().map(drop).boxed()),
            ("until_cancelled", until_cancelled(pending::<()>()).map(drop).boxed()),
            ("timeout", timeout(secs(9), pending::<()>()).map(drop).boxed()),
            ("check", check_late.boxed()),
        ];
        for (name, wait) in waits {
            assert_eq!(get_status_after(layer.clone(), wait, 401).await, 504, "{name}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn client_error_without_delivered_expiry_is_kept() {
    let layer = DeadlineLayer.reserve(ms(50));
    let work = async {
        make_call(&Log::default(), ms(10)).await.unwrap();
        timeout(ms(10), pending::<()>()).await.unwrap_err();
        shield(secs(9), sleep(ms(50))).await.unwrap();
    };
    assert_eq!(get_status_after(layer, work, 401).await, 401);
}

#[tokio::test(start_paused = true)]
async fn getter_keeps_status() {
    for (mode, status) in [(Mode::Enforce, 404), (Mode::Signal, 404), (Mode::Signal, 500)] {
        for (name, is_cancelled) in GETTERS {
            let work = async move {
                shield(secs(9), sleep(ms(70))).await.unwrap();
                assert!(is_cancelled());
            };
            let layer = DeadlineLayer.mode(mode).reserve(ms(50));
            assert_eq!(get_status_after(layer, work, status).await, status, "{name}, {mode:?}");
        }
    }
}
