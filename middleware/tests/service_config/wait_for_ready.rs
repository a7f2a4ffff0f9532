//! `waitForReady`, against a scripted channel that refuses connections at first.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use futures_util::{
    TryFutureExt,
    future::{Either, join_all, ready},
};
use http::{Request, Response};
use serde_json::{Value, json};
use tokio::time::sleep;
use tonic::{Code, ConnectError, body::Body};
use tower::{BoxError, Layer, Service, ServiceExt, service_fn, util::BoxCloneSyncService};
use tower_deadline::{
    CancelScope, Cancelled, Cause, DeadlineLayer, PropagateDeadline, PropagateDeadlineLayer,
    retry::Configured, with_deadline,
};

use crate::support::{
    Channel, DOWN, OK, REFUSED, Step, client, ms, retry_policy, status, throttled_config, unary,
};

type Transport = BoxCloneSyncService<Request<Body>, Response<Body>, BoxError>;

struct Fixture {
    client: Configured<PropagateDeadline<Transport>>,
    /// It sees only the attempts that got a connection.
    server: Channel,
    refusal_count: Arc<AtomicUsize>,
}

/// `is_refused` is given the time in milliseconds. `method` gets `waitForReady` unless it has one.
fn create_fixture(
    mut method: Value,
    layer: PropagateDeadlineLayer,
    steps: &[Step],
    is_refused: fn(u128) -> bool,
) -> Fixture {
    method.as_object_mut().unwrap().entry("waitForReady").or_insert(json!(true));
    let config = throttled_config(method);
    let (server, refusal_count) = (client(&config, steps).1, Arc::new(AtomicUsize::new(0)));
    let (mut channel, refusals) = (server.clone(), refusal_count.clone());
    let transport = service_fn(move |request| {
        if !is_refused(channel.now()) {
            return Either::Left(channel.call(request));
        }
        refusals.fetch_add(1, Relaxed);
        let error = ConnectError(io::Error::from(io::ErrorKind::ConnectionRefused).into());
        Either::Right(ready(Err(error.into())))
    });
    Fixture { client: config.layer(layer.layer(Transport::new(transport))), server, refusal_count }
}

#[tokio::test(start_paused = true)]
async fn a_call_waits_for_a_connection_and_is_sent_once_whatever_its_policy() {
    let hedging = json!({ "maxAttempts": 3, "hedgingDelay": "0.1s" });
    for method in
        [json!({}), json!({ "retryPolicy": retry_policy(2) }), json!({ "hedgingPolicy": hedging })]
    {
        let Fixture { client, server, .. } =
            create_fixture(method, PropagateDeadlineLayer, &[OK.after(50)], |now| now < 1000);
        let calls = (0..20).map(|_| with_deadline(ms(5000), status(&client, unary())));
        assert!(join_all(calls).await.iter().all(|status| status.code() == Code::Ok));
        assert_eq!(server.attempts().len(), 20);
        for attempt in server.attempts() {
            assert!((1000..1300).contains(&attempt.at), "{}", attempt.at);
            assert_eq!((attempt.chunks.len(), attempt.upload), (1, Some(Ok(()))));
            assert_eq!(attempt.header("grpc-previous-rpc-attempts"), None);
        }
    }
}

#[tokio::test(start_paused = true)]
async fn without_it_a_call_fails_at_once() {
    let method = json!({ "waitForReady": false });
    let Fixture { client, server, .. } =
        create_fixture(method, PropagateDeadlineLayer, &[OK], |now| now < 1000);
    assert_eq!((status(&client, unary()).await.code(), server.now()), (Code::Unavailable, 0));
}

#[tokio::test(start_paused = true)]
async fn the_wait_uses_no_attempt_and_no_token() {
    let method = json!({ "retryPolicy": retry_policy(2) });
    let Fixture { client, server, .. } =
        create_fixture(method, PropagateDeadlineLayer, &[DOWN, OK], |now| now < 60_000);
    assert_eq!((status(&client, unary()).await.code(), server.starts().len()), (Code::Ok, 2));
}

