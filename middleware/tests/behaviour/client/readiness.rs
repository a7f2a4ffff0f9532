//! The wait for the inner service's readiness.

use std::convert::Infallible;

use http::Request;
use tower::{
    Layer, Service, ServiceExt,
    limit::{ConcurrencyLimit, ConcurrencyLimitLayer},
    service_fn,
};
use tower_deadline::{PropagateDeadlineLayer, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn expired_call_releases_permit() {
    let peer = service_fn(|_: Request<AnyBody>| async { Ok::<_, Infallible>(make_ok_response()) });
    let client = PropagateDeadlineLayer.layer(ConcurrencyLimit::new(peer, 1));
    let (mut cancelled, mut expired) = (client.clone(), client.clone());
    assert!(with_deadline(ms(0), async { cancelled.call(make_request(&[])).await }).await.is_err());
    assert!(expired.call(make_request_with_timeout("0m")).await.is_err());
    let later = tokio::time::timeout(secs(1), client.oneshot(make_request(&[])));
    assert!(later.await.expect("the permit was kept").is_ok());
}

#[tokio::test(start_paused = true)]
async fn readiness_wait_counts_toward_deadline() {
    let log = Log::default();
    let client = PropagateDeadlineLayer.layer(ConcurrencyLimitLayer::new(1).layer(make_peer(
        &log,
        ms(300),
        make_ok_response,
    )));
    let send =
        |budget| measure_time(with_deadline(ms(budget), client.clone().oneshot(make_request(&[]))));
    let (first, short_budget, long_budget) = tokio::join!(send(1000), send(50), send(1000));
    assert!(first.0.is_ok() && long_budget.0.is_ok());
    assert_eq!(
        (find_cancelled(short_budget.0.unwrap_err()).never_started(), short_budget.1),
        (true, ms(50))
    );
    assert_eq!(log.entries(), ["grpc-timeout: 1000m", "grpc-timeout: 700m"]);
}
