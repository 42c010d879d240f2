//! A term's scheduler behind its lock, and the notifications that tell dispatchers of new work.

use std::{
    any::TypeId,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, futures::Notified};

use crate::{
    cache::{OpenWatch, StoreId},
    queue::{Outcome, QueueId, QueueKey, QueueSettings, RunId, Scheduler, Trigger},
    types::{HashMap, ObjectKey, Shard},
};

/// Names a queue by the user's types, as a [`Waker`](crate::Waker) does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct QueueAddress {
    pub(crate) controller: &'static str,
    pub(crate) object: TypeId,
    pub(crate) group_key: Option<TypeId>,
}

/// A watch, with the ID by which the scheduler knows its store.
type KeptWatch = (StoreId, Arc<OpenWatch>);

#[derive(Default)]
pub(crate) struct Queues {
    scheduler: Mutex<Scheduler>,
    /// For each queue, its address and the `Notify` that wakes its dispatcher.
    dispatchers: Vec<(QueueAddress, Arc<Notify>)>,
    notifications: AtomicUsize,
    overtaken: Notify,
    /// The watches that each key has opened at run time, and so keeps running.
    watches: Mutex<HashMap<QueueKey, Vec<KeptWatch>>>,
}

impl Queues {
    pub(crate) fn of(shard: Shard) -> Self {
        Self { scheduler: Mutex::new(Scheduler::of(shard)), ..Self::default() }
    }

    pub(crate) fn add(
        &mut self,
        address: QueueAddress,
        trigger: Trigger,
        settings: QueueSettings,
        has_work: Arc<Notify>,
    ) -> QueueId {
        self.dispatchers.push((address, has_work));
        self.scheduler.get_mut().add_queue(trigger, settings)
    }

    /// Calls `act` with the scheduler locked, then wakes the dispatchers whose queues have changed.
    ///
    /// `act` must not read a store. Stores call this method while they are locked, so that could deadlock.
    pub(crate) fn schedule<T>(&self, act: impl FnOnce(&mut Scheduler) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        let (result, dirty) = (act(&mut scheduler), scheduler.take_dirty());
        let has_overtaken = scheduler.take_overtaken();
        drop(scheduler);
        if has_overtaken {
            self.overtaken.notify_waiters();
        }
        for (_, has_work) in dirty.iter().filter_map(|queue| self.dispatchers.get(queue.0)) {
            self.notifications.fetch_add(1, Ordering::Relaxed);
            has_work.notify_one();
        }
        result
    }

    /// Completes when any running key is first woken. That counts from this call, and not from the first poll.
    pub(crate) fn next_overtaking(&self) -> Notified<'_> {
        self.overtaken.notified()
    }

    /// How often a dispatcher has been woken so far.
    pub(crate) fn notifications(&self) -> usize {
        self.notifications.load(Ordering::Relaxed)
    }

    /// The queue keys for `key` in each queue whose address `is_wanted`.
    pub(crate) fn find(&self, key: &ObjectKey, is_wanted: impl Fn(&QueueAddress) -> bool) -> Vec<QueueKey> {
        let queues = self.dispatchers.iter().enumerate().filter(|(_, (address, _))| is_wanted(address));
        queues.map(|(id, _)| QueueKey { queue: QueueId(id), key: key.clone() }).collect()
    }

    /// Keeps `watch` running until the key has a successful run that does not open the watch.
    pub(crate) fn keep_watch(&self, key: &QueueKey, id: StoreId, watch: &Arc<OpenWatch>) {
        let mut watches = self.watches.lock();
        let held = watches.entry(key.clone()).or_default();
        if !held.iter().any(|(_, held)| Arc::ptr_eq(held, watch)) {
            held.push((id, watch.clone()));
        }
    }

    /// Returns a key to its queue, and releases the watches that the key no longer opens.
    pub(crate) fn finish_run(&self, now: Instant, run: &RunId, outcome: Outcome) {
        // Freeing a watch's cache is slow, so the released watches are dropped outside the locks.
        let _dropped_after_the_locks = self.schedule(|scheduler| {
            scheduler.finish(now, run, outcome);
            let (key, mut watches) = (&run.queue_key, self.watches.lock());
            let (kept, released): (Vec<_>, Vec<_>) = watches
                .remove(key)?
                .into_iter()
                .partition(|(id, _)| scheduler.dependencies().reads_state(key, *id));
            watches.extend((!kept.is_empty()).then(|| (key.clone(), kept)));
            Some(released)
        });
    }

    pub(super) fn clear(&self) {
        let _scheduler = std::mem::take(&mut *self.scheduler.lock());
        let _watches = std::mem::take(&mut *self.watches.lock());
    }
}
