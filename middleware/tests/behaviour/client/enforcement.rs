//! A call in a cancelled scope fails without being sent.

use std::convert::Infallible;

use http::Request;
use tower::{Layer, Service, service_fn};
use tower_deadline::{
    CancelScope, Cause, PropagateDeadlineLayer, cancelled, client::MalformedTimeout, timeout,
    with_deadline,
};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn call_cancelled_before_poll_is_not_sent() {
    let log = Log::default();
    let peer_log = log.clone();
    let lazy = service_fn(move |_: Request<AnyBody>| {
        let log = peer_log.clone();
        async move {
            log.push("sent");
            Ok::<_, Infallible>(make_ok_response())
        }
    });
    let result = with_deadline(ms(10), async {
        let call = PropagateDeadlineLayer.layer(lazy).call(make_request(&[]));
        cancelled().await;
        call.await
    });
    assert!(result.await.is_err());
    assert_eq!(log.entries(), [""; 0]);
}

#[tokio::test(start_paused = true)]
async fn invalid_call_is_not_sent() {
    let log = Log::default();
    let send = |request| {
        call_peer(
            PropagateDeadlineLayer.max_timeout(secs(5)),
            make_peer(&log, ms(0), make_ok_response),
            request,
        )
    };
    let spent = find_cancelled(
        with_deadline(ms(0), send(make_request(&[]))).label("parent").await.unwrap_err(),
    );
    assert_eq!((spent.label(), spent.never_started()), (Some("parent"), true));

    let (scope, mut seen) = (CancelScope::new(), None);
    scope.cancel(Cause::SUPERSEDED);
    let _ = scope.run(async { seen = send(make_request(&[])).await.err() }).await;
    assert_eq!(find_cancelled(seen.unwrap()).cause(), Cause::SUPERSEDED);

    assert!(send(make_request_with_timeout("5s")).await.unwrap_err().is::<MalformedTimeout>());
    assert!(log.entries().is_empty());
}

#[tokio::test(start_paused = true)]
async fn retry_loop_is_dropped() {
    let retry_forever = timeout(ms(10), async {
        loop {
            let _ = call_peer(
                PropagateDeadlineLayer,
                make_peer(&Log::default(), secs(1), make_ok_response),
                make_request(&[]),
            )
            .await;
        }
    });
    assert!(retry_forever.await.is_err());
}
