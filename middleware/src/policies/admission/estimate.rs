//! Learns how long each route's work takes.

use std::{collections::HashMap, time::Duration};

use super::call::{Route, Run};

/// Fewer runs than this, a cold start perhaps, refuse nobody.
const MIN_RUNS: u32 = 5;
/// The newest run is one part in this many of an average.
const SMOOTHING: u32 = 16;
/// Routes may be paths, which callers choose.
const MAX_ROUTES: usize = 1024;

/// Moving averages of a route's run time, in seconds.
#[derive(Clone, Copy, Default)]
pub(super) struct Estimate {
    mean: f64,
    deviation: f64,
    runs: u32,
}

impl Estimate {
    pub(super) fn usual(self) -> Duration {
        Duration::from_secs_f64(self.mean)
    }

    /// A time within which most runs finish.
    pub(super) fn with_margin(self) -> Duration {
        Duration::from_secs_f64(self.mean + 2.0 * self.deviation)
    }

    fn record(&mut self, run: &Run) {
        let mut took = run.took.as_secs_f64();
        // An unfinished run shows only that the work takes at least that long.
        if !run.is_finished && took < self.mean {
            return;
        }
        if self.runs == 0 {
            self.mean = took;
        }
        // One hung run must not make the route look slow. The addition lets a mean of zero grow.
        took = took.min(2.0 * self.mean + 0.001);
        self.runs = SMOOTHING.min(self.runs + 1);
        let (error, weight) = (took - self.mean, f64::from(self.runs).recip());
        self.mean += error * weight;
        self.deviation += (error.abs() - self.deviation) * weight;
    }
}

#[derive(Default)]
pub(super) struct Estimates(HashMap<Route, Estimate>);

impl Estimates {
    /// Zero for a route that is not known yet.
    pub(super) fn of(&self, route: Route) -> Estimate {
        self.0.get(&route).copied().filter(|it| it.runs >= MIN_RUNS).unwrap_or_default()
    }

    pub(super) fn record(&mut self, route: Route, run: &Run) {
        if self.0.len() >= MAX_ROUTES && !self.0.contains_key(&route) {
            // A busy route is learned again within a few calls.
            self.0.clear();
        }
        self.0.entry(route).or_default().record(run);
    }
}
