//! Finalizers run once, last first, on a budget of their own, and lose no error.

use std::future::pending;

use tokio::time::{Instant, sleep};
use tower_deadline::{
    CancelScope, Cancelled, Cause, Deadline, cancelled,
    scope::{self, Exit, Finalizer},
    shield, timeout, with_deadline,
};

use crate::support::{Events, Fault, Log, ms};

/// What the finalizer of a scope around `work` hears.
async fn exit_of(work: impl Future<Output = Result<(), Fault>> + Send + 'static) -> Vec<Exit> {
    let log = Log::new();
    let exits = log.clone();
    let scope = scope::run(|scope| async move {
        scope.defer("note", move |exit| log.after_a_wait(exit));
        work.await
    });
    drop(tokio::spawn(timeout(ms(100), scope)).await);
    exits.entries()
}

#[tokio::test(start_paused = true)]
async fn they_learn_how_the_scope_ended() {
    assert_eq!(exit_of(async { Ok(()) }).await, [Exit::Succeeded]);
    assert_eq!(exit_of(async { Err(Fault::Own("no")) }).await, [Exit::Failed]);
    assert_eq!(exit_of(async { panic!("body") }).await, [Exit::Panicked]);
    let expired = [Exit::Cancelled(Cause::DEADLINE)];
    assert_eq!(exit_of(pending()).await, expired);
    assert_eq!(exit_of(async { Err(cancelled().await.into()) }).await, expired);
}

