//! Times contenders in interleaved rounds, so that a noisy machine treats them alike.

use std::{
    sync::atomic::{
        AtomicU32,
        Ordering::{AcqRel, Relaxed},
    },
    thread,
    time::{Duration, Instant},
};

use clap::Parser;
use futures_util::future::{BoxFuture, join_all};
use tokio::runtime::{Builder, Runtime};

/// Tasks that run an operation at once.
pub const TASKS: u32 = 64;
const ROUND: Duration = Duration::from_millis(20);

/// The command line of every benchmark.
#[derive(Debug, Parser)]
pub struct Options {
    /// Runs only the rows whose name contains this.
    #[arg(default_value = "")]
    pub filter: String,
    /// Rounds for each contender.
    #[arg(long, default_value_t = 41)]
    pub rounds: usize,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    pub bench: bool,
}

/// One way to do a row's work.
pub struct Contender {
    /// Its name in the table.
    pub name: &'static str,
    repeat: Box<dyn Fn(u32) -> BoxFuture<'static, ()>>,
}

impl Contender {
    /// `operation` is given a number that changes on each call, to vary its input by.
    pub fn new<F>(name: &'static str, operation: impl Fn(u32) -> F + Clone + Send + 'static) -> Self
    where
        F: Future + Send,
    {
        let repeat = move |times| -> BoxFuture<'static, ()> {
            let operation = operation.clone();
            Box::pin(async move {
                for turn in 0..times {
                    std::hint::black_box(operation(turn).await);
                }
            })
        };
        Self { name, repeat: Box::new(repeat) }
    }

    /// Has each of the tasks run the operation `times` times.
    pub fn time(&self, runtime: &Runtime, times: u32) -> Duration {
        let start = Instant::now();
        let tasks = (0..TASKS).map(|_| runtime.spawn((self.repeat)(times)));
        runtime.block_on(join_all(tasks)).into_iter().for_each(|it| it.expect("a task panicked"));
        start.elapsed()
    }
}

impl std::fmt::Debug for Contender {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(self.name)
    }
}

/// A runtime like a server's.
#[must_use]
pub fn runtime(workers: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(workers).enable_all().build().expect("a runtime")
}

/// Nanoseconds for a cache line to go to another core and back, which is what a shared lock pays.
#[must_use]
pub fn core_to_core_nanos() -> f64 {
    const TRIPS: u32 = 100_000;
    assert!(
        thread::available_parallelism().is_ok_and(|cores| cores.get() > 1),
        "this needs two cores"
    );
    let ball = AtomicU32::new(0);
    let play = |side: u32| {
        for turn in (side..2 * TRIPS).step_by(2) {
            while ball.compare_exchange(turn, turn + 1, AcqRel, Relaxed).is_err() {
                std::hint::spin_loop();
            }
        }
    };
    let start = Instant::now();
    thread::scope(|threads| {
        threads.spawn(|| play(1));
        play(0);
    });
    start.elapsed().as_nanos() as f64 / f64::from(TRIPS)
}

/// The value that `fraction` of `samples` lie below.
pub fn quantile(samples: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut samples: Vec<f64> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    samples[((samples.len() - 1) as f64 * fraction).round() as usize]
}

/// For each contender, the median nanoseconds of worker time that it adds to `baseline`'s operation.
#[must_use]
pub fn added_nanos(
    options: &Options,
    workers: usize,
    baseline: &Contender,
    contenders: &[Contender],
) -> Vec<f64> {
    let runtime = runtime(workers);
    let timer = |contender: &Contender| {
        contender.time(&runtime, 1);
        let times = (ROUND.div_duration_f64(contender.time(&runtime, 4)) * 4.0).ceil() as u32;
        let per_operation = workers as f64 / f64::from(times * TASKS);
        let runtime = &runtime;
        move |contender: &Contender| {
            contender.time(runtime, times).as_nanos() as f64 * per_operation
        }
    };
    let time_baseline = timer(baseline);
    let timers: Vec<_> = contenders.iter().map(timer).collect();
    let mut added = vec![Vec::new(); contenders.len()];
    for _ in 0..options.rounds {
        let base = time_baseline(baseline);
        for ((contender, time), added) in contenders.iter().zip(&timers).zip(&mut added) {
            added.push(time(contender) - base);
        }
    }
    added.into_iter().map(|samples| quantile(samples, 0.5)).collect()
}
