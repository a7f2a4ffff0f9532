//! The three modes of a rollout, and the share of requests that gets one.

use std::{convert::Infallible, future::pending, sync::Arc};

use futures_util::{StreamExt, stream};
use http_body_util::BodyExt;
use tokio::time::sleep;
use tower_deadline::{
    Cause, DeadlineLayer, Tracker, check,
    config::Mode::{self, Enforce, Observe, Signal},
    report::{Outcome, Phase},
};

use crate::support::*;

const MODES: [Mode; 3] = [Observe, Signal, Enforce];
const BUDGET: Headers = &[HTTP, ("grpc-timeout", "250m")];

#[tokio::test(start_paused = true)]
async fn every_mode_reports_an_expiry_and_only_the_last_drops_the_handler() {
    for (mode, seen, status, took, outcome) in [
        (Observe, "None", 200, 1000, Outcome::LateOk),
        (Signal, "Some(250ms)", 200, 1000, Outcome::LateOk),
        (Enforce, "Some(250ms)", 504, 250, Outcome::Dropped),
    ] {
        let (layer, reports) = reported(DeadlineLayer.mode(mode));
        assert_eq!(budget(&layer, "/", BUDGET).await, seen);
        assert!(!reports.take_one().is_expired());

        let (response, elapsed) = timed(send(&server(layer, take_a_second), "/", BUDGET)).await;
        assert_eq!((response.status().as_u16(), elapsed), (status, ms(took)), "{mode:?}");
        let report = reports.take_one();
        assert!(report.is_expired());
        assert_eq!((report.mode, report.cancellation.unwrap().outcome), (mode, outcome));
    }
}

#[tokio::test(start_paused = true)]
async fn only_enforcing_refuses_a_request_for_its_budget() {
    for (mode, statuses) in [(Observe, [200; 3]), (Signal, [200; 3]), (Enforce, [504, 504, 400])] {
        let server = server(DeadlineLayer.mode(mode).min_budget(ms(50)), take_a_second);
        for (sent, status) in ["0m", "10m", "junk"].into_iter().zip(statuses) {
            let response = send(&server, "/", &[("grpc-timeout", sent)]).await;
            assert_eq!(response.status(), status, "{mode:?}, {sent}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_outgoing_call_fails_at_the_deadline_unless_it_is_only_observed() {
    for (mode, status, took) in [(Observe, 200, 1000), (Signal, 504, 250), (Enforce, 504, 250)] {
        let backend = server(DeadlineLayer.trust(|_| false), take_a_second);
        let (response, elapsed) =
            timed(send(&relay(DeadlineLayer.mode(mode), backend), "/", BUDGET)).await;
        assert_eq!((response.status().as_u16(), elapsed), (status, ms(took)), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn every_mode_reports_a_late_stream_and_only_the_last_cuts_it() {
    for (mode, dots, took) in
        [(Observe, Some(10), 1000), (Signal, Some(10), 1000), (Enforce, None, 250)]
    {
        let (layer, reports) = reported(DeadlineLayer.mode(mode));
        let response = send(&server(layer, stream_for_a_second), "/", BUDGET).await;
        let (body, elapsed) = timed(response.into_body().collect()).await;
        assert_eq!(
            (body.ok().map(|it| it.to_bytes().len()), elapsed),
            (dots, ms(took)),
            "{mode:?}"
        );
        let cancellation = reports.take_one().cancellation.unwrap();
        assert_eq!(
            (cancellation.error.cause(), cancellation.phase),
            (Cause::DEADLINE, Phase::ResponseBody)
        );
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_outlives_a_default_has_not_expired_in_any_mode() {
    for mode in MODES {
        let (layer, reports) = reported(DeadlineLayer.mode(mode).default_timeout(ms(250)));
        assert_eq!(text(send(&server(layer, stream_for_a_second), "/", &[]).await).await.len(), 10);
        assert!(!reports.take_one().is_expired(), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_stops_at_the_signal_does_not_look_complete() {
    let server = server(DeadlineLayer.mode(Signal), async |_| {
        let ticks = stream::repeat(()).then(|()| sleep(ms(100)));
        let ticks = ticks.take_while(|()| std::future::ready(check().is_ok()));
        Body::from_stream(ticks.map(|()| Ok::<_, Infallible>(".")))
    });
    assert!(send(&server, "/", BUDGET).await.into_body().collect().await.is_err());
}

#[tokio::test(start_paused = true)]
async fn a_hang_up_drops_the_handler_in_every_mode_even_after_the_deadline() {
    for (mode, patience) in MODES.into_iter().flat_map(|mode| [(mode, 10), (mode, 500)]) {
        let (held, tracker) = (Arc::new(()), Tracker::new());
        let weak = Arc::downgrade(&held);
        let server = server(DeadlineLayer.mode(mode).tracker(tracker.clone()), move |_| {
            let held = weak.upgrade();
            async move {
                let _held = held;
                pending::<()>().await;
            }
        });
        let _ = tokio::time::timeout(ms(patience), send(&server, "/", BUDGET)).await;
        assert_eq!(timed(tracker.drain(ms(5000))).await, (Ok(()), ms(0)), "{mode:?}");
        assert_eq!(Arc::strong_count(&held), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn a_shutdown_drops_the_handler_in_every_mode() {
    for mode in MODES {
        let tracker = Tracker::new();
        let server = server(DeadlineLayer.mode(mode).tracker(tracker.clone()), take_a_second);
        let shut_down = async {
            sleep(ms(10)).await;
            tracker.shutdown();
        };
        let ((response, took), ()) = tokio::join!(timed(send(&server, "/", BUDGET)), shut_down);
        assert_eq!((response.status().as_u16(), took), (503, ms(10)), "{mode:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn a_share_of_requests_gets_the_mode_and_the_rest_are_observed() {
    fastrand::seed(7);
    let (layer, reports) = reported(parse(
        r#"{
            "mode": "enforce", "share": 0.25,
            "routes": {
                "/none": { "share": 0 },
                "/signal": { "mode": "signal", "share": 0.5 },
                "/all": { "mode": "enforce" }
            }
        }"#,
    ));
    let servers = [server(layer.clone(), take_a_second), server(layer, stream_for_a_second)];
    for (path, expected) in [
        ("/", [300, 0, 100]),
        ("/none", [400, 0, 0]),
        ("/signal", [200, 200, 0]),
        ("/all", [0, 0, 400]),
    ] {
        let mut drawn = Vec::new();
        for server in servers.iter().cycle().take(400) {
            let (_, took) =
                timed(async { send(server, path, BUDGET).await.into_body().collect().await }).await;
            let mode = reports.take_one().mode;
            assert_eq!(took, ms(if mode == Enforce { 250 } else { 1000 }));
            drawn.push(mode);
        }
        for (mode, expected) in MODES.into_iter().zip(expected) {
            let count = drawn.iter().filter(|&&it| it == mode).count();
            let margin = if expected % 400 == 0 { 0 } else { 60 };
            assert!(count.abs_diff(expected) <= margin, "{path}: {count} in {mode:?}");
        }
    }
}
