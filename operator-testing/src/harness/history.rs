//! Listens to an operator's runs, and keeps those of the step in progress.

use std::collections::HashMap;

use operator_core::inspection::{Auditor, Findings, RunEvent, RunObserver};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::runs::{Run, Runs};
use crate::{checks, error::Result};

/// A step may take this many runs, and this many more for each object that it starts with.
const MOST_RUNS: usize = 1000;
const MOST_RUNS_PER_OBJECT: usize = 100;

#[derive(Default)]
pub(super) struct History {
    pub(super) auditor: Auditor,
    /// Rung on each step of a run.
    pub(super) bell: Notify,
    pages: Mutex<Pages>,
}

#[derive(Default)]
struct Pages {
    runs: Vec<Run>,
    /// With no steps. A task, or a hook that sleeps, goes on from one step of the harness to the next.
    unfinished: HashMap<u64, Run>,
    /// While time is being advanced, when the last run began. Runs at different times are then no loop.
    moving_clock: Option<Instant>,
    /// How many runs have begun in this step, or at this time, and how many may.
    begun: usize,
    allowed: usize,
}

impl History {
    /// The runs since the last call.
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

    /// The auditor does not see a loop in which each round has a new key.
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
