//! Which keys a queue has, according to the caches and the term's [`KeyFilter`](crate::queue::filter::KeyFilter).

use super::Term;
use crate::{
    cache::StoreId,
    queue::{Keys, PermanentGroups, Trigger},
    types::ObjectKey,
};

impl Term {
    /// Whether this term may run hooks for the object of `store` that has this key.
    pub(crate) fn is_ours(&self, store: StoreId, key: &ObjectKey) -> bool {
        self.filter.is_ours(&self.caches().store(store).kind, key)
    }

    /// Every key of the queue that has this trigger. A group may be returned twice.
    pub(crate) fn keys_of(&self, trigger: &Trigger) -> Vec<ObjectKey> {
        let objects_of = |id| {
            let keys = self
                .caches()
                .store(id)
                .read(|store| Vec::from_iter(store.entries(None).map(|entry| entry.record.key.clone())));
            keys.into_iter().filter(move |key| self.is_ours(id, key))
        };
        let Keys::Groups { grouping, permanent } = &trigger.keys else {
            return objects_of(trigger.store).collect();
        };
        let mut keys =
            self.caches().store(trigger.store).read(|store| Vec::from_iter(store.groups(*grouping).cloned()));
        match permanent {
            PermanentGroups::One(key) => keys.push(key.clone()),
            PermanentGroups::PerObject(named) => keys.extend(objects_of(*named)),
            PermanentGroups::None => {}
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
