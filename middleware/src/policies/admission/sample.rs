//! Times a group of calls that start one after another.
//!
//! Calls are chosen when they start. Choosing them as they end would favour the quick ones, and
//! would mix in calls that started under an earlier limit.

use std::time::Duration;

use tokio::{runtime::Handle, time::Instant};

use super::call::{Member, Run};

pub(super) const MIN_SIZE: u32 = 12;
const MAX_SIZE: u32 = 128;
/// For how long calls join a sample, once it has [`MIN_SIZE`] of them.
const MIN_LENGTH: Duration = Duration::from_millis(5);
const MAX_LENGTH: Duration = Duration::from_millis(300);
/// The standard error to aim for, as a share of the mean.
const PRECISION: f64 = 0.07;
/// One call in this many is not waited for. It counts with the time that it has run so far.
const CALLS_PER_STRAGGLER: u32 = 32;
/// Nor are a few calls that outlast the rest by far, and by at least this many seconds.
const MIN_OVERDUE: f64 = 1.0;
/// Times are at least this many seconds, so that they can be divided by.
const MIN_TIME: f64 = 1e-6;

/// What a sample showed. Times are in seconds.
pub(super) struct Summary {
    pub(super) mean: f64,
    deviation: f64,
    /// The mean of the runs that finished, unless there were too few.
    finished_mean: Option<f64>,
    /// The standard error of the mean.
    pub(super) error: f64,
    /// The harmonic mean, in which short budgets weigh the most.
    pub(super) budget: f64,
    /// The mean number of slots in use as each call started.
    pub(super) concurrency: f64,
    /// The most slots that were in use from then on.
    pub(super) peak: f64,
    /// How many calls a second the runtime's workers could poll, if they did nothing else.
    pub(super) cpu_capacity: f64,
    /// The share of the ended runs that did not outlast their budget.
    pub(super) finished: f64,
    /// Whether the mean is too low, because runs were cut off after a long wait in the queue.
    pub(super) is_truncated: bool,
}

impl Summary {
    /// How many calls a precise sample of such work needs.
    pub(super) fn precise_size(&self) -> u32 {
        ((self.deviation / (PRECISION * self.mean)).powi(2) as u32).clamp(MIN_SIZE, MAX_SIZE)
    }

    /// Whether concurrency grew by more than chance explains.
    pub(super) fn has_grown(&self) -> bool {
        self.peak > self.concurrency + 3.0 * self.concurrency.sqrt()
    }

    /// Whether waiting for a worker is enough to explain the run time.
    pub(super) fn is_cpu_bound(&self) -> bool {
        self.peak / self.cpu_capacity > 0.75 * self.mean
    }

    /// Whether calls are expiring, are about to, or wait for a worker.
    pub(super) fn is_urgent(&self) -> bool {
        self.finished < 0.9 || self.mean > 0.8 * self.budget || self.is_cpu_bound()
    }

    /// Whether some calls hang while the rest take their usual time. Load would slow them all.
    pub(super) fn is_partial_outage(&self, unloaded: f64) -> bool {
        let usual = 0.5 * unloaded..(1.5 * unloaded).min(0.85 * self.mean);
        !self.is_cpu_bound() && self.finished_mean.is_some_and(|mean| usual.contains(&mean))
    }

    /// Calls finished a second, by Little's law, if the mean were off by `errors` standard errors.
    pub(super) fn goodput(&self, errors: f64) -> f64 {
        self.finished * self.concurrency / (self.mean + errors * self.error).max(MIN_TIME)
    }
}

#[derive(Default)]
pub(super) struct Sample {
    id: u64,
    size: u32,
    first_start: Option<Instant>,
    is_closed: bool,
    started: u32,
    timed: u32,
    ended: u32,
    finished: u32,
    truncated: u32,
    peak_in_use: usize,
    sum_of_in_use: f64,
    /// Of the calls that are still running, in seconds since `first_start`.
    sum_of_starts: f64,
    sum: f64,
    sum_of_finished: f64,
    sum_of_busy: f64,
    sum_of_squares: f64,
    sum_of_inverse_budgets: f64,
}

impl Sample {
    /// Forgets the calls so far, and starts to collect about `size` new ones.
    pub(super) fn restart(&mut self, size: u32) {
        *self = Self { id: self.id + 1, size, ..Self::default() };
    }

