//! A scope that is cancelled or dropped at any point releases what it took, in order.

#![cfg(feature = "testing")]

use std::{
    pin::Pin,
    task::{Context, Poll},
};

use futures_util::{FutureExt, future::BoxFuture};
use tokio::{runtime::Handle, task::yield_now, time::sleep};
use tower_deadline::{
    Cause, Tracker,
    scope::{self, Scope},
    shield,
    testing::{Ending, cancel_at_every_await},
    timeout,
};

use crate::support::{Fault, Log, ms};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Step {
    Took(u8),
    Released(u8),
    Began(&'static str),
    Ended(&'static str),
}

async fn take(scope: &Scope<Fault>, log: &Log<Step>, resource: u8) -> Result<u8, Fault> {
    let (taken, released) = (log.clone(), log.clone());
    let take = async move {
        // The other side has granted it before we hear so.
        taken.push(Step::Took(resource));
        sleep(ms(2)).await;
        Ok(resource)
    };
    scope
        .acquire(ms(100), take, "give", move |it, _| released.after_a_wait(Step::Released(it)))
        .await
}

async fn work(log: Log<Step>, name: &'static str) -> Result<(), Fault> {
    log.push(Step::Began(name));
    let _ended = log.on_drop(Step::Ended(name));
    for _ in 0..3 {
        sleep(ms(1)).await;
        yield_now().await;
    }
    Ok(())
}

/// Uses everything that a scope has.
async fn order(log: Log<Step>) -> bool {
    let scope = scope::run(|scope| async move {
        take(&scope, &log, 1).await?;
        scope.spawn(work(log.clone(), "child"));
        let inner_log = log.clone();
        let inner = scope::run(|scope| async move {
            take(&scope, &inner_log, 2).await?;
            work(inner_log, "nested").await
        });
        inner.await.map_err(|error| error.work.unwrap())?;
        take(&scope, &log, 3).await?;
        scope.spawn(work(log.clone(), "last child"));
        shield(ms(100), work(log, "commit")).await?
    });
    scope.await.is_ok()
}

fn assert_released(log: &Log<Step>) {
    let (steps, mut held, mut running) = (log.entries(), Vec::new(), Vec::new());
    for &step in &steps {
        match step {
            Step::Took(resource) => held.push(resource),
            Step::Began(name) => running.push(name),
            Step::Ended(name) => running.retain(|&it| it != name),
            Step::Released(resource) => {
                assert_eq!(held.pop(), Some(resource), "{steps:?}");
                // The outer scope's first child may outlast the nested scope.
                assert!(running.iter().all(|&it| (resource, it) == (2, "child")), "{steps:?}");
            }
        }
    }
    assert!(held.is_empty() && running.is_empty(), "{steps:?}");
}

fn assert_clean(log: &Log<Step>) {
    assert_released(log);
    assert_eq!(Handle::current().metrics().num_alive_tasks(), 0);
}

fn stop_at_every_wait<F: Future + Send + 'static>(work: impl Fn(Log<Step>) -> F) {
    let sweep = cancel_at_every_await(|| {
        let log = Log::new();
        (work(log.clone()), async move { assert_clean(&log) })
    });
    assert!(sweep.also(Ending::Drop).run().unwrap() > 15);
}

#[test]
fn cancelled_or_dropped_at_every_wait() {
    stop_at_every_wait(order);
}

#[test]
fn a_race_around_it_waits_for_all_of_it() {
    stop_at_every_wait(|log| async move {
        let _ = timeout(ms(1000), order(log.clone())).await;
        assert_released(&log);
    });
}

#[test]
fn dropped_outside_the_runtime_at_every_wait() {
    struct DroppedElsewhere(Option<BoxFuture<'static, bool>>);

    impl Future for DroppedElsewhere {
        type Output = bool;

        fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<bool> {
            self.0.as_mut().unwrap().poll_unpin(cx)
        }
    }

    impl Drop for DroppedElsewhere {
        fn drop(&mut self) {
            let order = self.0.take();
            std::thread::spawn(|| drop(order)).join().unwrap();
        }
    }

    stop_at_every_wait(|log| DroppedElsewhere(Some(order(log).boxed())));
}

#[tokio::test(start_paused = true)]
async fn expired_at_every_millisecond() {
    let mut succeeded = Vec::new();
    for limit in 0..20 {
        let (tracker, log) = (Tracker::new(), Log::new());
        let order = tracker.scope().run(timeout(ms(limit), order(log.clone())));
        succeeded.push(order.await == Ok(Ok(true)));
        tracker.drain(ms(1000)).await.unwrap();
        assert_clean(&log);
    }
    assert!(succeeded.is_sorted() && !succeeded[0] && succeeded[19], "{succeeded:?}");
}

#[tokio::test(flavor = "multi_thread", worker_threads = 2)]
async fn cancelled_and_dropped_on_two_workers() {
    let tracker = Tracker::new();
    let orders = (0..400).map(|n| {
        let (log, outer) = (Log::new(), tracker.scope());
        let task = tokio::spawn(outer.run(order(log.clone())));
        async move {
            sleep(ms(n / 2 % 40)).await;
            if n % 2 == 0 {
                task.abort()
            } else {
                outer.cancel(Cause::REQUESTED)
            }
            drop(task.await);
            log
        }
    });
    let logs = futures_util::future::join_all(orders).await;
    tracker.drain(ms(20_000)).await.unwrap();
    crate::support::until(|| Handle::current().metrics().num_alive_tasks() == 0).await;
    logs.iter().for_each(assert_clean);
}
