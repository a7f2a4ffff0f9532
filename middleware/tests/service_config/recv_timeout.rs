//! `perAttemptRecvTimeout`.

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use serde_json::json;
use tokio::time::sleep;
use tonic::{Code, Status, body::Body};
use tower_deadline::{Cancelled, Origin, retry::ServiceConfig, with_deadline};

use crate::support::{DOWN, OK, Step, call, client, config, ms, request, status, unary};

const HANGS: Step = OK.after(60_000);

/// Three attempts of 200 ms, 1 or 2 ms apart. No status code is retryable.
fn create_config() -> ServiceConfig {
    config(json!({ "retryPolicy": {
        "maxAttempts": 3,
        "initialBackoff": "0.0001s",
        "maxBackoff": "0.0001s",
        "backoffMultiplier": 1,
        "retryableStatusCodes": [],
        "perAttemptRecvTimeout": "0.2s",
    }}))
}

#[tokio::test(start_paused = true)]
async fn an_attempt_with_no_head_in_time_is_retried_whatever_the_codes() {
    let cases = [
        (vec![HANGS, OK], Code::Ok, vec![0, 201]),
        (vec![OK.after(200)], Code::Ok, vec![0]),
        (vec![HANGS, DOWN], Code::Unavailable, vec![0, 201]),
    ];
    for (steps, code, starts) in cases {
        let (client, channel) = client(&create_config(), &steps);
        assert_eq!((call(&client).await, channel.starts()), (code, starts));
    }
}

#[tokio::test(start_paused = true)]
async fn the_last_timeout_is_a_local_expiry_that_may_have_started() {
    let (client, channel) = client(&create_config(), &[HANGS]);
    let status = status(&client, unary()).await;
    assert_eq!((status.code(), channel.now()), (Code::DeadlineExceeded, 602));
    let cancelled = Cancelled::find(&status).unwrap();
    assert_eq!((cancelled.origin(), cancelled.never_started()), (Some(Origin::Local), false));
}

#[tokio::test(start_paused = true)]
async fn it_is_not_stamped_and_the_calls_deadline_still_applies() {
    let (client, channel) = client(&create_config(), &[HANGS]);
    assert_eq!(call(&client).await, Code::DeadlineExceeded);
    assert_eq!(channel.attempts()[0].header("grpc-timeout"), None);
    assert_eq!(with_deadline(ms(300), call(&client)).await, Code::DeadlineExceeded);
    assert_eq!((channel.starts().len(), channel.now()), (3 + 2, 602 + 300));
}

#[tokio::test(start_paused = true)]
async fn an_upload_that_times_out_fails_and_one_that_has_its_head_goes_on() {
    let (client, channel) = client(&create_config(), &[HANGS, OK]);
    let chunks = stream::iter(0..5).then(async |_| {
        sleep(ms(150)).await;
        Ok::<_, Status>(Frame::data(Bytes::from_static(b"chunk")))
    });
    let upload = request("/a.S/Chat", Body::new(StreamBody::new(chunks)));
    assert_eq!(status(&client, upload).await.code(), Code::Ok);
    sleep(ms(1000)).await;
    let [first, second] = &channel.attempts()[..] else { panic!("expected two attempts") };
    assert!(matches!(first.upload, Some(Err(_))));
    assert_eq!((second.chunks.len(), second.upload), (5, Some(Ok(()))));
}
