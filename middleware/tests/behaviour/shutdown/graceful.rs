//! `Shutdown`, from the signal to the report.

use std::{future::pending, time::Duration};

use futures_util::stream;
use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, Tracker, detach, inherit, shield, timeout};

use crate::support::*;

/// Returns the status of a call whose handler is `work`.
async fn get_status(tracker: &Tracker, work: impl Future + Send + 'static) -> u16 {
    let handler = async |_| {
        work.await;
        make_ok_response()
    };
    serve_request(DeadlineLayer.tracker(tracker.clone()), make_request(&[]), handler)
        .await
        .status()
        .as_u16()
}

#[tokio::test(start_paused = true)]
async fn cancels_after_wait_for_calls() {
    for (work, status, cancelled, end) in [(2999, 200, 0, 2999), (3001, 503, 1, 3000)] {
        let tracker = Tracker::new();
        let call = async { assert_eq!(get_status(&tracker, sleep(ms(work))).await, status) };
        let (report, elapsed) = run_shutdown(&tracker, call).await;
        let line = format!("shutdown cancelled {cancelled} calls, and left no work running");
        assert_eq!((report.to_string(), elapsed), (line, ms(end)));
    }
}

#[tokio::test(start_paused = true)]
async fn reports_after_wait_for_cleanup() {
    for (work, handlers, end) in [(6999, 0, 6999), (7001, 1, 7000)] {
        let tracker = Tracker::new();
        let commit = shield(secs(9), sleep(ms(work)));
        let disconnecting_call = tokio::time::timeout(ms(10), get_status(&tracker, commit));
        let (report, elapsed) = run_shutdown(&tracker, disconnecting_call).await;
        assert_eq!((report.remaining.handlers, elapsed), (handlers, ms(end)));
        assert_eq!((report.cancelled_calls, report.has_open_connections), (0, false));
        assert_eq!(tracker.drain(secs(1)).await, Ok(()));
    }
}

#[tokio::test(start_paused = true)]
async fn waits_for_inherited_shield() {
    for (is_in_timeout, is_awaited) in [(false, false), (false, true), (true, false), (true, true)]
    {
        let (log, tracker) = (Log::default(), Tracker::new());
        let commit = shield(secs(9), log.push_after(secs(5), "committed"));
        let work = async move {
            if is_in_timeout {
                _ = timeout(secs(9), commit).await
            } else {
                _ = commit.await
            }
            pending::<()>().await
        };
        let handler = async move {
            let task = tokio::spawn(inherit(work));
            if is_awaited {
                task.await.unwrap();
            }
        };
        let (report, elapsed) = run_shutdown(&tracker, get_status(&tracker, handler)).await;
        assert_eq!((log.entries(), elapsed), (vec!["committed".into()], secs(5)));
        assert!(report.remaining.is_empty());
    }
}

#[tokio::test(start_paused = true)]
async fn drops_unread_stream() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let body = make_stream_body(stream::once(log.pend_forever()));
    let layer = DeadlineLayer.tracker(tracker.clone());
    let _unread = serve_request(layer, make_request(&[GRPC]), async |_| {
        make_response("application/grpc", body)
    })
    .await;
    let (report, elapsed) = run_shutdown(&tracker, pending::<()>()).await;
    assert_eq!((log.entries(), elapsed), (vec!["dropped: shutdown".into()], secs(7)));
    assert_eq!(
        report.to_string(),
        "shutdown cancelled 1 calls, and left no work running; some connections had not closed"
    );
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn reopens_tracker_after_cleanup() {
    let tracker = Tracker::new();
    tracker.shutdown();
    for _ in 0..2 {
        let calls = async {
            for (pause, status) in [(0, 200), (2, 200), (2, 503)] {
                sleep(secs(pause)).await;
                assert_eq!(get_status(&tracker, async {}).await, status);
            }
        };
        assert_eq!(run_shutdown(&tracker, calls).await.1, secs(4));
        assert_eq!(get_status(&tracker, async {}).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn cleans_up_after_server_error() {
    let (log, tracker) = (Log::default(), Tracker::new());
    tracker.scope().enter(|| detach(secs(9), log.push_after(ms(300), "audited")));
    let failing = make_shutdown(&tracker).serve(async |_| Err::<(), _>("no port"));
    assert_eq!(tokio::spawn(measure_time(failing)).await.unwrap(), (Err("no port"), ms(300)));
    assert_eq!(log.entries(), ["audited"]);
}

#[tokio::test(start_paused = true)]
async fn drop_stops_server_and_reopens_tracker() {
    for dropped_at in [ms(500), secs(2), secs(5)] {
        let (tracker, mut kept) = (Tracker::new(), None);
        let serving = make_shutdown(&tracker).serve(|stop| {
            kept = Some(stop);
            pending::<Result<(), ()>>()
        });
        assert!(tokio::time::timeout(dropped_at, serving).await.is_err());
        let mut stop = std::pin::pin!(kept.unwrap());
        assert!(poll_once(stop.as_mut()).is_ready() && poll_once(stop).is_ready());
        assert_eq!(get_status(&tracker, async {}).await, 200);
    }
}

#[tokio::test(start_paused = true)]
async fn zero_and_max_waits() {
    for (wait, status) in [(Duration::ZERO, 503), (Duration::MAX, 200)] {
        let tracker = Tracker::new();
        let shutdown = make_shutdown(&tracker).wait_for_calls(wait).wait_for_cleanup(Duration::MAX);
        let mut actual_status = 0;
        let report = shutdown.serve(async |_| {
            actual_status = get_status(&tracker, sleep(secs(60))).await;
            Ok::<_, ()>(())
        });
        assert!(report.await.unwrap().remaining.is_empty());
        assert_eq!(actual_status, status);
    }
}

#[tokio::test(start_paused = true)]
async fn liveness_route_is_served() {
    let tracker = Tracker::new();
    let live = DeadlineLayer.serve_during_shutdown(true);
    let layer = DeadlineLayer.tracker(tracker.clone()).route("/live", live);
    let probes = async {
        sleep(secs(4)).await;
        for (path, status) in [("/live", 200), ("/orders", 503)] {
            let probe = http::Request::get(path).body(make_full_body("")).unwrap();
            assert_eq!(
                serve_request(layer.clone(), probe, async |_| make_ok_response()).await.status(),
                status
            );
        }
    };
    assert_eq!(run_shutdown(&tracker, probes).await.1, secs(4));
}
