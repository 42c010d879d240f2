//! Decides which keys a change or a notification wakes, across all the queues of one term.
//!
//! To drive it, report changes with [`changed`](Scheduler::changed) and take due keys with [`start`](Scheduler::start).
//! Return each key with [`finish`](Scheduler::finish). After any call, [`take_dirty`](Scheduler::take_dirty) names the
//! queues whose dispatchers should look for work.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::{
    QueueId, QueueKey,
    dependencies::{Dependencies, Dependency, ReadScope},
    filter::Relevance,
    gate::Gate,
    hook_queue::HookQueue,
    own_writes::{DeferredChange, OwnWrite, WriteEffect},
    ready::Priority,
    run::{ActiveRun, Outcome, RunId},
    topics::{Topic, Topics},
    triggers::Trigger,
    work_queue::{QueueSettings, WorkItem},
};
use crate::{
    cache::{Change, StoreId},
    types::{Backoff, Cause, ChangedObject, HashMap, KindInfo, ObjectKey, Shard},
};

/// A run of every key of a queue.
#[derive(Clone, Copy)]
pub(crate) enum Pass {
    /// The pass that follows init.
    First,
    /// The pass with which a test checks that nothing is written twice.
    Second,
}

/// Which of a topic's waiters a notification is for.
#[derive(Clone, Copy)]
pub(crate) enum Waiters {
    One,
    All,
}

#[derive(Default)]
pub(crate) struct Scheduler {
    /// No key of another shard is ever queued.
    shard: Shard,
    queues: Vec<HookQueue>,
    runs: HashMap<QueueKey, ActiveRun>,
    dependencies: Dependencies,
    topics: Topics,
    dirty: Vec<QueueId>,
    has_overtaken: bool,
    runs_started: u64,
    gate: Gate,
}

impl Scheduler {
    pub(crate) fn of(shard: Shard) -> Self {
        Self { shard, ..Self::default() }
    }

    pub(crate) fn add_queue(&mut self, trigger: Trigger, settings: QueueSettings) -> QueueId {
        self.queues.push(HookQueue::new(trigger, settings));
        QueueId(self.queues.len() - 1)
    }

    /// `None` once the term is over and its scheduler has been emptied.
    pub(crate) fn queue(&self, id: QueueId) -> Option<&HookQueue> {
        self.queues.get(id.0)
    }

    pub(crate) fn queue_mut(&mut self, id: QueueId) -> Option<&mut HookQueue> {
        self.queues.get_mut(id.0)
    }

    pub(crate) fn set_paused(&mut self, id: QueueId, is_paused: bool) {
        self.edit(id, |queue| queue.is_paused = is_paused);
    }

    pub(crate) fn enqueue_pass(&mut self, now: Instant, id: QueueId, pass: Pass, keys: Vec<ObjectKey>) {
        let shard = self.shard;
        self.edit(id, |queue| {
            keys.into_iter().filter(|key| shard.has(key)).for_each(|key| match pass {
                Pass::First => queue.keys.seed(now, key),
                Pass::Second => queue.keys.revisit(now, key),
            })
        });
    }

    /// Wakes the object's own key, its groups, and the keys that read the object.
    pub(crate) fn changed(
        &mut self,
        now: Instant,
        kind: &Arc<KindInfo>,
        store: StoreId,
        change: &Change,
        relevance: Relevance,
    ) {
        let object = ChangedObject {
            kind: kind.clone(),
            key: change.key.clone(),
            member: None,
            is_gone: change.new.is_none(),
        };
        let (mut woken, mut deleted) =
            (Vec::from_iter(self.dependencies.readers(store, change).cloned()), Vec::new());
        for (position, queue) in self.queues.iter_mut().enumerate() {
            let queue_key = |key| QueueKey { queue: QueueId(position), key };
            woken.extend(queue.trigger.keys_woken_by(store, change, relevance).into_iter().map(queue_key));
            if relevance.is_key && queue.note_deletion(store, change) {
                deleted.push(queue_key(change.key.clone()));
            }
        }
        // A key runs even if it deleted its own object, to call `#[on_gone]` and to drop its dependencies.
        woken.retain(|key| {
            !self.runs.get_mut(key).is_some_and(|run| run.own_writes.defer(now, &object, change))
        });
        deleted.into_iter().chain(woken).for_each(|key| self.wake(now, key, Cause::Change(object.clone())));
    }

