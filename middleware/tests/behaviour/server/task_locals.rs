//! Task-locals in a cancelled handler.

use std::future::pending;

use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use tokio::{sync::oneshot, task::yield_now, time::sleep};
use tower_deadline::{Cause, DeadlineLayer, cancelled, shield, timeout, until_cancelled};

use crate::support::*;

tokio::task_local!(static TENANT: u32);

#[tokio::test(start_paused = true)]
async fn error_path_keeps_task_locals() {
    for (disconnect_after, yields) in [(ms(40), 0), (secs(1), 0), (secs(1), 3)] {
        let log = Log::default();
        let handler_log = log.clone();
        let call =
            serve_request(DeadlineLayer, make_request_with_timeout("100m"), move |_| async move {
                let error_path = async {
                    cancelled().await;
                    for _ in 0..yields {
                        yield_now().await;
                    }
                    handler_log.push(format!("{:?}", TENANT.try_get().ok()));
                };
                FuturesUnordered::from_iter([error_path]).count().await;
                pending().await
            });
        let _ = tokio::time::timeout(disconnect_after, TENANT.scope(7, call)).await;
        run_ready_tasks().await;
        assert_eq!(log.entries(), ["Some(7)"], "{disconnect_after:?}, {yields} yields");
    }
}

#[tokio::test(start_paused = true)]
async fn shield_carries_rescoped_task_local() {
    let log = Log::default();
    let handler_log = log.clone();
    let call = serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| async move {
        let commit = async move {
            sleep(ms(200)).await;
            handler_log.push(TENANT.get());
        };
        shield(secs(9), TENANT.scope(TENANT.get(), commit))
            .await
            .map(|()| make_ok_response())
            .unwrap()
    });
    assert_eq!(TENANT.scope(7, call).await.status(), 504);
    sleep(ms(101)).await;
    assert_eq!(log.entries(), ["7"]);
}

#[tokio::test(start_paused = true)]
async fn explicit_wait_gets_disconnect_with_task_locals() {
    let waits = [
        ("cancelled", cancelled().boxed()),
        ("until_cancelled", until_cancelled(pending::<()>()).map(Result::unwrap_err).boxed()),
        (
            "grace",
            timeout(secs(9), make_slow_call()).grace(secs(1)).map(Result::unwrap_err).boxed(),
        ),
    ];
    for (name, wait) in waits {
        let (sender, result) = oneshot::channel();
        let response = serve_request(DeadlineLayer, make_request(&[]), async |_| {
            let cause = wait.await.cause();
            sender.send((cause, TENANT.try_get().ok())).unwrap();
            make_ok_response()
        });
        assert!(tokio::time::timeout(ms(10), TENANT.scope(7, response)).await.is_err());
        assert_eq!(result.await, Ok((Cause::CALLER_GONE, Some(7))), "{name}");
    }
}
