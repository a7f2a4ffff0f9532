//! Finds how many calls the service can run at once.
//!
//! Past a service's capacity, more concurrency adds only waiting, so run time grows in proportion
//! to it. After each sample of calls, the limit becomes their concurrency times a target run time
//! over their mean run time. The target is somewhat above the unloaded run time, which keeps the
//! bottleneck busy and its queue short.
//!
//! The unloaded time cannot be seen under load, and it changes. Two experiments keep it right:
//!
//! - If a lower limit cost throughput and made no run faster, load was not why they were slow.
//!   Their time becomes the unloaded time, and the limit goes back up.
//! - Under overload, a probe now and then lowers the limit below capacity for one sample.
//!
//! The limit starts at its upper bound, and stays there for as long as the service keeps up.

use std::{mem, time::Duration};

use tokio::time::Instant;

use super::{
    baseline::{Baseline, SAME},
    call::{Member, Run},
    sample::{MIN_SIZE, Sample, Summary},
};

/// A cut is by at least this factor, so that an unloaded time that is too low is soon exposed.
const MIN_CUT: f64 = 1.1;
/// The cut when next to nothing finishes, and run times show only the callers' budgets.
const BLIND_CUT: f64 = 4.0;
/// If that many cuts in a row do not help, load is not the cause and the limit is lifted.
const MAX_BLIND_CUTS: u32 = 4;
const MAX_RAISE: f64 = 2.0;
/// A probe costs throughput, which a burst cannot spare. Calls must have been waiting this long.
const BACKLOG_BEFORE_PROBE: Duration = Duration::from_millis(400);
/// A limit that has made no call wait for this long says little about the service any more.
const FORGET_AFTER: Duration = Duration::from_secs(10);
/// The least time without progress after which the slots count as stuck.
const MIN_STALL: Duration = Duration::from_secs(1);
/// Progress is the start of a run, or the end of one in this many of the runs under way.
const PROGRESS_PARTS: usize = 4;

pub(super) struct Limit {
    value: usize,
    min: usize,
    max: usize,
    sample: Sample,
    precise_size: u32,
    trend: Trend,
    baseline: Baseline,
    blind_cuts: u32,
    /// Whether a call has had to wait during this sample.
    was_reached: bool,
    last_needed: Instant,
    last_progress: Instant,
    /// How many runs have ended since `last_progress`.
    ended: usize,
}

/// What the latest samples led to.
#[derive(Clone, Copy, Debug)]
enum Trend {
    Steady,
    /// One sample was slow, with the limit not reached. So it is after a pause of the process, or
    /// when the work has changed. Only a backlog makes later ones both `slower` and `busier`, and
    /// then the `limit` applies.
    Suspect {
        slower: f64,
        busier: f64,
        limit: f64,
    },
    /// The limit has been raised this many times in a row.
    Rising(u32),
    /// The limit is being cut. This is the best that the service did on the way down.
    Falling {
        goodput: f64,
        concurrency: f64,
        mean: f64,
    },
    /// The limit is below capacity on purpose. This is what the service did before.
    Probing {
        goodput: f64,
    },
}

impl Limit {
    pub(super) fn new(min: usize, max: usize, now: Instant) -> Self {
        Self {
            value: max,
            min,
            max,
            sample: Sample::default(),
            precise_size: MIN_SIZE,
            trend: Trend::Steady,
            baseline: Baseline::new(),
            blind_cuts: 0,
            was_reached: false,
            last_needed: now,
            last_progress: now,
            ended: 0,
        }
    }

    pub(super) fn get(&self) -> usize {
        self.value
    }

    pub(super) fn is_adaptive(&self) -> bool {
        self.min < self.max
    }

    /// Notes a call that found no free slot.
    pub(super) fn record_wait(&mut self, in_use: usize, now: Instant) {
        (self.was_reached, self.last_needed) = (true, now);
        // Calls that never end, long polls for example, must not shut all others out.
        let stall = MIN_STALL.max(Duration::from_secs_f64(4.0 * self.baseline.unloaded()));
        if now - self.last_progress > stall {
            self.trend = Trend::Steady;
            self.set(2.0 * in_use as f64, MIN_SIZE);
        }
    }

    /// Notes a call that makes `in_use` slots be in use. Says which sample it has joined, if any.
    pub(super) fn record_start(&mut self, in_use: usize, now: Instant) -> Option<Member> {
        if !self.is_adaptive() {
            return None;
        }
        (self.last_progress, self.ended) = (now, 0);
        if self.value < self.max && now - self.last_needed > FORGET_AFTER {
            self.trend = Trend::Steady;
            self.set(f64::MAX, MIN_SIZE);
        }
        self.sample.record_start(in_use, now)
    }

