//! Listens to an operator's runs, and keeps those of the step in progress.

use std::collections::HashMap;

use operator_core::inspection::{Auditor, Step, Witness};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::Instant};

use super::runs::{Run, Runs};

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
}

impl History {
    /// The runs since the last call.
    pub(super) fn take(&self) -> Runs {
        Runs(std::mem::take(&mut self.pages.lock().runs))
    }

    pub(super) fn has_failure(&self) -> bool {
        self.pages.lock().runs.iter().any(|run| run.steps.iter().any(|step| matches!(step, Step::Failed(_))))
    }

    pub(super) fn begin_step(&self, is_advancing: bool) {
        self.pages.lock().moving_clock = is_advancing.then(Instant::now);
        self.auditor.reset();
    }
}

impl Witness for History {
    fn saw(&self, number: u64, step: Step) {
        let Pages { runs, unfinished, moving_clock } = &mut *self.pages.lock();
        if let Some(last) = moving_clock.as_mut().filter(|last| **last != Instant::now()) {
            *last = Instant::now();
            self.auditor.reset();
        }
        self.auditor.saw(number, step.clone());
        self.bell.notify_one();
        if let Step::Began { controller, title, cause } = step {
            let run = Run { number, controller, title, cause, steps: Vec::new() };
            runs.push(run.clone());
            unfinished.insert(number, run);
            return;
        }
        let known = if matches!(step, Step::Ended { .. }) {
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
