//! Passes changes in the caches to a term's scheduler, and reports the objects that do not decode.

use std::collections::BTreeSet;

use super::{Term, TermRole};
use crate::{
    cache::{Change, Entry, NamespaceStanding, Record, SharedStore, StoreId, Subscriber},
    events::ObjectRef,
    queue::ReadScope,
    telemetry::{ObjectName, incidents::Deletion},
    types::{ChangedObject, Digest},
};

impl Subscriber for Term {
    fn changed(&self, store: &SharedStore, changes: &[Change]) {
        let now = self.env().now();
        self.queues().schedule(|scheduler| {
            for change in changes {
                if self.role() == TermRole::Remote {
                    let object = ChangedObject {
                        is_gone: change.new.is_none(),
                        ..self.changed_object(&store.kind, change.key.clone())
                    };
                    scheduler.changed_in_member(now, &object, self.scheduled_id(store.id), change);
                } else {
                    scheduler.changed(
                        now,
                        &store.kind,
                        store.id,
                        change,
                        self.filter.relevance(store, change),
                    );
                }
            }
        });
        for change in changes {
            change.vanished().inspect(|last| self.memory().forget(&last.record.uid));
            if let Some(history) =
                self.telemetry().history.as_ref().filter(|_| change.new.is_none() && store.is_for_hooks())
            {
                let object = ObjectName {
                    kind: store.kind.clone(),
                    key: change.key.clone(),
                    member: self.member_name(),
                };
                let is_uncertain = !store.source.selectors.is_empty();
                history.lock().incidents.add_deletion(Deletion { object, at: now, is_uncertain });
            }
            if let Some(entry) = &change.new {
                self.report_if_undecodable(store, entry);
                if entry.record.orphans_children {
                    self.memory().orphaning.insert(Digest::of(&*entry.record.uid));
                }
            }
        }
    }

    fn state_changed(&self, store: &SharedStore) {
        let (now, id) = (self.env().now(), self.scheduled_id(store.id));
        // Whether a hook can work in a member depends on the member's declared stores.
        let cluster = self.remote_cluster().filter(|_| self.caches().is_declared(store.id));
        let aliases = cluster.map(|cluster| cluster.aliases.lock().clone()).unwrap_or_default();
        self.queues().schedule(|scheduler| {
            scheduler.kind_changed(now, &store.kind, id, ReadScope::State);
            aliases.iter().for_each(|member| scheduler.member_changed(now, &member.name, false));
        });
    }

    fn definition_changed(&self, store: &SharedStore) {
        let (now, id) = (self.env().now(), self.scheduled_id(store.id));
        self.queues()
            .schedule(|scheduler| scheduler.kind_changed(now, &store.kind, id, ReadScope::Definition));
    }
}

impl Term {
    /// The stores whose problems this term reports in Events. The work on every replica reports nothing, so that
    /// replicas do not repeat each other.
    pub(crate) fn reported_stores(&self) -> BTreeSet<StoreId> {
        let leading = self.controllers.iter().filter(|controller| !controller.every_replica);
        leading.flat_map(|controller| controller.stores.iter().copied()).collect()
    }

    /// Reports every object that does not decode, in the namespaces that are meant.
    pub(crate) fn report_undecodable(&self, is_meant: impl Fn(Option<&str>) -> bool) {
        for store in self.reported_stores().into_iter().map(|id| self.caches().store(id)) {
            store.read(|objects| {
                let meant = objects.undecodable().filter(|entry| is_meant(entry.record.key.namespace()));
                meant.for_each(|entry| self.report_if_undecodable(store, entry))
            });
        }
    }

    fn report_if_undecodable(&self, store: &SharedStore, Entry { record, error, .. }: &Entry) {
        let is_ours = || {
            let owner = store.routes().and_then(|routes| routes.owner_of(record));
            self.reported_stores().contains(&store.id)
                && self.filter.shard.has(owner.as_ref().unwrap_or(&record.key))
                && store.standing_of(&record.key) == NamespaceStanding::Served
        };
        if let Some(error) = error.as_ref().filter(|_| is_ours()) {
            self.report(store, record, "Undecodable", error.about(&record.key).to_string());
        }
    }

    /// Records a Warning Event on `object`.
    pub(crate) fn report(&self, store: &SharedStore, object: &Record, reason: &str, note: String) {
        self.recorder.warn(ObjectRef::of(&store.kind, object), &self.caches().operator, reason, note);
    }
}
