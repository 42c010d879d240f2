//! What the process is doing, for those who look on from outside.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use serde::Serialize;

use super::worker::Worker;
use crate::cache::feed::Presence;

/// A report names at most this many failing keys of a controller.
const MOST_PROBLEMS: usize = 20;

#[derive(Default)]
pub(crate) struct Activity {
    workers: Mutex<Vec<Weak<Worker>>>,
    /// How many workers are past their init and starting runs.
    serving: AtomicUsize,
    /// How many terms have a hook that could not be aborted.
    hung: AtomicUsize,
    /// Whether the process has come as far as leading with current caches, or standing by.
    has_role: AtomicBool,
    init_problems: Mutex<BTreeMap<&'static str, String>>,
}

/// The format of `--activity-file`, which `cargo operator dev` reads.
#[derive(Default, PartialEq, Serialize)]
pub(crate) struct Report {
    operator: String,
    /// Whether every controller is past its init, and has nothing to do until a change or a timer.
    idle: bool,
    writes: u64,
    problems: Vec<String>,
}

/// Counts for as long as it is kept.
pub(super) struct Counted<'a>(&'a AtomicUsize);

impl<'a> Counted<'a> {
    fn new(count: &'a AtomicUsize) -> Self {
        count.fetch_add(1, Ordering::Relaxed);
        Self(count)
    }
}

impl Drop for Counted<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Activity {
    pub(super) fn follow(&self, workers: &[Arc<Worker>]) {
        let mut followed = self.workers.lock();
        followed.retain(|worker| worker.strong_count() > 0);
        followed.extend(workers.iter().map(Arc::downgrade));
    }

    pub(super) fn serving(&self) -> Counted<'_> {
        Counted::new(&self.serving)
    }

    pub(super) fn hung(&self) -> Counted<'_> {
        Counted::new(&self.hung)
    }

    pub(super) fn found_its_role(&self) {
        self.has_role.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_role(&self) -> bool {
        self.has_role.load(Ordering::Relaxed)
    }

    pub(crate) fn is_hung(&self) -> bool {
        self.hung.load(Ordering::Relaxed) > 0
    }

    pub(super) fn init_failed(&self, controller: &'static str, problem: &str) {
        self.init_problems.lock().insert(controller, problem.to_owned());
    }

    pub(super) fn init_succeeded(&self, controller: &'static str) {
        self.init_problems.lock().remove(controller);
    }

    /// `controllers` is how many workers there are when the process leads.
    pub(crate) fn report(&self, operator: &str, controllers: usize) -> Report {
        let mut report = Report {
            operator: operator.to_owned(),
            idle: self.serving.load(Ordering::Relaxed) == controllers,
            writes: 0,
            problems: self.init_problems.lock().values().cloned().collect(),
        };
        let workers: Vec<_> = self.workers.lock().iter().filter_map(Weak::upgrade).collect();
        for worker in workers {
            let (term, name) = (&worker.author.term, worker.blueprint.name);
            report.writes += worker.author.ledger.sent();
            for feed in worker.feeds.iter().filter(|feed| feed.presence() == Presence::Absent) {
                let kind = &feed.source.kind;
                report.problems.push(format!("{name} waits for {kind}, which the cluster does not serve"));
            }
            for shared in worker.blueprint.stores.keys().map(|id| term.caches.store(*id)) {
                report.problems.extend(shared.trouble().map(|error| error.to_string()));
                shared.read(|store| {
                    let errors = store
                        .undecodable()
                        .filter_map(|entry| Some(entry.error.as_ref()?.about(&entry.record.key)));
                    report.problems.extend(errors.take(MOST_PROBLEMS).map(|error| error.to_string()));
                });
            }
            let watches =
                Vec::from_iter(term.watches.lock().values().flatten().filter_map(|watch| watch.store().ok()));
            report.idle &= watches.iter().all(|store| store.is_readable());
            term.schedule(|scheduler| {
                report.idle &= !scheduler.is_busy();
                let ours = scheduler
                    .errors()
                    .filter(|(task, _)| worker.lanes.iter().any(|(lane, _)| *lane == task.lane));
                report.problems.extend(
                    ours.take(MOST_PROBLEMS).map(|(task, error)| format!("{name}, {}: {error}", task.key)),
                );
            });
        }
        report.problems.sort();
        report.problems.dedup();
        report
    }
}
