//! The race between a handler and its deadline, up to the response head.

use http::{Response, StatusCode};
use tokio::time::sleep;
use tower::{Layer, ServiceExt, service_fn};
use tower_deadline::{DeadlineLayer, Tracker};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn race_handler() {
    for (work, status, duration) in [(99, 200, 99), (100, 200, 100), (101, 504, 100)] {
        let (response, elapsed) = measure_time(serve_request(
            DeadlineLayer,
            make_request_with_timeout("100m"),
            move |_| async move {
                sleep(ms(work)).await;
                make_ok_response()
            },
        ))
        .await;
        assert_eq!((response.status().as_u16(), elapsed), (status, ms(duration)));
    }
}

#[tokio::test(start_paused = true)]
async fn handler_is_dropped_before_response() {
    let log = Log::default();
    let handler = log.pend_forever();
    assert_eq!(
        serve_request(DeadlineLayer, make_request_with_timeout("100m"), |_| handler).await.status(),
        504
    );
    assert_eq!(log.entries(), ["dropped: deadline"]);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn inner_error_type_is_kept() {
    let failing = service_fn(|_| async { Err::<Response<AnyBody>, _>(StatusCode::IM_A_TEAPOT) });
    let result = DeadlineLayer.layer(failing).oneshot(make_request_with_timeout("1S")).await;
    assert_eq!(result.unwrap_err(), StatusCode::IM_A_TEAPOT);
}

#[tokio::test(start_paused = true)]
async fn panicked_handler_is_untracked() {
    let tracker = Tracker::new();
    let call = serve_request(
        DeadlineLayer.tracker(tracker.clone()),
        make_request_with_timeout("1S"),
        |_| async {
            sleep(ms(1)).await;
            panic!("intentional panic")
        },
    );
    assert!(tokio::spawn(call).await.unwrap_err().is_panic());
    assert!(tracker.remaining().is_empty());
}
