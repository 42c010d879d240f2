//! Defines which keys a queue has, and which of those keys a change to an object wakes.

use super::filter::Relevance;
use crate::{
    cache::{Change, GroupingId, StoreId},
    types::{ObjectKey, Part},
};

#[derive(Clone, Debug)]
pub(crate) struct Trigger {
    /// The store of the objects that the queue reconciles, one by one or in groups.
    pub(crate) store: StoreId,
    /// The parts of an object whose change wakes a key, or `None` if every change does.
    pub(crate) parts: Option<Vec<Part>>,
    pub(crate) keys: Keys,
}

#[derive(Clone, Debug)]
pub(crate) enum Keys {
    Objects { reports_gone: bool },
    Groups { grouping: GroupingId, permanent: PermanentGroups },
}

/// The groups that exist even with no members.
#[derive(Clone, Debug)]
pub(crate) enum PermanentGroups {
    None,
    /// The single group that holds all objects.
    One(ObjectKey),
    /// A group for each object of this store.
    PerObject(StoreId),
}

impl Trigger {
    /// The stores whose objects make up the queue's keys.
    pub(crate) fn stores(&self) -> impl Iterator<Item = StoreId> {
        let named = match self.keys {
            Keys::Groups { permanent: PermanentGroups::PerObject(named), .. } => Some(named),
            _ => None,
        };
        [self.store].into_iter().chain(named)
    }

    /// The keys that `change` wakes, apart from the keys that read the object.
    pub(crate) fn keys_woken_by(
        &self,
        store: StoreId,
        change: &Change,
        relevance: Relevance,
    ) -> Vec<ObjectKey> {
        let (is_of_the_kind, Relevance { is_key, was_key, is_member }) = (store == self.store, relevance);
        let Keys::Groups { grouping, permanent } = &self.keys else {
            return Vec::from_iter(
                (is_of_the_kind && (is_key || was_key) && self.counts(change)).then(|| change.key.clone()),
            );
        };
        let mut keys = Vec::new();
        if is_of_the_kind && is_member {
            let [old, new] = [&change.old, &change.new].map(|side| {
                let groups = side.iter().flat_map(|entry| entry.groups());
                groups.filter(|(id, _)| id == grouping).map(|(_, key)| key.clone()).collect::<Vec<_>>()
            });
            if old != new || self.counts(change) {
                keys.extend(old.into_iter().chain(new));
            }
        }
        let came_or_went = change.old.is_none() || change.vanished().is_some();
        if is_key && came_or_went && matches!(permanent, PermanentGroups::PerObject(named) if *named == store)
        {
            keys.push(change.key.clone());
        }
        keys
    }

    fn counts(&self, change: &Change) -> bool {
        match (&self.parts, &change.old, &change.new) {
            (Some(parts), Some(old), Some(new)) => {
                let digests = old.parts.as_ref().zip(new.parts.as_ref());
                old.error.is_some() != new.error.is_some()
                    || digests.is_none_or(|(old, new)| old.differs_in(new, parts))
            }
            _ => true,
        }
    }
}
