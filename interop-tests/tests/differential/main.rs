//! Compares the layers with the same program without them, on scenarios generated from seeds.
//!
//! `DIFFERENTIAL_SEEDS` and `DIFFERENTIAL_FIRST_SEED` select a range of seeds, and
//! `DIFFERENTIAL_SEED` replays one. See `docs/differential.md`.

mod baseline;
mod caller;
mod compare;
mod context;
mod excuses;
mod generate;
mod handler;
mod limits;
mod link;
mod outgoing;
mod probes;
mod reader;
mod report;
mod rules;
mod run;
mod scenario;
mod search;
mod service;
mod stack;
mod trace;
mod wire;

use std::{collections::BTreeSet, env};

use crate::{
    context::Program,
    generate::generate_scenario,
    report::{describe_scenario, shrink_scenario},
    rules::Fault,
    run::run_program,
    search::{Summary, run_seeds},
};

/// Excuses come in bursts, so their rate in a smaller sample is mostly noise.
const DEFAULT_SEED_COUNT: u64 = 2_000;
/// Excuses may cover at most one call in this many.
const CALLS_PER_EXCUSE: usize = 1_000;

fn read_env_number(name: &str) -> Option<u64> {
    let text = env::var(name).ok()?;
    Some(text.parse().unwrap_or_else(|_| panic!("{name} must be an integer, not {text:?}")))
}

fn print_summary(summary: &Summary) {
    println!(
        "{} calls; answered in time: {} on the baseline, {} with the layers; excused: {}",
        summary.call_count,
        summary.baseline_answer_count,
        summary.layered_answer_count,
        summary.count_excused_calls()
    );
    for ((excuse, fault), calls) in &summary.excused_calls {
        let seeds = calls.iter().map(|(seed, _)| *seed).collect();
        println!("  {excuse:?}, {fault:?}: {} calls in {}", calls.len(), format_seeds(&seeds));
    }
    for (fault, seeds) in &summary.failing_seeds {
        println!("{fault:?} in {}", format_seeds(seeds));
    }
}

/// Prints the seed's trace, and a shrunken scenario for each kind of fault, excused or not.
fn print_replay(seed: u64, summary: &Summary) {
    let scenario = generate_scenario(seed);
    println!("seed {seed}:\n{}", describe_scenario(&scenario));
    let failures = summary.failing_seeds.keys().map(|&fault| (None, fault));
    let excused = summary.excused_calls.keys().map(|&(excuse, fault)| (Some(excuse), fault));
    for (excuse, fault) in failures.chain(excused).filter(|(_, fault)| *fault != Fault::Panicked) {
        let shrunken = shrink_scenario(scenario.clone(), excuse, fault);
        println!("{fault:?} (excuse: {excuse:?}) shrinks to:\n{}", describe_scenario(&shrunken));
    }
}

fn format_seeds(seeds: &BTreeSet<u64>) -> String {
    format!("{} seeds, starting with {:?}", seeds.len(), Vec::from_iter(seeds.iter().take(10)))
}

#[test]
fn the_layers_are_never_worse_than_the_baseline() {
    let replayed_seed = read_env_number("DIFFERENTIAL_SEED");
    let first_seed = read_env_number("DIFFERENTIAL_FIRST_SEED").unwrap_or(0);
    let seed_count = read_env_number("DIFFERENTIAL_SEEDS").unwrap_or(DEFAULT_SEED_COUNT);
    let summary =
        run_seeds(replayed_seed.map_or(first_seed..first_seed + seed_count, |seed| seed..seed + 1));
    if let Some(seed) = replayed_seed {
        print_replay(seed, &summary);
    }
    print_summary(&summary);
    assert!(
        summary.failing_seeds.is_empty(),
        "found {:?}; replay a seed with DIFFERENTIAL_SEED",
        summary.failing_seeds.keys()
    );
    if replayed_seed.is_some() {
        return;
    }
    let Summary { call_count, baseline_answer_count, layered_answer_count, .. } = summary;
    let excused_count = summary.count_excused_calls();
    assert!(baseline_answer_count > 0, "the baseline answered no call, so nothing was compared");
    assert!(
        layered_answer_count >= baseline_answer_count,
        "the layers answered {layered_answer_count} calls in time, the baseline {baseline_answer_count}"
    );
    assert!(
        excused_count * CALLS_PER_EXCUSE <= call_count,
        "excuses cover {excused_count} of {call_count} calls, more than 1 in {CALLS_PER_EXCUSE}"
    );
}

#[test]
fn a_seed_always_gives_the_same_trace() {
    for seed in 0..40 {
        for program in [Program::Baseline, Program::Layered] {
            let [first, second] = [(); 2].map(|()| run_program(&generate_scenario(seed), program));
            assert!(first == second, "seed {seed}, {program:?}:\n{first}and then:\n{second}");
        }
    }
}
