//! A store behind a lock, with the informers that fill it and the subscribers that are notified of each change.
//!
//! Subscribers are notified while the store is still locked. So when a reader sees a change in a store, the work queues
//! already know of that change. A subscriber must never read a store from `changed`, which could deadlock.

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    StoreId,
    entry::{Decoder, Entry},
    informer::{Informer, Presence},
    record::{Observation, Record},
    store::{Change, NamespaceScope, ReplyMark, Store},
};
use crate::types::{ClusterError, ErrorKind, KindInfo, ObjectKey, Source};

pub(crate) trait Subscriber: Send + Sync {
    fn changed(&self, store: &SharedStore, changes: &[Change]);

    /// Called when the store is first listed, its kind stops being served, or a watch fails or recovers. The store is
    /// not locked during the call.
    fn state_changed(&self, store: &SharedStore);

    /// Called when the schema of the store's kind may have changed. The store is not locked during the call.
    fn definition_changed(&self, _store: &SharedStore) {}
}

/// The subscribers that are notified of changes to every store.
pub(super) type Subscribers = Arc<RwLock<Vec<Weak<dyn Subscriber>>>>;

/// What a store shows while its kind is not served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum WhenAbsent {
    Empty,
    /// The store keeps its objects, and its controllers pause. The objects may still exist, so a hook that is still
    /// running must not see them as deleted.
    LastKnown,
}

pub(crate) struct SharedStore {
    pub(crate) id: StoreId,
    pub(crate) kind: Arc<KindInfo>,
    /// One informer for each of the store's namespaces, or a single informer for all namespaces.
    pub(crate) informers: Vec<Arc<Informer>>,
    pub(crate) source: Source,
    /// Signalled whenever an object or the store's state changes.
    pub(crate) updates: watch::Sender<()>,
    /// A subscriber to this store only.
    pub(super) listener: OnceLock<Weak<dyn Subscriber>>,
    pub(crate) when_absent: WhenAbsent,
    decoder: Decoder,
    store: Mutex<Store>,
    subscribers: Subscribers,
}

impl SharedStore {
    pub(super) fn attached(
        id: StoreId,
        source: Source,
        decoder: Decoder,
        when_absent: WhenAbsent,
        informers: Vec<Arc<Informer>>,
        subscribers: Subscribers,
    ) -> Arc<Self> {
        let shared = Arc::new(Self {
            id,
            kind: source.kind.clone(),
            informers,
            source,
            updates: Default::default(),
            listener: OnceLock::new(),
            when_absent,
            decoder,
            store: Mutex::default(),
            subscribers,
        });
        shared.informers.iter().for_each(|informer| informer.attach(&shared));
        shared
    }

    pub(crate) fn read<T>(&self, read: impl FnOnce(&Store) -> T) -> T {
        read(&self.store.lock())
    }

    pub(crate) fn record(&self, key: &ObjectKey) -> Option<Arc<Record>> {
        self.read(|store| Some(store.get(key)?.record.clone()))
    }

    /// Whether every informer has completed a list. Forbidden namespaces are ignored, but at least one namespace must
    /// be allowed.
    pub(crate) fn is_listed(&self) -> bool {
        let allowed =
            Vec::from_iter(self.informers.iter().filter(|informer| informer.presence() != Presence::Denied));
        !allowed.is_empty()
            && allowed.iter().all(|informer| matches!(informer.presence(), Presence::Present(_)))
            && self.read(|store| allowed.iter().all(|informer| store.progress(&informer.scope).is_some()))
    }

    pub(crate) fn denied_informers(&self) -> impl Iterator<Item = &Arc<Informer>> {
        self.informers
            .iter()
            .filter(|informer| informer.scope.is_some() && informer.presence() == Presence::Denied)
    }

    /// Why `namespace` cannot be listed, if it is denied.
    pub(crate) fn denial_of(&self, namespace: Option<&str>) -> Option<ClusterError> {
        let informer =
            self.informers.iter().find(|informer| informer.scope.is_some() && informer.covers(namespace))?;
        let state = informer.state.borrow();
        state.last_error.clone().filter(|_| state.presence == Presence::Denied)
    }

    pub(crate) fn is_wholly_denied(&self) -> bool {
        self.denied_informers().count() == self.informers.len()
    }