    /// Wakes the keys that read an object in a member cluster. `store` is an ID from [`StoreId::in_member`].
    pub(crate) fn changed_in_member(
        &mut self,
        now: Instant,
        object: &ChangedObject,
        store: StoreId,
        change: &Change,
    ) {
        for key in Vec::from_iter(self.dependencies.readers(store, change).cloned()) {
            if !self.runs.get_mut(&key).is_some_and(|run| run.own_writes.defer(now, object, change)) {
                self.wake(now, key, Cause::Change(object.clone()));
            }
        }
    }

    /// Wakes the keys that have used the member cluster `name`, and with `is_listed_anew` also the keys that have
    /// listed the members.
    pub(crate) fn member_changed(&mut self, now: Instant, name: &Arc<str>, is_listed_anew: bool) {
        let scopes = [ReadScope::Name(ObjectKey::new(None, name)), ReadScope::All];
        for scope in scopes.into_iter().chain(is_listed_anew.then_some(ReadScope::State)) {
            for key in Vec::from_iter(self.dependencies.readers_of(StoreId::MEMBERS, scope).cloned()) {
                self.wake(now, key, Cause::Member(name.clone()));
            }
        }
    }

    /// Wakes the keys that depend on the state or the definition of a kind, as opposed to its objects.
    pub(crate) fn kind_changed(&mut self, now: Instant, kind: &KindInfo, store: StoreId, scope: ReadScope) {
        for key in Vec::from_iter(self.dependencies.readers_of(store, scope).cloned()) {
            self.wake(now, key, Cause::Kind(kind.kind.clone()));
        }
    }

    /// Wakes one or all of the keys that wait for `topic`. A `sender` that is still running is not woken
    /// by its own notification.
    pub(crate) fn notify(&mut self, now: Instant, sender: Option<&RunId>, topic: &Topic, waiters: Waiters) {
        let sender = sender.filter(|id| self.run(id).is_some()).map(|id| &id.queue_key);
        let woken = match waiters {
            Waiters::One => Vec::from_iter(self.topics.notify_one(topic, sender)),
            Waiters::All => self.topics.notify_all(topic, sender),
        };
        woken.into_iter().for_each(|key| self.wake(now, key, Cause::Topic(topic.clone())));
    }

    pub(crate) fn wake(&mut self, at: Instant, queue_key: QueueKey, cause: Cause) {
        let Some(queue) = self.queue(queue_key.queue).filter(|_| self.shard.has(&queue_key.key)) else {
            return;
        };
        // In a paused queue, a key that has dependencies, topics or an error must still run later, if
        // only to drop that state.
        let has_state = || {
            self.dependencies.has(&queue_key)
                || self.topics.has(&queue_key)
                || queue.errors.contains_key(&queue_key.key)
                || queue.waits.contains_key(&queue_key.key)
        };
        if !queue.is_paused || has_state() {
            self.has_overtaken |= self.runs.contains_key(&queue_key) && !queue.keys.is_woken(&queue_key.key);
            self.edit(queue_key.queue, |queue| queue.keys.wake(at, queue_key.key, cause));
        }
    }

    /// Ends the backoff of every key.
    pub(crate) fn hurry(&mut self, now: Instant) {
        (0..self.queues.len()).for_each(|id| self.edit(QueueId(id), |queue| queue.keys.hurry(now)));
    }

    pub(crate) fn take_dirty(&mut self) -> Vec<QueueId> {
        std::mem::take(&mut self.dirty)
    }

    /// Whether a running key has been woken for the first time in its run, since the last call.
    pub(crate) fn take_overtaken(&mut self) -> bool {
        std::mem::take(&mut self.has_overtaken)
    }

    /// The earliest time at which a key that waits for a timer, a backoff or a debounce becomes due.
    pub(crate) fn next_due(&self, id: QueueId) -> Option<Instant> {
        self.queue(id).filter(|_| self.gate == Gate::Open)?.keys.next_due()
    }

    /// Starts the next due key whose priority is `least` or higher, if the queue is below its concurrency limit.
    pub(crate) fn start(
        &mut self,
        now: Instant,
        queue: QueueId,
        least: Priority,
    ) -> Option<(RunId, WorkItem)> {
        let item = self.gate.start(now, queue, &mut self.queues.get_mut(queue.0)?.keys, least)?;
        let queue_key = QueueKey { queue, key: item.key.clone() };
        self.runs_started += 1;
        self.topics.start(&queue_key);
        self.runs.insert(queue_key.clone(), ActiveRun::new(self.runs_started, item.clone()));
        Some((RunId { queue_key, number: self.runs_started }, item))
    }

