//! `spawn` stays in its scope, and `detach` leaves it.

use std::future::pending;

use futures_util::future::join_all;
use tokio::time::sleep;
use tower_deadline::{Cause, Tracker, cancelled, detach, shield, spawn, timeout, with_deadline};

use crate::support::*;

#[tokio::test(start_paused = true)]
async fn spawn_inherits_deadline() {
    let log = Log::default();
    let result = timeout(ms(100), async {
        log.push(format!("{:?}", spawn(async { get_remaining_budget() }).await.unwrap()));
        spawn(log.pend_forever::<()>()).await
    });
    assert!(result.await.is_err());
    run_ready_tasks().await;
    assert_eq!(log.entries(), ["Ok(Some(100ms))", "dropped: deadline"]);
}

#[tokio::test(start_paused = true)]
async fn scope_end_cancels_spawned_tasks() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let spawn_two = async {
        let tasks =
            (spawn(pending::<()>()), spawn(shield(secs(9), log.push_after(ms(50), "done"))));
        run_ready_tasks().await;
        tasks
    };
    let ((pending_task, _), elapsed) =
        measure_time(async { tracker.scope().run(spawn_two).await.unwrap() }).await;
    assert_eq!(elapsed, ms(1));
    assert_eq!(pending_task.await.unwrap().unwrap_err().cause(), Cause::SCOPE_ENDED);
    assert_eq!(tracker.drain(secs(1)).await, Ok(()));
    assert_eq!(log.entries(), ["done"]);
}

#[tokio::test(start_paused = true)]
async fn detach_has_own_budget() {
    let mut audits = None;
    let handler = timeout(ms(10), async {
        let in_time = detach(secs(5), async {
            sleep(secs(1)).await;
            get_remaining_budget()
        });
        audits = Some((in_time, detach(secs(5), pending::<()>())));
        pending::<()>().await;
    });
    assert!(handler.await.is_err());
    let (in_time, too_slow) = audits.unwrap();
    assert_eq!(in_time.await.unwrap(), Ok(Some(secs(4))));
    assert_eq!(too_slow.await.unwrap().unwrap_err().cause(), Cause::DEADLINE);
}

#[tokio::test(start_paused = true)]
async fn abort_records_requested() {
    let (log, tracker) = (Log::default(), Tracker::new());
    let task = tracker.scope().enter(|| spawn(log.pend_forever::<()>()));
    run_ready_tasks().await;
    task.abort();
    assert_eq!(tracker.drain(secs(1)).await, Ok(()));
    assert_eq!(log.entries(), ["dropped: requested"]);
}

#[tokio::test(start_paused = true)]
async fn tasks_are_cancelled_in_spawn_order() {
    let log = Log::default();
    let wait = |number: u8| {
        let log = log.clone();
        spawn(async move {
            cancelled().await;
            log.push(number);
        })
    };
    let waits = with_deadline(ms(100), async { join_all([0, 1, 2, 3].map(wait)).await });
    assert_eq!(waits.await.len(), 4);
    assert_eq!(log.entries(), ["0", "1", "2", "3"]);
}
