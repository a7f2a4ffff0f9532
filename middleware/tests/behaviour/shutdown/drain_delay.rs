//! The drain delay and the readiness handle.

use std::time::Duration;

use futures_util::FutureExt;
use tokio::time::sleep;
use tower_deadline::{DeadlineLayer, Tracker, detach};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn accepts_and_reports_draining_during_delay() {
    let tracker = Tracker::new();
    let shutdown = make_shutdown(&tracker).drain_delay(secs(5));
    let readiness = shutdown.readiness();
    let server = async |stop: tower_deadline::shutdown::Stop| {
        assert!(!readiness.is_draining());
        assert_eq!(measure_time(readiness.wait_until_draining()).await.1, secs(1));
        assert!(readiness.is_draining());
        sleep(ms(4999)).await;
        assert_eq!(stop.clone().now_or_never(), None);
        // `wait_for_calls` is 2 s, and counts from the end of the delay.
        let handler = async |_| sleep(secs(2)).map(|()| make_ok_response()).await;
        let call =
            serve_request(DeadlineLayer.tracker(tracker.clone()), make_request(&[]), handler);
        let (response, (_, stop_time)) = tokio::join!(call, measure_time(stop));
        assert_eq!((response.status().as_u16(), stop_time), (200, ms(1)));
        Ok::<_, ()>(())
    };
    let (report, elapsed) = measure_time(shutdown.serve(server)).await;
    assert_eq!((report.unwrap().cancelled_calls, elapsed), (0, ms(7999)));
}

#[tokio::test(start_paused = true)]
async fn server_exit_ends_delay_and_signal_skips_no_wait() {
    // The signal comes at 1 s, and the detached task ends at 2.5 s.
    for exit_time in [ms(500), ms(1500)] {
        let tracker = Tracker::new();
        tracker.scope().enter(|| detach(secs(9), sleep(ms(2500))));
        let shutdown = make_shutdown(&tracker).drain_delay(Duration::MAX);
        let readiness = shutdown.readiness();
        let serving = shutdown.serve(|_| sleep(exit_time).map(Ok::<_, ()>));
        let ((report, elapsed), (_, draining_time)) =
            tokio::join!(measure_time(serving), measure_time(readiness.wait_until_draining()));
        assert!(report.unwrap().remaining.is_empty());
        assert_eq!((elapsed, draining_time), (ms(2500), exit_time.min(secs(1))));
    }
}
