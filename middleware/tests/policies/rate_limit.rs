//! The rate limiter knows each caller's turn, and spends no token on one that cannot take it.

use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep};
use tower_deadline::{
    admission::{Quota, RateLimiter, Refused},
    with_deadline,
};

use crate::support::ms;

/// A turn every 100 ms, after a burst of two.
fn limiter() -> RateLimiter {
    RateLimiter::new(Quota::with_period(ms(100)).unwrap().allow_burst(2.try_into().unwrap()))
}

/// How long callers who arrive together wait, and what they hear.
async fn waits(limiter: &RateLimiter, budgets: &[u64]) -> Vec<(u128, Result<(), Refused>)> {
    let start = Instant::now();
    join_all(budgets.iter().map(async |&budget| {
        let result = with_deadline(ms(budget), limiter.acquire()).await;
        (start.elapsed().as_millis(), result)
    }))
    .await
}

#[tokio::test(start_paused = true)]
async fn callers_go_at_the_rate_and_the_burst_comes_back() {
    let limiter = limiter();
    for _ in 0..2 {
        assert_eq!(waits(&limiter, &[1000; 4]).await, [0, 0, 100, 200].map(|wait| (wait, Ok(()))));
        sleep(ms(5000)).await;
    }
}

#[tokio::test(start_paused = true)]
async fn one_whose_turn_is_too_late_is_refused_at_once_and_spends_no_token() {
    let refused = Err(Refused::TooLittleTime { remaining: ms(150), needed: ms(200) });
    let waits = waits(&limiter(), &[150, 150, 150, 150, 150, 1000]).await;
    assert_eq!(waits[2..], [(100, Ok(())), (0, refused), (0, refused), (200, Ok(()))]);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_caller_spends_no_token() {
    let waits = waits(&limiter(), &[0, 0, 10, 10]).await;
    assert!(matches!(waits[0], (0, Err(Refused::Cancelled(it))) if it.never_started()));
    assert_eq!(waits[2..], [(0, Ok(())); 2]);
}

#[tokio::test(start_paused = true)]
async fn the_turn_of_one_that_leaves_goes_to_the_next() {
    let limiter = limiter();
    waits(&limiter, &[10, 10]).await;
    for _ in 0..2000 {
        assert!(limiter.acquire().now_or_never().is_none());
    }
    assert_eq!(waits(&limiter, &[1000; 2]).await, [(100, Ok(())), (200, Ok(()))]);
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded() {
    let limiter = limiter().max_waiting(1);
    let first = waits(&limiter, &[1000; 4]).await;
    assert_eq!(first[2..], [(100, Ok(())), (0, Err(Refused::QueueFull))]);
    assert_eq!(waits(&limiter, &[1000]).await, [(100, Ok(()))]);
}

#[tokio::test(start_paused = true)]
async fn a_quota_for_a_span_is_a_burst_and_then_evenly_spaced() {
    let two = 2.try_into().unwrap();
    for (quota, period) in [
        (Quota::per_second(two), 500),
        (Quota::per_minute(two), 30_000),
        (Quota::per_hour(two), 1_800_000),
    ] {
        let waits = waits(&RateLimiter::new(quota), &[4_000_000; 4]).await;
        assert_eq!(waits, [0, 0, period, 2 * period].map(|wait| (wait, Ok(()))));
    }
}

#[tokio::test(start_paused = true)]
async fn a_period_cannot_be_zero_and_may_be_endless() {
    assert_eq!(Quota::with_period(ms(0)), None);
    let quota = Quota::with_period(std::time::Duration::MAX).unwrap();
    let waits = waits(&RateLimiter::new(quota.allow_burst(2.try_into().unwrap())), &[10; 3]).await;
    assert!(matches!(
        waits[..],
        [(0, Ok(())), (0, Ok(())), (0, Err(Refused::TooLittleTime { .. }))]
    ));
}
