//! The time that each operation adds, beside its peers where it has any.

mod features;
mod inherit;
mod peers;
mod retry;

use clap::Parser;
use tower_deadline_benches::{
    instructions::instructions,
    rounds::{Contender, Options, TASKS, added_nanos, core_to_core_nanos, runtime},
};

/// How many times each task repeats an operation while instructions are counted.
const COUNTED: u32 = 32;

#[derive(Parser)]
struct Table {
    #[command(flatten)]
    options: Options,
    /// Also counts instructions, for the rows on one worker that have a peer. It needs valgrind.
    #[arg(long)]
    instructions: bool,
    /// Only runs this contender of the row that the filter names exactly, for valgrind to count.
    #[arg(long, hide = true)]
    only: Option<usize>,
}

impl Table {
    /// Prints a row. The first contender is ours, and the ratio is to the best of the others.
    fn row(&self, work: &str, workers: usize, baseline: &Contender, contenders: &[Contender]) {
        let name = format!("{work}, {workers} worker{}", if workers == 1 { "" } else { "s" });
        if let Some(index) = self.only.filter(|_| name == self.options.filter) {
            contenders.get(index).unwrap_or(baseline).time(&runtime(workers), COUNTED);
            std::process::exit(0);
        }
        if self.only.is_some() || !name.contains(&self.options.filter) {
            return;
        }
        let added = added_nanos(&self.options, workers, baseline, contenders);
        let peers = contenders.iter().zip(&added).skip(1);
        let peers: Vec<_> =
            peers.map(|(peer, nanos)| format!("{} {nanos:.0}", peer.name)).collect();
        let best = added[1..].iter().copied().reduce(f64::min);
        let ratio = best.map_or(String::new(), |best| format!("{:.2}", added[0] / best));
        // A virtual machine's cores can move apart between one row and the next.
        let apart = (workers > 1 && best.is_some()).then(|| format!("{:.0}", core_to_core_nanos()));
        let is_counted = self.instructions && workers == 1 && best.is_some();
        let counts = is_counted.then(|| added_instructions(&name, contenders.len())).flatten();
        let (peers, apart, counts) =
            (peers.join(", "), apart.unwrap_or_default(), counts.unwrap_or_default());
        println!("| {name} | {:.0} | {peers} | {ratio} | {apart} | {counts} |", added[0]);
    }
}

/// The instructions that each contender adds to the baseline's operation.
fn added_instructions(row: &str, contenders: usize) -> Option<String> {
    let count = |index: usize| instructions(&[row, "--only", &index.to_string()]);
    let baseline = count(contenders)?;
    let added =
        |index| Some(format!("{:.0}", (count(index)? - baseline) / f64::from(COUNTED * TASKS)));
    Some((0..contenders).map(added).collect::<Option<Vec<_>>>()?.join(", "))
}

fn main() {
    let table = Table::parse();
    println!(
        "| work | ours, ns added | peers, ns added | ratio | core to core, ns | instructions added |"
    );
    println!("|---|--:|---|--:|--:|---|");
    peers::run(&table);
    retry::run(&table);
    inherit::run(&table);
    features::run(&table);
}