    /// `None` if the run has finished.
    pub(crate) fn run(&mut self, id: &RunId) -> Option<&mut ActiveRun> {
        self.runs.get_mut(&id.queue_key).filter(|run| run.number == id.number)
    }

    pub(crate) fn depend(&mut self, id: &RunId, dependency: Dependency) {
        if self.run(id).is_some() {
            self.dependencies.record(&id.queue_key, dependency);
        }
    }

    pub(crate) fn forget_store(&mut self, id: &RunId, store: StoreId) {
        if self.run(id).is_some() {
            self.dependencies.forget_store(&id.queue_key, store);
        }
    }

    pub(crate) fn wait_for(&mut self, id: &RunId, topic: Topic) {
        if self.run(id).is_some() {
            self.topics.wait(&id.queue_key, topic);
        }
    }

    pub(crate) fn end_write(&mut self, id: &RunId, write: &OwnWrite, effect: WriteEffect) {
        let released = self.run(id).map(|run| run.own_writes.end(write, effect));
        self.wake_for(&id.queue_key, released.unwrap_or_default());
    }

    /// Notes that `#[on_gone]` has seen the oldest deleted object of the key.
    pub(crate) fn pop_deleted(&mut self, QueueKey { queue, key }: &QueueKey) {
        self.edit(*queue, |queue| queue.pop_deleted(key));
    }

    /// How long a running key would wait if its run failed.
    pub(crate) fn next_delay(&self, queue_key: &QueueKey, backoff: Backoff) -> Option<Duration> {
        self.queue(queue_key.queue)?
            .keys
            .next_delay(&queue_key.key, self.runs.get(queue_key)?.capped(backoff))
    }

    pub(crate) fn finish(&mut self, now: Instant, RunId { queue_key, .. }: &RunId, outcome: Outcome) {
        let (Some(run), Some(queue)) = (self.runs.remove(queue_key), self.queues.get_mut(queue_key.queue.0))
        else {
            return;
        };
        let asked_to_be_woken =
            run.leaves_timer(&outcome) || run.has_postponed() || self.topics.wants_any(queue_key);
        match outcome {
            Outcome::Gone if !asked_to_be_woken => self.dependencies.forget(queue_key),
            _ => self.dependencies.finish(queue_key, outcome.is_success()),
        }
        // If something else also woke this key, the hook may not have used its notification. The notification is then
        // passed to the next waiter.
        let had_other_causes = run.item.has_other_causes
            || !run.own_writes.deferred.is_empty()
            || queue.keys.is_woken(&queue_key.key);
        let used_notification = matches!(outcome, Outcome::Done { .. }) && !had_other_causes;
        queue.finish(now, &run, outcome);
        self.wake_for(queue_key, run.own_writes.deferred);
        for (next, topic) in self.topics.finish(queue_key, used_notification) {
            self.wake(now, next, Cause::Topic(topic));
        }
    }

    pub(crate) fn dependencies(&self) -> &Dependencies {
        &self.dependencies
    }

    /// How many keys have fallen due since the last call, for the metric `workqueue_adds_total`.
    pub(crate) fn take_adds(&mut self, id: QueueId) -> u64 {
        self.queues.get_mut(id.0).map_or(0, |queue| queue.keys.take_adds())
    }

    fn wake_for(&mut self, queue_key: &QueueKey, changes: Vec<DeferredChange>) {
        for change in changes {
            self.wake(change.at, queue_key.clone(), Cause::Change(change.object));
        }
    }

    fn edit(&mut self, id: QueueId, edit: impl FnOnce(&mut HookQueue)) {
        self.queues.get_mut(id.0).map(edit);
        self.dirty.extend((!self.dirty.contains(&id)).then_some(id));
    }
}

/// The methods that only the test tools use.
impl Scheduler {
    pub(crate) fn set_gate(&mut self, gate: Gate) {
        (self.gate, self.dirty) = (gate, (0..self.queues.len()).map(QueueId).collect());
    }

    /// How many runs have started so far, or `None` if a key is running or will run for a reason other than a timer.
    pub(crate) fn runs_if_idle(&self) -> Option<u64> {
        let is_busy = match &self.gate {
            Gate::Open => self.queues.iter().any(|queue| queue.keys.is_busy()),
            Gate::Only(allowed) => !allowed.is_empty() || !self.runs.is_empty(),
        };
        (!is_busy).then_some(self.runs_started)
    }
}

#[cfg(test)]
mod tests;
