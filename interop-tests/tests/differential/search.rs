//! Runs many seeds on every core, and detects a seed that panics or never ends.

use std::{
    cell::Cell,
    collections::{BTreeMap, BTreeSet},
    iter,
    ops::Range,
    panic,
    sync::{
        Arc, Mutex,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use crate::{
    compare::{compare_programs, count_answered_in_time},
    excuses::Excuse,
    generate::generate_scenario,
    rules::Fault,
};

/// Real time. A seed takes milliseconds, so only a deadlock or a busy loop reaches this.
const SEED_TIMEOUT: Duration = Duration::from_secs(120);

thread_local! {
    static HAS_PANICKED: Cell<bool> = const { Cell::new(false) };
}

/// A seed, and the index of one of its calls.
type CallKey = (u64, usize);

#[derive(Default)]
pub struct Summary {
    pub call_count: usize,
    /// The calls that were answered before their deadline or disconnect.
    pub baseline_answer_count: usize,
    pub layered_answer_count: usize,
    pub excused_calls: BTreeMap<(Excuse, Fault), BTreeSet<CallKey>>,
    pub failing_seeds: BTreeMap<Fault, BTreeSet<u64>>,
}

impl Summary {
    pub fn count_excused_calls(&self) -> usize {
        self.excused_calls.values().flatten().collect::<BTreeSet<_>>().len()
    }

    fn merge_summary(&mut self, other: Self) {
        self.call_count += other.call_count;
        self.baseline_answer_count += other.baseline_answer_count;
        self.layered_answer_count += other.layered_answer_count;
        for (kind, calls) in other.excused_calls {
            self.excused_calls.entry(kind).or_default().extend(calls);
        }
        for (fault, seeds) in other.failing_seeds {
            self.failing_seeds.entry(fault).or_default().extend(seeds);
        }
    }
}

pub fn run_seeds(seeds: Range<u64>) -> Summary {
    // tokio catches a task's panic, so only the hook sees them all.
    let default_hook = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        HAS_PANICKED.set(true);
        default_hook(info);
    }));

    let mut unfinished: BTreeSet<u64> = seeds.clone().collect();
    let seeds = Arc::new(Mutex::new(seeds));
    let (sender, results) = mpsc::channel();
    for _ in 0..thread::available_parallelism().map_or(1, usize::from) {
        let (seeds, sender) = (seeds.clone(), sender.clone());
        let take_seed = move || seeds.lock().unwrap().next();
        thread::spawn(move || {
            iter::from_fn(take_seed).try_for_each(|seed| sender.send((seed, run_seed(seed))).ok())
        });
    }
    drop(sender);

    let mut total = Summary::default();
    loop {
        match results.recv_timeout(SEED_TIMEOUT) {
            Ok((seed, summary)) => {
                unfinished.remove(&seed);
                total.merge_summary(summary);
            }
            Err(RecvTimeoutError::Disconnected) => return total,
            Err(RecvTimeoutError::Timeout) => {
                let seed = *unfinished.first().unwrap();
                panic!("seed {seed} is deadlocked or in a busy loop:\n{}", generate_scenario(seed));
            }
        }
    }
}

fn run_seed(seed: u64) -> Summary {
    let scenario = generate_scenario(seed);
    let mut summary = Summary { call_count: scenario.calls.len(), ..Summary::default() };
    if let Ok(comparison) = panic::catch_unwind(|| compare_programs(&scenario)) {
        summary.baseline_answer_count = count_answered_in_time(&scenario, &comparison.baseline);
        summary.layered_answer_count = count_answered_in_time(&scenario, &comparison.layered);
        for (excuse, violation) in comparison.excused {
            let calls = summary.excused_calls.entry((excuse, violation.fault)).or_default();
            calls.insert((seed, violation.id.index));
        }
        for violation in comparison.violations {
            summary.failing_seeds.insert(violation.fault, [seed].into());
        }
    }
    if HAS_PANICKED.take() {
        summary.failing_seeds.insert(Fault::Panicked, [seed].into());
    }
    summary
}
