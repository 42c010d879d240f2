//! All the queues of one term. It turns changes and notices into wake-ups, and keeps a key from
//! being woken by its own writes.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::{Duration, Instant},
};

use foldhash::HashMap;

use super::{
    LaneId, Task,
    dependencies::{Dependencies, Dependency, Scope},
    lane::{Lane, Pacing, Sequel, Ticket},
    ready::Priority,
    topics::{Topic, Topics},
    triggers::{Keys, Trigger},
};
use crate::{
    cache::{
        StoreId,
        entry::Entry,
        record::{Record, Sighting},
        store::Change,
    },
    vocabulary::{
        backoff::Backoff,
        cause::{Cause, ChangedObject},
        key::ObjectKey,
        kind::KindInfo,
    },
};

/// A hook that asks for the time left until a deadline asks for none once that has passed, and must not then fail in a loop.
const LEAST_AFTER_FAILURE: Duration = Duration::from_millis(500);

/// One run of a task. A context can outlive its run, and must then affect no later one.
#[derive(Clone, Debug)]
pub(crate) struct RunId {
    pub(crate) task: Task,
    pub(crate) number: u64,
}

#[derive(Debug)]
pub(crate) enum Outcome {
    /// The hooks succeeded. `every` is the lane's period.
    Done { every: Option<Duration> },
    /// The object is being deleted. Whatever the key was notified of, no reconcile has taken it.
    Finalizing { every: Option<Duration> },
    /// The key no longer stands for anything, unless the run asked to be woken.
    Gone,
    Retry {
        backoff: Backoff,
        error: String,
        /// Whether the run only lost a race, which is nobody's fault.
        is_quiet: bool,
    },
    /// It is not retried, but keeps the lane's period.
    Stalled { error: String, every: Option<Duration> },
    /// The controller lost its state before the hook could start.
    Interrupted,
}

/// A write in flight, or one whose outcome is unknown. A generated name is not known beforehand.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WriteTarget {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: Option<ObjectKey>,
}

impl WriteTarget {
    pub(crate) fn new(kind: &Arc<KindInfo>, key: &ObjectKey) -> Self {
        Self { kind: kind.clone(), key: Some(key.clone()).filter(|key| !key.name().is_empty()) }
    }

    fn covers(&self, object: &ChangedObject) -> bool {
        self.key.as_ref().is_none_or(|key| *key == object.key) && self.kind == object.kind
    }
}

#[derive(Clone, Copy)]
pub(crate) enum WriteEffect<'a> {
    /// The write made this change. Being guarded by the version of `basis`, it hides nobody else's.
    Changed {
        basis: Option<&'a Record>,
        reply: &'a Sighting,
    },
    None,
    Unknown,
}

/// A change that may be the run's own write. The watch can show a write before its reply does.
struct Suspect {
    at: Instant,
    object: ChangedObject,
    change: Change,
}

impl Suspect {
    fn is(&self, effect: WriteEffect) -> bool {
        let WriteEffect::Changed { basis, reply } = effect else { return false };
        match (reply, &self.change.old, &self.change.new) {
            // A list can leap over what the write was planned from.
            (_, Some(old), _) if !basis.is_some_and(|basis| basis.is_same_version(&old.record)) => false,
            (Sighting::Present(record), _, Some(new)) => new.record.is_same_version(record),
            (Sighting::Gone(record), Some(old), None) => old.record.uid == record.uid,
            _ => false,
        }
    }
}

struct Run {
    number: u64,
    ticket: Ticket,
    rerun_after: Option<Duration>,
    /// When a write that the run has postponed may go.
    postponed_for: Option<Duration>,
    writes: Vec<WriteTarget>,
    suspects: Vec<Suspect>,
}

impl Run {
    /// The timer that the run has asked for, as it holds after a failure.
    fn timer_after_failure(&self) -> Option<Duration> {
        self.rerun_after.map(|delay| delay.max(LEAST_AFTER_FAILURE))
    }

    /// A run that fails is retried no later than it has asked to run again.
    fn capped(&self, Backoff { first, longest }: Backoff) -> Backoff {
        let cap = self.timer_after_failure().unwrap_or(Duration::MAX);
        Backoff::new(first.min(cap), longest.min(cap))
    }
}

#[derive(Default)]
pub(crate) struct Scheduler {
    lanes: Vec<(Trigger, Lane)>,
    runs: HashMap<Task, Run>,
    dependencies: Dependencies,
    topics: Topics,
    /// The vanished objects that `#[on_gone]` has yet to see, oldest first.
    gone: HashMap<Task, VecDeque<Arc<Entry>>>,
    /// The objects that a key must read live before it runs again.
    doubts: HashMap<Task, Vec<WriteTarget>>,
    errors: BTreeMap<Task, String>,
    /// The lanes with news since [`take_stirred`](Self::take_stirred).
    stirred: Vec<LaneId>,
    /// The lanes of controllers that wait for a kind.
    paused: BTreeSet<LaneId>,
    runs_started: u64,
    gate: Gate,
}

