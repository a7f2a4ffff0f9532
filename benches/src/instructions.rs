//! Counts instructions with valgrind. Unlike times, the counts do not depend on the machine's load.

use std::process::Command;

/// Runs this benchmark again with `arguments`, and counts its instructions. Returns `None` without valgrind.
#[must_use]
pub fn instructions(arguments: &[&str]) -> Option<f64> {
    let output = Command::new("valgrind")
        .args(["--tool=cachegrind", "--cache-sim=no", "--cachegrind-out-file=/dev/null"])
        .arg(std::env::current_exe().expect("the benchmark has a path"))
        .args(arguments)
        .output()
        .ok()?;
    let report = String::from_utf8_lossy(&output.stderr);
    let total = report.lines().find_map(|line| line.split_once("refs:"));
    total.expect("valgrind's total").1.trim().replace(',', "").parse().ok()
}
