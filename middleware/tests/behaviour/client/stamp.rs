//! The budget that is written on an outgoing request.

use tower_deadline::{PropagateDeadlineLayer, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn earliest_limit_is_stamped() {
    let (log, layer) = (Log::default(), PropagateDeadlineLayer);
    let send = |layer, request| call_peer(layer, make_peer(&log, ms(0), make_ok_response), request);
    send(layer.clone(), make_request(&[])).await.unwrap();
    let in_scope = with_deadline(secs(5), async {
        send(layer.clone(), make_request(&[])).await?;
        send(layer.clone().reserve(secs(1)), make_request(&[])).await?;
        send(layer.clone().max_timeout(ms(100)), make_request(&[])).await?;
        send(layer.clone(), make_request_with_timeout("200m")).await?;
        send(layer.clone(), make_request_with_timeout("1H")).await?;
        send(layer.clone(), make_request(&[("connect-protocol-version", "1")])).await
    });
    in_scope.await.unwrap();
    let grpc =
        ["5000m", "4000m", "100m", "200m", "5000m"].map(|value| format!("grpc-timeout: {value}"));
    assert_eq!(
        log.entries(),
        [&[String::new()][..], &grpc, &["connect-timeout-ms: 5000".into()]].concat()
    );
}

#[tokio::test(start_paused = true)]
async fn each_attempt_is_stamped() {
    let log = Log::default();
    let attempt = || {
        call_peer(
            PropagateDeadlineLayer,
            make_peer(&log, ms(700), make_ok_response),
            make_request(&[]),
        )
    };
    let (second, elapsed) =
        measure_time(with_deadline(secs(1), async { attempt().await.and(attempt().await) })).await;
    assert_eq!(log.entries(), ["grpc-timeout: 1000m", "grpc-timeout: 300m"]);
    assert_eq!((find_cancelled(second.unwrap_err()).never_started(), elapsed), (false, secs(1)));
}

#[tokio::test(start_paused = true)]
async fn interceptor_stamps_and_refuses() {
    use tonic::service::Interceptor;

    let intercept = || async { tower_deadline::DeadlineInterceptor.call(tonic::Request::new(())) };
    assert!(intercept().await.unwrap().metadata().is_empty());
    let stamped = with_deadline(secs(1), intercept()).await.unwrap();
    assert_eq!(stamped.metadata().get("grpc-timeout").unwrap(), "1000m");
    let refused = with_deadline(ms(0), intercept()).await.unwrap_err();
    assert_eq!(refused.code(), tonic::Code::DeadlineExceeded);
}
