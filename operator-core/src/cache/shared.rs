//! Every store of a process, behind locks, and the subscribers that hear of each change.
//!
//! Subscribers are told while the store is still locked, so whoever sees a change in a store can
//! count on the queues having heard of it. They must never read a store in return.

use std::{
    any::TypeId,
    collections::BTreeSet,
    sync::{Arc, Weak},
};

use parking_lot::{Mutex, RwLock};

use super::{
    StoreId,
    entry::{Decoder, Entry, Grouping, GroupingId},
    feed::Feed,
    record::{Record, Sighting},
    store::{Change, Shard, Store},
};
use crate::vocabulary::{
    key::ObjectKey,
    kind::{Kind, KindInfo},
};

/// The types that an operator's controllers read. It is filled in with no cluster at hand.
#[derive(Default)]
pub(crate) struct Catalog {
    types: Vec<(TypeId, Arc<KindInfo>, Decoder)>,
}

impl Catalog {
    pub(crate) fn store_of<K: Kind>(&mut self) -> StoreId {
        let position = self.types.iter().position(|(id, ..)| *id == TypeId::of::<K>());
        StoreId(position.unwrap_or_else(|| {
            self.types.push((TypeId::of::<K>(), KindInfo::of::<K>(), Decoder::of::<K>()));
            self.types.len() - 1
        }))
    }

    pub(crate) fn add_grouping<K: Kind>(&mut self, grouping: Grouping) -> GroupingId {
        let StoreId(position) = self.store_of::<K>();
        self.types[position].2.add_grouping(grouping)
    }
}

pub(crate) trait Subscriber: Send + Sync {
    fn changed(&self, kind: &Arc<KindInfo>, store: StoreId, changes: &[Change]);
}

pub(crate) struct SharedStore {
    pub(crate) id: StoreId,
    pub(crate) kind: Arc<KindInfo>,
    decoder: Decoder,
    store: Mutex<Store>,
    subscribers: Arc<RwLock<Vec<Weak<dyn Subscriber>>>>,
}

impl SharedStore {
    pub(crate) fn read<T>(&self, read: impl FnOnce(&Store) -> T) -> T {
        read(&self.store.lock())
    }

    /// The entry for `record`. If the store has that version already, it is not decoded again.
    pub(crate) fn entry(&self, record: &Arc<Record>) -> Arc<Entry> {
        let known = self.read(|store| store.get(&record.key).cloned());
        known
            .filter(|known| known.record.is_same_version(record))
            .unwrap_or_else(|| Arc::new(self.decoder.entry(record.clone())))
    }

    pub(crate) fn update<Changes>(&self, update: impl FnOnce(&mut Store) -> Changes)
    where
        Changes: IntoIterator<Item = Change>,
    {
        let mut store = self.store.lock();
        let changes = Vec::from_iter(update(&mut store));
        if changes.is_empty() {
            return;
        }
        let subscribers: Vec<_> = self.subscribers.read().iter().filter_map(Weak::upgrade).collect();
        for subscriber in &subscribers {
            subscriber.changed(&self.kind, self.id, &changes);
        }
        drop(store);
        for new in changes.iter().filter_map(|change| change.new.as_ref()) {
            if let Some(error) = &new.error {
                tracing::warn!("{}", error.about(&self.kind, &new.record.key));
            }
        }
    }
}

pub(crate) struct Caches {
    /// The operator's name, which its field managers start with.
    pub(crate) operator: Arc<str>,
    stores: Vec<SharedStore>,
    feeds: Vec<Arc<Feed>>,
    subscribers: Arc<RwLock<Vec<Weak<dyn Subscriber>>>>,
}

impl Caches {
    /// With no `namespaces`, all are watched.
    pub(crate) fn new(operator: Arc<str>, catalog: Catalog, namespaces: &BTreeSet<String>) -> Self {
        let subscribers = Arc::default();
        let mut feeds = Vec::<Arc<Feed>>::new();
        let mut stores = Vec::new();
        for (position, (_, kind, decoder)) in catalog.types.into_iter().enumerate() {
            if !feeds.iter().any(|feed| feed.kind == kind) {
                let shards: Vec<Shard> = if kind.namespaced && !namespaces.is_empty() {
                    namespaces.iter().map(|namespace| Some(namespace.as_str().into())).collect()
                } else {
                    vec![None]
                };
                feeds.extend(shards.into_iter().map(|shard| Feed::new(kind.clone(), shard)));
            }
            let (id, subscribers) = (StoreId(position), Arc::clone(&subscribers));
            stores.push(SharedStore { id, kind, decoder, store: Mutex::default(), subscribers });
        }
        Self { operator, stores, feeds, subscribers }
    }

    /// An id comes only from the catalog that these caches were made of.
    pub(crate) fn store(&self, id: StoreId) -> &SharedStore {
        &self.stores[id.0]
    }

    pub(crate) fn stores_of<'a>(&'a self, kind: &'a KindInfo) -> impl Iterator<Item = &'a SharedStore> {
        self.stores.iter().filter(move |store| *store.kind == *kind)
    }

    pub(crate) fn feeds(&self) -> &[Arc<Feed>] {
        &self.feeds
    }

    /// The feeds behind `stores`, each once.
    pub(crate) fn feeds_of(&self, stores: &BTreeSet<StoreId>) -> Vec<Arc<Feed>> {
        let is_needed =
            |feed: &&Arc<Feed>| self.stores_of(&feed.kind).any(|store| stores.contains(&store.id));
        self.feeds.iter().filter(is_needed).cloned().collect()
    }

    /// The feed that covers `namespace`, if the kind is watched there.
    pub(crate) fn feed_covering(&self, kind: &KindInfo, namespace: Option<&str>) -> Option<&Arc<Feed>> {
        self.feeds
            .iter()
            .find(|feed| *feed.kind == *kind && (feed.shard.is_none() || feed.shard.as_deref() == namespace))
    }

    pub(crate) fn record(&self, kind: &KindInfo, key: &ObjectKey) -> Option<Arc<Record>> {
        self.stores_of(kind).next()?.read(|store| Some(store.get(key)?.record.clone()))
    }

    pub(crate) fn subscribe(&self, subscriber: Weak<dyn Subscriber>) {
        let mut subscribers = self.subscribers.write();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(subscriber);
    }

    /// Shows a reply in every store of its kind, without waiting for the watch.
    pub(crate) fn replied(&self, kind: &KindInfo, sighting: &Sighting) {
        for shared in self.stores_of(kind) {
            match sighting {
                Sighting::Present(record) => {
                    let entry = shared.entry(record);
                    shared.update(|store| store.replied_put(entry));
                }
                Sighting::Gone(last) => shared.update(|store| store.replied_gone(last)),
            }
        }
    }
}
