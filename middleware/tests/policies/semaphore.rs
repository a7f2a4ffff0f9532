//! Slots go only to calls that have the time to use them.

use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, sleep};
use tower_deadline::{
    CancelScope, Cause,
    admission::{Refused, Semaphore},
    timeout, with_deadline,
};

use crate::support::{Log, ms};

/// `Ok(false)` if it was given a slot, and expired in it.
async fn call(limit: &Semaphore, route: &str, takes: u64, budget: u64) -> Result<bool, Refused> {
    with_deadline(ms(budget), async {
        let _permit = limit.acquire(route).await?;
        Ok(timeout(ms(budget), sleep(ms(takes))).await.is_ok())
    })
    .await
}

async fn teach(limit: &Semaphore, route: &str, takes: u64) {
    for _ in 0..10 {
        assert_eq!(call(limit, route, takes, 60_000).await, Ok(true));
    }
}

async fn taught(takes: u64) -> Semaphore {
    let limit = Semaphore::new(1);
    teach(&limit, "", takes).await;
    limit
}

fn too_little(remaining: u64, needed: u64) -> Result<bool, Refused> {
    Err(Refused::TooLittleTime { remaining: ms(remaining), needed: ms(needed) })
}

/// What a call hears if it arrives while the only slot is taken for a moment.
async fn call_when_busy(limit: &Semaphore, route: &str, budget: u64) -> Result<bool, Refused> {
    let busy = limit.acquire("busy").await.unwrap();
    tokio::join!(biased; call(limit, route, 1, budget), async { drop(busy) }).0
}

fn assert_idle(limit: &Semaphore) {
    assert_eq!((limit.available(), limit.waiting()), (1, 0));
}

