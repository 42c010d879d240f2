//! Reading a time from a log, and printing times.

use std::time::Duration;

use anyhow::{Context, Result};
use operator_testing::Process;

use crate::subject::FIRST_RECONCILE;

/// From `start`, in Unix time, to the first reconcile after the operator's last init.
pub fn time_to_reconcile(operator: &Process, start: Duration) -> Result<Duration> {
    let log = operator.log();
    let micros = log
        .lines()
        .rev()
        .find_map(|line| line.strip_prefix(FIRST_RECONCILE))
        .context("no first reconcile")?;
    Ok(Duration::from_micros(micros.parse()?).saturating_sub(start))
}

/// Prints a table, and returns the medians in seconds.
pub fn table<const N: usize>(title: &str, target: Duration, cases: [(String, Vec<Duration>); N]) -> [f64; N] {
    println!(
        "\n{title}\n\n| Case | Median | Least | Most | Median as a share of {target:?} |\n|---|---|---|---|---|"
    );
    cases.map(|(case, mut times)| {
        times.sort();
        let [median, least, most] =
            [times.len() / 2, 0, times.len() - 1].map(|position| times[position].as_secs_f64());
        println!(
            "| {case} | {median:.3} s | {least:.3} s | {most:.3} s | {:.2} |",
            median / target.as_secs_f64()
        );
        median
    })
}
