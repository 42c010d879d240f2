//! A list that is still being received. No store shows any of its objects until the list is complete.

use std::sync::{Arc, Weak};

use crate::{
    cache::{HeldObject, Informer, NamespaceScope, Record, ReplyMark, SharedStore},
    types::{HashMap, ObjectKey, Version},
};

type ListedObject = (ObjectKey, HeldObject);

pub(super) struct PendingList {
    lists: Vec<(Arc<SharedStore>, ReplyMark, Vec<ListedObject>)>,
    length: usize,
    /// The keys that were deleted during the list, each with the value of `length` at its last deletion. Only entries
    /// added after that point are kept.
    deleted: HashMap<ObjectKey, usize>,
}

impl PendingList {
    pub(super) fn new(informer: &Informer) -> Self {
        let lists = Vec::from_iter(informer.stores().into_iter().map(|shared| {
            let mark = shared.list_requested(&informer.scope);
            (shared, mark, Vec::new())
        }));
        Self { lists, length: 0, deleted: HashMap::default() }
    }

    pub(super) fn add(&mut self, record: &Arc<Record>) {
        self.length += 1;
        self.lists
            .iter_mut()
            .for_each(|(shared, _, entries)| entries.push((record.key.clone(), shared.entry(record).into())));
    }

    pub(super) fn delete(&mut self, last: &Record) {
        self.deleted.insert(last.key.clone(), self.length);
    }

    /// Applies the list to the stores, and returns those stores.
    pub(super) fn publish(self, scope: &NamespaceScope, version: &Version) -> Vec<Weak<SharedStore>> {
        let is_live = |(place, (key, _)): &(usize, ListedObject)| {
            self.deleted.get(key).is_none_or(|length| place >= length)
        };
        Vec::from_iter(self.lists.into_iter().map(|(shared, mark, entries)| {
            let entries = entries.into_iter().enumerate().filter(is_live).map(|(_, entry)| entry).collect();
            shared.update(|store| store.listed(scope, entries, version.clone(), mark));
            Arc::downgrade(&shared)
        }))
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::ConfigMap;

    use super::*;
    use crate::{
        cache::{
            caches::Caches,
            catalog::{Catalog, Namespaces},
            entry::Decoder,
            informer::Origin,
        },
        testing,
        types::{
            kind::KindInfo,
            view::{Source, View},
        },
    };

    #[test]
    fn what_is_deleted_before_the_list_ends_is_left_out_unless_it_comes_back() {
        let namespaces = Namespaces { own: "default".into(), watched: Default::default() };
        let caches = Caches::new(
            "test".into(),
            Catalog::default(),
            namespaces,
            tokio::sync::mpsc::unbounded_channel().0,
        );
        let view = View::of(Source {
            selectors: Default::default(),
            ..Source::named(KindInfo::of::<ConfigMap>(), "any")
        });
        let store = caches.open(&view, Decoder::of::<ConfigMap>(), Origin::Opened).store;
        let mut list = PendingList::new(&store.informers[0]);
        for name in 0..3 {
            list.add(&testing::record(name, "old", 1, Some(0)));
        }
        for name in 0..2 {
            list.delete(&testing::record(name, "old", 2, Some(0)));
        }
        list.add(&testing::record(1, "new", 3, Some(0)));
        list.publish(&None, &"3".into());
        let uids = [0, 1, 2].map(|name| Some(store.record(&testing::key(name))?.uid.clone()));
        assert_eq!(uids, [None, Some("new".into()), Some("old".into())]);
    }
}
