//! What an operator relies on, in memory and under tokio's paused clock.

mod support;

mod blame;
mod missing_deadline;
mod modes;
mod observed_chain;
mod reloads;
mod reports;
mod settings;
