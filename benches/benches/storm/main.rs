//! Retries and hedging under load, on loopback sockets: an outage, stalls, and memory.

mod memory;
mod outage;
mod stalls;
mod support;

use std::alloc::System;

use clap::Parser;
use stats_alloc::{INSTRUMENTED_SYSTEM, StatsAlloc};
use tower_deadline_benches::rounds::{Options, runtime};

#[global_allocator]
static ALLOCATOR: &StatsAlloc<System> = &INSTRUMENTED_SYSTEM;

fn main() {
    let Options { filter, .. } = Options::parse();
    let parts: [(&str, fn()); 3] =
        [("outage", outage::run), ("stalls", stalls::run), ("memory", memory::run)];
    for (_, run) in parts.iter().filter(|(name, _)| name.contains(&filter)) {
        run();
        println!();
    }
}

/// Runs one row on a runtime of its own, which takes the row's servers and tasks with it.
fn alone<T>(row: impl Future<Output = T>) -> T {
    runtime(2).block_on(row)
}