/// Which keys may start. Only a test that goes step by step narrows it.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) enum Gate {
    #[default]
    Open,
    /// Each of these once, due or not, and no other.
    Only(Vec<Task>),
}

impl Scheduler {
    pub(crate) fn add_lane(&mut self, trigger: Trigger, pacing: Pacing) -> LaneId {
        self.lanes.push((trigger, Lane::new(pacing)));
        LaneId(self.lanes.len() - 1)
    }

    /// A paused lane does not grow. Init and the pass after it make up for what it lets go by.
    pub(crate) fn set_paused(&mut self, lane: LaneId, is_paused: bool) {
        if is_paused {
            self.paused.insert(lane)
        } else {
            self.paused.remove(&lane)
        };
    }

    /// Wakes the keys that depend on `scope`, which is about the kind itself.
    pub(crate) fn kind_changed(&mut self, now: Instant, kind: &KindInfo, store: StoreId, scope: Scope) {
        for task in Vec::from_iter(self.dependencies.readers_of(store, scope).cloned()) {
            self.wake(now, task, Cause::Kind(kind.kind.clone()));
        }
    }

    /// `is_key` is whether hooks may run for the object itself.
    pub(crate) fn changed(
        &mut self,
        now: Instant,
        kind: &Arc<KindInfo>,
        store: StoreId,
        change: &Change,
        is_key: bool,
    ) {
        let object = ChangedObject { kind: kind.clone(), key: change.key.clone() };
        let mut tasks: Vec<_> = self.dependencies.readers(store, change).cloned().collect();
        let mut mourners = Vec::new();
        for (position, (trigger, _)) in self.lanes.iter().enumerate() {
            let task = |key| Task { lane: LaneId(position), key };
            tasks.extend(trigger.keys_woken_by(store, change, is_key).into_iter().map(task));
            if let (Some(gone), Keys::Objects { reports_gone }) = (change.vanished(), &trigger.keys)
                && trigger.store == store
                && is_key
            {
                mourners.push((task(change.key.clone()), reports_gone.then(|| gone.clone())));
            }
        }
        // Even after its own deletion a key runs: to report it, and to drop what the key holds.
        for (task, gone) in mourners {
            if let Some(gone) = gone.filter(|_| !self.paused.contains(&task.lane)) {
                self.gone.entry(task.clone()).or_default().push_back(gone);
            }
            self.wake(now, task, Cause::Change(object.clone()));
        }
        for task in tasks {
            match self.runs.get_mut(&task).filter(|run| run.writes.iter().any(|write| write.covers(&object)))
            {
                Some(run) => {
                    run.suspects.push(Suspect { at: now, object: object.clone(), change: change.clone() })
                }
                None => self.wake(now, task, Cause::Change(object.clone())),
            }
        }
    }

    pub(crate) fn start(&mut self, now: Instant, lane: LaneId, least: Priority) -> Option<(RunId, Ticket)> {
        let (_, queue) = self.lanes.get_mut(lane.0)?;
        let ticket = match &mut self.gate {
            Gate::Open => queue.start(now, least)?,
            Gate::Only(tasks) => {
                let at = tasks.iter().position(|task| task.lane == lane)?;
                let ticket = queue.start_key(now, tasks.get(at)?.key.clone())?;
                tasks.remove(at);
                Ticket { is_hurried: true, ..ticket }
            }
        };
        let task = Task { lane, key: ticket.key.clone() };
        self.runs_started += 1;
        let number = self.runs_started;
        self.topics.start(&task);
        let run = Run {
            number,
            ticket: ticket.clone(),
            rerun_after: None,
            postponed_for: None,
            writes: vec![],
            suspects: vec![],
        };
        self.runs.insert(task.clone(), run);
        Some((RunId { task, number }, ticket))
    }

