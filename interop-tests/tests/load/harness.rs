//! Sizes, runtimes, and the process-wide measures that say whether anything is left.

use std::{
    alloc::System,
    env,
    future::pending,
    sync::{LazyLock, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use cap::Cap;
use opentelemetry_sdk::metrics::{
    InMemoryMetricExporter, SdkMeterProvider,
    data::{AggregatedMetrics, MetricData},
};
use tokio::{
    runtime::{Builder, Handle, Runtime},
    time::{Instant, sleep},
};
use tower_deadline::{Cancelled, Tracker, scope};
use tower_deadline_interop::{PATIENCE, ms};

use crate::in_process::{call, layered};

#[global_allocator]
pub static HEAP: Cap<System> = Cap::new(System, usize::MAX);

/// What free lists and lazy statics may keep. At the quick size it is 7 bytes for each call.
pub const HEAP_SLACK: usize = 64 * 1024;

/// Longer than any test runs.
pub const FOREVER: Duration = Duration::from_secs(3600);

pub fn size(quick: usize, full: usize) -> usize {
    match env::var("TOWER_DEADLINE_LOAD").as_deref() {
        Err(_) | Ok("quick") => quick,
        Ok("full") => full,
        Ok(other) => panic!("TOWER_DEADLINE_LOAD is {other:?}; expected quick or full"),
    }
}

/// The heap, the tracker and the gauge belong to the process, so tests take turns.
pub fn alone() -> MutexGuard<'static, ()> {
    static RUNNING: Mutex<()> = Mutex::new(());
    LazyLock::force(&METRICS);
    RUNNING.lock().unwrap_or_else(PoisonError::into_inner)
}

pub fn workers(count: usize) -> Runtime {
    Builder::new_multi_thread().worker_threads(count).enable_all().build().unwrap()
}

pub fn on_two_workers(test: impl Future<Output = ()>) {
    let _alone = alone();
    workers(2).block_on(async { tokio::time::timeout(30 * PATIENCE, test).await.unwrap() });
}

/// For tests in which every call must be in flight before any expires, however slow the machine.
pub fn on_a_paused_clock(test: impl Future<Output = ()>) {
    let _alone = alone();
    Builder::new_current_thread().enable_all().start_paused(true).build().unwrap().block_on(test);
}

/// Waits for `check` to pass, and fails with its last complaint if it never does.
pub async fn eventually(mut check: impl FnMut() -> Result<(), String>) {
    let start = Instant::now();
    while let Err(complaint) = check() {
        assert!(start.elapsed() < PATIENCE, "{complaint}");
        sleep(ms(5)).await;
    }
}

static METRICS: LazyLock<(SdkMeterProvider, InMemoryMetricExporter)> = LazyLock::new(|| {
    let exporter = InMemoryMetricExporter::default();
    let provider = SdkMeterProvider::builder().with_periodic_exporter(exporter.clone()).build();
    opentelemetry::global::set_meter_provider(provider.clone());
    // The SDK allocates an instrument's tables at its first use, and keeps them.
    workers(1).block_on(async {
        call(layered(pending), ms(1)).await;
        let finalized = scope::run(async |scope| {
            scope.defer("warm-up", async |_| Ok(()));
            Ok::<_, Cancelled>(())
        });
        finalized.await.unwrap();
    });
    (provider, exporter)
});

/// The sum over all series of a counter or a gauge.
pub fn metric(name: &str) -> i64 {
    let (provider, exporter) = &*METRICS;
    provider.force_flush().unwrap();
    let export = exporter.get_finished_metrics().unwrap().pop();
    exporter.reset();
    let metrics = export.iter().flat_map(|it| it.scope_metrics()).flat_map(|it| it.metrics());
    let sum = |data: &AggregatedMetrics| match data {
        AggregatedMetrics::I64(MetricData::Sum(sum)) => {
            sum.data_points().map(|it| it.value()).sum()
        }
        AggregatedMetrics::U64(MetricData::Sum(sum)) => {
            sum.data_points().map(|it| it.value() as i64).sum::<i64>()
        }
        other => panic!("{name} is {other:?}"),
    };
    metrics.filter(|it| it.name() == name).map(|it| sum(it.data())).sum()
}

pub fn background_gauge() -> i64 {
    metric("deadline.background.active")
}

/// How things stood before the load.
pub struct Baseline {
    tasks: usize,
    heap: usize,
}

impl Baseline {
    pub fn now() -> Self {
        Self { tasks: alive_tasks(), heap: HEAP.allocated() }
    }

    pub fn heap_growth(&self) -> usize {
        HEAP.allocated().saturating_sub(self.heap)
    }

    /// Waits until no task, call or background work is left.
    pub async fn work_returns(&self) {
        eventually(|| match (alive_tasks(), Tracker::global().remaining()) {
            (tasks, remaining) if tasks <= self.tasks && remaining.is_empty() => Ok(()),
            (tasks, remaining) => Err(format!("{tasks} tasks, from {}; {remaining}", self.tasks)),
        })
        .await;
        assert_eq!(background_gauge(), 0);
    }

    /// And until the heap is back too, which also accounts for every timer and waker.
    pub async fn everything_returns(&self) {
        self.work_returns().await;
        eventually(|| match self.heap_growth() {
            ..HEAP_SLACK => Ok(()),
            left => Err(format!("{left} bytes are left on the heap")),
        })
        .await;
    }
}

fn alive_tasks() -> usize {
    Handle::current().metrics().num_alive_tasks()
}
