//! Ten times the work costs ten times as much, and work that has ended costs nothing.

use std::{future::pending, iter, thread, time::Instant};

use futures_util::{StreamExt, stream};
use tokio::task::{JoinSet, yield_now};
use tonic::Code;
use tower::Layer;
use tower_deadline::{
    CancelScope, Cancelled, Cause, PropagateDeadlineLayer, scope, shield, spawn, timeout,
};
use tower_deadline_interop::ms;

use crate::{
    harness::{Baseline, FOREVER, HEAP, HEAP_SLACK, on_a_paused_clock, size},
    in_flight::{Ending, start_and_end},
    in_process::{call, layered, reply},
};

/// Linear is 10 and quadratic is 100. A buffer that doubles can take the bytes to 16.
const MOST_BYTES_RATIO: f64 = 20.0;
const MOST_TIME_RATIO: f64 = 40.0;
/// A busy machine only adds time, so one quiet attempt is proof.
const ATTEMPTS: usize = 8;

fn assert_linear(what: &str, work: impl AsyncFn(usize)) {
    let large = size(10_000, 100_000);
    let cost = async |count| {
        let (bytes, start) = (HEAP.total_allocated(), Instant::now());
        work(count).await;
        ((HEAP.total_allocated() - bytes) as f64, start.elapsed())
    };
    on_a_paused_clock(async {
        work(large / 10).await;
        for _ in 0..ATTEMPTS {
            let ((few_bytes, short), (bytes, long)) = (cost(large / 10).await, cost(large).await);
            println!(
                "{large} {what}: {long:.1?}, {bytes} bytes; a tenth: {short:.1?}, {few_bytes}"
            );
            assert!(bytes / few_bytes < MOST_BYTES_RATIO);
            if long.div_duration_f64(short) < MOST_TIME_RATIO {
                return;
            }
        }
        panic!("the time for {what} is not linear");
    });
}

#[test]
fn calls_in_flight_cost_linearly() {
    assert_linear("calls", async |calls| _ = start_and_end(calls, Ending::Expired).await);
}

#[test]
fn the_children_of_one_scope_cost_linearly() {
    assert_linear("children", async |count| {
        let parent = CancelScope::root();
        let mut children = JoinSet::new();
        // Half of them leave one by one, and the rest are cancelled together.
        for limit in [ms(10), FOREVER].into_iter().cycle().take(count) {
            children.spawn(parent.child_until(limit).run(pending::<()>()));
        }
        for cause in [Cause::DEADLINE, Cause::SUPERSEDED] {
            for _ in 0..count / 2 {
                let ended = children.join_next().await.unwrap().unwrap();
                assert_eq!(ended.unwrap_err().cause(), cause);
            }
            parent.cancel(Cause::SUPERSEDED);
        }
    });
}

#[test]
fn the_messages_of_one_stream_cost_linearly_and_do_not_pile_up() {
    assert_linear("messages", async |messages| {
        let heap = HEAP.allocated();
        let produce = move |()| async move {
            timeout(FOREVER, yield_now()).await.unwrap();
            assert!(HEAP.allocated() < heap + HEAP_SLACK);
        };
        let server = layered(async move || reply(stream::repeat(()).take(messages).then(produce)));
        let ending = call(PropagateDeadlineLayer.layer(server), FOREVER).await;
        assert_eq!(ending, (Code::Ok, messages));
    });
}

fn use_a_chain(length: usize) {
    let chain = |root: &CancelScope| -> Vec<_> {
        iter::successors(Some(root.child()), |scope| Some(scope.child())).take(length).collect()
    };
    let root = CancelScope::root();
    let cancelled = chain(&root);
    assert!(cancelled.iter().all(|scope| scope.cause().is_none()));
    root.cancel(Cause::SUPERSEDED);
    assert!(cancelled.iter().rev().all(|scope| scope.cause() == Some(Cause::SUPERSEDED)));

    let expired = chain(&CancelScope::root().child_until(ms(0)));
    assert!(expired.iter().rev().all(|scope| scope.cause() == Some(Cause::DEADLINE)));

    // The last handle frees the whole chain.
    let leaf = chain(&CancelScope::root()).pop();
    drop(leaf);
}

#[test]
fn a_chain_of_scopes_costs_linearly_and_needs_no_stack() {
    assert_linear("scopes in a chain", async |length| {
        let small_stack = thread::Builder::new().stack_size(64 * 1024);
        small_stack.spawn(move || use_a_chain(length)).unwrap().join().unwrap();
    });
}

#[test]
fn a_long_lived_scope_keeps_nothing_of_what_has_ended_inside_it() {
    on_a_paused_clock(async {
        let scope = CancelScope::root().child_until(FOREVER);
        let _resident = scope.child();
        let baseline = Baseline::now();
        let churn = async {
            for _ in 0..size(10_000, 100_000) {
                drop((scope.child(), scope.token()));
                timeout(ms(1000), yield_now()).await.unwrap();
                timeout(ms(0), pending::<()>()).await.unwrap_err();
                shield(FOREVER, yield_now()).await.unwrap();
                spawn(yield_now()).await.unwrap().unwrap();
            }
            baseline.everything_returns().await;
        };
        scope.run(churn).await.unwrap();
    });
}

#[test]
fn a_scope_with_finalizers_keeps_nothing_of_its_ended_children() {
    let churn = scope::run(async |scope| {
        let baseline = Baseline::now();
        for _ in 0..size(10_000, 100_000) {
            let child = || scope.spawn(async { Ok::<_, Cancelled>(vec![0_u8; 64]) });
            drop(child());
            child().await?;
            scope::run(async |_| Ok::<_, Cancelled>(())).await.unwrap();
        }
        baseline.everything_returns().await;
        Ok(())
    });
    on_a_paused_clock(async { timeout(FOREVER, churn).await.unwrap().unwrap() });
}
