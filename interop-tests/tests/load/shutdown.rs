//! A runtime that is shut down in the middle of its calls.

use std::{future::pending, sync::mpsc};

use futures_util::{FutureExt, future::join_all, poll};
use tokio::{
    runtime::{Builder, Runtime},
    task::coop::unconstrained,
};
use tower::Layer;
use tower_deadline::{Cause, PropagateDeadlineLayer, Tracker, detach, shield, spawn, timeout};
use tower_deadline_interop::{PATIENCE, ms};

use crate::{
    harness::{FOREVER, HEAP, HEAP_SLACK, alone, background_gauge, eventually, size, workers},
    in_process::{Tally, call, layered, reply},
};

fn both_flavors() -> [Runtime; 2] {
    [workers(2), Builder::new_current_thread().enable_all().build().unwrap()]
}

/// Starts every kind of work that the library can own, each holding a guard.
async fn handle(kind: usize, tally: Tally) -> http::Response<axum::body::Body> {
    let guard = tally.on_drop();
    let work = pending().map(|()| drop(guard));
    tally.add("started");
    match kind % 5 {
        0 => work.await,
        1 => drop(spawn(work).await),
        2 => drop(detach(FOREVER, work).await),
        3 => drop(shield(FOREVER, work).await),
        _ => return reply(work.into_stream()),
    }
    pending().await
}

#[test]
fn a_runtime_shut_down_mid_call_drops_all_its_work_and_leaves_nothing() {
    let _alone = alone();
    let heap = HEAP.allocated();
    for runtime in both_flavors() {
        let (calls, tally) = (size(5000, 100_000), Tally::default());
        for kind in 0..calls {
            let tally = tally.clone();
            let client = PropagateDeadlineLayer.layer(layered(move || handle(kind, tally)));
            // Half of the callers leave early, so that their shields have been handed off.
            let patience = if kind % 2 == 0 { ms(1) } else { FOREVER };
            runtime
                .spawn(async move { tokio::time::timeout(patience, call(client, FOREVER)).await });
        }
        runtime.block_on(eventually(|| match tally.count("started") {
            started if started == calls => Ok(()),
            started => Err(format!("{started} calls started")),
        }));

        drop(runtime);
        let drops: usize = tally.all().iter().map(|(_, count)| count).sum::<usize>() - calls;
        assert_eq!(drops, calls);
        assert!(Tracker::global().remaining().is_empty(), "{:?}", Tracker::global());
        assert_eq!(background_gauge(), 0);
    }
    let left = HEAP.allocated().saturating_sub(heap);
    assert!(left < HEAP_SLACK, "{left} bytes are left on the heap");
}

#[test]
fn a_wait_that_outlives_its_runtime_still_expires_on_the_next() {
    let _alone = alone();
    for first in both_flavors() {
        let wait = |_| async { timeout(ms(200), pending::<()>()).await };
        let mut waits = unconstrained(join_all((0..size(1000, 100_000)).map(wait))).boxed();
        assert!(first.block_on(async { poll!(&mut waits) }).is_pending());
        drop(first);
        let ended = workers(2).block_on(async { tokio::time::timeout(PATIENCE, waits).await });
        assert!(ended.unwrap().iter().all(|it| it.unwrap_err().cause() == Cause::DEADLINE));
    }
}

#[test]
fn waits_dropped_outside_the_runtime_do_not_disturb_its_timers() {
    let _alone = alone();
    let (sender, receiver) = mpsc::channel();
    let dropper = std::thread::spawn(move || receiver.into_iter().for_each(drop));
    let runtime = Builder::new_current_thread().enable_all().build().unwrap();
    runtime.block_on(async {
        for _ in 0..size(100, 2000) {
            let mut waits: Vec<_> =
                (0..100).map(|_| Box::pin(timeout(ms(1), pending::<()>()))).collect();
            waits.retain_mut(|wait| wait.now_or_never().is_none());
            tokio::time::sleep(ms(2)).await;
            for wait in waits {
                sender.send(wait).unwrap();
                assert!(timeout(FOREVER, pending::<()>()).now_or_never().is_none());
            }
        }
        let last = tokio::time::timeout(PATIENCE, timeout(ms(1), pending::<()>()));
        assert_eq!(last.await.unwrap().unwrap_err().cause(), Cause::DEADLINE);
    });
    drop(sender);
    dropper.join().unwrap();
}
