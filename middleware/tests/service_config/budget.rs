//! The retry budget of a config with no `retryThrottling`.

use std::{
    future::ready,
    iter::repeat,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join_all;
use http::{Request, Response};
use serde_json::json;
use tokio::time::{Instant, sleep};
use tonic::{Code, Status, body::Body};
use tower::{Layer, service_fn};
use tower_deadline::retry::{Retry, ServiceConfig, Throttle};

use crate::support::{
    DOWN, OK, call, client, config, ms, retry_policy, retrying, status, throttled_config, unary,
};

fn create_config() -> ServiceConfig {
    config(json!({ "retryPolicy": retry_policy(4) }))
}

/// An outage, and the calls that are made during it.
#[derive(Clone, Copy)]
struct Outage {
    length: Duration,
    call_count: u32,
    call_interval: Duration,
}

const BURST: Outage = Outage { length: ms(250), call_count: 500, call_interval: ms(0) };
const LASTING: Outage = Outage { length: ms(70_000), call_count: 6000, call_interval: ms(10) };

/// Runs `outages` on one channel, `gap` apart. Returns the failed calls and the attempts of each.
async fn run_outages(
    config: &ServiceConfig,
    outages: &[Outage],
    gap: Duration,
) -> Vec<(usize, usize)> {
    let (outage_end, attempts) =
        (Arc::new(Mutex::new(Instant::now())), Arc::new(AtomicUsize::new(0)));
    let server_state = (outage_end.clone(), attempts.clone());
    let client = config.layer(service_fn(move |_: Request<Body>| {
        server_state.1.fetch_add(1, Relaxed);
        let code = if Instant::now() < *server_state.0.lock().unwrap() { 14 } else { 0 };
        ready(Response::builder().header("grpc-status", code).body(Body::empty()))
    }));
    let mut results = Vec::new();
    for outage in outages {
        *outage_end.lock().unwrap() = Instant::now() + outage.length;
        let has_failed = async |index| {
            sleep(outage.call_interval * index).await;
            status(&client, unary()).await.code() != Code::Ok
        };
        let failures = join_all((0..outage.call_count).map(has_failed)).await;
        results
            .push((failures.iter().filter(|&&failed| failed).count(), attempts.swap(0, Relaxed)));
        sleep(gap).await;
    }
    results
}

#[tokio::test(start_paused = true)]
async fn short_outages_lose_no_call_however_often_they_come() {
    let steady = Outage { call_count: 25, call_interval: ms(10), ..BURST };
    let burst = Outage { length: ms(200), ..BURST };
    let single_failure = Outage { length: ms(1), call_count: 1000, ..BURST };
    let outages = [steady, burst, single_failure].repeat(3);
    let results = run_outages(&create_config(), &outages, ms(0)).await;
    assert!(results.iter().all(|&(failed, attempts)| failed == 0 && attempts > 25));
}

#[tokio::test(start_paused = true)]
async fn a_lasting_outage_is_throttled_and_the_budget_refills_with_time() {
    let burst = Outage { length: ms(200), ..BURST };
    let results = run_outages(&create_config(), &[LASTING, burst], ms(100_000)).await;
    // Under half of the 1,000 retries are sent, and then 10 a second.
    assert!((6600..7200).contains(&results[0].1), "{results:?}");
    assert_eq!(results[1], (0, 1500));
}

#[tokio::test(start_paused = true)]
async fn the_budget_can_be_turned_off_but_retry_throttling_cannot() {
    let outage = Outage { call_count: 1000, ..LASTING };
    let unlimited = run_outages(&create_config().retry_budget(false), &[outage], ms(0)).await;
    assert_eq!(unlimited, [(1000, 4000)]);

    // gRPC's arithmetic has no refill with time.
    let config = retrying(4).retry_budget(false);
    let results = run_outages(&config, &[outage, BURST], ms(3_600_000)).await;
    assert_eq!(results, [(1000, 1004), (500, 500)]);
}

#[tokio::test(start_paused = true)]
async fn hedges_of_calls_that_succeed_do_not_drain_it() {
    let method = json!({ "hedgingPolicy": { "maxAttempts": 2, "hedgingDelay": "0.001s" } });
    for config in [config(method.clone()), throttled_config(method)] {
        let (client, channel) = client(&config, &[OK.after(2)]);
        for _ in 0..2000 {
            call(&client).await;
        }
        assert_eq!(channel.starts().len(), 4000);
    }
}

#[tokio::test(start_paused = true)]
async fn a_hedge_that_follows_a_failure_takes_one_retry() {
    let policy = json!({ "maxAttempts": 2, "hedgingDelay": "9s", "nonFatalStatusCodes": [14] });
    let steps = [vec![DOWN; 1000], vec![OK.after(50)]].concat();
    let (client, _) = client(&config(json!({ "hedgingPolicy": policy })), &steps);
    assert_eq!(join_all((0..1000).map(|_| call(&client))).await, [Code::Ok; 1000]);
}

#[tokio::test(start_paused = true)]
async fn the_default_throttle_gains_a_retry_for_each_100_ms_and_each_10_successes() {
    let retry = Retry::new(repeat(ms(0))).throttle(Throttle::default());
    let count_retries = async || {
        let mut attempts = 0;
        let attempt = || {
            attempts += 1;
            ready(Err::<(), _>(Status::unavailable("down")))
        };
        retry.run(attempt).await.unwrap_err();
        attempts - 1
    };
    assert_eq!((count_retries().await, count_retries().await), (1000, 0));
    sleep(ms(500)).await;
    assert_eq!(count_retries().await, 5);
    for _ in 0..30 {
        retry.run(|| ready(Ok::<_, Status>(()))).await.unwrap();
    }
    assert_eq!(count_retries().await, 3);
    sleep(ms(3_600_000)).await;
    assert_eq!(count_retries().await, 1000);
}
