//! Requests that wait for the inner service's readiness.

use std::convert::Infallible;

use futures_util::FutureExt;
use http::Request;
use tokio::time::sleep;
use tower::{Layer, ServiceBuilder, ServiceExt, limit::ConcurrencyLimit, service_fn};
use tower_deadline::DeadlineLayer;

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn disconnect_removes_queued_request() {
    let log = Log::default();
    let handler_log = log.clone();
    let handler = service_fn(move |_: Request<AnyBody>| {
        handler_log.push("started");
        async { sleep(ms(100)).map(|()| Ok::<_, Infallible>(make_ok_response())).await }
    });
    let limited = ConcurrencyLimit::new(handler, 1);
    // Like axum's router, this is always ready and hides the queue in its future.
    let hidden = limited.clone();
    let hidden = DeadlineLayer
        .layer(service_fn(move |request: Request<AnyBody>| hidden.clone().oneshot(request)));
    let mut calls: Vec<_> =
        (0..5).map(|_| Box::pin(hidden.clone().oneshot(make_request(&[])))).collect();
    calls.iter_mut().for_each(|call| assert!(poll_once(call.as_mut()).is_pending()));
    drop(calls);
    assert_eq!(log.entries(), ["started"]);

    let graced = DeadlineLayer.grace(secs(5)).layer(limited);
    let call = || graced.clone().oneshot(make_request(&[]));
    let (_, _, third) =
        tokio::join!(biased; call(), tokio::time::timeout(ms(10), call()), measure_time(call()));
    assert_eq!(third.1, ms(200));
}

#[tokio::test(start_paused = true)]
async fn expired_queued_request_never_runs() {
    let log = Log::default();
    let handler_log = log.clone();
    let service =
        ServiceBuilder::new().layer(DeadlineLayer).concurrency_limit(1).service_fn(move |_| {
            handler_log.push(format!("{:?}", get_remaining_budget().unwrap()));
            async {
                sleep(ms(300)).await;
                Ok::<_, Infallible>(make_ok_response())
            }
        });
    let call = |budget| measure_time(service.clone().oneshot(make_request_with_timeout(budget)));
    let (first, short_budget, long_budget) = tokio::join!(call("1S"), call("100m"), call("1S"));
    let results = [first, short_budget, long_budget]
        .map(|(result, duration)| (result.unwrap().status().as_u16(), duration));
    assert_eq!(results, [(200, ms(300)), (504, ms(100)), (200, ms(600))]);
    assert_eq!(log.entries(), ["1s", "700ms"]);
}
