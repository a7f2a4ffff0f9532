//! The adaptive limit keeps to its bounds, and gets out of the way when load is not the problem.
//!
//! How it copes with overload is tested by the simulation beside the overload benchmark.

use std::{cell::Cell, sync::Arc, time::Duration};

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_deadline::{admission::Semaphore, timeout};

const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// Makes a call each millisecond, with a budget of 200 ms, and counts those that fail.
async fn failures<F>(limit: &Semaphore, calls: u64, work: impl Fn() -> F) -> usize
where
    F: Future + Send + 'static,
{
    let mut answers = Vec::new();
    for _ in 0..calls {
        let (limit, work) = (limit.clone(), work());
        answers.push(tokio::spawn(timeout(ms(200), async move {
            let Ok(permit) = limit.acquire(()).await else { return false };
            permit.during(work).await;
            true
        })));
        sleep(ms(1)).await;
    }
    join_all(answers).await.into_iter().filter(|it| !matches!(it, Ok(Ok(true)))).count()
}

async fn wait(millis: u64) {
    sleep(ms(millis)).await;
}

/// Twice the calls that a pool of ten can serve.
async fn overload(limit: &Semaphore) {
    let pool = Arc::new(tokio::sync::Semaphore::new(10));
    let query = async |pool: Arc<tokio::sync::Semaphore>| {
        let _connection = pool.acquire().await;
        wait(20).await;
    };
    failures(limit, 2000, || query(pool.clone())).await;
}

#[tokio::test(start_paused = true)]
async fn the_limit_settles_just_above_capacity_or_at_the_nearest_bound() {
    for (bounds, expected) in [(1..=1000, 11..=17), (30..=1000, 30..=45), (1..=5, 5..=5)] {
        let limit = Semaphore::adaptive(bounds);
        overload(&limit).await;
        assert!(expected.contains(&limit.limit()), "{limit:?}");
        assert_eq!((limit.available(), limit.waiting()), (limit.limit(), 0));
    }
}

#[test]
#[should_panic = "the lower bound (2) is above the upper bound (1)"]
fn bounds_must_be_in_order() {
    drop(Semaphore::adaptive(std::ops::RangeInclusive::new(2, 1)));
}

#[tokio::test(start_paused = true)]
async fn a_limit_that_is_no_longer_needed_is_lifted() {
    let limit = Semaphore::adaptive(1..=1000);
    overload(&limit).await;
    sleep(ms(10_001)).await;
    assert_eq!(failures(&limit, 1000, || wait(100)).await, 0);
    assert_eq!(limit.limit(), 1000);
}

