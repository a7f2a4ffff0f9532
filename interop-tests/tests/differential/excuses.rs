//! Decides which violations the layers did not cause.

use crate::{
    context::Program,
    rules::{MAX_CANCELLATION_DELAY, NEVER, Violation, find_violations},
    run::run_program,
    scenario::Scenario,
    trace::Trace,
};

/// The offsets by which the cancellations are moved in further runs of the baseline.
const CANCELLATION_OFFSETS: [i64; 6] = [1, -1, 2, 5, 10, MAX_CANCELLATION_DELAY as i64];
/// How many other task orders within a millisecond are tried.
const SHUFFLE_COUNT: u64 = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Excuse {
    /// The baseline violates the rule as badly. hyper does so where no layer can prevent it.
    SameOnBaseline,
    /// So does the baseline with its cancellations moved, which can reorder a queue.
    ShiftedCancellations,
    /// So does the baseline with another task order within a millisecond.
    TaskOrder,
}

/// Removes the excused violations from `violations`, and returns them.
pub fn remove_excused(
    violations: &mut Vec<Violation>,
    scenario: &Scenario,
    baseline: &Trace,
) -> Vec<(Excuse, Violation)> {
    let mut excused = Vec::new();
    let mut apply_excuse =
        |violations: &mut Vec<Violation>, excuse, variant: &Scenario, control: &Trace| {
            let is_excused = |violation: &mut Violation| is_as_severe(variant, control, violation);
            excused
                .extend(violations.extract_if(.., is_excused).map(|violation| (excuse, violation)));
        };
    apply_excuse(violations, Excuse::SameOnBaseline, scenario, baseline);

    let shuffle = |seed| Scenario { shuffle_seed: Some(seed), ..scenario.clone() };
    let shuffled = (0..SHUFFLE_COUNT).map(|seed| (Excuse::TaskOrder, shuffle(seed)));
    let shifted = CANCELLATION_OFFSETS
        .into_iter()
        .map(|offset| (Excuse::ShiftedCancellations, scenario.shift_cancellations(offset)));
    let mut variants = shifted.chain(shuffled);

    while violations.iter().any(|violation| violation.fault.is_excusable())
        && let Some((excuse, variant)) = variants.next()
    {
        let control = run_program(&variant, Program::Baseline);
        apply_excuse(violations, excuse, &variant, &control);
    }
    excused
}

/// Whether `control`, a run of the baseline, has `violation` with at least the same severity.
fn is_as_severe(scenario: &Scenario, control: &Trace, violation: &Violation) -> bool {
    let Violation { fault, id, severity } = *violation;
    if fault.affects_healthy_call() {
        return control[id].find_answer_time().unwrap_or(NEVER) >= severity;
    }
    let is_match = |other: &Violation| other.fault == fault && other.severity >= severity;
    fault.is_excusable() && find_violations(scenario, control, id).iter().any(is_match)
}