    pub(crate) fn finish(&mut self, now: Instant, id: &RunId, outcome: Outcome) {
        let task = &id.task;
        let Some(run) = self.runs.remove(task) else { return };
        let asked_to_stay = run.rerun_after.or(run.postponed_for).is_some() || self.topics.wants_any(task);
        // A hook that may have seen a change since the notice may no longer have wanted it.
        let was_disturbed = run.ticket.has_other_causes
            || !run.suspects.is_empty()
            || self.lane(task.lane).is_some_and(|lane| lane.is_woken(&task.key));
        let served = matches!(outcome, Outcome::Done { .. }) && !was_disturbed;
        match outcome {
            Outcome::Gone if !asked_to_stay => self.dependencies.forget(task),
            _ => self.dependencies.finish(
                task,
                matches!(outcome, Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Gone),
            ),
        }
        let (sequel, error) = match outcome {
            Outcome::Done { every } | Outcome::Finalizing { every } => {
                (Sequel::Rest(run.rerun_after.into_iter().chain(every).min()), None)
            }
            Outcome::Gone => (Sequel::Rest(run.rerun_after), None),
            Outcome::Retry { backoff, error, .. } => (Sequel::Retry(run.capped(backoff)), Some(error)),
            Outcome::Stalled { error, every } => {
                (Sequel::Stall(run.timer_after_failure().into_iter().chain(every).min()), Some(error))
            }
            Outcome::Interrupted => (Sequel::Requeue, self.errors.get(task).cloned()),
        };
        let sequel = run.postponed_for.map_or(sequel, |delay| sequel.within(delay));
        match error {
            Some(error) => self.errors.insert(task.clone(), error),
            None => self.errors.remove(task),
        };
        if let Some(lane) = self.lane(task.lane) {
            lane.finish(now, &run.ticket, sequel);
        }
        run.writes.into_iter().for_each(|unanswered| self.doubt(task, unanswered));
        for suspect in run.suspects {
            self.wake(suspect.at, task.clone(), Cause::Change(suspect.object));
        }
        for (task, topic) in self.topics.finish(task, served) {
            self.wake(now, task, Cause::Topic(topic));
        }
    }

    /// How long `task`, which is running, would wait if it failed.
    pub(crate) fn next_delay(&self, task: &Task, backoff: Backoff) -> Option<Duration> {
        self.queue(task.lane)?.next_delay(&task.key, self.runs.get(task)?.capped(backoff))
    }

    /// Whether the run, if it ends like this, leaves its key a timer.
    pub(crate) fn asks_for_timer(&self, id: &RunId, outcome: &Outcome) -> bool {
        matches!(outcome, Outcome::Done { every: Some(_) } | Outcome::Finalizing { every: Some(_) })
            || self.runs.get(&id.task).is_some_and(|run| run.rerun_after.is_some())
    }

    pub(crate) fn depend(&mut self, id: &RunId, dependency: Dependency) {
        if self.run(id).is_some() {
            self.dependencies.record(&id.task, dependency);
        }
    }

    /// Whether `task` runs again when the state of `store` changes.
    pub(crate) fn depends_on(&self, task: &Task, store: StoreId) -> bool {
        self.dependencies.reads_state(task, store)
    }

    pub(crate) fn forget_store(&mut self, id: &RunId, store: StoreId) {
        if self.run(id).is_some() {
            self.dependencies.forget_store(&id.task, store);
        }
    }

    /// Of several delays in one run, the shortest holds.
    pub(crate) fn rerun_after(&mut self, id: &RunId, delay: Duration) {
        if let Some(run) = self.run(id) {
            run.rerun_after = Some(run.rerun_after.map_or(delay, |earlier| earlier.min(delay)));
        }
    }

    /// The run has left out a write, which the key is to send after `delay`.
    pub(crate) fn postpone(&mut self, id: &RunId, delay: Duration) {
        if let Some(run) = self.run(id) {
            run.postponed_for = Some(run.postponed_for.map_or(delay, |earlier| earlier.min(delay)));
        }
    }

    pub(crate) fn has_postponed(&mut self, id: &RunId) -> bool {
        self.run(id).is_some_and(|run| run.postponed_for.is_some())
    }

    pub(crate) fn wait_for(&mut self, id: &RunId, topic: Topic) {
        if self.run(id).is_some() {
            self.topics.wait(&id.task, topic);
        }
    }

    pub(crate) fn notify_one(&mut self, now: Instant, sender: Option<&RunId>, topic: Topic) {
        if let Some(task) = self.topics.notify_one(&topic, self.running_task(sender)) {
            self.wake(now, task, Cause::Topic(topic));
        }
    }

    pub(crate) fn notify_all(&mut self, now: Instant, sender: Option<&RunId>, topic: Topic) {
        for task in self.topics.notify_all(&topic, self.running_task(sender)) {
            self.wake(now, task, Cause::Topic(topic.clone()));
        }
    }

    pub(crate) fn begin_write(&mut self, id: &RunId, target: WriteTarget) {
        if let Some(run) = self.run(id) {
            run.writes.push(target);
        }
    }