    pub(crate) async fn until_some_namespace_is_allowed(&self) {
        let mut changes = self.updates.subscribe();
        while self.is_wholly_denied() && changes.changed().await.is_ok() {}
    }

    pub(crate) fn is_absent(&self) -> bool {
        self.informers.iter().any(|informer| informer.presence() == Presence::Absent)
    }

    /// Whether the store is listed, or is known to be empty because its kind is not served. A kind that is served again
    /// but cannot be listed must not read as empty.
    pub(crate) fn is_readable(&self) -> bool {
        self.is_listed() || (self.is_absent() && self.last_error().is_none())
    }

    pub(crate) fn last_error(&self) -> Option<ClusterError> {
        self.informers.iter().find_map(|informer| informer.state.borrow().last_error.clone())
    }

    /// Fails if `namespace` is not watched or is forbidden, so that its objects are not mistaken for missing.
    pub(crate) fn check_watched(&self, namespace: Option<&str>) -> Result<(), ClusterError> {
        if self.informers.iter().any(|informer| informer.covers(namespace)) {
            return self.denial_of(namespace).map_or(Ok(()), Err);
        }
        let action = format_args!("use {} in the namespace {:?}", self.kind, namespace.unwrap_or_default());
        let reason = "it is not watched. Add it to --watch-namespace, or to the cache's `namespaces`";
        Err(ClusterError::cannot(ErrorKind::NotWatched, action, reason))
    }

    /// Returns the entry for `record`. If the store already has that version, the record is not decoded again.
    pub(crate) fn entry(&self, record: &Arc<Record>) -> Arc<Entry> {
        let known = self.read(|store| store.get(&record.key).cloned());
        known
            .filter(|known| known.record.is_same_version(record))
            .unwrap_or_else(|| Arc::new(self.decoder.entry(record.clone())))
    }

    /// Calls [`Entry::evict_unread`] on each entry in `namespace`, after releasing the store's lock.
    pub(crate) fn evict_unread(&self, namespace: Option<&str>) {
        self.read(|store| Vec::from_iter(store.entries(namespace).cloned()))
            .iter()
            .for_each(|entry| entry.evict_unread());
    }

    /// Calls [`Store::list_requested`]. No object changes, so no subscriber is notified.
    pub(crate) fn list_requested(&self, scope: &NamespaceScope) -> ReplyMark {
        self.store.lock().list_requested(scope)
    }

    /// Calls [`Store::frozen`]. No object changes, so no subscriber is notified.
    pub(crate) fn freeze(&self, scope: &NamespaceScope) {
        self.store.lock().frozen(scope);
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
        let subscribers = self.subscribers();
        subscribers.iter().for_each(|subscriber| subscriber.changed(self, &changes));
        drop(store);
        self.updates.send_replace(());
        for new in changes.iter().filter_map(|change| change.new.as_ref()) {
            if let Some(error) = &new.error {
                tracing::warn!("{}", error.about(&new.record.key));
            }
        }
    }

    /// Applies the API server's reply to the store, without waiting for the watch.
    pub(super) fn replied(&self, observation: &Observation) {
        let is_inside = self.source.selectors.matches(|path| observation.record().field(path));
        match observation {
            _ if !is_inside => self.update(|store| store.replied_outside(observation.record())),
            Observation::Gone(last) => self.update(|store| store.replied_gone(last)),
            Observation::Present(record) => {
                let is_metadata_only = self.informers.iter().all(|informer| informer.source.metadata_only);
                let metadata = is_metadata_only.then(|| Arc::new(record.without_body()));
                let entry = self.entry(metadata.as_ref().unwrap_or(record));
                self.update(|store| store.replied_put(entry));
            }
        }
    }

    pub(crate) fn announce_state(&self) {
        self.subscribers().iter().for_each(|subscriber| subscriber.state_changed(self));
        self.updates.send_replace(());
    }

    pub(super) fn announce_definition(&self) {
        self.subscribers().iter().for_each(|subscriber| subscriber.definition_changed(self));
    }

    fn subscribers(&self) -> Vec<Arc<dyn Subscriber>> {
        self.subscribers.read().iter().chain(self.listener.get()).filter_map(Weak::upgrade).collect()
    }
}
