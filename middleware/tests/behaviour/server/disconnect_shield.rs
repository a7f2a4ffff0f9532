//! A handler that outlives a disconnect only for a shield gets no error from its other waits.

use std::{fmt, future::pending, sync::Arc};

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, Tracker, admission::Semaphore, shield, timeout};

use crate::support::*;

/// Disconnects a handler that joins `sibling` with a 200 ms shield.
///
/// Returns the entries of `log` 20 ms later, and again when the shield has finished.
async fn disconnect_beside_shield(
    log: &Log,
    sibling: impl Future<Output: fmt::Debug> + Send + 'static,
) -> (Vec<String>, Vec<String>) {
    let tracker = Tracker::new();
    let commit = shield(secs(9), log.push_after(ms(200), "committed"));
    let (sibling, guard) = (log.record_output(sibling), log.make_drop_guard());
    let handler = async move {
        let _guard = guard;
        tokio::join!(commit, sibling)
    };
    drop(start_request(DeadlineLayer.tracker(tracker.clone()), make_request(&[]), handler));
    sleep(ms(20)).await;
    let early_entries = log.entries();
    assert_eq!(measure_time(tracker.drain(secs(9))).await, (Ok(()), ms(180)));
    (early_entries, log.entries())
}

#[tokio::test(start_paused = true)]
async fn sibling_call_is_reset() {
    let log = Log::default();
    let (early_entries, entries) = disconnect_beside_shield(&log, make_call(&log, secs(9))).await;
    assert_eq!(entries, ["sent", "reset", "dropped: caller_gone", "committed"]);
    assert_eq!(early_entries, ["sent", "reset", "dropped: caller_gone"]);
}

#[tokio::test(start_paused = true)]
async fn call_during_shield_is_not_sent() {
    let log = Log::default();
    let call = make_call(&log, ms(1));
    let (_, entries) = disconnect_beside_shield(&log, sleep(ms(50)).then(|()| call)).await;
    assert_eq!(entries, ["dropped: caller_gone", "committed"]);
}

#[tokio::test(start_paused = true)]
async fn sibling_timeout_returns_no_error() {
    let sibling = timeout(secs(9), pending::<()>());
    let (_, entries) = disconnect_beside_shield(&Log::default(), sibling).await;
    assert_eq!(entries, ["dropped: caller_gone", "committed"]);
}

#[tokio::test(start_paused = true)]
async fn sibling_semaphore_wait_returns_no_error() {
    let semaphore = Arc::new(Semaphore::new(1));
    let permit = semaphore.acquire(()).await.unwrap();
    let shared_semaphore = semaphore.clone();
    let sibling = async move { shared_semaphore.acquire(()).await.is_ok() };
    let (_, entries) = disconnect_beside_shield(&Log::default(), sibling).await;
    assert_eq!(entries, ["dropped: caller_gone", "committed"]);
    drop(permit);
    assert_eq!((semaphore.waiting(), semaphore.available()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn call_after_shield_is_not_sent() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let commit = shield(secs(9), log.push_after(ms(200), "committed"));
    let call = log.record_output(make_call(&log, ms(1)));
    let layer = DeadlineLayer.tracker(tracker.clone());
    drop(start_request(layer, make_request(&[]), commit.then(|_| call)));
    assert_eq!(measure_time(tracker.drain(secs(9))).await, (Ok(()), ms(200)));
    assert_eq!(log.entries(), ["committed"]);
}

#[tokio::test(start_paused = true)]
async fn call_inside_shield_completes() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let handler = shield(secs(9), log.record_output(make_call(&log, ms(200))));
    drop(start_request(DeadlineLayer.tracker(tracker.clone()), make_request(&[]), handler));
    assert_eq!(tracker.drain(secs(9)).await, Ok(()));
    assert_eq!(log.entries(), ["sent", "Ok(())"]);
}
