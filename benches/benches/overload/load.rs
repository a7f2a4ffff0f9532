//! Makes calls on a seeded schedule, whatever becomes of earlier ones, and scores the answers.

use std::{fmt, ops::Range, sync::Arc, time::Duration};

use fastrand::Rng;
use futures_util::{StreamExt, future::BoxFuture, stream};
use tokio::time::{Instant, sleep_until};

use crate::cases::{Case, Change, HALVED, Wait, ms};

/// The time that a stack has to settle after the start of an overload, or a change.
const SETTLING: Duration = ms(2000);
const LIGHT_LOAD: f64 = 0.7;

#[derive(Clone, Copy)]
pub struct Call {
    pub budget: Duration,
    pub wait: Duration,
}

/// Makes a call, and says whether it succeeded. It gives up at the end of the budget.
pub type Client = Arc<dyn Fn(Call) -> BoxFuture<'static, bool> + Send + Sync>;

/// Calls, or bursts of them, arrive at random.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Steady,
    /// Each burst is half a budget's worth of work.
    Bursts,
    /// A multiple of capacity.
    Overload(f64),
}

impl Load {
    pub const ALL: [Self; 5] =
        [Self::Steady, Self::Bursts, Self::Overload(1.5), Self::Overload(3.0), Self::Overload(6.0)];
}

/// What a case's bottleneck can do.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub slots: usize,
    /// How long each call holds a slot beyond its work: tonic's own cost, or a timer's lateness.
    overhead: Duration,
}

impl Capacity {
    /// Times a second's worth of calls, in a closed loop that keeps every slot busy.
    pub async fn measure(case: &Case, workers: usize, client: Client) -> Self {
        let slots = case.slots(workers);
        if !case.has_bottleneck() {
            return Self { slots, overhead: Duration::ZERO };
        }
        let wait = if case.is_cpu_bound() { 0 } else { case.wait.mean().as_millis() as u64 };
        let call = Call { budget: ms(10_000), wait: ms(wait) };
        let (work, start) = (case.work(call.wait), Instant::now());
        let rounds = ms(900).div_duration_f64(work) as u32;
        let calls = stream::iter(0..rounds as usize * slots).map(|_| client(call));
        assert!(calls.buffer_unordered(4 * slots).all(async |is_ok| is_ok).await);
        Self { slots, overhead: (start.elapsed() / rounds).saturating_sub(work) }
    }

    /// Calls a second. For a case that changes, it is the halved capacity.
    pub fn rate(&self, case: &Case) -> f64 {
        let share = if case.change.is_some() { 0.5 } else { 1.0 };
        share * self.slots as f64 / (case.work(case.wait.mean()) + self.overhead).as_secs_f64()
    }
}

#[derive(Clone, Copy)]
pub struct Trial {
    pub case: Case,
    pub load: Load,
    pub capacity: Capacity,
    /// For how long an overload is scored.
    pub scored: Duration,
    pub seed: u64,
}

pub struct Score {
    /// The work of the calls that were answered in time, over the most that was possible.
    pub goodput: f64,
    pub median_latency: Duration,
    /// Calls that were refused or late, from the very start.
    pub failed: usize,
}

struct Outcome {
    sent: Duration,
    /// For how long the call needs a slot, in seconds.
    cost: f64,
    /// `None` unless it succeeded within its budget, by the caller's own clock.
    latency: Option<Duration>,
}

impl Trial {
    pub fn is_overload(&self) -> bool {
        matches!(self.load, Load::Overload(_)) && self.case.has_bottleneck()
    }

    pub async fn run(&self, client: Client) -> Score {
        let (case, periods) = (self.case, self.scored_periods());
        // The load goes on a little longer, so that no scored call meets an emptying server.
        let end = periods[periods.len() - 1].end + ms(100);
        let (mut rng, start) = (Rng::with_seed(self.seed), Instant::now());
        let (mut sent, mut calls) = (Duration::ZERO, Vec::new());
        while sent < end {
            if start + sent > Instant::now() {
                sleep_until(start + sent).await;
            }
            let (count, mean_gap) = self.arrivals();
            for _ in 0..count {
                let is_slower = case.change == Some(Change::SlowerWork) && HALVED.contains(&sent);
                let wait = case.wait.sample(&mut rng) * if is_slower { 2 } else { 1 };
                let budget = ms(rng.u64(case.budgets.0..=case.budgets.1));
                let work = case.work(wait);
                let cost = if work.is_zero() { work } else { work + self.capacity.overhead };
                let answer = client(Call { budget, wait });
                calls.push(tokio::spawn(async move {
                    let latency = answer.await.then(|| (start + sent).elapsed());
                    let latency = latency.filter(|&latency| latency <= budget);
                    Outcome { sent, cost: cost.as_secs_f64(), latency }
                }));
            }
            sent += Wait::Exponential(1000).sample(&mut rng).mul_f64(mean_gap);
        }

        let mut outcomes = Vec::new();
        for call in calls {
            outcomes.push(call.await.expect("no call panics"));
        }
        let scores: Vec<_> = periods.iter().map(|period| self.score(&outcomes, period)).collect();
        Score {
            goodput: scores.iter().map(|score| score.0).fold(f64::INFINITY, f64::min),
            median_latency: scores.iter().map(|score| score.1).max().unwrap_or_default(),
            failed: outcomes.iter().filter(|outcome| outcome.latency.is_none()).count(),
        }
    }

