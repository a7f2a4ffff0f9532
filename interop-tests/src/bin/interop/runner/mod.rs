//! Starts the peers, runs each suite, and stops the peers.

/// Fails the enclosing check with a message, unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $($message:tt)+) => {
        if !$condition {
            return Err(format!($($message)+).into());
        }
    };
}

mod causes;
mod chain;
mod collector;
mod fleet;
mod journal;
mod kind;
mod matrix;
mod nginx;
mod process;
mod report;
mod scenario;
mod trial;

use std::{path::PathBuf, process::ExitCode};

use self::{fleet::Fleet, matrix::Selection, report::Report, scenario::Catalogue};
use crate::Result;

#[derive(clap::Args)]
pub struct Options {
    /// The directory that `peers/install` filled.
    #[arg(long)]
    built: PathBuf,
    /// In the matrix and the published cases, run only the scenarios whose name contains this.
    #[arg(long, default_value = "", hide_default_value = true)]
    only: String,
    /// The suites to run.
    #[arg(default_values = ["matrix", "published", "chain", "causes"])]
    suites: Vec<Suite>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    Matrix,
    Published,
    Chain,
    Causes,
}

pub async fn run(options: Options) -> ExitCode {
    let mut report = Report::default();
    if let Err(error) = run_suites(options, &mut report).await {
        report.record("the run was cut short", Err(error));
    }
    report.conclude()
}

async fn run_suites(options: Options, report: &mut Report) -> Result {
    let catalogue = Catalogue::load()?;
    let fleet = Fleet::start(options.built.canonicalize()?).await?;
    for suite in options.suites {
        match suite {
            // One route at a time, because its expiries are told from cancels by milliseconds.
            Suite::Matrix => {
                let selection = Selection::new(&catalogue, &catalogue.scenarios, &options.only, 1)?;
                matrix::run(&fleet, &selection, report).await?;
            }
            Suite::Published => {
                let selection = Selection::new(&catalogue, &catalogue.published, &options.only, 3)?;
                matrix::run(&fleet, &selection, report).await?;
            }
            Suite::Chain => chain::run(&fleet, report).await?,
            Suite::Causes => causes::run(&fleet, report).await?,
        }
    }
    fleet.stop().await
}
