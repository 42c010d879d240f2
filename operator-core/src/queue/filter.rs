//! The one place that answers whether a term may run hooks for an object.

use std::{collections::BTreeSet, sync::Arc};

use crate::{
    cache::{Change, Entry, NamespaceStanding, SelectedNamespaces, SharedStore},
    types::{ObjectKey, Shard},
};

/// Every key passes this filter when it is queued, and again when it runs, because a `Waker` can name any key, and a
/// namespace can stop matching meanwhile.
pub(crate) struct KeyFilter {
    pub(crate) shard: Shard,
    /// The namespaces of `--watch-namespace`. An empty set means that the flag was not given.
    pub(crate) watched: BTreeSet<String>,
    pub(crate) selected: Option<Arc<SelectedNamespaces>>,
}

/// What a changed object is to a term, besides something that hooks may have read.
#[derive(Clone, Copy)]
pub(crate) struct Relevance {
    pub(crate) is_key: bool,
    /// Whether it is gone, and the term had work for it until then. Its key must run once more, to drop its state.
    pub(crate) was_key: bool,
    /// Whether it counts as a member of its groups.
    pub(crate) is_member: bool,
}

impl KeyFilter {
    /// Whether the object is in the term's shard and in a namespace that is served.
    pub(crate) fn is_ours(&self, store: &SharedStore, key: &ObjectKey) -> bool {
        self.shard.has(key) && self.standing(store, key) == NamespaceStanding::Served
    }

    /// Like [`is_ours`](Self::is_ours), but also accepts an object that is being deleted in a retired namespace.
    pub(crate) fn has_work_for(&self, store: &SharedStore, Entry { record, .. }: &Entry) -> bool {
        self.shard.has(&record.key) && self.standing(store, &record.key).has_work_for(record)
    }

    pub(crate) fn relevance(&self, store: &SharedStore, Change { key, old, new, .. }: &Change) -> Relevance {
        Relevance {
            is_key: new
                .as_ref()
                .map_or_else(|| self.is_ours(store, key), |new| self.has_work_for(store, new)),
            was_key: new.is_none() && old.as_ref().is_some_and(|old| self.has_work_for(store, old)),
            is_member: store.standing_of(key) == NamespaceStanding::Served,
        }
    }

    /// A Namespace object has the standing of the namespace itself, since a hook could read nothing in a namespace that
    /// is not served. The caches hold no other objects of the namespaces that `--watch-namespace` leaves out.
    pub(crate) fn standing(&self, store: &SharedStore, key: &ObjectKey) -> NamespaceStanding {
        match &self.selected {
            _ if !store.kind.is_namespace() => store.standing_of(key),
            Some(selected) => selected.standing(key.name()),
            None if self.watched.is_empty() || self.watched.contains(key.name()) => NamespaceStanding::Served,
            None => NamespaceStanding::Foreign,
        }
    }
}
