//! Backoff, pushback, the deadline and the throttle.

use std::{
    collections::BTreeSet,
    future::ready,
    iter::repeat,
    sync::{Arc, Mutex},
};

use serde_json::json;
use tokio::time::sleep;
use tonic::{Code, Status};
use tower::Layer;
use tower_deadline::{
    CancelScope, Cancelled, Cause, PropagateDeadlineLayer, retry::Retry, timeout, with_deadline,
};
use tracing::{Event, Subscriber, field::Field};
use tracing_subscriber::{layer::Context, prelude::*, registry::LookupSpan};

use crate::support::{
    DOWN, OK, call, client, config, fails, ms, retry_policy, retrying, status, unary,
};

#[tokio::test(start_paused = true)]
async fn backoffs_grow_to_their_cap_with_jitter_for_at_most_five_attempts() {
    let mut first_pauses = BTreeSet::new();
    for _ in 0..50 {
        let (client, channel) = client(&retrying(9), &[DOWN.after(0)]);
        assert_eq!(call(&client).await, Code::Unavailable);
        let pauses: Vec<_> = channel.starts().windows(2).map(|it| it[1] - it[0]).collect();
        assert_eq!(pauses.len(), 4);
        for (pause, mean) in pauses.iter().zip([100, 200, 300, 300]) {
            assert!((mean * 8 / 10..=mean * 12 / 10 + 1).contains(pause), "{pauses:?}");
        }
        first_pauses.insert(pauses[0]);
    }
    assert!(first_pauses.len() > 5);
}

#[tokio::test(start_paused = true)]
async fn both_sides_are_told_of_previous_attempts() {
    const NAME: &str = "grpc-previous-rpc-attempts";
    let (client, channel) = client(&retrying(5), &[DOWN, DOWN, fails(Code::NotFound)]);
    assert_eq!(status(&client, unary()).await.metadata().get(NAME).unwrap(), "2");
    let attempts = channel.attempts();
    let sent: Vec<_> = attempts.iter().map(|attempt| attempt.header(NAME)).collect();
    assert_eq!(sent, [None, Some("1"), Some("2")]);
}

#[tokio::test(start_paused = true)]
async fn a_pushback_is_waited_exactly_and_restarts_the_backoff() {
    let (client, channel) = client(&retrying(5), &[DOWN, DOWN.pushback("700"), DOWN, OK]);
    assert_eq!(call(&client).await, Code::Ok);
    let starts = channel.starts();
    assert_eq!(starts[2] - starts[1], 701);
    assert!((81..=122).contains(&(starts[3] - starts[2])), "{starts:?}");
}

