//! Goodput of a tonic server under an open-loop load, with admission and with its peers.
//!
//! `cargo bench --bench overload`, with `-- --help` for the options. See `docs/overload.md`.

#[path = "overload/cases.rs"]
mod cases;
#[path = "overload/cost.rs"]
mod cost;
#[path = "overload/load.rs"]
mod load;
#[path = "overload/plot.rs"]
mod plot;
#[path = "overload/stacks.rs"]
mod stacks;

use std::{fs, io, path::PathBuf};

use clap::Parser;
use futures_util::future::join_all;
use tokio::runtime::{Builder, Runtime};

use self::{
    cases::{Case, ms},
    load::{Capacity, Load, Score, Trial},
    stacks::Stack,
};

#[derive(Parser)]
struct Options {
    /// Runs only the rows whose name contains one of these, such as "pool, 3x".
    filters: Vec<String>,
    /// The stacks to run beside the adaptive layer.
    #[arg(long, value_delimiter = ',', num_args = 0..)]
    #[arg(default_value = "stock,load-shed,buffer,tower-acc,little-loadshedder")]
    beside: Vec<Stack>,
    /// Runs other kinds of work and budgets, in place of the main six.
    #[arg(long)]
    other: bool,
    /// Each server's worker threads.
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..))]
    workers: u8,
    /// Seeds the arrivals, the work and the budgets.
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Draws the goodput in this SVG file.
    #[arg(long)]
    plot: Option<PathBuf>,
    /// Passed by cargo.
    #[arg(long, hide = true)]
    bench: bool,
}

/// One trial, and each stack's score in it. The adaptive layer's comes first.
struct Row {
    trial: Trial,
    scores: Vec<Score>,
}

fn main() -> io::Result<()> {
    let options = Options::parse();
    let stacks = [&[Stack::Adaptive], &options.beside[..]].concat();
    let (workers, seed) = (options.workers.into(), options.seed);
    let callers = Builder::new_current_thread().enable_all().build()?;

    println!("added to a call that finds a free slot: {:.0} ns\n", cost::added_nanos(workers));
    println!("goodput, and the median latency of the calls that were answered in time\n");
    let names: Vec<_> = stacks.iter().map(|stack| stack.name()).collect();
    println!("| work, load | {} |\n|---|{}", names.join(" | "), "---|".repeat(stacks.len()));

    let (mut rows, mut capacities) = (Vec::new(), Vec::new());
    for &case in if options.other { &cases::OTHER[..] } else { &cases::MAIN } {
        let mut measured = None;
        for load in Load::ALL {
            let (name, filters) = (format!("{}, {load}", case.name), &options.filters);
            if !filters.is_empty() && !filters.iter().any(|filter| name.contains(filter)) {
                continue;
            }
            let capacity = *measured.get_or_insert_with(|| capacity(&callers, case, workers));
            // Servers that compute take turns, so their trials are kept short. The others mostly
            // sleep, and run side by side.
            let (at_once, scored) =
                if case.is_cpu_bound() { (1, 1500) } else { (usize::MAX, 3000) };
            let trial = Trial { case, load, capacity, scored: ms(scored), seed };
            let scores: Vec<_> =
                stacks.chunks(at_once).flat_map(|it| run(&callers, &trial, it, workers)).collect();
            let cells: Vec<_> = scores.iter().map(Score::to_string).collect();
            println!("| {name} | {} |", cells.join(" | "));
            rows.push(Row { trial, scores });
        }
        capacities.extend(measured.map(|it| format!("{}: {:.0}", case.name, it.rate(&case))));
    }
    println!("\ncalls a second at 1x: {}", capacities.join("; "));

    if let Some(path) = options.plot {
        fs::write(path, plot::svg(&rows, &names))?;
    }
    summarise(&rows, &stacks);
    Ok(())
}

fn capacity(callers: &Runtime, case: Case, workers: usize) -> Capacity {
    let server = Stack::Stock.start(case, workers);
    callers.block_on(async { Capacity::measure(&case, workers, server.connect().await).await })
}

/// Each stack starts cold, and gets the same calls.
fn run(callers: &Runtime, trial: &Trial, stacks: &[Stack], workers: usize) -> Vec<Score> {
    let servers: Vec<_> = stacks.iter().map(|stack| stack.start(trial.case, workers)).collect();
    callers.block_on(async {
        let clients = join_all(servers.iter().map(|server| server.connect())).await;
        join_all(clients.into_iter().map(|client| trial.run(client))).await
    })
}

fn summarise(rows: &[Row], stacks: &[Stack]) {
    let mut worst = f64::INFINITY;
    for Row { trial, scores } in rows {
        let peers = scores.iter().zip(stacks).filter(|(_, stack)| stack.is_peer());
        let best_peer = peers.map(|(score, _)| score.goodput).fold(0.0, f64::max);
        if let Some(shortfall) = trial.shortfall(&scores[0], best_peer) {
            println!("falls short in {shortfall}");
        }
        if matches!(trial.load, Load::Overload(times) if times <= 3.0) {
            worst = worst.min(scores[0].goodput);
        }
    }
    println!("worst overload goodput: {worst:.3}");
}
