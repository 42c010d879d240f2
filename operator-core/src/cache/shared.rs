//! A store behind a lock, with the informers that fill it and the subscribers that are notified of each change.
//!
//! Subscribers are notified while the store is still locked. So when a reader sees a change in a store, the work queues
//! already know of that change. A subscriber must never read a store from `changed`, which could deadlock.

use std::sync::{
    Arc, OnceLock, Weak,
    atomic::{AtomicBool, Ordering},
};

use parking_lot::{Mutex, RwLock};
use tokio::sync::watch;

use super::{
    StoreId,
    entry::{Decoder, Entry},
    informer::{Informer, Presence},
    namespaces::{NamespaceStanding, SelectedNamespaces},
    record::{Observation, Record},
    residency::{Residency, ShardRoutes},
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

/// Which objects a store keeps, and how.
pub(super) struct StorePolicy {
    pub(super) when_absent: WhenAbsent,
    pub(super) residency: Arc<Residency>,
    /// Present if the store keeps only stubs of the objects of other replicas' shards.
    pub(super) routes: Option<ShardRoutes>,
    /// Whether only the namespaces that the operator's selector chooses may be read.
    pub(super) follows_selector: bool,
    /// Whether the objects in the other namespaces are kept as stubs.
    pub(super) stubs_namespaces: bool,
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
    policy: StorePolicy,
    /// Set once a hook has used a child of another shard.
    keeps_all_shards: AtomicBool,
    /// The number of each informer's first list after that.
    whole_from: OnceLock<Vec<u64>>,
    decoder: Decoder,
    store: Mutex<Store>,
    subscribers: Subscribers,
}

impl SharedStore {
    pub(super) fn attached(
        id: StoreId,
        source: Source,
        decoder: Decoder,
        policy: StorePolicy,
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
            policy,
            keeps_all_shards: AtomicBool::new(false),
            whole_from: OnceLock::new(),
            decoder,
            store: Mutex::default(),
            subscribers,
        });
        shared.informers.iter().for_each(|informer| informer.attach(&shared));
        shared
    }

    /// Whether hooks read the store, and not only the runtime.
    pub(crate) fn is_for_hooks(&self) -> bool {
        self.informers.iter().any(|informer| informer.origin != super::Origin::Internal)
    }

    pub(crate) fn when_absent(&self) -> WhenAbsent {
        self.policy.when_absent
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

    /// The namespace selector, if the operator has one and it applies to this store.
    pub(crate) fn selected_namespaces(&self) -> Option<&SelectedNamespaces> {
        self.policy.residency.namespaces.as_deref().filter(|_| self.policy.follows_selector)
    }

    pub(crate) fn standing_of(&self, key: &ObjectKey) -> NamespaceStanding {
        let standing =
            self.selected_namespaces().and_then(|selected| Some(selected.standing(key.namespace()?)));
        standing.unwrap_or(NamespaceStanding::Served)
    }

    /// How the objects are divided among the shards, if the store may have stubs for that reason.
    pub(crate) fn routes(&self) -> Option<&ShardRoutes> {
        self.policy.routes.as_ref()
    }

    pub(crate) fn may_have_stubs(&self) -> bool {
        self.routes().is_some() || (self.policy.stubs_namespaces && self.selected_namespaces().is_some())
    }

    /// Returns the entry for `record`, which is a stub if this replica does not need the object. If the store already
    /// has that version, the record is not decoded again.
    pub(crate) fn entry(&self, record: &Arc<Record>) -> Arc<Entry> {
        let known = self.known(record);
        let (residency, routes) = (&self.policy.residency, self.routes_in_force());
        let namespace =
            self.selected_namespaces().filter(|_| self.policy.stubs_namespaces).zip(record.key.namespace());
        let is_to_decode = known.as_ref().is_none_or(|known| known.is_stub())
            && namespace.is_none_or(|(selected, namespace)| selected.is_wanted(namespace))
            && routes.is_none_or(|routes| residency.may_need(routes, record));
        let whole = is_to_decode.then(|| self.decoder.entry(record.clone())).filter(|entry| {
            routes.is_none_or(|routes| routes.by_group.is_empty() || residency.needs(routes, entry))
        });
        whole.map(Arc::new).or(known).unwrap_or_else(|| Arc::new(Entry::stub(record.stub())))
    }

    fn known(&self, record: &Record) -> Option<Arc<Entry>> {
        self.read(|store| store.get(&record.key)).filter(|known| known.record.is_same_version(record))
    }

    /// Replaces the objects of the shards that are no longer resident with stubs.
    pub(super) fn unload(&self) {
        let Some(routes) = self.routes_in_force() else { return };
        let mut entries = self.read(|store| Vec::from_iter(store.entries(None).cloned()));
        entries.retain(|entry| !self.policy.residency.needs(routes, entry));
        for entry in entries.iter().take_while(|_| self.routes_in_force().is_some()) {
            self.store.lock().unload(entry);
        }
    }

    /// Makes the store keep the objects of every shard from now on. The future completes when it has them.
    pub(crate) fn keep_all_shards(&self) -> impl Future<Output = ()> {
        self.keeps_all_shards.store(true, Ordering::SeqCst);
        let lists = self.whole_from.get_or_init(|| {
            tracing::info!(
                "keeping the {} of all shards in memory, since a hook uses one of another shard",
                self.kind
            );
            self.informers.iter().map(|informer| informer.ask_for_list()).collect()
        });
        async move {
            for (informer, list) in self.informers.iter().zip(lists) {
                informer.until(|state| state.lists_served >= *list).await;
            }
        }
    }

    fn routes_in_force(&self) -> Option<&ShardRoutes> {
        self.routes().filter(|_| !self.keeps_all_shards.load(Ordering::SeqCst))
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
                // A reply is never made a stub, which could arrive after its shard has been loaded.
                let record = metadata.as_ref().unwrap_or(record);
                let known = self.known(record).filter(|known| !known.is_stub());
                let entry = known.unwrap_or_else(|| Arc::new(self.decoder.entry(record.clone())));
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
