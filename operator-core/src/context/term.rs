//! What the runs of one term share. It is made when the term begins and dropped when it ends.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use foldhash::HashMap;
use k8s_openapi::jiff::Timestamp;
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    event_log::Happening,
    recorder::Recorder,
    switchboard::{LaneAddress, Switchboard},
    witness::Witness,
    write_memory::WriteMemory,
};
use crate::{
    cache::{
        StoreId,
        catalog::Caches,
        entry::Entry,
        feed::Feed,
        opened::OpenWatch,
        record::Record,
        shared::{SharedStore, Subscriber},
        store::Change,
    },
    client::api::Api,
    clock::now,
    election::StoredGroups,
    fence::Fence,
    queue::{
        Task,
        dependencies::Scope,
        scheduler::{Outcome, RunId, Scheduler},
    },
    telemetry::Telemetry,
};

/// Why a term ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Shutdown,
    Lost,
    StepDown,
    Fatal(String),
}

/// Why a task last failed, and when it counts as healthy if it does not fail again.
type TaskFailure = (String, Option<Instant>);

pub(crate) struct Term {
    pub(crate) caches: Arc<Caches>,
    /// The feeds that this term keeps running and has proved current.
    pub(crate) feeds: Vec<Arc<Feed>>,
    pub(crate) api: Arc<dyn Api>,
    pub(crate) fence: Arc<Fence>,
    /// Present if the term holds a lock.
    pub(crate) groups: Option<Arc<StoredGroups>>,
    /// Whether it is the leader's term, or the only one of an operator that needs no leader.
    pub(crate) is_main: bool,
    pub(crate) switchboard: Arc<Switchboard>,
    pub(crate) calendar: Calendar,
    pub(crate) recorder: Recorder,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) witness: Option<Arc<dyn Witness>>,
    /// The stores whose undecodable objects this term reports in Events.
    pub(crate) reported: BTreeSet<StoreId>,
    /// The field managers of all the operator's controllers.
    pub(crate) managers: Vec<Arc<str>>,
    /// The names of the CRDs that the operator defines.
    pub(crate) own_crds: Arc<[String]>,
    /// No other lock is taken while this one is held.
    pub(crate) memory: Mutex<WriteMemory>,
    /// Held while a schema is read, so that workers who need the same one send one request.
    pub(crate) reading_schema: tokio::sync::Mutex<()>,
    /// The watches that each key has opened, and so keeps running.
    pub(crate) watches: Mutex<HashMap<Task, Vec<Arc<OpenWatch>>>>,
    pub(crate) scheduler: Mutex<Scheduler>,
    /// By controller and task.
    pub(crate) task_failures: Mutex<BTreeMap<(&'static str, &'static str), TaskFailure>>,
    /// For each lane, what it is for and what wakes the loop that serves it.
    pub(crate) lanes: Vec<(LaneAddress, Arc<Notify>)>,
    /// How often any of those has been woken for its lane.
    pub(crate) rings: AtomicUsize,
    /// Cancelled when the term takes no new work.
    pub(crate) closing: CancellationToken,
    pub(crate) ending: Mutex<Option<Ending>>,
}

impl Term {
    /// Uses the scheduler, then wakes the loops whose lanes got work.
    pub(crate) fn schedule<T>(&self, act: impl FnOnce(&mut Scheduler) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        let result = act(&mut scheduler);
        let stirred = scheduler.take_stirred();
        drop(scheduler);
        for (_, bell) in stirred.iter().filter_map(|lane| self.lanes.get(lane.0)) {
            self.rings.fetch_add(1, Ordering::Relaxed);
            bell.notify_one();
        }
        result
    }