    pub(crate) fn end_write(&mut self, id: &RunId, target: &WriteTarget, effect: WriteEffect) {
        let Some(Run { writes, suspects, .. }) = self.run(id) else { return };
        if let Some(position) = writes.iter().position(|write| write == target) {
            writes.swap_remove(position);
        }
        suspects.retain(|suspect| !suspect.is(effect));
        let is_cleared = |suspect: &mut Suspect| !writes.iter().any(|write| write.covers(&suspect.object));
        for suspect in suspects.extract_if(.., is_cleared).collect::<Vec<_>>() {
            self.wake(suspect.at, id.task.clone(), Cause::Change(suspect.object));
        }
        if matches!(effect, WriteEffect::Unknown) {
            self.doubt(&id.task, target.clone());
        }
    }

    /// Notes a write of `task` that may or may not have landed.
    pub(crate) fn doubt(&mut self, task: &Task, target: WriteTarget) {
        let doubts = self.doubts.entry(task.clone()).or_default();
        if !doubts.contains(&target) {
            doubts.push(target);
        }
    }

    pub(crate) fn take_doubts(&mut self, task: &Task) -> Vec<WriteTarget> {
        self.doubts.remove(task).unwrap_or_default()
    }

    pub(crate) fn oldest_gone(&self, task: &Task) -> Option<Arc<Entry>> {
        self.gone.get(task)?.front().cloned()
    }

    pub(crate) fn pop_gone(&mut self, task: &Task) {
        if self.gone.get_mut(task).is_some_and(|gone| gone.pop_front().is_some() && gone.is_empty()) {
            self.gone.remove(task);
        }
    }

    pub(crate) fn next_due(&self, lane: LaneId) -> Option<Instant> {
        self.lanes.get(lane.0).filter(|_| self.gate == Gate::Open)?.1.next_due()
    }

    pub(crate) fn take_stirred(&mut self) -> Vec<LaneId> {
        std::mem::take(&mut self.stirred)
    }

    pub(crate) fn set_gate(&mut self, gate: Gate) {
        self.gate = gate;
        self.stirred = (0..self.lanes.len()).map(LaneId).collect();
    }

    /// Changes one queue directly.
    pub(crate) fn stir(&mut self, id: LaneId, change: impl FnOnce(&mut Lane)) {
        self.lane(id).map(change);
        self.stirred.push(id);
    }

    pub(crate) fn queue(&self, id: LaneId) -> Option<&Lane> {
        self.lanes.get(id.0).map(|(_, lane)| lane)
    }

    /// Whether a key runs, or will for a reason other than a timer.
    pub(crate) fn is_busy(&self) -> bool {
        match &self.gate {
            Gate::Open => self.lanes.iter().any(|(_, lane)| lane.is_busy()),
            Gate::Only(tasks) => !tasks.is_empty() || !self.runs.is_empty(),
        }
    }

    pub(crate) fn runs_started(&self) -> u64 {
        self.runs_started
    }

    /// The keys of a lane whose last run failed, in order, and why.
    pub(crate) fn errors_in(&self, lane: LaneId) -> impl Iterator<Item = (&ObjectKey, &String)> {
        let from_first = self.errors.range(Task { lane, key: ObjectKey::new(None, "") }..);
        from_first.take_while(move |(task, _)| task.lane == lane).map(|(task, error)| (&task.key, error))
    }

    pub(crate) fn error_of(&self, task: &Task) -> Option<&str> {
        self.errors.get(task).map(String::as_str)
    }

    pub(crate) fn dependencies(&self) -> &Dependencies {
        &self.dependencies
    }

    pub(crate) fn take_adds(&mut self, lane: LaneId) -> u64 {
        self.lane(lane).map_or(0, Lane::take_adds)
    }

    pub(crate) fn wake(&mut self, at: Instant, task: Task, cause: Cause) {
        // A key that holds something must still run, if only to drop it.
        let holds_something =
            || self.dependencies.has(&task) || self.topics.has(&task) || self.errors.contains_key(&task);
        if self.paused.contains(&task.lane) && !holds_something() {
            return;
        }
        if let Some(lane) = self.lane(task.lane) {
            lane.wake(at, task.key, cause);
        }
        if !self.stirred.contains(&task.lane) {
            self.stirred.push(task.lane);
        }
    }

    fn lane(&mut self, id: LaneId) -> Option<&mut Lane> {
        self.lanes.get_mut(id.0).map(|(_, lane)| lane)
    }

    fn run(&mut self, id: &RunId) -> Option<&mut Run> {
        self.runs.get_mut(&id.task).filter(|run| run.number == id.number)
    }

    fn running_task<'a>(&self, id: Option<&'a RunId>) -> Option<&'a Task> {
        id.filter(|id| self.runs.get(&id.task).is_some_and(|run| run.number == id.number)).map(|id| &id.task)
    }
}