    /// How many calls arrive together, and the mean seconds between arrivals.
    fn arrivals(&self) -> (usize, f64) {
        let rate = self.capacity.rate(&self.case);
        let (count, load) = match self.load {
            Load::Steady => (1.0, LIGHT_LOAD),
            Load::Bursts => {
                ((rate * self.case.mean_budget().as_secs_f64() / 2.0).ceil(), LIGHT_LOAD)
            }
            Load::Overload(times) => (1.0, times),
        };
        (count as usize, count / (load * rate))
    }

    /// A trial scores as its worst period.
    fn scored_periods(&self) -> Vec<Range<Duration>> {
        let regained = HALVED.end + SETTLING;
        let period = |start, end| Range { start, end };
        match (self.is_overload(), self.case.change) {
            (true, None) => vec![period(SETTLING, SETTLING + self.scored)],
            (true, Some(_)) => {
                vec![HALVED.start + SETTLING..HALVED.end, regained..regained + self.scored]
            }
            (false, None) => vec![period(Duration::ZERO, ms(1000) + self.scored)],
            (false, Some(_)) => vec![period(Duration::ZERO, regained)],
        }
    }

    /// The goodput and the median latency in `period`.
    fn score(&self, outcomes: &[Outcome], period: &Range<Duration>) -> (f64, Duration) {
        let offered = outcomes.iter().filter(|outcome| period.contains(&outcome.sent));
        let mut possible: f64 = offered.map(|outcome| outcome.cost).sum();
        if self.is_overload() {
            let is_halved =
                self.case.change == Some(Change::SmallerPool) && HALVED.contains(&period.start);
            let slots = self.capacity.slots as f64 * if is_halved { 0.5 } else { 1.0 };
            possible = possible.min(slots * (period.end - period.start).as_secs_f64());
        }
        let (mut done, mut latencies) = (0.0, Vec::new());
        for &Outcome { sent, cost, latency } in outcomes {
            let Some(latency) = latency else { continue };
            // Capacity bounds the work that ends in a period, not the work that is sent in it.
            if period.contains(&if self.is_overload() { sent + latency } else { sent }) {
                done += cost;
                latencies.push(latency);
            }
        }
        latencies.sort();
        (done / possible, latencies.get(latencies.len() / 2).copied().unwrap_or_default())
    }

    /// How `score` falls short of what admission should achieve, if it does.
    pub fn shortfall(&self, score: &Score, best_peer: f64) -> Option<String> {
        let least_goodput = match self.load {
            Load::Overload(times) if self.is_overload() && times > 3.0 => 0.9,
            Load::Overload(_) if self.is_overload() => 0.95,
            Load::Bursts if self.case.has_bottleneck() => best_peer - 0.02,
            _ => return (score.failed > 0).then(|| format!("{self}: {} failed", score.failed)),
        };
        let bound = self.case.latency_bound();
        if score.goodput < least_goodput {
            return Some(format!("{self}: goodput {:.3} < {least_goodput:.3}", score.goodput));
        }
        (self.is_overload() && score.median_latency > bound)
            .then(|| format!("{self}: median {:.0?} > {bound:.0?}", score.median_latency))
    }
}

impl fmt::Display for Trial {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}, {}", self.case.name, self.load)
    }
}

impl fmt::Display for Load {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Steady => write!(f, "{LIGHT_LOAD}x"),
            Self::Bursts => f.write_str("bursts"),
            Self::Overload(times) => write!(f, "{times}x"),
        }
    }
}

impl fmt::Display for Score {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:.3}", self.goodput)?;
        if self.goodput > 0.0 {
            write!(f, " ({} ms)", self.median_latency.as_millis())?;
        }
        Ok(())
    }
}
