//! The interoperability suite: its runner, and the Rust peers that the runner starts.

mod peer;
mod protocol;
mod runner;

use std::process::ExitCode;

use clap::Parser;

type Result<T = (), E = tower::BoxError> = std::result::Result<T, E>;

#[derive(Parser)]
enum Role {
    /// Starts every peer and runs the checks.
    Run(runner::Options),
    /// Serves Probe, and makes the calls ordered on standard input.
    Peer(peer::Options),
}

#[tokio::main]
async fn main() -> Result<ExitCode> {
    match Role::parse() {
        Role::Run(options) => Ok(runner::run(options).await),
        Role::Peer(options) => peer::run(options).await.map(|()| ExitCode::SUCCESS),
    }
}
