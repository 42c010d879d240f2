//! Whether the operator has settled, as it reports in its `--activity-file`.

use std::{
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use serde::Deserialize;

/// What the cluster does about a write, such as collecting garbage, comes a moment after it.
const QUIET: Duration = Duration::from_millis(500);

#[derive(Clone, Default, PartialEq, Deserialize)]
pub(super) struct Report {
    pub(super) operator: String,
    idle: bool,
    writes: u64,
    problems: Vec<String>,
}

impl Report {
    pub(super) fn is_settled(&self) -> bool {
        self.idle && self.problems.is_empty()
    }

    pub(super) fn verdict(&self, timeout: Duration) -> String {
        if self.is_settled() {
            return format!("settled (writes so far: {})", self.writes);
        }
        let reasons: String = self.problems.iter().map(|problem| format!("\n- {problem}")).collect();
        let reasons =
            if reasons.is_empty() { " the operator is still at work. Raise --timeout" } else { &reasons };
        format!("not settled within {}:{reasons}", humantime::format_duration(timeout))
    }
}

pub(super) struct Activity(PathBuf);

impl Activity {
    pub(super) fn new(file: PathBuf) -> Self {
        Self(file)
    }

    pub(super) fn file(&self) -> &Path {
        &self.0
    }

    /// Waits for news since `shown`, and then until the operator has settled or `timeout` has passed.
    pub(super) async fn next_rest(&self, shown: Option<&Report>, timeout: Duration) -> Report {
        let is_old = |report: &Report| {
            shown.is_some_and(|shown| shown.writes == report.writes && shown.problems == report.problems)
        };
        let mut report = self.read().await;
        while is_old(&report) {
            report = self.read().await;
        }
        let (began, mut changed) = (Instant::now(), Instant::now());
        while began.elapsed() < timeout && !(report.is_settled() && changed.elapsed() >= QUIET) {
            let newer = self.read().await;
            // A timer that runs a hook and changes nothing is no sign of unrest.
            if (newer.writes, &newer.problems) != (report.writes, &report.problems) {
                changed = Instant::now();
            }
            report = newer;
        }
        report.idle &= changed.elapsed() >= QUIET;
        report
    }

    /// There is no file until the operator has reached the API server.
    async fn read(&self) -> Report {
        tokio::time::sleep(Duration::from_millis(50)).await;
        std::fs::read(&self.0).ok().and_then(|json| serde_json::from_slice(&json).ok()).unwrap_or_default()
    }
}
