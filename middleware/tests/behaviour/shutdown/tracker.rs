//! `Tracker::shutdown` and `Tracker::drain`.

use std::future::pending;

use futures_util::stream;
use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, Tracker, config::Mode, detach, inherit, shield};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn shutdown_cancels_calls_and_drains() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let layer = DeadlineLayer.tracker(tracker.clone());
    let (audit, commit) =
        (log.push_after(ms(300), "audited"), log.push_after(ms(200), "committed"));
    let pending_call = tokio::spawn(serve_request(layer.clone(), make_request(&[]), |_| async {
        detach(secs(9), audit);
        pending().await
    }));
    let shielded = tokio::spawn(serve_request(layer.clone(), make_request(&[]), |_| async {
        shield(secs(9), commit).await.map(|()| make_ok_response()).unwrap()
    }));
    let endless =
        |_| async { make_response("application/grpc", make_stream_body(stream::pending())) };
    let unread = serve_request(layer.clone(), make_request(&[GRPC]), endless).await;
    sleep(ms(100)).await;
    assert_eq!((tracker.remaining().calls, tracker.remaining().tasks), (3, 1));

    tracker.shutdown();
    assert_eq!(measure_time(tracker.drain(secs(9))).await, (Ok(()), ms(200)));
    assert_eq!(log.entries(), ["committed", "audited"]);
    assert_eq!(pending_call.await.unwrap().status(), 503);
    assert_eq!(shielded.await.unwrap().status(), 200);
    assert_eq!(Received::collect(unread.into_body()).await.grpc_status(), Some("14"));
    assert_eq!(
        serve_request(layer, make_request(&[]), |_| async { make_ok_response() }).await.status(),
        503
    );
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn drain_returns_remaining_at_limit() {
    let tracker = Tracker::new();
    tracker.scope().enter(|| detach(secs(60), pending::<()>()));
    let (result, elapsed) = measure_time(tracker.drain(secs(1))).await;
    let remaining = result.unwrap_err();
    assert_eq!((remaining.calls, remaining.handlers, remaining.tasks, elapsed), (0, 0, 1, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn drain_waits_for_inherited_shield_after_panic() {
    for is_shield_started in [true, false] {
        let (log, tracker) = (Log::default(), Tracker::new());
        let commit = shield(secs(9), log.push_after(ms(200), "committed"));
        let layer = DeadlineLayer.tracker(tracker.clone());
        let response = serve_request(layer, make_request(&[]), async move |_| {
            tokio::spawn(inherit(commit));
            if is_shield_started {
                run_ready_tasks().await;
            }
            panic!("intentional panic")
        });
        assert!(tokio::spawn(response).await.unwrap_err().is_panic());
        run_ready_tasks().await;
        assert_eq!(tracker.drain(secs(9)).await, Ok(()));
        assert_eq!(log.entries(), ["committed"], "is_shield_started: {is_shield_started}");
    }
}

#[tokio::test(start_paused = true)]
async fn signal_mode_refuses_any_budget_after_shutdown() {
    let tracker = Tracker::new();
    tracker.shutdown();
    let layer = DeadlineLayer.mode(Mode::Signal).reserve(ms(50)).tracker(tracker);
    for budget in ["1S", "malformed", "10m", "0m"] {
        let log = Log::default();
        let handler_log = log.clone();
        let response = serve_request(layer.clone(), make_request_with_timeout(budget), move |_| {
            handler_log.push("called");
            async { make_ok_response() }
        });
        assert_eq!((response.await.status().as_u16(), log.entries()), (503, vec![]), "{budget}");
    }
}
