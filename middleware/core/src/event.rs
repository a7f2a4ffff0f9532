//! The `tracing` events of this crate. They have the same target as those of the layers.

use std::{panic::Location, time::Duration};

use crate::{limit::Origin, tree::Cancellation};

/// What became of cancelled work.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Outcome {
    /// It never started.
    Refused,
    /// It was dropped while it was pending.
    Dropped,
    /// It succeeded after the cancellation.
    LateOk,
    /// It failed after the cancellation.
    LateError,
    /// It was a stream, and was ended early.
    CutOff,
}

impl Outcome {
    /// The value of the `cancellation.outcome` attribute.
    #[must_use]
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Refused => "refused",
            Self::Dropped => "dropped",
            Self::LateOk => "late_ok",
            Self::LateError => "late_error",
            Self::CutOff => "cut_off",
        }
    }
}

impl Cancellation {
    /// Emits `deadline.expired`, which says that a deadline passed and the work under it has ended.
    ///
    /// `is_observed` means that the deadline was only reported on, and not enforced.
    pub fn report_expiry(&self, budget: Option<Duration>, outcome: Outcome, is_observed: bool) {
        tracing::info!(
            name: "deadline.expired",
            target: "tower_deadline",
            label = self.error.label(),
            origin = self.error.origin().map(Origin::as_str),
            budget_ms = budget.map(millis),
            overrun_ms = millis(self.at.instant().elapsed()),
            outcome = outcome.as_str(),
            observe_only = is_observed.then_some(true),
            "deadline.expired"
        );
    }
}

pub(crate) fn shield_ceiling_reached(label: Option<&'static str>, ceiling: Duration) {
    tracing::warn!(
        name: "shield.ceiling_reached",
        target: "tower_deadline",
        label,
        ceiling_ms = millis(ceiling),
        "shield.ceiling_reached"
    );
}

pub(crate) fn spawn_outlived_scope(spawned_at: &Location<'_>) {
    tracing::warn!(
        name: "spawn.scope_ended",
        target: "tower_deadline",
        spawned_at = %spawned_at,
        advice = "the task was cancelled when its scope ended; await it, or use `detach`",
        "spawn.scope_ended"
    );
}

fn millis(duration: Duration) -> f64 {
    duration.as_micros() as f64 / 1000.0
}
