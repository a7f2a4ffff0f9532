//! What a layered server and the client layer add to a call: expiries, refusals and their headers.

use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::Request;
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::json;
use tokio::time::sleep;
use tonic::{Code, Status, body::Body};
use tower::Layer;
use tower_deadline::{
    Cancelled, PropagateDeadlineLayer, retry::ServiceConfig, timeout, with_deadline,
};

use crate::support::{
    DOWN, EXPIRED, OK, REFUSED, call, client, config, hedging, ms, request, retry_policy, retrying,
    status, throttled_config, unary,
};

fn retrying_expiries(max_attempts: u32) -> ServiceConfig {
    let mut policy = retry_policy(max_attempts);
    policy["retryableStatusCodes"] = json!(["UNAVAILABLE", "DEADLINE_EXCEEDED"]);
    throttled_config(json!({ "timeout": "10s", "retryPolicy": policy }))
}

#[tokio::test(start_paused = true)]
async fn a_pushback_on_an_expiry_is_obeyed() {
    for step in [EXPIRED, REFUSED] {
        for (value, starts) in [("700", vec![0, 701]), ("-1", vec![0]), ("20000", vec![0])] {
            let (client, channel) = client(&retrying_expiries(5), &[step.pushback(value), OK]);
            call(&client).await;
            assert_eq!(channel.starts(), starts, "{value}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn an_expiry_tells_of_previous_attempts() {
    let (client, _) = client(&retrying(5), &[DOWN, EXPIRED]);
    let status = status(&client, unary()).await;
    assert!(Cancelled::find(&status).is_some());
    assert_eq!(status.metadata().get("grpc-previous-rpc-attempts").unwrap(), "1");
}

#[tokio::test(start_paused = true)]
async fn an_expiry_takes_one_token_as_any_other_status_would() {
    let cases = [
        (retrying_expiries(2), EXPIRED.pushback("-1")),
        (retrying_expiries(2), REFUSED.pushback("-1")),
        (retrying_expiries(2), EXPIRED.in_trailers()),
        (retrying(2), EXPIRED.pushback("-1")),
    ];
    for (case, (config, step)) in cases.into_iter().enumerate() {
        for (failures, last_call) in [(3, 2), (4, 1)] {
            let (client, channel) = client(&config, &[vec![step; failures], vec![DOWN]].concat());
            for _ in 0..=failures {
                call(&client).await;
            }
            assert_eq!(channel.starts().len(), failures + last_call, "case {case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn retries_of_a_servers_refusals_are_throttled() {
    let (client, channel) = client(&retrying_expiries(5), &[REFUSED]);
    for _ in 0..3 {
        let status = status(&client, unary()).await;
        assert!(Cancelled::find(&status).unwrap().never_started());
    }
    assert_eq!(channel.starts().len(), 5 + 1 + 1);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_does_not_speak_for_a_hedge_that_lost_at_an_overflow() {
    // Either attempt may be the one that goes on, and the server refuses that one.
    let config = hedging(2).max_buffer_per_call(100);
    let (client, channel) = client(&config, &[REFUSED.after(500)]);
    let chunks = stream::iter([1, 1000]).then(async |size| {
        sleep(ms(75)).await;
        Ok::<_, Status>(Frame::data(Bytes::from(vec![0; size])))
    });
    let upload = request("/a.S/Upload", Body::new(StreamBody::new(chunks)));
    let status = with_deadline(ms(1000), status(&client, upload)).await;
    assert_eq!((status.code(), channel.starts()), (Code::DeadlineExceeded, vec![0, 100]));
    assert!(!Cancelled::find(&status).unwrap().never_started());
}

#[tokio::test(start_paused = true)]
async fn forwarded_headers_of_a_default_timeout_do_not_lift_the_calls_own_limit() {
    // The method's timeout, the forwarded budget of the whole call, and when the call must end.
    for (timeout, whole_call, ends) in
        [("2s", "none", 2000), ("0s", "3S", 3000), ("2s", "3S", 2000)]
    {
        let config = config(json!({ "timeout": timeout, "retryPolicy": retry_policy(5) }));
        let (client, channel) = client(&config, &[DOWN.after(1200), OK.after(60_000)]);
        let mut request = unary();
        request.headers_mut().insert("grpc-timeout", "1S".parse().unwrap());
        request.headers_mut().insert("deadline-whole-call", whole_call.parse().unwrap());

        let status = with_deadline(Duration::from_secs(10), status(&client, request)).await;
        assert_eq!((status.code(), channel.now()), (Code::DeadlineExceeded, ends));
        assert_eq!(channel.starts().len(), 2);
    }
}

/// Five chunks, 70 ms apart. The stream stops early if the scope that it waits in is cancelled.
fn cancellable_upload() -> Request<Body> {
    let chunks = stream::unfold((), async |()| {
        timeout(ms(5000), sleep(ms(70))).await.ok()?;
        Some((Ok::<_, Status>(Frame::data(Bytes::from_static(b"chunk"))), ()))
    });
    request("/a.S/Upload", Body::new(StreamBody::new(chunks.take(5))))
}

#[tokio::test(start_paused = true)]
async fn the_end_of_one_attempt_does_not_end_the_stream_that_another_sends() {
    // The first attempt loses to a hedge, wins against one, or runs into a limit on each attempt.
    let cases = [
        (hedging(2), None, [OK.after(900), OK.after(20)], 1),
        (hedging(2), None, [OK.after(160), OK.after(900)], 0),
        (retrying_expiries(2), Some(ms(300)), [OK.after(900), OK.after(200)], 1),
    ];
    for (case, (config, max_timeout, steps, winner)) in cases.into_iter().enumerate() {
        for has_scope in [false, true] {
            let (_, channel) = client(&config, &steps);
            let inner = PropagateDeadlineLayer.max_timeout(max_timeout).layer(channel.clone());
            let client = config.layer(inner);
            let call = status(&client, cancellable_upload());
            let status = if has_scope { with_deadline(ms(9000), call).await } else { call.await };
            sleep(ms(1000)).await;
            let winner = &channel.attempts()[winner];
            let seen = (status.code(), winner.chunks.len(), winner.upload);
            assert_eq!(seen, (Code::Ok, 5, Some(Ok(()))), "case {case}");
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_stream_that_stops_at_the_callers_deadline_is_not_sent_as_a_whole_one() {
    let (client, channel) = client(&hedging(2), &[OK.after(900)]);
    let status = with_deadline(ms(200), status(&client, cancellable_upload())).await;
    sleep(ms(100)).await;
    let failed: Vec<_> =
        channel.attempts().iter().map(|it| it.upload.map(|it| it.is_err())).collect();
    assert_eq!((status.code(), failed), (Code::DeadlineExceeded, vec![Some(true); 2]));
}