    /// Notes the end of a run, which leaves `in_use` slots in use.
    ///
    /// `backlog` is for how long calls have been waiting, if any are.
    pub(super) fn record_run(
        &mut self,
        run: &Run,
        in_use: usize,
        backlog: Option<Duration>,
        now: Instant,
    ) {
        // A backlog above the limit soon drains. Long polls that end one by one do not.
        self.ended += 1;
        if self.ended >= in_use / PROGRESS_PARTS {
            (self.last_progress, self.ended) = (now, 0);
        }
        if backlog.is_some() {
            (self.was_reached, self.last_needed) = (true, now);
        }
        if run.is_finished {
            self.baseline.record_finished_run(run.took.as_secs_f64());
        }
        self.sample.record_run(run, self.baseline.unloaded(), now);
        // A sample that ends early hides its true mean and its expiries, so it must settle the matter.
        let enough = match self.trend {
            Trend::Suspect { slower, busier, .. } if self.sample.peak() > busier => slower,
            _ => f64::MAX,
        };
        let Some(summary) = self.sample.summary(enough, now) else { return };
        let next = self.next(&summary, backlog >= Some(BACKLOG_BEFORE_PROBE));
        if next < self.value as f64 {
            self.last_needed = now;
        }
        // A rare slow call may be missing from one sample, so the size shrinks only gradually.
        self.precise_size = summary.precise_size().max(self.precise_size * 3 / 4);
        // While a backlog may be growing, a quick answer is worth more than a precise one.
        let is_hurried = summary.has_grown() && next >= self.max as f64;
        self.set(next, if is_hurried { MIN_SIZE } else { self.precise_size });
    }

    fn set(&mut self, value: f64, sample_size: u32) {
        self.value = (value as usize).clamp(self.min, self.max);
        self.was_reached = false;
        self.sample.restart(sample_size);
    }

    /// The limit for the next sample.
    fn next(&mut self, summary: &Summary, may_probe: bool) -> f64 {
        let trend = mem::replace(&mut self.trend, Trend::Steady);
        if self.value == self.max {
            self.baseline.record_unlimited(summary);
        } else {
            self.baseline.record_limited(summary, matches!(trend, Trend::Probing { .. }));
        }
        let target = self.baseline.target(summary);
        if self.value == self.max && summary.is_partial_outage(self.baseline.unloaded()) {
            return f64::MAX;
        }
        if summary.finished < 0.1 {
            return self.cut_blindly(summary, target);
        }
        self.blind_cuts = 0;
        // The concurrency at which runs would take this long, if all slowness is from load.
        let concurrency_for = |time: f64| summary.concurrency * time / summary.mean;

        let before = if let Trend::Probing { goodput } = trend { goodput } else { 0.0 };
        let goodput = summary.goodput(0.0).max(before);
        if may_probe && let Some(time) = self.baseline.next_probe(summary) {
            self.trend = Trend::Probing { goodput };
            return concurrency_for(time).round();
        }

        match trend {
            Trend::Probing { .. } => (goodput * target).ceil(),
            Trend::Suspect { slower, busier, limit }
                if summary.mean > slower && summary.peak > busier =>
            {
                limit
            }
            _ if summary.mean <= target && self.was_reached => self.raise(summary, target, trend),
            _ if summary.mean <= target => self.value as f64,
            _ if self.was_reached || summary.is_urgent() => self.cut(summary, target, trend),
            Trend::Suspect { .. } => {
                self.trend = trend;
                self.value as f64
            }
            _ => {
                if summary.has_grown() {
                    let limit = concurrency_for(target).ceil();
                    let busier = SAME * summary.peak + summary.peak.sqrt();
                    self.trend = Trend::Suspect { slower: SAME * summary.mean, busier, limit };
                }
                self.value as f64
            }
        }
    }

    fn raise(&mut self, summary: &Summary, target: f64, trend: Trend) -> f64 {
        let raises = if let Trend::Rising(raises) = trend { raises } else { 0 };
        self.trend = Trend::Rising(raises.saturating_add(1));
        let (mut from, mut time) = (summary.concurrency, target);
        if summary.mean < SAME * self.baseline.unloaded() {
            from = self.value as f64;
            // Raises that slow nothing down mean that capacity is still far off.
            if raises >= 2 {
                time = time.max(0.75 * summary.budget);
            }
        }
        (from * MAX_RAISE.min(time / summary.mean)).ceil().max(self.value as f64)
    }

    fn cut(&mut self, summary: &Summary, target: f64, trend: Trend) -> f64 {
        let Summary { concurrency, mean, error, .. } = *summary;
        let limit = (concurrency / MIN_CUT.max((mean - error) / target))
            .min(summary.cpu_capacity * target)
            .round()
            .min(self.value as f64 - 1.0);
        if summary.is_truncated {
            return limit;
        }
        self.trend = Trend::Falling { goodput: summary.goodput(1.0), concurrency, mean };
        // If runs got slower despite a cut, the service has changed and there is nothing to compare.
        if let Trend::Falling { goodput, concurrency: earlier, mean: earlier_mean } = trend
            && mean - 2.0 * error < SAME * earlier_mean
        {
            let has_lost_goodput =
                SAME * SAME * concurrency < earlier && SAME * summary.goodput(-1.0) < goodput;
            if has_lost_goodput && SAME * mean > earlier_mean {
                self.baseline.accept(summary);
                self.trend = Trend::Steady;
                return (goodput * self.baseline.target(summary)).ceil();
            }
            if goodput > summary.goodput(1.0) {
                self.trend = Trend::Falling { goodput, concurrency: earlier, mean };
            }
        }
        // No lower limit could show that these runs are as quick as they can be.
        if self.value == self.min {
            self.baseline.accept(summary);
        }
        limit
    }

    fn cut_blindly(&mut self, summary: &Summary, target: f64) -> f64 {
        self.blind_cuts = (self.blind_cuts + 1) % (MAX_BLIND_CUTS + 1);
        if self.blind_cuts == 0 {
            return f64::MAX;
        }
        // The first calls to a cold service met few others, and say little about the demand.
        (summary.concurrency.max(summary.peak / 2.0) / BLIND_CUT).min(summary.cpu_capacity * target)
    }
}