#[tokio::test(start_paused = true)]
async fn waiters_are_served_in_order_one_at_a_time() {
    let (limit, log, start) = (Semaphore::new(1), Log::new(), Instant::now());
    join_all([0, 1, 2].map(async |n| {
        call(&limit, "", 10, 1000 - n).await.unwrap();
        log.push((n, start.elapsed()));
    }))
    .await;
    assert_eq!(log.entries(), [(0, ms(10)), (1, ms(20)), (2, ms(30))]);
    assert_idle(&limit);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_leaves_at_its_deadline_even_if_its_turn_comes_then() {
    for held in [50, 51] {
        let limit = Semaphore::new(1);
        let (_, late) = tokio::join!(biased; call(&limit, "", held, 100), call(&limit, "", 1, 50));
        assert!(matches!(late, Err(Refused::Cancelled(it)) if it.never_started()));
        assert_idle(&limit);
    }
}

#[tokio::test(start_paused = true)]
async fn a_waiter_dropped_before_or_after_its_turn_loses_no_slot() {
    for is_granted in [false, true] {
        let limit = Semaphore::new(1);
        let mut permit = Some(limit.acquire(()).await.unwrap());
        let mut waiter = Box::pin(limit.acquire(()));
        assert!((&mut waiter).now_or_never().is_none());
        permit.take_if(|_| is_granted);
        drop((waiter, permit));
        assert_idle(&limit);
    }
}

#[tokio::test(start_paused = true)]
async fn the_queue_is_bounded() {
    let limit = Semaphore::new(1).max_waiting(1);
    let results = join_all([(); 3].map(|()| call(&limit, "", 10, 100))).await;
    assert_eq!(results, [Ok(true), Ok(true), Err(Refused::QueueFull)]);
}

#[tokio::test(start_paused = true)]
async fn a_budget_below_what_its_route_usually_takes_does_not_wait() {
    let limit = taught(100).await;
    teach(&limit, "fast", 5).await;
    assert_eq!(call_when_busy(&limit, "", 99).await, too_little(99, 100));
    assert_eq!(call_when_busy(&limit, "fast", 10).await, Ok(true));
    assert_eq!(call_when_busy(&limit, "unknown", 10).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn no_estimate_refuses_a_call_while_there_is_room() {
    let limit = Semaphore::new(64);
    teach(&limit, "", 400).await;
    let (batch, quick) = tokio::join!(call(&limit, "", 400, 5000), call(&limit, "", 5, 200));
    assert_eq!([batch, quick], [Ok(true); 2]);
}

#[tokio::test(start_paused = true)]
async fn a_waiter_that_has_run_short_is_shed_for_the_next() {
    let limit = taught(100).await;
    let results = join_all([500, 150, 500].map(|budget| call(&limit, "", 100, budget))).await;
    assert_eq!(results, [Ok(true), too_little(50, 100), Ok(true)]);
    assert_idle(&limit);
}

#[tokio::test(start_paused = true)]
async fn runs_that_are_cancelled_or_dropped_early_do_not_make_the_work_look_fast() {
    let limit = taught(100).await;
    for _ in 0..100 {
        let scope = CancelScope::new();
        let permit = scope.run(limit.acquire("")).await.unwrap().unwrap();
        scope.cancel(Cause::CALLER_GONE);
        scope.enter(|| drop(permit));
        assert!(limit.acquire("").await.unwrap().during(sleep(ms(100))).now_or_never().is_none());
    }
    assert_eq!(call_when_busy(&limit, "", 99).await, too_little(99, 100));
}

#[tokio::test(start_paused = true)]
async fn one_hung_run_does_not_make_the_work_look_slow() {
    let limit = taught(10).await;
    assert_eq!(call(&limit, "", 90_000, 60_000).await, Ok(false));
    assert_eq!(call_when_busy(&limit, "", 12).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn work_that_always_expires_is_learned_and_seen_to_recover() {
    let limit = Semaphore::new(1);
    for _ in 0..5 {
        assert_eq!(call(&limit, "", 500, 50).await, Ok(false));
    }
    assert_eq!(call_when_busy(&limit, "", 40).await, too_little(40, 50));
    teach(&limit, "", 10).await;
    assert_eq!(call_when_busy(&limit, "", 40).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn endless_routes_do_not_pile_up() {
    let limit = taught(100).await;
    for id in 0..1024 {
        drop(limit.acquire(id).await);
    }
    assert_eq!(call_when_busy(&limit, "", 50).await, Ok(true));
}

#[tokio::test(start_paused = true)]
async fn a_call_with_no_deadline_waits_for_ten_seconds_at_most() {
    let (limit, start) = (Semaphore::new(1), Instant::now());
    let busy = limit.acquire(()).await.unwrap();
    assert_eq!(limit.acquire(()).await.unwrap_err(), Refused::WaitedTooLong);
    assert_eq!(start.elapsed(), ms(10_000));
    drop(busy);
    assert_idle(&limit);
}

#[tokio::test(start_paused = true)]
async fn under_lasting_overload_the_newest_goes_first_and_then_order_returns() {
    let (limit, log) = (Semaphore::new(1), Log::new());
    let arrive = async |at, budget| {
        sleep(ms(at)).await;
        log.push((at, call(&limit, "", 10, budget).await));
    };
    let busy = limit.acquire("busy").await.unwrap().during(sleep(ms(1500)));
    let calls = [(0, 2000), (1, 9000), (1100, 9000), (1105, 9000), (1200, 9000)];
    tokio::join!(busy, join_all(calls.map(|(at, budget)| arrive(at, budget))));
    let refused = [(0, Err(Refused::WaitedTooLong)), (1105, Err(Refused::QueueFull))];
    assert_eq!(log.entries()[..2], refused);
    assert_eq!(log.entries()[2..], [1200, 1100, 1].map(|at| (at, Ok(true))));

    join_all([500, 501, 502].map(|at| arrive(at, 9000))).await;
    assert_eq!(log.entries()[5..], [500, 501, 502].map(|at| (at, Ok(true))));
    assert_idle(&limit);
}

#[tokio::test(start_paused = true)]
async fn under_overload_slots_are_spent_on_calls_that_finish() {
    let limit = Semaphore::new(1);
    let calls = (0..2500).map(|n| {
        let limit = limit.clone();
        tokio::spawn(async move {
            sleep(ms(4 * n)).await;
            // From 5 to 35 ms, so ten seconds have room for 500.
            call(&limit, "", 5 + n * n % 1009 % 31, 200).await
        })
    });
    let results = join_all(calls).await;
    let count = |wanted| results.iter().filter(|it| *it.as_ref().unwrap() == wanted).count();
    assert!(count(Ok(true)) >= 485 && count(Ok(false)) <= 10, "{}", count(Ok(true)));
    assert_idle(&limit);
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn no_race_on_two_workers_loses_or_makes_a_slot() {
    let (limit, inside) = (Semaphore::new(1), std::sync::Arc::new(tokio::sync::Mutex::new(())));
    let callers = (0..8).map(|_| {
        let (limit, inside) = (limit.clone(), inside.clone());
        tokio::spawn(async move {
            for _ in 0..2000 {
                tokio::select! {
                    permit = limit.acquire(()) => {
                        let _held = (inside.try_lock().unwrap(), permit.unwrap());
                        tokio::task::yield_now().await;
                    }
                    () = tokio::task::yield_now() => {}
                }
            }
        })
    });
    assert!(join_all(callers).await.iter().all(Result::is_ok));
    assert_idle(&limit);
}
