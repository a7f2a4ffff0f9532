//! When hedges are sent, and what becomes of the losers.

use serde_json::json;
use tonic::Code;
use tower::Layer;
use tower_deadline::{Cancelled, Cause, PropagateDeadlineLayer, with_deadline};

use crate::support::{DOWN, OK, Step, call, client, config, fails, hedging, ms, status, unary};

const STALLS: Step = OK.after(1000);

/// The status, when each attempt started, and when the call ended.
async fn timeline(max_attempts: u32, steps: &[Step]) -> (Code, Vec<u128>, u128) {
    let (client, channel) = client(&hedging(max_attempts), steps);
    (call(&client).await, channel.starts(), channel.now())
}

#[tokio::test(start_paused = true)]
async fn hedges_follow_at_the_delay_up_to_the_cap() {
    assert_eq!(timeline(3, &[OK.after(99)]).await, (Code::Ok, vec![0], 99));
    assert_eq!(timeline(3, &[STALLS]).await, (Code::Ok, vec![0, 100, 200], 1000));
    assert_eq!(timeline(9, &[STALLS]).await.1.len(), 5);

    let at_once = config(json!({ "hedgingPolicy": { "maxAttempts": 3 } }));
    let (client, channel) = client(&at_once, &[STALLS]);
    assert_eq!((call(&client).await, channel.starts()), (Code::Ok, vec![0; 3]));
}

#[tokio::test(start_paused = true)]
async fn the_losers_are_superseded_whichever_wins() {
    for (steps, loser) in [([STALLS, OK], 0), ([OK.after(150), STALLS], 1)] {
        let (client, channel) = client(&hedging(2), &steps);
        assert_eq!(call(&client).await, Code::Ok);
        for (index, attempt) in channel.attempts().iter().enumerate() {
            assert_eq!(attempt.cause, (index == loser).then_some(Cause::SUPERSEDED));
            assert_eq!(attempt.header("deadline-hedged"), Some("1"));
        }
    }
}

#[tokio::test(start_paused = true)]
async fn a_non_fatal_status_brings_the_next_hedge_forward_and_a_fatal_one_ends_the_call() {
    assert_eq!(timeline(3, &[DOWN, STALLS, OK]).await, (Code::Ok, vec![0, 1, 101], 102));
    assert_eq!(timeline(3, &[DOWN]).await, (Code::Unavailable, vec![0, 1, 2], 3));
    let fatal = timeline(3, &[STALLS, fails(Code::NotFound)]).await;
    assert_eq!(fatal, (Code::NotFound, vec![0, 100], 101));
}

#[tokio::test(start_paused = true)]
async fn a_pushback_delays_or_stops_the_hedges_but_not_those_in_flight() {
    let delayed = timeline(4, &[DOWN.after(150), DOWN.pushback("500"), STALLS, OK]).await;
    assert_eq!(delayed, (Code::Ok, vec![0, 100, 601, 701], 702));
    assert_eq!(timeline(4, &[STALLS, DOWN.pushback("-1")]).await, (Code::Ok, vec![0, 100], 1000));
}

#[tokio::test(start_paused = true)]
async fn no_hedge_is_sent_while_throttled() {
    let (client, channel) = client(&hedging(5), &[DOWN, DOWN, DOWN, DOWN, DOWN, STALLS]);
    assert_eq!((call(&client).await, call(&client).await), (Code::Unavailable, Code::Ok));
    assert_eq!(channel.starts().len(), 6);
}

#[tokio::test(start_paused = true)]
async fn a_delay_that_does_not_fit_still_allows_a_hedge_after_a_failure() {
    let (client, channel) = client(&hedging(2), &[DOWN, OK]);
    assert_eq!(with_deadline(ms(50), call(&client)).await, Code::Ok);
    assert_eq!(channel.starts(), [0, 1]);
}

#[tokio::test(start_paused = true)]
async fn the_deadline_ends_every_attempt_and_is_not_taken_for_a_refusal() {
    for (reserve, ends) in [(0, 200), (100, 100)] {
        let (_, channel) = client(&hedging(5), &[STALLS]);
        let inner = PropagateDeadlineLayer.reserve(ms(reserve)).layer(channel.clone());
        let status = with_deadline(ms(200), status(&hedging(5).layer(inner), unary())).await;
        assert_eq!((status.code(), channel.now()), (Code::DeadlineExceeded, ends));
        assert!(!Cancelled::find(&status).unwrap().never_started());
        assert_eq!(channel.starts().len() as u128, ends / 100);
    }
}
