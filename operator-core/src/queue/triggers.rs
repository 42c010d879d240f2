//! Which keys a lane has, and which of them a change to an object concerns.

use crate::{
    cache::{
        StoreId,
        catalog::Caches,
        entry::GroupingId,
        store::{Change, Store},
    },
    vocabulary::{key::ObjectKey, part::Part},
};

#[derive(Clone, Debug)]
pub(crate) struct Trigger {
    /// The objects that the lane reconciles, one by one or in groups.
    pub(crate) store: StoreId,
    /// The parts whose change counts, or `None` for all.
    pub(crate) parts: Option<Vec<Part>>,
    pub(crate) keys: Keys,
}

#[derive(Clone, Debug)]
pub(crate) enum Keys {
    Objects { reports_gone: bool },
    Groups { grouping: GroupingId, standing: Standing },
}

/// The groups that exist even with no members.
#[derive(Clone, Debug)]
pub(crate) enum Standing {
    None,
    /// The one group of everything.
    One(ObjectKey),
    /// A group for each object of this store.
    PerObject(StoreId),
}

impl Trigger {
    /// The stores whose objects make up the lane's keys.
    pub(crate) fn stores(&self) -> impl Iterator<Item = StoreId> {
        let named = match self.keys {
            Keys::Groups { standing: Standing::PerObject(named), .. } => Some(named),
            _ => None,
        };
        [self.store].into_iter().chain(named)
    }

    /// The keys that the lane has because of what that store holds.
    pub(crate) fn keys_in(&self, caches: &Caches, id: StoreId) -> Vec<ObjectKey> {
        let shared = caches.store(id);
        shared.read(|store| self.keys_among(id, store, |key| !caches.namespaces.leave_out(&shared.kind, key)))
    }

    fn keys_among(&self, id: StoreId, store: &Store, is_key: impl Fn(&ObjectKey) -> bool) -> Vec<ObjectKey> {
        let objects = || store.entries(None).map(|entry| entry.record.key.clone()).filter(&is_key);
        let Keys::Groups { grouping, standing } = &self.keys else { return objects().collect() };
        let mut keys = Vec::new();
        if id == self.store {
            keys.extend(store.groups(*grouping).cloned());
        }
        match standing {
            Standing::One(key) => keys.push(key.clone()),
            Standing::PerObject(named) if *named == id => keys.extend(objects()),
            Standing::PerObject(_) | Standing::None => {}
        }
        keys
    }

    /// Whether `key` is among [`keys_in`](Self::keys_in).
    pub(crate) fn has_key(&self, caches: &Caches, id: StoreId, key: &ObjectKey) -> bool {
        let shared = caches.store(id);
        let is_object = shared.record(key).is_some() && !caches.namespaces.leave_out(&shared.kind, key);
        let Keys::Groups { grouping, standing } = &self.keys else { return is_object };
        (id == self.store && shared.read(|store| store.members(*grouping, key).next().is_some()))
            || match standing {
                Standing::One(only) => only == key,
                Standing::PerObject(named) => *named == id && is_object,
                Standing::None => false,
            }
    }

    /// The keys that `change` wakes, apart from those that read the object. `is_key` is whether the object can be one.
    pub(crate) fn keys_woken_by(&self, store: StoreId, change: &Change, is_key: bool) -> Vec<ObjectKey> {
        let is_ours = store == self.store;
        let Keys::Groups { grouping, standing } = &self.keys else {
            return Vec::from_iter((is_ours && is_key && self.counts(change)).then(|| change.key.clone()));
        };
        let mut keys = Vec::new();
        if is_ours {
            let [old, new] = [&change.old, &change.new].map(|side| {
                let groups = side.iter().flat_map(|entry| entry.groups());
                groups.filter(|(id, _)| id == grouping).map(|(_, key)| key.clone()).collect::<Vec<_>>()
            });
            if old != new || self.counts(change) {
                keys.extend(old.into_iter().chain(new));
            }
        }
        let came_or_went = change.old.is_none() || change.vanished().is_some();
        if is_key && came_or_went && matches!(standing, Standing::PerObject(named) if *named == store) {
            keys.push(change.key.clone());
        }
        keys
    }

    fn counts(&self, change: &Change) -> bool {
        match (&self.parts, &change.old, &change.new) {
            (Some(parts), Some(old), Some(new)) => {
                old.error.is_some() != new.error.is_some() || old.record.differs_in(&new.record, parts)
            }
            _ => true,
        }
    }
}