#[tokio::test(start_paused = true)]
async fn a_pushback_that_forbids_or_cannot_fit_returns_the_status_at_once() {
    for value in ["-1", "soon", "", "1.5", "2147483648", "999"] {
        let (client, channel) = client(&retrying(5), &[DOWN.pushback(value), OK]);
        assert_eq!(timeout(ms(1000), call(&client)).await, Ok(Code::Unavailable));
        assert_eq!((channel.starts(), channel.now()), (vec![0], 1), "{value}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_shortest_timeout_covers_all_attempts() {
    for shortest in ["config", "header", "scope"] {
        let seconds = |source| if source == shortest { 1 } else { 5 };
        let timeout = format!("{}s", seconds("config"));
        let config = config(json!({ "timeout": timeout, "retryPolicy": retry_policy(5) }));
        let (client, channel) =
            client(&config, &[DOWN.after(400).pushback("300"), DOWN.after(100).pushback("200")]);
        let mut request = unary();
        let header = format!("{}S", seconds("header")).parse().unwrap();
        request.headers_mut().insert("grpc-timeout", header);

        let status = with_deadline(ms(1000 * seconds("scope")), status(&client, request)).await;
        let attempts = channel.attempts();
        let stamps: Vec<_> = attempts.iter().flat_map(|it| it.header("grpc-timeout")).collect();
        assert_eq!(stamps, ["1000m", "300m"]);
        assert_eq!((status.code(), channel.now()), (Code::Unavailable, 800));
    }
}

#[tokio::test(start_paused = true)]
async fn never_started_is_true_only_if_no_attempt_was_sent() {
    let never_started = |status: Status| Cancelled::find(&status).map(|it| it.never_started());
    let (client, channel) = client(&retrying(5), &[DOWN, DOWN, OK.after(5000)]);
    let spent = with_deadline(ms(0), status(&client, unary())).await;
    assert_eq!((never_started(spent), channel.starts()), (Some(true), vec![]));

    let reserving =
        retrying(5).layer(PropagateDeadlineLayer.reserve(ms(950)).layer(channel.clone()));
    let refused = with_deadline(ms(1000), status(&reserving, unary())).await;
    assert_eq!((refused.code(), channel.starts().len()), (Code::Unavailable, 1));

    let cut = with_deadline(ms(1000), status(&client, unary())).await;
    assert_eq!((cut.code(), never_started(cut)), (Code::DeadlineExceeded, Some(false)));
}

#[tokio::test(start_paused = true)]
async fn a_call_that_is_cancelled_or_dropped_in_a_backoff_makes_no_more_attempts() {
    let (client, channel) = client(&retrying(5), &[DOWN]);
    let scope = CancelScope::new();
    let cancel = async {
        sleep(ms(50)).await;
        scope.cancel(Cause::CALLER_GONE);
    };
    assert!(tokio::join!(scope.run(call(&client)), cancel).0.is_err());
    assert!(tokio::time::timeout(ms(50), call(&client)).await.is_err());
    sleep(ms(1000)).await;
    assert_eq!(channel.starts(), [0, 50]);
}

#[tokio::test(start_paused = true)]
async fn retry_throttling_stops_retries_until_enough_calls_succeed() {
    // Five tokens go, then a sixth. Twenty successes and a failure leave five, which is too few.
    for (successes, last_call) in [(20, 1), (21, 2)] {
        let steps = [vec![DOWN; 6], vec![OK; successes], vec![DOWN]].concat();
        let (client, channel) = client(&retrying(5), &steps);
        for _ in 0..2 + successes + 1 {
            call(&client).await;
        }
        assert_eq!(channel.starts().len(), 5 + 1 + successes + last_call);
    }
}

#[tokio::test(start_paused = true)]
async fn only_failures_that_say_the_server_is_in_trouble_take_tokens() {
    let invalid = fails(Code::InvalidArgument);
    for (step, attempts) in [(invalid, 2), (invalid.pushback("-1"), 1), (DOWN.in_trailers(), 1)] {
        let (client, channel) = client(&retrying(2), &[step, step, step, step, DOWN]);
        for _ in 0..5 {
            call(&client).await;
        }
        assert_eq!(channel.starts().len(), 4 + attempts);
    }
}

#[tokio::test(start_paused = true)]
async fn a_retry_around_the_client_shares_its_throttle_and_another_channel_does_not() {
    let config = retrying(5);
    let (first, channel) = client(&config, &[DOWN]);
    let retry = Retry::new(repeat(ms(1))).throttle(first.throttle());
    retry.run(|| ready(Err::<(), _>(Status::unavailable("down")))).await.unwrap_err();
    call(&first).await;
    assert_eq!(channel.starts().len(), 1);

    let (second, channel) = client(&config, &[DOWN]);
    call(&second).await;
    assert_eq!(channel.starts().len(), 5);
}

/// The retry events inside any span. Only one test has a span.
#[derive(Clone, Default)]
struct Events(Arc<Mutex<Vec<String>>>);

impl<S: Subscriber + for<'a> LookupSpan<'a>> tracing_subscriber::Layer<S> for Events {
    fn on_event(&self, event: &Event<'_>, context: Context<'_, S>) {
        let mut words = Vec::new();
        event
            .record(&mut |_: &Field, value: &dyn std::fmt::Debug| words.push(format!("{value:?}")));
        if event.metadata().name().starts_with("retry.") && context.event_span(event).is_some() {
            self.0.lock().unwrap().push(words.join(" ").replace('"', ""));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn each_attempt_and_each_ignored_field_is_an_event_on_the_span() {
    // A subscriber for one thread can miss a call site that another thread reaches first.
    let events = Events::default();
    tracing_subscriber::registry().with(events.clone()).init();
    let (client, _) = client(&retrying(5), &[DOWN.pushback("7"), DOWN.pushback("-1")]);
    tracing::Instrument::instrument(call(&client), tracing::info_span!("checkout")).await;
    drop(tracing::info_span!("start").in_scope(|| config(json!({ "maxRequestMessageBytes": 1 }))));
    let expected = [
        "retry.attempt 0 0.0",
        "retry.attempt_ended 0 retryable 14",
        "retry.attempt 1 7.0",
        "retry.attempt_ended 1 retryable 14",
        "retry.gave_up 2 pushback",
        "retry.config_field_ignored methodConfig[0].maxRequestMessageBytes",
    ];
    assert_eq!(*events.0.lock().unwrap(), expected);
}
