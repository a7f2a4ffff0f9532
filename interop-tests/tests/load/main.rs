//! The library under load and faults. `TOWER_DEADLINE_LOAD=full` runs the full size.

mod connections;
mod downstream;
mod growth;
mod harness;
mod in_flight;
mod in_process;
mod panics;
mod races;
mod remote;
mod shields;
mod shutdown;
