//! Which keys a queue has, according to the caches and the term's [`KeyFilter`](crate::queue::filter::KeyFilter).

use std::{collections::BTreeSet, sync::Arc};

use super::Term;
use crate::{
    cache::{Entry, NamespaceStanding, SharedStore, StoreId},
    queue::{Keys, PermanentGroups, Trigger},
    types::ObjectKey,
};

impl Term {
    /// Whether this term may run hooks for the object of `store` that has this key.
    pub(crate) fn is_ours(&self, store: StoreId, key: &ObjectKey) -> bool {
        self.filter.is_ours(self.caches().store(store), key)
    }

    /// Every key of the queue that has this trigger. A group may be returned twice.
    pub(crate) fn keys_of(&self, trigger: &Trigger) -> Vec<ObjectKey> {
        let objects_of = |id, is_wanted: &dyn Fn(&SharedStore, &Entry) -> bool| {
            let shared = self.caches().store(id);
            shared.read(|store| {
                let entries = store.entries(None).filter(|entry| is_wanted(shared, entry));
                Vec::from_iter(entries.map(|entry| entry.record.key.clone()))
            })
        };
        let Keys::Groups { permanent, .. } = &trigger.keys else {
            return objects_of(trigger.store, &|store, entry| self.filter.has_work_for(store, entry));
        };
        let mut keys = self.groups_with_members(trigger);
        match permanent {
            PermanentGroups::One(key) => keys.extend(self.filter.shard.has(key).then(|| key.clone())),
            PermanentGroups::PerObject(named) => {
                keys.extend(objects_of(*named, &|store, entry| self.filter.is_ours(store, &entry.record.key)))
            }
            PermanentGroups::None => {}
        }
        keys
    }

    /// The groups of this term that have a member in a namespace that is served.
    pub(crate) fn groups_with_members(&self, trigger: &Trigger) -> Vec<ObjectKey> {
        let Keys::Groups { grouping, .. } = trigger.keys else { return Vec::new() };
        let shared = self.caches().store(trigger.store);
        let is_served =
            |member: &Arc<Entry>| shared.standing_of(&member.record.key) == NamespaceStanding::Served;
        shared.read(|store| {
            let groups = store.groups(grouping).filter(|group| self.filter.shard.has(group));
            groups.filter(|group| store.members(grouping, group).any(is_served)).cloned().collect()
        })
    }

    /// The keys that have to run when `namespace` starts or stops being served: its objects, and their groups.
    pub(crate) fn keys_touching(&self, trigger: &Trigger, namespace: &str) -> BTreeSet<ObjectKey> {
        let entries_of = |id| {
            let shared = self.caches().store(id);
            shared.read(|store| match shared.selected_namespaces() {
                Some(_) => Vec::from_iter(store.entries(Some(namespace)).cloned()),
                None if shared.kind.is_namespace() => {
                    Vec::from_iter(store.get(&ObjectKey::new(None, namespace)))
                }
                None => Vec::new(),
            })
        };
        let keys_of = |id| entries_of(id).into_iter().map(|entry| entry.record.key.clone());
        let Keys::Groups { grouping, permanent } = &trigger.keys else {
            return keys_of(trigger.store).collect();
        };
        let members = entries_of(trigger.store);
        let groups = members.iter().flat_map(|member| member.groups()).filter(|(id, _)| id == grouping);
        let mut keys = BTreeSet::from_iter(groups.map(|(_, group)| group.clone()));
        if let PermanentGroups::PerObject(named) = permanent {
            keys.extend(keys_of(*named));
        }
        keys
    }

    /// Whether `key` is a group that exists even with no members.
    pub(crate) fn is_permanent_group(&self, trigger: &Trigger, key: &ObjectKey) -> bool {
        match &trigger.keys {
            Keys::Groups { permanent: PermanentGroups::One(only), .. } => only == key,
            Keys::Groups { permanent: PermanentGroups::PerObject(named), .. } => {
                self.caches().store(*named).record(key).is_some() && self.is_ours(*named, key)
            }
            Keys::Groups { permanent: PermanentGroups::None, .. } | Keys::Objects { .. } => false,
        }
    }
}
