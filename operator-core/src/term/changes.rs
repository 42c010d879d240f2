//! Passes changes in the caches to a term's scheduler, and reports the objects that do not decode.

use std::collections::BTreeSet;

use super::Term;
use crate::{
    cache::{Change, Entry, Record, SharedStore, StoreId, Subscriber},
    events::ObjectRef,
    queue::ReadScope,
    types::Digest,
};

impl Subscriber for Term {
    fn changed(&self, store: &SharedStore, changes: &[Change]) {
        let now = self.env().now();
        self.queues.schedule(|scheduler| {
            for change in changes {
                let is_ours = self.filter.is_ours(&store.kind, &change.key);
                scheduler.changed(now, &store.kind, store.id, change, is_ours);
            }
        });
        for change in changes {
            change.vanished().inspect(|last| self.memory().forget(&last.record.uid));
            if let Some(entry) = &change.new {
                self.report_if_undecodable(store, entry);
                if entry.record.orphans_children {
                    self.memory().orphaning.insert(Digest::of(&*entry.record.uid));
                }
            }
        }
    }

    fn state_changed(&self, store: &SharedStore) {
        self.queues.schedule(|scheduler| {
            scheduler.kind_changed(self.env().now(), &store.kind, store.id, ReadScope::State)
        });
    }

    fn definition_changed(&self, store: &SharedStore) {
        let now = self.env().now();
        self.queues
            .schedule(|scheduler| scheduler.kind_changed(now, &store.kind, store.id, ReadScope::Definition));
    }
}

impl Term {
    /// The stores whose problems this term reports in Events. Only the leader reports, so that replicas
    /// do not repeat each other.
    pub(crate) fn reported_stores(&self) -> BTreeSet<StoreId> {
        let leading = self.controllers.iter().filter(|controller| !controller.every_replica);
        leading.flat_map(|controller| controller.stores.iter().copied()).collect()
    }

    pub(crate) fn report_if_undecodable(&self, store: &SharedStore, entry: &Entry) {
        if let Some(error) = entry.error.as_ref().filter(|_| self.reported_stores().contains(&store.id)) {
            self.report(store, &entry.record, "Undecodable", error.about(&entry.record.key).to_string());
        }
    }

    /// Records a Warning Event on `object`.
    pub(crate) fn report(&self, store: &SharedStore, object: &Record, reason: &str, note: String) {
        self.recorder.warn(ObjectRef::of(&store.kind, object), &self.caches().operator, reason, note);
    }
}
