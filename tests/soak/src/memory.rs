//! Whether the memory of a replica stays level.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tokio::process::Command;

use crate::fleet::Fleet;

/// Memory growth is not judged in a shorter soak, because the operator's history of runs is still filling up.
const SHORTEST_TO_JUDGE: Duration = Duration::from_mins(10);
/// The factor by which the median RSS may grow from the second third of the soak to the last third.
const MOST_GROWTH: f64 = 1.1;

pub struct Memory {
    name: &'static str,
    process: u32,
    /// The RSS, in KiB.
    samples: Vec<u32>,
}

impl Memory {
    pub fn of_the_elder(fleet: &Fleet) -> Self {
        Self { name: fleet.name, process: fleet.replicas[0].id(), samples: Vec::new() }
    }

    pub async fn sample(&mut self) -> Result<()> {
        let ps = Command::new("ps").args(["-o", "rss=", "-p", &self.process.to_string()]).output().await;
        let rss = String::from_utf8(ps.context("cannot run ps")?.stdout)?.trim().parse();
        self.samples.push(rss.with_context(|| format!("the oldest replica of {} has gone", self.name))?);
        Ok(())
    }

    pub fn verdict(&self, duration: Duration) -> Result<String> {
        let [first, second, last] = [0, 1, 2].map(|third| {
            let mut part =
                self.samples[self.samples.len() * third / 3..self.samples.len() * (third + 1) / 3].to_vec();
            part.sort_unstable();
            part.get(part.len() / 2).map_or(0.0, |median| f64::from(*median) / 1024.0)
        });
        let figures = format!(
            "the median RSS of {} in each third: {first:.1}, {second:.1} and {last:.1} MiB",
            self.name
        );
        if duration < SHORTEST_TO_JUDGE {
            return Ok(format!("{figures}, which takes {SHORTEST_TO_JUDGE:?} to judge"));
        }
        ensure!(last <= second * MOST_GROWTH, "memory grows: {figures}");
        Ok(figures)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn steady_growth_fails_and_warming_up_does_not() {
        let passes = |rss: fn(u32) -> u32| {
            Memory { name: "ipam", process: 0, samples: (0..300).map(rss).collect() }
                .verdict(SHORTEST_TO_JUDGE)
                .is_ok()
        };
        assert!(passes(|at| 15_000 + at.min(100) * 50));
        assert!(!passes(|at| 15_000 + at * 50));
    }
}