    /// Returns a key to its queue, and lets go of the watches that it no longer opens.
    pub(crate) fn finish_run(&self, run: &RunId, outcome: Outcome) {
        // They are dropped outside the locks, since freeing a cache takes a while.
        let _released = self.schedule(|scheduler| {
            scheduler.finish(now(), run, outcome);
            let mut watches = self.watches.lock();
            let held = watches.remove(&run.task)?;
            let (kept, released): (Vec<_>, Vec<_>) =
                held.into_iter().partition(|watch| scheduler.depends_on(&run.task, watch.id));
            watches.extend((!kept.is_empty()).then(|| (run.task.clone(), kept)));
            Some(released)
        });
    }

    /// Why those of a controller's tasks fail that have given up, or have lately been started again.
    pub(crate) fn failing_tasks(&self, controller: &str) -> Vec<String> {
        let failures = self.task_failures.lock();
        let current = failures
            .iter()
            .filter(|((of, _), (_, healthy_at))| *of == controller && healthy_at.is_none_or(|at| now() < at));
        current.map(|(_, (problem, _))| problem.clone()).collect()
    }

    /// A context that a user keeps also keeps its term. So an ended term stops listening, and frees what it holds.
    pub(crate) fn retire(&self) {
        self.caches.unsubscribe(self);
        self.switchboard.disconnect(self);
        let scheduler = std::mem::take(&mut *self.scheduler.lock());
        let watches = std::mem::take(&mut *self.watches.lock());
        let memory = std::mem::take(&mut *self.memory.lock());
        drop((scheduler, watches, memory));
    }

    /// Records a Warning Event on `object`.
    pub(crate) fn report(&self, store: &SharedStore, object: &Record, reason: &str, note: String) {
        let (kind, key, uid) = (store.kind.clone(), object.key.clone(), object.uid.clone());
        let reporter = self.caches.operator.clone();
        self.recorder.record(Happening {
            kind,
            key,
            uid,
            reporter,
            is_warning: true,
            reason: reason.into(),
            note,
        });
    }

    pub(crate) fn report_if_undecodable(&self, store: &SharedStore, entry: &Entry) {
        if let Some(error) = entry.error.as_ref().filter(|_| self.reported.contains(&store.id)) {
            self.report(store, &entry.record, "Undecodable", error.about(&entry.record.key).to_string());
        }
    }

    /// The first reason stands, except that the first fatal error overrides any other.
    pub(crate) fn end(&self, reason: Ending) {
        let mut ending = self.ending.lock();
        let is_fatal = |ending: &Ending| matches!(ending, Ending::Fatal(_));
        if ending.as_ref().is_none_or(|first| is_fatal(&reason) && !is_fatal(first)) {
            *ending = Some(reason);
        }
        drop(ending);
        self.closing.cancel();
    }
}

impl Subscriber for Term {
    fn changed(&self, store: &SharedStore, changes: &[Change]) {
        let now = now();
        self.schedule(|scheduler| {
            for change in changes {
                let is_key = !self.caches.namespaces.leave_out(&store.kind, &change.key);
                scheduler.changed(now, &store.kind, store.id, change, is_key);
            }
        });
        changes
            .iter()
            .filter_map(Change::vanished)
            .for_each(|gone| self.memory.lock().forget(&gone.record.uid));
        changes
            .iter()
            .flat_map(|change| &change.new)
            .for_each(|entry| self.report_if_undecodable(store, entry));
    }

    fn state_changed(&self, store: &SharedStore) {
        self.schedule(|scheduler| scheduler.kind_changed(now(), &store.kind, store.id, Scope::State));
    }

    fn definition_changed(&self, store: &SharedStore) {
        self.schedule(|scheduler| scheduler.kind_changed(now(), &store.kind, store.id, Scope::Definition));
    }
}

/// Where the time of day comes from.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Calendar {
    System,
    /// It showed this time at this instant, and follows tokio's clock, which a test can move.
    Simulated(Timestamp, Instant),
}

impl Calendar {
    pub(crate) fn now(self) -> Timestamp {
        match self {
            Self::System => Timestamp::now(),
            Self::Simulated(time, then) => {
                time.checked_add(now().duration_since(then)).unwrap_or(Timestamp::MAX)
            }
        }
    }
}