#[tokio::test(start_paused = true)]
async fn one_that_fails_panics_or_hangs_stops_no_other_and_loses_no_error() {
    let (events, log) = (Events::record(), Log::new());
    let ran = log.clone();
    let error = scope::run(|scope| async move {
        scope.defer("first", move |_| log.after_a_wait("first"));
        scope.defer("fails", |_| async { Err("no route".into()) });
        scope.defer("panics", |_| async { panic!("oops") });
        scope.defer("hangs", |_| pending());
        scope
            .defer("gives up", |_| async { Err(format!("gave up: {}", cancelled().await).into()) });
        Err::<(), _>(Fault::Own("body"))
    });
    let error = error.await.unwrap_err();

    assert_eq!(error.work, Some(Fault::Own("body")));
    assert_eq!(
        error.cleanup.iter().map(ToString::to_string).collect::<Vec<_>>(),
        [
            "finalizer `gives up` failed: gave up: the deadline was exceeded",
            "finalizer `hangs` failed: the deadline was exceeded",
            "finalizer `panics` failed: it panicked: oops",
            "finalizer `fails` failed: no route",
        ]
    );
    assert_eq!(ran.entries(), ["first"]);
    for label in ["gives up", "hangs", "panics", "fails"] {
        assert_eq!(events.named("scope.cleanup_failed", label).len(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn failed_cleanup_fails_a_scope_whose_work_succeeded() {
    let scope = scope::run(|scope| async move {
        scope.defer("flush", |_| async { Err("disk full".into()) });
        Ok::<_, Fault>(())
    });
    let error = scope.await.unwrap_err();
    assert_eq!((error.work, error.cleanup[0].label), (None, "flush"));
}

/// The budget of a finalizer with a floor of 50 ms, after shielded work of `work_ms`.
async fn budget_after(work_ms: u64) -> Vec<u128> {
    let log = Log::new();
    let budgets = log.clone();
    let scope = scope::run(move |scope| async move {
        scope.defer(Finalizer::new("budget").floor(ms(50)), move |_| {
            log.after_a_wait(Deadline::current().unwrap().remaining().as_millis())
        });
        Ok::<_, Fault>(shield(ms(work_ms + 1), sleep(ms(work_ms))).await?)
    });
    scope.await.unwrap();
    budgets.entries()
}

#[tokio::test(start_paused = true)]
async fn the_budget_is_what_remains_but_no_less_than_the_floor() {
    assert_eq!(with_deadline(ms(500), budget_after(100)).await, [400]);
    assert_eq!(with_deadline(ms(500), budget_after(480)).await, [50]);
    assert_eq!(budget_after(100).await, [30_000]);
    // Even past the ceiling on shields.
    assert_eq!(timeout(ms(500), budget_after(90_000)).await, Ok(vec![50]));
}

#[cfg(feature = "axum")]
#[tokio::test(start_paused = true)]
async fn a_server_answers_on_time_and_its_handlers_finalizer_still_runs() {
    use tower::ServiceExt;
    use tower_deadline::{DeadlineLayer, Tracker};

    for (patience, status, cause) in
        [(200, Some(504), Cause::DEADLINE), (5, None, Cause::CALLER_GONE)]
    {
        let (tracker, log, start) = (Tracker::new(), Log::new(), Instant::now());
        let exits = log.clone();
        let handler = move || {
            scope::run(async |scope| {
                scope.defer("unlock", async move |exit| {
                    sleep(ms(500)).await;
                    log.after_a_wait(exit).await
                });
                scope.spawn(pending::<Result<(), Cancelled>>());
                Ok(())
            })
        };
        let layer = DeadlineLayer.max_timeout(ms(100)).tracker(tracker.clone());
        let call = axum::Router::new()
            .fallback(handler)
            .layer(layer)
            .oneshot(http::Request::new(String::new()));
        let heard = tokio::time::timeout(ms(patience), call).await.ok();
        assert_eq!(heard.map(|response| response.unwrap().status().as_u16()), status);
        assert_eq!(start.elapsed(), ms(patience.min(100)));
        tracker.drain(ms(1000)).await.unwrap();
        assert_eq!(exits.entries(), [Exit::Cancelled(cause)]);
    }
}

#[cfg(feature = "testing")]
#[test]
fn each_runs_once_and_last_first_wherever_the_scope_is_stopped() {
    use tower_deadline::testing::{Ending, cancel_at_every_await};

    let sweep = cancel_at_every_await(|| {
        let log = Log::new();
        let ran = log.clone();
        let scope = scope::run(|scope| async move {
            for (name, log) in [("first", log.clone()), ("second", log)] {
                scope.defer(name, move |_| log.after_a_wait(name));
            }
            scope.spawn(async { Ok(timeout(ms(10), sleep(ms(5))).await?) });
            sleep(ms(1)).await;
            Ok::<_, Fault>(())
        });
        (scope, async move { assert_eq!(ran.entries(), ["second", "first"]) })
    });
    assert!(sweep.also(Ending::Drop).run().unwrap() >= 4);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_caller_starts_nothing() {
    let scope = scope::run::<_, _, (), Cancelled>(|_| async { unreachable!() });
    let error = with_deadline(ms(0), scope).await.unwrap_err();
    assert!(error.work.is_some_and(|error| error.never_started()));
}

#[tokio::test(start_paused = true)]
async fn a_handle_that_outlives_its_scope_starts_no_work_but_still_cleans_up() {
    let (log, start) = (Log::new(), Instant::now());
    let ended = scope::run(|scope| async { Ok::<_, Fault>(scope) }).await.unwrap();

    let child = ended.spawn(async { Ok(()) }).await;
    assert_eq!(child.unwrap_err().cause(), Cause::SCOPE_ENDED);
    let taken = ended.acquire(ms(1), async { Ok(()) }, "never", |(), _| pending()).await;
    assert_eq!(taken, Err(child.unwrap_err().into()));

    let late = log.clone();
    ended.defer("late", move |_| late.after_a_wait(start.elapsed()));
    sleep(ms(2)).await;
    assert_eq!(log.entries(), [ms(0)]);
}

#[test]
fn cleanup_that_the_end_of_the_runtime_prevents_is_reported() {
    let events = Events::record();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
    runtime.spawn(CancelScope::root().run(scope::run(|scope| async move {
        scope.defer("too late", |_| pending());
        pending::<Result<(), Fault>>().await
    })));
    runtime.block_on(tokio::task::yield_now());
    drop(runtime);
    assert_eq!(events.named("scope.cleanup_failed", "too late").len(), 1);
}
