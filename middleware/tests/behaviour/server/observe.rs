//! In observe mode, the request's deadline and disconnect change no result.

use std::time::Duration;

use http::{Request, Response};
use tokio::{sync::oneshot, time::sleep};
use tower::{Layer, ServiceExt, service_fn, util::BoxCloneService};
use tower_deadline::{
    Cause, DeadlineLayer, PropagateDeadlineLayer, check, config::Mode, inherit, timeout,
    until_cancelled, with_deadline,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn request_deadline_is_not_enforced() {
    let layer = DeadlineLayer.observe_only(true).min_budget(ms(50)).max_timeout(ms(500));
    for header in ["0m", "10m", "100m", "junk"] {
        let response = serve_request(layer.clone(), make_request_with_timeout(header), |_| async {
            let downstream = service_fn(|request: http::Request<AnyBody>| async move {
                sleep(secs(1)).await;
                Ok::<_, std::io::Error>(Response::new(make_full_body(
                    request
                        .headers()
                        .keys()
                        .filter(|name| *name != "deadline-observed")
                        .count()
                        .to_string(),
                )))
            });
            let client = PropagateDeadlineLayer.layer(downstream);
            let stamps = read_text(client.oneshot(make_request(&[])).await.unwrap()).await;
            Response::new(make_full_body(format!("{stamps} stamps, {:?}", get_remaining_budget())))
        });
        assert_eq!(read_text(response.await).await, "0 stamps, None");
    }
}

/// Calls a peer that logs the budget that it was sent, and that responds after 5 s whatever it was.
async fn call_slow_peer(
    log: Log,
    layer: PropagateDeadlineLayer,
    request: Request<AnyBody>,
) -> Result<(), Cause> {
    let peer = BoxCloneService::new(service_fn(move |request| {
        let log = log.clone();
        let handler = async move |_| {
            log.push(format!("{:?}", get_remaining_budget()));
            sleep(secs(5)).await;
            make_ok_response()
        };
        let server =
            tokio::spawn(serve_request(DeadlineLayer.mode(Mode::Signal), request, handler));
        async { Ok(server.await.unwrap().map(AnyBody::new)) }
    }));
    call_peer(layer, peer, request).await.map(drop).map_err(|error| find_cancelled(error).cause())
}

/// Asserts that `call` is stamped with 1 s and expires then, whatever budget its request observes.
async fn assert_limit_is_enforced<F>(call: fn(Log) -> F)
where
    F: Future<Output = Result<(), Cause>> + Send + 'static,
{
    for headers in [&[][..], &[("grpc-timeout", "100m")], &[("grpc-timeout", "9S")]] {
        let (log, (sender, result)) = (Log::default(), oneshot::channel());
        let call = measure_time(call(log.clone()));
        let response =
            serve_request(DeadlineLayer.mode(Mode::Observe), make_request(headers), async |_| {
                sender.send(call.await).unwrap();
                make_ok_response()
            });
        assert_eq!(response.await.status(), 200, "{headers:?}");
        assert_eq!(result.await.unwrap(), (Err(Cause::DEADLINE), secs(1)), "{headers:?}");
        assert_eq!(log.entries(), ["Some(1s)"], "{headers:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn client_max_timeout_is_enforced() {
    assert_limit_is_enforced(|log| {
        call_slow_peer(log, PropagateDeadlineLayer.max_timeout(secs(1)), make_request(&[]))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn outgoing_header_is_enforced() {
    assert_limit_is_enforced(|log| {
        call_slow_peer(log, PropagateDeadlineLayer, make_request_with_timeout("1S"))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn with_deadline_is_enforced() {
    assert_limit_is_enforced(|log| {
        with_deadline(secs(1), call_slow_peer(log, PropagateDeadlineLayer, make_request(&[])))
    })
    .await;
}

#[tokio::test(start_paused = true)]
async fn timeout_is_enforced() {
    assert_limit_is_enforced(|log| async {
        let call = call_slow_peer(log, PropagateDeadlineLayer, make_request(&[]));
        timeout(secs(1), call).await.map_err(|error| error.cause())?
    })
    .await;
}

/// Asserts that inherited work of 300 ms is not cancelled, in a request that observes 100 ms.
async fn assert_inherited_work_completes(disconnect_after: Duration) {
    let (sender, result) = oneshot::channel();
    let work = async {
        let call = make_call(&Log::default(), ms(300));
        let (call, wait) = tokio::join!(call, until_cancelled(sleep(ms(300))));
        sender.send((call, wait, check())).unwrap();
    };
    let handler = async { tokio::spawn(inherit(work)).await };
    let request = make_request_with_timeout("100m");
    let response = start_request(DeadlineLayer.mode(Mode::Observe), request, handler);
    _ = tokio::time::timeout(disconnect_after, response).await;
    assert_eq!(result.await.unwrap(), (Ok(()), Ok(()), Ok(())));
}

#[tokio::test(start_paused = true)]
async fn deadline_does_not_cancel_inherited_work() {
    assert_inherited_work_completes(secs(9)).await;
}

#[tokio::test(start_paused = true)]
async fn disconnect_does_not_cancel_inherited_work() {
    for disconnect_after in [ms(10), ms(95), ms(200)] {
        assert_inherited_work_completes(disconnect_after).await;
    }
}
