//! Observes an operator's runs, and records the runs of the harness's current step.

use std::collections::HashMap;

use operator_core::inspection::{Auditor, Findings, RunEvent, RunObserver};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::runs::{Run, Runs};
use crate::{checks, error::Result};

/// A step counts as a loop if it has more than `MOST_RUNS` runs, plus `MOST_RUNS_PER_OBJECT` for each object that
/// existed when the step began.
const MOST_RUNS: usize = 1000;
const MOST_RUNS_PER_OBJECT: usize = 100;

#[derive(Default)]
pub(super) struct History {
    pub(super) auditor: Auditor,
    /// Notified on each event of a run.
    pub(super) bell: Notify,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    runs: Vec<Run>,
    /// The runs that have begun and not ended, without their events. A task, or a hook that sleeps, continues from one
    /// step of the harness into the next.
    unfinished: HashMap<u64, Run>,
    /// During `advance`, the time of the latest run event. Loop detection restarts whenever the clock has moved,
    /// because runs at different times are not a loop.
    moving_clock: Option<Instant>,
    /// How many runs have begun in this step, or during `advance` at the current time. `allowed` is the limit.
    begun: usize,
    allowed: usize,
}

impl History {
    /// Returns the runs that were recorded since the last call.
    pub(super) fn take(&self) -> Runs {
        Runs(std::mem::take(&mut self.pages.lock().runs))
    }

    pub(super) fn has_failure(&self) -> bool {
        self.pages
            .lock()
            .runs
            .iter()
            .any(|run| run.steps.iter().any(|step| matches!(step, RunEvent::Failed(_))))
    }

    pub(super) fn begin_step(&self, is_advancing: bool, objects: usize) {
        let mut pages = self.pages.lock();
        (pages.moving_clock, pages.begun) = (is_advancing.then(Instant::now), 0);
        pages.allowed = MOST_RUNS + objects * MOST_RUNS_PER_OBJECT;
        self.auditor.reset();
    }

    /// Fails if the operator loops. This also limits the total number of runs, because the auditor misses a loop that
    /// runs a new key in each round.
    pub(super) fn check_no_loop(&self) -> Result {
        let Pages { begun, allowed, .. } = *self.pages.lock();
        let runaway =
            (begun > allowed).then(|| format!("it has run {allowed} hooks in one step, ever for new keys"));
        let findings = self.auditor.findings();
        checks::no_loop(&Findings { looping: findings.looping.or(runaway), ..findings })
    }
}

impl RunObserver for History {
    fn observe(&self, number: u64, step: RunEvent) {
        let Pages { runs, unfinished, moving_clock, begun, .. } = &mut *self.pages.lock();
        if let Some(last) = moving_clock.as_mut().filter(|last| **last != Instant::now()) {
            (*last, *begun) = (Instant::now(), 0);
            self.auditor.reset();
        }
        self.auditor.observe(number, step.clone());
        self.bell.notify_one();
        if let RunEvent::Began { controller, title, cause } = step {
            let run = Run { number, controller, title, cause, steps: Vec::new() };
            *begun += 1;
            runs.push(run.clone());
            unfinished.insert(number, run);
            return;
        }
        let known = if matches!(step, RunEvent::Ended { .. }) {
            unfinished.remove(&number)
        } else {
            unfinished.get(&number).cloned()
        };
        match runs.iter_mut().rfind(|run| run.number == number) {
            Some(run) => run.steps.push(step),
            None => runs.extend(known.map(|run| Run { steps: vec![step], ..run })),
        }
    }
}
