//! A handler in a shield or its grace moves to a tracked task.

use std::future::pending;

use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, Tracker, shield};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn protected_handler_finishes_after_response() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let layer = DeadlineLayer.tracker(tracker.clone());
    let commit = shield(secs(9), log.push_after(ms(300), "committed"));
    let shielded = serve_request(layer.clone(), make_request_with_timeout("100m"), |_| async {
        commit.await.map(|()| make_ok_response()).unwrap()
    });
    let flush = log.push_after(ms(200), "flushed");
    let graced =
        serve_request(layer.grace(ms(150)), make_request_with_timeout("100m"), |_| async {
            flush.await;
            pending().await
        });
    let ((shielded, graced), elapsed) =
        measure_time(async { tokio::join!(shielded, graced) }).await;
    assert_eq!(
        (shielded.status().as_u16(), graced.status().as_u16(), elapsed),
        (504, 504, ms(100))
    );
    run_ready_tasks().await;
    assert_eq!((tracker.remaining().calls, tracker.remaining().handlers), (0, 2));
    assert_eq!(measure_time(tracker.drain(secs(9))).await, (Ok(()), ms(199)));
    assert_eq!(log.entries(), ["flushed", "committed"]);
}

#[tokio::test(start_paused = true)]
async fn max_handed_off_refuses_requests() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let layer = DeadlineLayer.tracker(tracker.clone()).max_handed_off(2);
    let mut statuses = Vec::new();
    for pause in [1, 1, 1000, 1] {
        let commit = shield(secs(9), log.push_after(ms(500), "committed"));
        let handler = |_| async { commit.await.map(|()| make_ok_response()).unwrap() };
        statuses.push(
            serve_request(layer.clone(), make_request_with_timeout("10m"), handler)
                .await
                .status()
                .as_u16(),
        );
        sleep(ms(pause)).await;
    }
    assert_eq!(statuses, [504, 504, 503, 504]);
    assert_eq!(tracker.drain(secs(9)).await, Ok(()));
    assert_eq!(log.entries().len(), 3);
}
