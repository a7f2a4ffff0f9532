//! Which failures are reported as an expiry, and with which origin.

use std::sync::{Arc, Mutex};

use http::Response;
use tower_deadline::{Cause, DeadlineLayer, Origin, PropagateDeadlineLayer, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn origin_identifies_expired_limit() {
    for (callers_budget, origin) in [("50m", Origin::Caller), ("5S", Origin::Local)] {
        let (seen, backend) =
            (Arc::new(Mutex::new(None)), make_peer(&Log::default(), secs(60), make_ok_response));
        let slot = seen.clone();
        let handler = |_| async move {
            let result =
                call_peer(PropagateDeadlineLayer.max_timeout(secs(1)), backend, make_request(&[]))
                    .await;
            *slot.lock().unwrap() = find_cancelled(result.unwrap_err()).origin();
            make_ok_response()
        };
        serve_request(DeadlineLayer, make_request_with_timeout(callers_budget), handler).await;
        assert_eq!(*seen.lock().unwrap(), Some(origin));
    }
}

#[tokio::test(start_paused = true)]
async fn peer_timeout_is_classified_as_deadline() {
    fn cancelled_with(message: &str) -> Response<AnyBody> {
        let head = Response::builder().header("grpc-status", 1).header("grpc-message", message);
        head.body(make_full_body("")).unwrap()
    }
    let send = |delay, answer| {
        let peer = make_peer(&Log::default(), ms(delay), answer);
        with_deadline(secs(1), call_peer(PropagateDeadlineLayer, peer, make_request(&[GRPC])))
    };
    let tonic_timeout =
        find_cancelled(send(10, || cancelled_with("Timeout%20expired")).await.unwrap_err());
    assert_eq!(tonic_timeout.cause(), Cause::DEADLINE);
    assert_eq!(
        find_cancelled(send(995, || cancelled_with("bye")).await.unwrap_err()).cause(),
        Cause::DEADLINE
    );
    assert_eq!(send(500, || cancelled_with("bye")).await.unwrap().headers()["grpc-status"], "1");
}
