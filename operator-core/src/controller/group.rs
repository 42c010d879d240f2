//! Groups of objects.

use std::{fmt, iter::Map, slice, sync::Arc};

use crate::{
    cache::{StoreId, entry::Entry},
    context::{cached::Cx, reader::AnyCx},
    handle::{group_key::GroupKey, listing::Undecodable},
    queue::dependencies::Scope,
    vocabulary::{error::Error, key::ObjectKey, kind::Kind},
};

/// All the objects of kind `K` that share the key `G`, as `#[reconcile_all]` gets them.
///
/// The members are a snapshot, ordered by namespace and name. They include objects that are being
/// deleted. A group can be empty: that is how a hook learns that the last member has left.
pub struct Group<K, G = ()> {
    key: G,
    members: Vec<Arc<K>>,
    store: StoreId,
}

/// A group, as the runtime knows it.
pub(crate) struct Members {
    pub(crate) key: ObjectKey,
    pub(crate) entries: Vec<Arc<Entry>>,
    pub(crate) store: StoreId,
}

impl<K: Kind, G: GroupKey> Group<K, G> {
    pub(crate) fn new(Members { key, entries, store }: Members) -> Result<Self, Error> {
        let key = G::from_queue_key(&key)
            .ok_or_else(|| Error::permanent("the group's key does not deserialize from its own JSON"))?;
        Ok(Self {
            key,
            members: entries.iter().map(|entry| entry.member()).collect::<Result<_, _>>()?,
            store,
        })
    }

    /// What the members have in common.
    pub fn key(&self) -> &G {
        &self.key
    }

    /// The members, in order.
    pub fn iter(&self) -> <&Self as IntoIterator>::IntoIter {
        self.into_iter()
    }

    /// The number of members.
    pub fn len(&self) -> usize {
        self.members.len()
    }

    /// Whether there is no member.
    pub fn is_empty(&self) -> bool {
        self.members.is_empty()
    }

    /// The objects of kind `K` that never decoded, and so are in no group though they may be meant
    /// for this one. The group runs again when they change.
    pub fn undecodable(&self, cx: &Cx) -> Vec<Undecodable<K>> {
        cx.reader().read(cx.term().caches.store(self.store), Scope::Undecodable, |store| {
            store.undecodable().filter(|entry| entry.good.is_none()).cloned().map(Undecodable::new).collect()
        })
    }
}

impl<'a, K, G> IntoIterator for &'a Group<K, G> {
    type Item = &'a K;
    type IntoIter = Map<slice::Iter<'a, Arc<K>>, fn(&'a Arc<K>) -> &'a K>;

    fn into_iter(self) -> Self::IntoIter {
        self.members.iter().map(|member| member)
    }
}

impl<K, G: fmt::Debug> fmt::Debug for Group<K, G> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Group").field("key", &self.key).field("len", &self.members.len()).finish()
    }
}
