//! Estimates how long runs take without load, and from that how long they should take with it.
//!
//! All times are in seconds.

use super::sample::Summary;

/// Times or rates within this factor of each other count as the same.
pub(super) const SAME: f64 = 1.15;
/// The target, as a multiple of the unloaded time.
const TARGET_SLOWDOWN: f64 = 1.3;
/// A run time below this share of the budget is never too slow, up to [`MAX_TOLERATED`].
const TOLERATED_SHARE: f64 = 0.05;
const MAX_TOLERATED: f64 = 0.1;
/// A probe's limit as a share of capacity: when the unloaded time is in doubt, and as a routine.
const DEEP_PROBE: f64 = 0.5;
const ROUTINE_PROBE: f64 = 0.75;
const SAMPLES_BETWEEN_PROBES: u32 = 50;

pub(super) struct Baseline {
    /// The mean run time without load.
    unloaded: Option<f64>,
    /// Whether that time may include some waiting.
    is_in_doubt: bool,
    /// The quickest run so far. The unloaded time cannot be less.
    quickest: f64,
    samples_since_probe: u32,
}

impl Baseline {
    pub(super) fn new() -> Self {
        Self { unloaded: None, is_in_doubt: true, quickest: f64::MAX, samples_since_probe: 0 }
    }

    /// Zero until the first sample.
    pub(super) fn unloaded(&self) -> f64 {
        self.unloaded.unwrap_or(0.0)
    }

    pub(super) fn record_finished_run(&mut self, took: f64) {
        self.quickest = self.quickest.min(took);
    }

    /// Learns from a sample that was taken at the upper bound of the limit.
    pub(super) fn record_unlimited(&mut self, summary: &Summary) {
        // The first calls find a hidden bottleneck idle, but they share the workers with later ones.
        let ceiling = if summary.is_cpu_bound() { self.quickest } else { f64::MAX };
        let unloaded = self.unloaded.get_or_insert(summary.mean.min(ceiling));
        // While the service keeps up, its run time is the best guess that there is.
        if !summary.has_grown() && !summary.is_urgent() {
            *unloaded += (summary.mean - *unloaded) / 8.0;
            self.is_in_doubt = true;
        }
    }

    /// Learns from a sample that was taken under a lower limit.
    pub(super) fn record_limited(&mut self, summary: &Summary, is_probe: bool) {
        let is_faster = SAME * (summary.mean + 2.0 * summary.error) < self.unloaded();
        if (is_faster || is_probe) && summary.finished > 0.5 && !summary.is_truncated {
            (self.unloaded, self.is_in_doubt) = (Some(summary.mean), is_faster);
        }
    }

    /// Takes the sample as unloaded, because a lower limit would not make it faster.
    pub(super) fn accept(&mut self, summary: &Summary) {
        // A loss of capacity in the middle of some cuts looks the same, hence the doubt.
        (self.unloaded, self.is_in_doubt) = (Some(summary.mean), true);
    }

    /// Counts a sample under overload. If a probe is due, returns the run time for it to aim at.
    pub(super) fn next_probe(&mut self, summary: &Summary) -> Option<f64> {
        let unloaded = self.unloaded();
        // A probe is worth its cost only if it could make calls noticeably faster.
        if unloaded <= SAME * self.quickest
            || TARGET_SLOWDOWN * (unloaded - summary.error) <= 2.0 * tolerated(summary)
        {
            return None;
        }
        self.samples_since_probe += 1;
        if !self.is_in_doubt && self.samples_since_probe < SAMPLES_BETWEEN_PROBES {
            return None;
        }
        self.samples_since_probe = 0;
        let depth = if self.is_in_doubt { DEEP_PROBE } else { ROUTINE_PROBE };
        Some(self.quickest.max(depth * unloaded))
    }

    /// The mean run time to aim for.
    pub(super) fn target(&self, summary: &Summary) -> f64 {
        let unloaded = self.unloaded();
        let target = tolerated(summary).max(TARGET_SLOWDOWN * unloaded);
        // The margin keeps chance from being taken for load, unless there is other proof of that.
        let is_proven = summary.is_cpu_bound() || summary.finished < 0.75;
        let margin = if is_proven { 0.0 } else { target.min(2.0 * summary.error) };
        // Work that needs most of its budget cannot afford the usual slowdown.
        let affordable = unloaded.midpoint(summary.budget).max(SAME * unloaded + margin);
        affordable.min(target + margin)
    }
}

fn tolerated(summary: &Summary) -> f64 {
    MAX_TOLERATED.min(TOLERATED_SHARE * summary.budget)
}
