//! Very many calls in flight at once, and what is left when all have ended.

use std::time::Duration;

use futures_util::{FutureExt, StreamExt, stream};
use tokio::{task::JoinSet, time::sleep};
use tonic::Code;
use tower::Layer;
use tower_deadline::{PropagateDeadlineLayer, Tracker, shield, spawn};
use tower_deadline_interop::ms;

use crate::{
    harness::{Baseline, FOREVER, background_gauge, on_a_paused_clock, size},
    in_process::{Tally, call, layered, reply},
};

/// How long each handler takes.
const WORK: Duration = ms(10_000);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Ending {
    Expired,
    Cut,
    Finished,
}

/// Waits in one of four ways: plainly, on a task, in a shield, or in its response body.
async fn handle(kind: usize, tally: Tally) -> http::Response<axum::body::Body> {
    let guard = tally.on_drop();
    match kind % 4 {
        0 => sleep(WORK).await,
        1 => drop(spawn(sleep(WORK)).await),
        2 => shield(FOREVER, sleep(WORK)).await.unwrap(),
        _ => return reply(sleep(WORK).map(|()| drop(guard)).into_stream().boxed()),
    }
    reply(stream::iter([()]))
}

/// Sends `calls` through both layers, ends them all, and returns the heap that they took.
pub async fn start_and_end(calls: usize, ending: Ending) -> usize {
    let (baseline, tally, mut callers) = (Baseline::now(), Tally::default(), JoinSet::new());
    let budget = if ending == Ending::Expired { WORK / 2 } else { FOREVER };
    for kind in 0..calls {
        let tally = tally.clone();
        let server = layered(move || handle(kind, tally));
        callers.spawn(call(PropagateDeadlineLayer.layer(server), budget));
    }
    sleep(ms(1)).await;
    assert_eq!(Tracker::global().remaining().calls, calls);
    let heap = baseline.heap_growth();

    let (status, cause) = match ending {
        Ending::Expired => (Some(Code::DeadlineExceeded), "deadline"),
        Ending::Finished => (Some(Code::Ok), "uncancelled"),
        Ending::Cut => {
            callers.abort_all();
            (None, "caller_gone")
        }
    };
    while let Some(answer) = callers.join_next().await {
        assert_eq!(answer.ok().map(|(code, _)| code), status);
    }
    sleep(ms(1)).await;
    let shielded = if ending == Ending::Finished { 0 } else { calls / 4 };
    assert_eq!(background_gauge(), shielded as i64);

    baseline.work_returns().await;
    assert_eq!(tally.all(), [(cause, calls)]);
    heap
}

fn nothing_is_left_after(ending: Ending) {
    on_a_paused_clock(async {
        let calls = size(10_000, 100_000);
        grow_tokios_run_queue(2 * calls).await;
        let baseline = Baseline::now();
        let heap = start_and_end(calls, ending).await;
        baseline.everything_returns().await;
        let (each, left) = (heap / calls, baseline.heap_growth());
        println!("{calls} calls {ending:?}: {each} bytes each in flight, {left} bytes left");
    });
}

/// The queue never shrinks, and would count as left behind.
async fn grow_tokios_run_queue(tasks: usize) {
    (0..tasks).map(|_| async {}).collect::<JoinSet<()>>().join_all().await;
}

#[test]
fn calls_that_expire_leave_nothing() {
    nothing_is_left_after(Ending::Expired);
}

#[test]
fn calls_that_are_cut_leave_nothing() {
    nothing_is_left_after(Ending::Cut);
}

#[test]
fn calls_that_finish_leave_nothing() {
    nothing_is_left_after(Ending::Finished);
}
