//! The per-thread timer queue, across threads, runtimes and their shutdown.

use std::{
    future::pending,
    pin::pin,
    sync::{Arc, mpsc},
    task::{Context, Wake, Waker},
};

use futures_util::future::join_all;
use tokio::{
    runtime::Builder,
    time::{Instant, sleep},
};
use tower_deadline::{CancelScope, Cause, timeout};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn unordered_deadlines_fire_on_time() {
    let expire = |budget| async move { measure_time(timeout(ms(budget), pending::<()>())).await.1 };
    let budgets = [500, 100, 900, 100, 1, 300];
    // This one leaves the timer set for a deadline that never passes.
    let (_, fired) = tokio::join!(timeout(ms(2), sleep(ms(1))), join_all(budgets.map(expire)));
    assert_eq!(fired, budgets.map(ms));
}

#[test]
fn thread_reuse_across_runtimes() {
    let long_lived = build_two_worker_runtime();
    for _ in 0..2 {
        assert!(long_lived.block_on(async { timeout(ms(5), pending::<()>()).await }).is_err());
        let paused =
            block_on_paused(async { measure_time(timeout(secs(3600), pending::<()>())).await });
        assert_eq!(paused.1, secs(3600));
    }
}

#[test]
fn no_early_or_lost_expiry_on_two_workers() {
    build_two_worker_runtime().block_on(async {
        let tasks = (0..2000_u64).map(|index| {
            tokio::spawn(async move {
                assert!(timeout(secs(60), tokio::task::yield_now()).await.is_ok());
                let limit = Instant::now() + ms(index % 40);
                assert!(timeout(limit, pending::<()>()).await.is_err());
                assert!(Instant::now() >= limit);
            })
        });
        let finished = tokio::time::timeout(secs(30), join_all(tasks)).await.unwrap();
        assert!(finished.iter().all(Result::is_ok));
    });
}

#[test]
fn wait_outlives_first_runtime() {
    let scope = CancelScope::new().child_until(ms(200));
    let mut wait = pin!(scope.cancelled());
    let first = build_two_worker_runtime();
    first.block_on(async { assert!(poll_once(wait.as_mut()).is_pending()) });
    drop(first);
    let cancelled =
        build_two_worker_runtime().block_on(async { tokio::time::timeout(secs(30), wait).await });
    assert_eq!(cancelled.unwrap().cause(), Cause::DEADLINE);
}

#[test]
fn blocked_runtime_delays_no_deadline() {
    let (blocked, other) = (
        Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap(),
        build_two_worker_runtime(),
    );
    let (release, released) = mpsc::channel::<()>();
    let blocked = blocked.handle().clone();
    let waits = other.spawn(async move {
        let mut earlier = pin!(timeout(ms(100), pending::<()>()));
        // This sets the thread's timer on one runtime, whose only worker then blocks.
        let start = std::future::poll_fn(|cx| {
            let _entered = blocked.enter();
            std::task::Poll::Ready(earlier.as_mut().poll(cx).is_pending())
        });
        assert!(start.await);
        blocked.spawn(async move { released.recv() });
        timeout(ms(300), pending::<()>()).await
    });
    let fired = other.block_on(async { tokio::time::timeout(secs(10), waits).await });
    drop(release);
    assert!(fired.expect("it waited for the blocked runtime").unwrap().is_err());
}

#[tokio::test(start_paused = true)]
async fn waker_panic_is_isolated() {
    struct Panics;

    impl Wake for Panics {
        fn wake(self: Arc<Self>) {
            panic!("intentional panic");
        }
    }

    let scope = CancelScope::new().child_until(ms(10));
    let (mut wait, waker) = (pin!(scope.cancelled()), Waker::from(Arc::new(Panics)));
    assert!(wait.as_mut().poll(&mut Context::from_waker(&waker)).is_pending());
    let (same_scope, later) = tokio::join!(
        measure_time(scope.cancelled()),
        measure_time(timeout(ms(20), pending::<()>()))
    );
    assert_eq!((same_scope.1, later.1), (ms(10), ms(20)));
}

#[tokio::test(start_paused = true)]
async fn equal_deadlines_fire_in_order() {
    // The second round reuses the first one's slots, and the larger count outgrows them.
    for count in [10, 10, 1000] {
        let (fired, order) = mpsc::channel();
        let expire = |number| {
            let fired = fired.clone();
            tokio::spawn(async move {
                timeout(ms(5), pending::<()>()).await.unwrap_err();
                fired.send(number).unwrap();
            })
        };
        join_all((0..count).map(expire).collect::<Vec<_>>()).await;
        assert_eq!(order.try_iter().collect::<Vec<_>>(), (0..count).collect::<Vec<_>>());
    }
}