    /// Notes a call that makes `in_use` slots be in use. Says which sample it has joined, if any.
    pub(super) fn record_start(&mut self, in_use: usize, now: Instant) -> Option<Member> {
        self.peak_in_use = self.peak_in_use.max(in_use);
        if self.is_closed {
            return None;
        }
        let length = now - *self.first_start.get_or_insert(now);
        self.started += 1;
        self.sum_of_in_use += in_use as f64;
        self.sum_of_starts += length.as_secs_f64();
        self.is_closed = self.started >= self.size.max(MIN_SIZE) && length >= MIN_LENGTH
            || self.started >= MIN_SIZE && length >= MAX_LENGTH
            || self.started == u32::MAX;
        let is_timed = self.timed < MIN_SIZE;
        self.timed += u32::from(is_timed);
        Some(Member { sample: self.id, is_timed })
    }

    /// Notes the end of a run. `unloaded` is the mean run time without load.
    pub(super) fn record_run(&mut self, run: &Run, unloaded: f64, now: Instant) {
        let is_member = run.member.is_some_and(|member| member.sample == self.id);
        let Some(first_start) = self.first_start.filter(|_| is_member) else { return };
        let took = run.took.as_secs_f64();
        self.sum_of_starts -= (now - first_start).as_secs_f64() - took;
        // A run that failed because it had spent its budget in the queue was not itself too slow.
        let is_truncated = !run.is_finished && took < 0.9 * run.budget.as_secs_f64();
        // A run that was given up this early would have failed on an idle service too.
        if !run.is_finished && !is_truncated && took < unloaded / 2.0 {
            return self.forget(run);
        }
        self.ended += 1;
        self.finished += u32::from(run.is_finished || is_truncated);
        self.truncated += u32::from(is_truncated);
        self.sum_of_busy += run.busy.map_or(0.0, |busy| busy.as_secs_f64());
        self.sum += took;
        self.sum_of_finished += if run.is_finished { took } else { 0.0 };
        self.sum_of_squares += took * took;
        // Without the lower bound, one hopeless call would outweigh the rest.
        self.sum_of_inverse_budgets += run.budget.as_secs_f64().max(unloaded).max(MIN_TIME).recip();
    }

    /// Takes a call out of the sample, and lets others join if too few are left.
    fn forget(&mut self, run: &Run) {
        self.sum_of_in_use -= self.sum_of_in_use / f64::from(self.started);
        self.started -= 1;
        self.timed -= u32::from(run.busy.is_some());
        self.is_closed &= self.started >= MIN_SIZE;
    }

    /// The most slots that have been in use since the sample began.
    pub(super) fn peak(&self) -> f64 {
        self.peak_in_use as f64
    }

    /// `None` until the calls have ended, or their mean is sure to be above `enough` seconds.
    pub(super) fn summary(&self, enough: f64, now: Instant) -> Option<Summary> {
        let first_start = self.first_start.filter(|_| self.is_closed)?;
        let (running, started) = (self.started - self.ended, f64::from(self.started));
        let ages = f64::from(running) * (now - first_start).as_secs_f64() - self.sum_of_starts;
        let mean = ((self.sum + ages) / started).max(MIN_TIME);
        // A long poll among the calls must not hold up every decision until it ends.
        let is_overdue = running < self.ended
            && ages / f64::from(running.max(1))
                > MIN_OVERDUE + 8.0 * self.sum / f64::from(self.ended);
        if running > self.started / CALLS_PER_STRAGGLER && mean <= enough && !is_overdue {
            return None;
        }
        let squares = self.sum_of_squares + ages * ages / f64::from(running.max(1));
        let deviation = (squares / started - mean * mean).max(0.0).sqrt();
        let (concurrency, ended) = (self.sum_of_in_use / started, f64::from(self.ended));
        let workers = Handle::try_current().map_or(1, |runtime| runtime.metrics().num_workers());
        let busy = self.sum_of_busy / f64::from(self.timed.max(1));
        let finished = self.finished - self.truncated;
        Some(Summary {
            mean,
            finished_mean: (finished > self.started / 5)
                .then(|| self.sum_of_finished / f64::from(finished)),
            deviation,
            error: deviation / started.sqrt(),
            budget: if self.ended > 0 { ended / self.sum_of_inverse_budgets } else { f64::MAX },
            concurrency,
            peak: self.peak(),
            cpu_capacity: workers as f64 / busy.max(MIN_TIME),
            is_truncated: self.truncated > self.ended / 8,
            finished: if self.ended > 0 { f64::from(self.finished) / ended } else { 1.0 },
        })
    }
}
