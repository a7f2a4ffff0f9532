//! What one deploy lost, from the callers' results and the processes' output.

use std::{collections::BTreeSet, fmt, time::Duration};

use tower_deadline_interop::ms;

use crate::{
    load::{Kind, Results},
    replica::Exit,
};

const UNARY: &[Kind] = &[Kind::Read, Kind::Commit, Kind::AbandonedCommit];

pub struct Summary {
    results: Results,
    duplicate_count: usize,
    unfinished_commit_count: usize,
    exit_latencies: Vec<Option<Duration>>,
}

impl Summary {
    pub const TABLE_HEADER: &str = "| set-up | unary calls failed | ran twice | commits unfinished \
        | finite streams failed | endless streams ended with UNAVAILABLE | processes killed \
        | slowest exit |\n|---|--:|--:|--:|--:|--:|--:|--:|";

    /// `output` is that of the processes that were running when the load stopped.
    pub fn new(results: Results, exits: Vec<Exit>, mut output: Vec<String>) -> Self {
        let exit_latencies = exits.iter().map(|exit| exit.latency).collect();
        output.extend(exits.into_iter().flat_map(|exit| exit.output));
        let list_ids = |prefix| output.iter().filter_map(move |line| line.strip_prefix(prefix));
        let [began, ended] =
            ["began ", "ended "].map(|prefix| BTreeSet::from_iter(list_ids(prefix)));
        let duplicate_count = list_ids("began ").count() - began.len();
        let unfinished_commit_count =
            began.difference(&ended).filter(|id| id.contains("Commit")).count();
        Self { results, duplicate_count, unfinished_commit_count, exit_latencies }
    }

    /// How many calls of `kinds` failed, and how many were made.
    fn count_failures(&self, kinds: &[Kind]) -> (usize, usize) {
        let results = kinds.iter().flat_map(|kind| &self.results[kind]);
        (results.clone().filter(|result| result.is_err()).count(), results.count())
    }

    pub fn check_requirements(&self, baseline: &Self) -> [(&'static str, bool); 7] {
        let has_no_failure = |kinds| matches!(self.count_failures(kinds), (0, 1..));
        let is_prompt = |latency: &Option<_>| latency.is_some_and(|latency| latency <= ms(1000));
        [
            ("no unary call fails", has_no_failure(UNARY)),
            ("no call runs twice", self.duplicate_count == 0),
            ("every commit that began ends", self.unfinished_commit_count == 0),
            ("no finite stream fails", has_no_failure(&[Kind::Stream])),
            ("endless streams end with UNAVAILABLE", has_no_failure(&[Kind::EndlessStream])),
            ("each process exits within 1 s", self.exit_latencies.iter().all(is_prompt)),
            ("the baseline loses calls, as a control", baseline.count_failures(UNARY).0 > 0),
        ]
    }

    pub fn list_errors(&self) -> impl Iterator<Item = String> {
        self.results.iter().flat_map(|(kind, results)| {
            let errors = results.iter().filter_map(|result| result.as_ref().err());
            errors.map(move |status| format!("{kind:?}: {status:?}"))
        })
    }
}

/// The cells of a table row, after the first.
impl fmt::Display for Summary {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (failed, total) = self.count_failures(UNARY);
        write!(f, "| {failed} of {total} ")?;
        write!(f, "| {} | {} ", self.duplicate_count, self.unfinished_commit_count)?;
        let (failed, total) = self.count_failures(&[Kind::Stream]);
        write!(f, "| {failed} of {total} ")?;
        let (failed, total) = self.count_failures(&[Kind::EndlessStream]);
        write!(f, "| {} of {total} ", total - failed)?;
        let killed = self.exit_latencies.iter().filter(|latency| latency.is_none()).count();
        write!(f, "| {killed} of {} ", self.exit_latencies.len())?;
        match self.exit_latencies.iter().flatten().max().filter(|_| killed == 0) {
            Some(latency) => write!(f, "| {} ms |", latency.as_millis()),
            None => f.write_str("| |"),
        }
    }
}
