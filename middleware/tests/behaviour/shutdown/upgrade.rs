//! Upgraded connections at shutdown.

use http::{Method, Response};
use tokio::{sync::oneshot, time::sleep};
use tower_deadline::{CancelScope, Cause, DeadlineLayer, Tracker};

use crate::support::*;

/// Answers a request with `status`, and returns the scope that its handler kept.
async fn get_retained_scope(layer: DeadlineLayer, method: Method, status: u16) -> CancelScope {
    let (mut request, (keep, kept)) = (make_request(&[]), oneshot::channel());
    *request.method_mut() = method;
    let handler = async move |_| {
        keep.send(CancelScope::new()).unwrap();
        Response::builder().status(status).body(AnyBody::empty()).unwrap()
    };
    assert_eq!(serve_request(layer, request, handler).await.status(), status);
    kept.await.unwrap()
}

#[tokio::test(start_paused = true)]
async fn upgrade_is_cancelled_and_awaited() {
    for (method, status) in [(Method::GET, 101), (Method::CONNECT, 200)] {
        let tracker = Tracker::new();
        let scope =
            get_retained_scope(DeadlineLayer.tracker(tracker.clone()), method, status).await;
        let socket = tokio::spawn(async move {
            let cause = scope.cancelled().await.cause();
            sleep(ms(300)).await;
            cause
        });
        // No call is in flight, so the socket is cancelled at the signal.
        let (report, elapsed) = run_shutdown(&tracker, async {}).await;
        assert_eq!((report.remaining.is_empty(), elapsed), (true, ms(1300)));
        assert_eq!(socket.await.unwrap(), Cause::SHUTDOWN);
    }
}

#[tokio::test(start_paused = true)]
async fn upgrade_is_tracked_until_scope_drops() {
    let tracker = Tracker::new();
    let layer = DeadlineLayer.tracker(tracker.clone());
    drop(get_retained_scope(layer.clone(), Method::GET, 101).await);
    let scope = get_retained_scope(layer, Method::GET, 101).await;
    assert_eq!(measure_time(tracker.drain(secs(1))).await, (Ok(()), ms(0)));
    tracker.shutdown();
    assert_eq!(
        tracker.drain(secs(1)).await.unwrap_err().to_string(),
        "0 calls, 1 upgraded connections, 0 handed-off handlers and 0 tasks still running"
    );
    drop(scope);
    assert!(tracker.remaining().is_empty());
}

#[tokio::test(start_paused = true)]
async fn upgrade_after_shutdown_is_tracked() {
    let (tracker, (keep, kept)) = (Tracker::new(), oneshot::channel());
    let (layer, handlers_tracker) = (DeadlineLayer.tracker(tracker.clone()), tracker.clone());
    let handler = async move |_| {
        handlers_tracker.shutdown();
        keep.send(CancelScope::new()).unwrap();
        Response::builder().status(101).body(AnyBody::empty()).unwrap()
    };
    assert_eq!(serve_request(layer, make_request(&[]), handler).await.status(), 101);
    let scope = kept.await.unwrap();
    assert_eq!((scope.cause(), tracker.remaining().upgraded), (Some(Cause::SHUTDOWN), 1));
}

#[tokio::test(start_paused = true)]
async fn scope_without_upgrade_is_untracked() {
    for (method, status) in [(Method::GET, 200), (Method::CONNECT, 403)] {
        let tracker = Tracker::new();
        let scope =
            get_retained_scope(DeadlineLayer.tracker(tracker.clone()), method, status).await;
        tracker.shutdown();
        assert_eq!((scope.cause(), tracker.remaining().is_empty()), (None, true));
    }
}
