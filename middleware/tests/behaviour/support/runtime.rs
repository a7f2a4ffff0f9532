//! Durations, runtimes and polling.

use std::{
    pin::Pin,
    task::{Context, Poll, Waker},
    time::Duration,
};

use tokio::{
    runtime::{Builder, Runtime},
    time::{Instant, sleep},
};
use tower_deadline::{CancelScope, Cause, Deadline};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

pub const fn secs(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

pub fn get_remaining_budget() -> Option<Duration> {
    Deadline::current().map(Deadline::remaining)
}

/// Returns the output of `future` and the elapsed time.
pub async fn measure_time<F: Future>(future: F) -> (F::Output, Duration) {
    let start = Instant::now();
    (future.await, start.elapsed())
}

pub fn poll_once<F: Future>(future: Pin<&mut F>) -> Poll<F::Output> {
    future.poll(&mut Context::from_waker(Waker::noop()))
}

/// Sleeps for 1 ms, so that every ready task runs.
pub async fn run_ready_tasks() {
    sleep(ms(1)).await;
}

/// Returns a proptest configuration that generates the same `cases` on every run.
pub fn make_seeded_config(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(7),
        failure_persistence: None,
        ..Default::default()
    }
}

pub fn block_on_paused<F: Future>(future: F) -> F::Output {
    let mut runtime = tokio::runtime::Builder::new_current_thread();
    runtime.enable_all().start_paused(true).build().unwrap().block_on(future)
}

pub fn build_two_worker_runtime() -> Runtime {
    Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap()
}

/// The functions that read the current scope's cancellation. Each returns whether there is one.
pub const GETTERS: [(&str, Getter); 3] = [
    ("Cause::current", || Cause::current().is_some()),
    ("CancelScope::cause", || CancelScope::new().cause().is_some()),
    ("CancelScope::peek", || CancelScope::new().peek().is_some()),
];

pub type Getter = fn() -> bool;
