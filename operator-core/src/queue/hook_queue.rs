//! The work queue of one hook, with what has to be remembered about its keys between runs.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
    time::Instant,
};

use super::{
    run::{ActiveRun, Outcome},
    triggers::{Keys, Trigger},
    work_queue::{QueueSettings, WorkQueue},
};
use crate::{
    cache::{Change, Entry, StoreId},
    types::{HashMap, ObjectKey, marks},
};

/// The queue of a controller's hooks for the objects of one kind, or of one `#[reconcile_all]` hook.
pub(crate) struct HookQueue {
    pub(super) trigger: Trigger,
    pub(crate) keys: WorkQueue,
    /// Why each key's last run failed.
    pub(crate) errors: BTreeMap<ObjectKey, String>,
    /// What each key waits for, if its last run ended by waiting or found its object paused.
    pub(crate) waits: BTreeMap<ObjectKey, String>,
    /// The keys whose objects `only_if` rejects. It is filled only for the status page.
    pub(crate) rejected: BTreeSet<ObjectKey>,
    /// True while the controller waits for a kind. Changes are ignored meanwhile, because init and the first pass that
    /// follow the pause cover every object.
    pub(super) is_paused: bool,
    /// The deleted objects that `#[on_gone]` has yet to see, oldest first.
    deleted: HashMap<ObjectKey, VecDeque<Arc<Entry>>>,
}

impl HookQueue {
    pub(super) fn new(trigger: Trigger, settings: QueueSettings) -> Self {
        let (errors, waits, rejected, is_paused, deleted) = Default::default();
        Self { trigger, keys: WorkQueue::new(settings), errors, waits, rejected, is_paused, deleted }
    }

    /// Returns whether `change` deletes the object of one of this queue's keys. If so, keeps the deleted object for
    /// `#[on_gone]`, provided that the queue has such a hook and is not paused.
    pub(super) fn note_deletion(&mut self, store: StoreId, change: &Change) -> bool {
        let (Some(last), Keys::Objects { reports_gone }) = (change.vanished(), &self.trigger.keys) else {
            return false;
        };
        if self.trigger.store == store && *reports_gone && !self.is_paused {
            self.deleted.entry(change.key.clone()).or_default().push_back(last.clone());
        }
        self.trigger.store == store
    }

    pub(crate) fn oldest_deleted(&self, key: &ObjectKey) -> Option<Arc<Entry>> {
        self.deleted.get(key)?.front().cloned()
    }

    pub(super) fn pop_deleted(&mut self, key: &ObjectKey) {
        if self.deleted.get_mut(key).is_some_and(|all| all.pop_front().is_some() && all.is_empty()) {
            self.deleted.remove(key);
        }
    }

    pub(super) fn finish(&mut self, now: Instant, run: &ActiveRun, outcome: Outcome) {
        self.keys.finish(now, &run.item, run.requeue(&outcome));
        let (error, wait) = match outcome {
            Outcome::Interrupted => return,
            Outcome::Retry { error, .. } | Outcome::Stalled { error, .. } => (Some(error), None),
            Outcome::Waiting { message, .. } => (None, Some(message)),
            Outcome::Paused => (None, Some(paused_note())),
            Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Gone => (None, None),
        };
        for (texts, text) in [(&mut self.errors, error), (&mut self.waits, wait)] {
            match text {
                Some(text) => texts.insert(run.item.key.clone(), text),
                None => texts.remove(&run.item.key),
            };
        }
    }
}

/// What a paused key is shown to wait for.
pub(crate) fn paused_note() -> String {
    format!("paused by the annotation {}", marks::PAUSED)
}
