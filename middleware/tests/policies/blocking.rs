//! Blocking work returns its caller on time, and is accounted for until it ends.
//!
//! Each test has a label of its own, as the ledger is process-wide.

use std::thread;

use futures_util::{FutureExt, future::join_all};
use tokio::time::{Instant, advance};
use tower_deadline::{
    Cause, Deadline,
    blocking::{self, Error},
    check, timeout, with_deadline,
};

use crate::support::{Events, Log, hang, ledger, ms, until};

/// Leaves a hung closure in the ledger, until the value returned is dropped.
fn abandon(label: &'static str) -> impl Sized {
    let (release, work) = hang();
    assert!(blocking::run(label, work).now_or_never().is_none());
    release
}

#[tokio::test]
async fn it_runs_on_another_thread_under_the_callers_deadline() {
    let deadline = Deadline::after(ms(60_000));
    let work = blocking::run("plain", || (thread::current().id(), Deadline::current()));
    let (thread, seen) = with_deadline(deadline, work).await.unwrap();
    assert_ne!(thread, thread::current().id());
    assert_eq!((seen, ledger("plain")), (Some(deadline), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_paused_clock_waits_for_quick_closures_and_for_their_queue() {
    let start = Instant::now();
    let callers = (0..6).map(|_| blocking::run("quick", || thread::sleep(ms(2))));
    let results = with_deadline(ms(100), join_all(callers)).await;
    assert!(results.iter().all(Result::is_ok), "{results:?}");
    assert_eq!((start.elapsed(), ledger("quick")), (ms(0), vec![]));
}

#[tokio::test(start_paused = true)]
async fn a_hung_closure_is_in_the_ledger_until_it_ends_late() {
    let (events, start, (release, work)) = (Events::record(), Instant::now(), hang());
    let (line, work) = (line!(), blocking::run("hung", work));
    let result = with_deadline(ms(100), work).await;

    assert!(matches!(result, Err(Error::Cancelled(it)) if !it.never_started()));
    assert_eq!(start.elapsed(), ms(100));
    advance(ms(250)).await;
    let [entry] = ledger("hung")[..] else { panic!("not exactly one entry") };
    assert_eq!(
        (entry.age, entry.call_site.file(), entry.call_site.line()),
        (ms(250), file!(), line)
    );
    assert_eq!(events.named("abandoned.started", "hung").len(), 1);

    drop(release);
    until(|| !events.named("abandoned.completed", "hung").is_empty()).await;
    assert_eq!(events.named("abandoned.completed", "hung")[0]["lateness_ms"], "250.0");
    assert_eq!(ledger("hung"), []);
}

#[tokio::test(start_paused = true)]
async fn twelve_callers_at_once_occupy_two_threads() {
    let (releases, closures): (Vec<_>, Vec<_>) = (0..12).map(|_| hang()).unzip();
    let callers =
        closures.into_iter().map(|it| with_deadline(ms(100), blocking::run("twelve", it)));
    let results = join_all(callers).await;

    let never_started = |it: &&_| matches!(it, Err(Error::Cancelled(it)) if it.never_started());
    assert_eq!((results.iter().filter(never_started).count(), ledger("twelve").len()), (10, 2));
    drop(releases);
    until(|| ledger("twelve").is_empty()).await;
}

#[tokio::test(start_paused = true)]
async fn a_wedged_label_refuses_at_once_and_recovers() {
    let (events, hung) = (Events::record(), [abandon("wedged"), abandon("wedged")]);
    advance(ms(4999)).await;
    assert!(blocking::run("wedged", || ()).now_or_never().is_none());
    advance(ms(1)).await;
    let refused = blocking::run("wedged", || unreachable!()).now_or_never();
    assert!(matches!(refused, Some(Err::<(), _>(Error::Wedged("wedged")))));
    assert_eq!(events.named("abandoned.wedged", "wedged").len(), 1);

    drop(hung);
    until(|| ledger("wedged").is_empty()).await;
    assert_eq!(blocking::run("wedged", || 1).await.unwrap(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_caller_with_no_deadline_is_not_left_waiting_on_a_wedged_label() {
    blocking::set_limit("stuck", 1);
    let (_release, work) = hang();
    let (_, waiter) = tokio::join!(biased; timeout(ms(10), blocking::run("stuck", work)), blocking::run("stuck", || ()));
    assert!(matches!(waiter, Err(Error::Wedged(_))));
}

#[tokio::test(start_paused = true)]
async fn a_limit_can_be_raised_and_lowered_while_threads_run() {
    blocking::set_limit("resized", 3);
    let hung = [abandon("resized"), abandon("resized"), abandon("resized")];
    assert_eq!(ledger("resized").len(), 3);
    blocking::set_limit("resized", 1);
    drop(hung);
    until(|| ledger("resized").is_empty()).await;

    let (releases, closures): (Vec<_>, Vec<_>) = (0..3).map(|_| hang()).unzip();
    join_all(closures.into_iter().map(|it| timeout(ms(1), blocking::run("resized", it)))).await;
    assert_eq!(ledger("resized").len(), 1);
    drop(releases);
}

#[tokio::test(start_paused = true)]
async fn a_cancelled_caller_is_refused_before_dispatch() {
    let result = with_deadline(ms(0), blocking::run("spent", || unreachable!())).await;
    assert!(matches!(result, Err::<(), _>(Error::Cancelled(it)) if it.never_started()));
}

#[tokio::test(start_paused = true)]
async fn a_closure_that_checks_stops_when_its_caller_is_dropped() {
    let log = Log::new();
    let seen = log.clone();
    let work = blocking::run("checks", move || {
        while check().is_ok() {
            thread::yield_now();
        }
        log.push(Cause::current());
    });
    assert!(work.now_or_never().is_none());
    until(|| ledger("checks").is_empty()).await;
    assert_eq!(seen.entries(), [Some(Cause::REQUESTED)]);
}

#[tokio::test]
async fn a_panic_reaches_the_caller_and_frees_the_thread() {
    for _ in 0..3 {
        let task = tokio::spawn(blocking::run::<_, ()>("panics", || panic!("in the closure")));
        assert_eq!(task.await.unwrap_err().into_panic().downcast_ref(), Some(&"in the closure"));
    }
    assert_eq!(ledger("panics"), []);
}

#[test]
fn a_hung_closure_does_not_keep_the_runtime_from_shutting_down() {
    let (runtime, (_release, work)) = (tokio::runtime::Runtime::new().unwrap(), hang());
    assert!(runtime.block_on(async { blocking::run("shutdown", work).now_or_never() }).is_none());
    drop(runtime);
    assert_eq!(ledger("shutdown").len(), 1);
}

#[tokio::test]
async fn work_that_was_abandoned_a_moment_ago_refuses_nobody() {
    for deadline in [None, Some(ms(60_000))] {
        let finishing = [abandon("finishing"), abandon("finishing")];
        let call = |_| async move {
            let work = blocking::run("finishing", || 1);
            match deadline {
                Some(budget) => with_deadline(budget, work).await,
                None => work.await,
            }
        };
        let (results, ()) = tokio::join!(biased; join_all((0..48).map(call)), async {
            tokio::time::sleep(ms(20)).await;
            drop(finishing);
        });
        assert!(results.iter().all(Result::is_ok), "{results:?}");
        until(|| ledger("finishing").is_empty()).await;
        // The last caller can be answered a moment before its thread is free.
        tokio::time::sleep(ms(200)).await;
    }
}

#[tokio::test]
async fn threads_are_reused() {
    let mut threads = std::collections::HashSet::new();
    for _ in 0..50 {
        threads.insert(blocking::run("reused", || thread::current().id()).await.unwrap());
    }
    assert!(threads.len() <= 2, "{threads:?}");
}
