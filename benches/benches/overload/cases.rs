//! The kinds of work, and the handler that does them.

use std::{ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use tokio::{
    sync::Semaphore,
    task::yield_now,
    time::{Instant, sleep, sleep_until},
};

pub const fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// When a case that changes has half of its capacity.
pub const HALVED: Range<Duration> = ms(1000)..ms(4500);
/// With no bottleneck, a load of 1 is this many calls at once, so that a load of 6 is 2,000.
const SLOTS_WITHOUT_BOTTLENECK: usize = 334;

/// A call computes, and then waits.
#[derive(Clone, Copy)]
pub struct Case {
    pub name: &'static str,
    pub compute: Duration,
    /// The handler yields between slices of its computation.
    slices: u32,
    pub wait: Wait,
    /// How many calls can do their wait at once. The server's layers cannot see this.
    pool: Option<usize>,
    pub change: Option<Change>,
    /// The least and the greatest, in milliseconds. Budgets are uniform between them.
    pub budgets: (u64, u64),
}

/// In milliseconds.
#[derive(Clone, Copy)]
pub enum Wait {
    Fixed(u64),
    Mixed { fast: u64, slow: u64, slow_share: f64 },
    Exponential(u64),
}

/// How capacity is halved.
#[derive(Clone, Copy, PartialEq)]
pub enum Change {
    SmallerPool,
    SlowerWork,
}

const MIXED: Wait = Wait::Mixed { fast: 2, slow: 200, slow_share: 0.1 };

pub const MAIN: [Case; 6] = [
    Case::new("computes at a stretch", 100).computes(2000, 1),
    Case::new("computes in slices", 100).computes(2000, 4),
    Case::new("hidden pool", 200).waits(Wait::Fixed(40)).pool(10),
    Case::new("no bottleneck", 2000).waits(Wait::Fixed(1000)),
    Case::new("2 ms and 200 ms", 500).waits(MIXED).pool(6),
    Case::new("capacity halves", 200).waits(Wait::Fixed(40)).pool(12).changes(Change::SmallerPool),
];

pub const OTHER: [Case; 11] = [
    Case::new("computes 10 ms of 1 s", 1000).computes(10_000, 1),
    Case::new("computes in 20 slices", 250).computes(5000, 20),
    Case::new("computes, then waits", 200).computes(2000, 1).waits(Wait::Fixed(30)),
    Case { budgets: (40, 400), ..Case::new("computes, mixed budgets", 0).computes(3000, 1) },
    Case::new("pool, exponential", 300).waits(Wait::Exponential(30)).pool(12),
    Case::new("pool of 2", 100).waits(Wait::Fixed(10)).pool(2),
    Case::new("pool, tight budget", 150).waits(Wait::Fixed(100)).pool(50),
    Case::new("pool, 5 s budget", 5000).waits(Wait::Fixed(20)).pool(8),
    Case::new("pool, half are cached", 250)
        .waits(Wait::Mixed { fast: 0, slow: 40, slow_share: 0.5 })
        .pool(10),
    Case::new("pool slows down", 300).waits(Wait::Fixed(25)).pool(10).changes(Change::SlowerWork),
    Case::new("no bottleneck, mixed", 1000).waits(Wait::Mixed {
        fast: 2,
        slow: 800,
        slow_share: 0.6,
    }),
];

impl Case {
    const fn new(name: &'static str, budget: u64) -> Self {
        let (wait, budgets) = (Wait::Fixed(0), (budget, budget));
        Self { name, compute: Duration::ZERO, slices: 0, wait, pool: None, change: None, budgets }
    }

    const fn computes(self, micros: u64, slices: u32) -> Self {
        Self { compute: Duration::from_micros(micros), slices, ..self }
    }

    const fn waits(self, wait: Wait) -> Self {
        Self { wait, ..self }
    }

    const fn pool(self, size: usize) -> Self {
        Self { pool: Some(size), ..self }
    }

    const fn changes(self, change: Change) -> Self {
        Self { change: Some(change), ..self }
    }

    pub fn is_cpu_bound(&self) -> bool {
        !self.compute.is_zero()
    }

    pub fn has_bottleneck(&self) -> bool {
        self.is_cpu_bound() || self.pool.is_some()
    }

    /// How many calls the bottleneck serves at once.
    pub fn slots(&self, workers: usize) -> usize {
        if self.is_cpu_bound() { workers } else { self.pool.unwrap_or(SLOTS_WITHOUT_BOTTLENECK) }
    }

    /// For how long a call with this wait needs the bottleneck.
    pub fn work(&self, wait: Duration) -> Duration {
        if self.is_cpu_bound() { self.compute } else { wait }
    }

    pub fn mean_budget(&self) -> Duration {
        ms(self.budgets.0 + self.budgets.1) / 2
    }

    /// The median latency to stay within: twice the unloaded time, or a fifth of the budget.
    pub fn latency_bound(&self) -> Duration {
        let slowdown = if self.change == Some(Change::SlowerWork) { 2 } else { 1 };
        (2 * slowdown * (self.compute + self.wait.quantile(0.5))).max(self.mean_budget() / 5)
    }
}

impl Wait {
    pub fn sample(self, rng: &mut Rng) -> Duration {
        self.quantile(rng.f64())
    }

    fn quantile(self, share: f64) -> Duration {
        match self {
            Self::Fixed(time) => ms(time),
            Self::Mixed { fast, slow, slow_share } => {
                ms(if share < 1.0 - slow_share { fast } else { slow })
            }
            Self::Exponential(mean) => ms(mean).mul_f64((1.0 - share).ln().abs()),
        }
    }

    pub fn mean(self) -> Duration {
        match self {
            Self::Fixed(mean) | Self::Exponential(mean) => ms(mean),
            Self::Mixed { fast, slow, slow_share } => {
                ms(fast).mul_f64(1.0 - slow_share) + ms(slow).mul_f64(slow_share)
            }
        }
    }
}

#[derive(Clone)]
pub struct Handler {
    case: Case,
    pool: Option<Arc<Semaphore>>,
    /// Keeps the thread busy for the given time.
    compute: fn(Duration),
}

impl Handler {
    /// The times of [`HALVED`] count from this call.
    pub fn start(case: Case, compute: fn(Duration)) -> Self {
        let pool = case.pool.map(|size| Arc::new(Semaphore::new(size)));
        if let (Some(pool), Some(Change::SmallerPool)) = (pool.clone(), case.change) {
            let (start, half) = (Instant::now(), pool.available_permits() as u32 / 2);
            tokio::spawn(async move {
                sleep_until(start + HALVED.start).await;
                let _lost = pool.acquire_many(half).await;
                sleep_until(start + HALVED.end).await;
            });
        }
        Self { case, pool, compute }
    }

    pub async fn run(&self, wait: Duration) {
        for slice in 0..self.case.slices {
            if slice > 0 {
                yield_now().await;
            }
            (self.compute)(self.case.compute / self.case.slices);
        }
        if !wait.is_zero() {
            let _connection = match &self.pool {
                Some(pool) => pool.acquire().await.ok(),
                None => None,
            };
            sleep(wait).await;
        }
    }
}