#[tokio::test(start_paused = true)]
async fn the_wait_ends_at_the_deadline_with_the_connection_error_in_the_message() {
    // The method's timeout, the scope's, the client layer's reserve, and when the call may end.
    let cases = [
        ("1s", 9000, 0, 1000..=1000),
        ("9s", 1000, 0, 1000..=1000),
        ("0s", 2000, 1000, 1000..=1241),
    ];
    for (timeout, scope_timeout, reserve, expected_end) in cases {
        let (method, layer) =
            (json!({ "timeout": timeout }), PropagateDeadlineLayer.reserve(ms(reserve)));
        let Fixture { client, server, .. } = create_fixture(method, layer, &[OK], |_| true);
        let status = with_deadline(ms(scope_timeout), status(&client, unary())).await;
        assert_eq!(status.code(), Code::DeadlineExceeded);
        assert!(expected_end.contains(&server.now()), "{}", server.now());
        assert!(status.message().ends_with("connection refused"), "{status}");
        assert!(Cancelled::find(&status).unwrap().never_started());
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_that_expires_while_it_waits_may_have_started() {
    let method = json!({ "timeout": "1s", "retryPolicy": retry_policy(2) });
    let Fixture { client, .. } =
        create_fixture(method, PropagateDeadlineLayer, &[DOWN], |now| now > 0);
    let status = status(&client, unary()).await;
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert!(!Cancelled::find(&status).unwrap().never_started());
}

#[tokio::test(start_paused = true)]
async fn a_servers_refusal_after_the_wait_is_the_calls_status() {
    let Fixture { client, .. } =
        create_fixture(json!({ "timeout": "9s" }), PropagateDeadlineLayer, &[REFUSED], |now| {
            now < 100
        });
    let status = status(&client, unary()).await;
    assert_eq!(status.code(), Code::DeadlineExceeded);
    assert!(status.metadata().contains_key("deadline-expiry"), "{status:?}");
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_cancelled_or_dropped_while_it_waits_is_never_sent() {
    let Fixture { client, server, .. } =
        create_fixture(json!({}), PropagateDeadlineLayer, &[OK], |now| now < 1000);
    let scope = CancelScope::new();
    let cancel = async {
        sleep(ms(400)).await;
        scope.cancel(Cause::SHUTDOWN);
    };
    let mut code = None;
    let call = scope.run(async { code = Some(status(&client, unary()).await.code()) });
    _ = tokio::join!(call, cancel);
    assert_eq!((code, server.now()), (Some(Code::Unavailable), 400));
    assert!(tokio::time::timeout(ms(400), status(&client, unary())).await.is_err());
    sleep(ms(5000)).await;
    assert_eq!(server.starts(), []);
    assert_eq!(tokio::runtime::Handle::current().metrics().num_alive_tasks(), 0);
}

#[tokio::test(start_paused = true)]
async fn a_disconnect_drops_a_waiting_handler_without_an_error() {
    let Fixture { client, server, .. } =
        create_fixture(json!({}), PropagateDeadlineLayer, &[OK], |now| now < 1000);
    let error_count = Arc::new(AtomicUsize::new(0));
    let errors = error_count.clone();
    let handler = service_fn(move |_: Request<Body>| {
        let errors = errors.clone();
        client.clone().call(unary()).inspect_err(move |_| _ = errors.fetch_add(1, Relaxed))
    });
    let request = DeadlineLayer.layer(handler).oneshot(unary());
    assert!(tokio::time::timeout(ms(400), request).await.is_err());
    sleep(ms(5000)).await;
    assert_eq!((error_count.load(Relaxed), server.starts()), (0, vec![]));
}

#[tokio::test(start_paused = true)]
async fn waiting_calls_share_their_connection_attempts() {
    let Fixture { client, server, refusal_count } =
        create_fixture(json!({}), PropagateDeadlineLayer, &[OK], |now| now < 5000);
    join_all((0..1000).map(|_| status(&client, unary()))).await;
    // One for each call, and then one for each 50 ms.
    assert!(refusal_count.load(Relaxed) <= 1000 + 100, "{refusal_count:?}");
    assert_eq!(server.starts().len(), 1000);
    assert!(server.now() < 5300, "{}", server.now());
}

#[tokio::test(start_paused = true)]
async fn an_endpoint_that_keeps_failing_does_not_hold_calls_from_one_that_works() {
    let Fixture { client, .. } =
        create_fixture(json!({ "timeout": "20s" }), PropagateDeadlineLayer, &[OK], |now| {
            now % 20 < 10
        });
    let call = async |index: u64| {
        sleep(ms(index * 5)).await;
        status(&client, unary()).await.code()
    };
    assert_eq!(join_all((0..5000).map(call)).await, [Code::Ok; 5000]);
}
