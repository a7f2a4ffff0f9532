//! The tally of checks, and tables in Markdown.

use std::{iter, process::ExitCode};

use crate::Result;

#[derive(Default)]
pub struct Report {
    passed: usize,
    failures: Vec<String>,
}

impl Report {
    /// Counts one check, and returns the word for it in a table.
    pub fn record(&mut self, name: impl AsRef<str>, result: Result) -> &'static str {
        match result {
            Ok(()) => {
                self.passed += 1;
                "ok"
            }
            Err(error) => {
                self.failures.push(format!("{}: {error}", name.as_ref()));
                "FAILED"
            }
        }
    }

    pub fn conclude(self) -> ExitCode {
        println!();
        for failure in &self.failures {
            println!("FAILED {failure}");
        }
        println!("{} passed, {} failed", self.passed, self.failures.len());
        ExitCode::from(u8::from(!self.failures.is_empty()))
    }
}

pub fn print_table<'a>(
    title: &str,
    headings: impl IntoIterator<Item = &'a str>,
    rows: Vec<Vec<String>>,
) {
    let headings: Vec<_> = headings.into_iter().map(str::to_owned).collect();
    let width = |column: usize| {
        iter::once(&headings).chain(&rows).map(|row| row[column].len()).fold(0, usize::max)
    };
    let widths: Vec<_> = (0..headings.len()).map(width).collect();
    let rule = widths.iter().map(|&width| "-".repeat(width)).collect();

    println!("\n{title}\n");
    for row in [headings, rule].into_iter().chain(rows) {
        let cells = iter::zip(row, &widths).map(|(cell, width)| format!("{cell:width$}"));
        println!("| {} |", cells.collect::<Vec<_>>().join(" | "));
    }
}