#[tokio::test(start_paused = true)]
async fn work_that_slows_down_with_no_bottleneck_is_not_limited() {
    let limit = Semaphore::adaptive(1..=1000);
    for takes in [10, 40, 120, 10] {
        assert_eq!(failures(&limit, 2000, || wait(takes)).await, 0, "{takes} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn all_calls_succeed_again_within_two_seconds_of_an_outage() {
    for outage in [300, 700, 1500, 3000, 5000] {
        let limit = Semaphore::adaptive(1..=1000);
        failures(&limit, 500, || wait(40)).await;
        assert_eq!(failures(&limit, outage, || wait(1000)).await, outage as usize);
        failures(&limit, 2000, || wait(40)).await;
        assert_eq!(failures(&limit, 1000, || wait(40)).await, 0, "after {outage} ms");
    }
}

#[tokio::test(start_paused = true)]
async fn calls_that_never_end_do_not_shut_out_the_rest() {
    let limit = Semaphore::adaptive(1..=1000);
    overload(&limit).await;
    let mut stuck = Vec::new();
    while limit.available() > 0 {
        stuck.push(limit.acquire("long poll").await.unwrap());
    }
    assert!(failures(&limit, 1100, || wait(5)).await > 0);
    assert_eq!(failures(&limit, 1000, || wait(5)).await, 0);
}

#[tokio::test(start_paused = true)]
async fn a_call_that_never_ends_does_not_keep_the_limit_from_falling() {
    let limit = Semaphore::adaptive(1..=1000);
    let _stuck = limit.acquire("long poll").await.unwrap();
    overload(&limit).await;
    assert!(limit.limit() < 100, "{limit:?}");
}

#[tokio::test(start_paused = true)]
async fn long_polls_that_end_one_by_one_do_not_shut_out_the_rest() {
    let limit = Semaphore::adaptive(1..=10_000);
    failures(&limit, 500, || wait(20)).await;
    // They arrive together, so that most of them are in no sample.
    for index in 0..600 {
        let permit = limit.acquire("long poll").await.unwrap();
        tokio::spawn(permit.during(wait(5000 + 100 * index)));
    }
    failures(&limit, 5000, || wait(20)).await;
    failures(&limit, 500, || wait(1000)).await;
    failures(&limit, 2000, || wait(20)).await;
    assert_eq!(failures(&limit, 1000, || wait(20)).await, 0, "{limit:?}");
}

#[tokio::test(start_paused = true)]
async fn callers_that_hang_up_at_once_do_not_lower_the_limit() {
    let limit = Semaphore::adaptive(1..=10_000);
    failures(&limit, 500, || wait(100)).await;
    let hang_ups = async {
        for _ in 0..1000 {
            let call = async || limit.acquire(()).await.unwrap().during(wait(100)).await;
            join_all((0..20).map(|_| tokio::time::timeout(ms(1), call()))).await;
            assert_eq!(limit.limit(), 10_000);
        }
    };
    assert_eq!(tokio::join!(failures(&limit, 1000, || wait(100)), hang_ups).0, 0);
}

#[tokio::test(start_paused = true)]
async fn calls_that_hang_do_not_hold_back_those_that_are_as_quick_as_ever() {
    for one_in in [2, 3, 8] {
        let (limit, count) = (Semaphore::adaptive(1..=1000), Cell::new(0));
        failures(&limit, 500, || wait(20)).await;
        let work = || wait(if count.replace(count.get() + 1) % one_in == 0 { 1000 } else { 20 });
        assert_eq!(failures(&limit, 2400, work).await, 2400 / one_in, "one in {one_in} hangs");
    }
}

/// The meter provider is process-wide, so the test runs itself in a process of its own.
#[cfg(feature = "opentelemetry")]
#[tokio::test(start_paused = true)]
async fn the_gauge_follows_the_limit() {
    use std::{env, process::Command};

    use opentelemetry_sdk::metrics::{
        InMemoryMetricExporter, SdkMeterProvider,
        data::{AggregatedMetrics, MetricData},
    };

    const IS_ALONE: &str = "TOWER_DEADLINE_TEST_IS_ALONE";
    if env::var_os(IS_ALONE).is_none() {
        let mut alone = Command::new(env::current_exe().unwrap());
        let output = alone.arg("the_gauge").env(IS_ALONE, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("1 passed"), "{output:?}");
    }
    let exporter = InMemoryMetricExporter::default();
    let meters = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    opentelemetry::global::set_meter_provider(meters.clone());
    let gauge = || {
        meters.force_flush().unwrap();
        let export = exporter.get_finished_metrics().unwrap().pop().unwrap();
        let mut metrics = export.scope_metrics().flat_map(|scope| scope.metrics());
        match metrics.find(|it| it.name() == "deadline.admission.limit").unwrap().data() {
            AggregatedMetrics::I64(MetricData::Sum(sum)) => {
                sum.data_points().map(|point| point.value()).sum::<i64>()
            }
            other => panic!("{other:?}"),
        }
    };

    let limit = Semaphore::adaptive(1..=1000);
    failures(&limit, 1, || wait(1)).await;
    assert_eq!(gauge(), 1000);
    overload(&limit).await;
    assert_eq!(gauge(), limit.limit() as i64);
    drop(limit);
    assert_eq!(gauge(), 0);
}
