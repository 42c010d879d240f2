//! All the stores and informers of one cluster. Readers who ask for the same objects share one informer.

use std::{
    collections::BTreeSet,
    sync::{
        Arc, Weak,
        atomic::{AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    StoreId,
    catalog::{Catalog, Namespaces},
    entry::Decoder,
    informer::{Definition, Informer, InformerHold, Origin},
    namespaces::SelectedNamespaces,
    opened::OpenWatch,
    parser::Parser,
    record::{Observation, Record},
    residency::{Residency, ResidentShards, ShardRoutes},
    shared::{SharedStore, StorePolicy, Subscriber, Subscribers, WhenAbsent},
};
use crate::types::{HashMap, KindInfo, View};

pub(crate) struct Caches {
    /// The operator's name, which is the prefix of its field managers.
    pub(crate) operator: Arc<str>,
    pub(crate) namespaces: Namespaces,
    pub(super) opened: Mutex<HashMap<Arc<KindInfo>, Vec<Weak<OpenWatch>>>>,
    declared: Vec<Arc<SharedStore>>,
    used: Vec<Arc<KindInfo>>,
    residency: Arc<Residency>,
    informers: Mutex<Vec<Weak<Informer>>>,
    next_id: AtomicUsize,
    subscribers: Subscribers,
    reflectors: mpsc::UnboundedSender<Arc<Informer>>,
}

/// A store, and the holds that keep its informers running until this value is dropped.
pub(crate) struct HeldStore {
    pub(crate) store: Arc<SharedStore>,
    _holds: Vec<InformerHold>,
}

impl HeldStore {
    pub(crate) fn new(store: Arc<SharedStore>) -> Self {
        Self { _holds: store.informers.iter().map(Informer::hold).collect(), store }
    }
}

impl Caches {
    /// Creates the stores that `catalog` declares. An informer is sent to `reflectors` when it needs a reflector.
    pub(crate) fn new(
        operator: Arc<str>,
        catalog: Catalog,
        namespaces: Namespaces,
        reflectors: mpsc::UnboundedSender<Arc<Informer>>,
    ) -> Self {
        let (opened, declared, informers, next_id, subscribers) = Default::default();
        let selected =
            catalog.selector.map(|(selector, store)| Arc::new(SelectedNamespaces::new(selector, store)));
        let mut caches = Self {
            operator,
            namespaces,
            opened,
            declared,
            used: catalog.used,
            residency: Arc::new(Residency { namespaces: selected.clone(), ..Residency::default() }),
            informers,
            next_id,
            subscribers,
            reflectors,
        };
        // The full watches come first, so that metadata-only stores can share them.
        let full = catalog.stores.iter().filter(|store| !store.view.source.metadata_only);
        let _full: Vec<_> = full.map(|store| caches.informers_for(&store.view, Origin::Declared)).collect();
        caches.declared = Vec::from_iter(catalog.stores.into_iter().map(|store| {
            caches.new_store(&store.view, store.decoder, Origin::Declared, store.when_absent, store.routes)
        }));
        if let Some(selected) = selected {
            let _ =
                caches.store(selected.store).listener.set(Arc::downgrade(&selected) as Weak<dyn Subscriber>);
        }
        caches
    }

    /// Creates a store at run time. The store starts empty, so its informers are asked for a new list.
    pub(crate) fn open(&self, view: &View, decoder: Decoder, origin: Origin) -> HeldStore {
        let store = self.new_store(view, decoder, origin, WhenAbsent::Empty, None);
        store.informers.iter().for_each(|informer| _ = informer.ask_for_list());
        HeldStore::new(store)
    }

    /// Returns a declared store. `id` must come from the catalog that these caches were created from.
    pub(crate) fn store(&self, id: StoreId) -> &Arc<SharedStore> {
        &self.declared[id.position()]
    }

    pub(crate) fn declared(&self) -> &[Arc<SharedStore>] {
        &self.declared
    }

    /// `None` unless the operator has a namespace selector.
    pub(crate) fn selected_namespaces(&self) -> Option<&Arc<SelectedNamespaces>> {
        self.residency.namespaces.as_ref()
    }

    /// Keeps the objects of these shards whole from their next version on, and turns those of other shards into stubs.
    pub(crate) fn set_resident(&self, resident: ResidentShards) {
        let before = std::mem::replace(&mut *self.residency.shards.write(), resident.clone());
        if before.count != resident.count || !before.shards.is_subset(&resident.shards) {
            self.declared.iter().for_each(|store| store.unload());
        }
    }

    pub(crate) fn is_declared(&self, id: StoreId) -> bool {
        id.position() < self.declared.len()
    }

    /// Whether the operator also uses another API version of `kind`. A write through the other version reaches this
    /// version's stores only through the watch.
    pub(super) fn uses_another_version_of(&self, kind: &KindInfo) -> bool {
        self.used
            .iter()
            .any(|used| used.resource() == kind.resource() && used.api_version != kind.api_version)
    }

    /// The namespaces that the operator is forbidden to list, and skips while it serves the other namespaces.
    pub(crate) fn denied_namespaces(&self) -> BTreeSet<Arc<str>> {
        let stores = self.declared.iter().filter(|store| !store.is_wholly_denied());
        let denied = stores.flat_map(|store| store.denied_informers());
        denied.filter_map(|informer| informer.scope.clone()).collect()
    }

    /// The stores of a kind, the declared ones first.
    pub(crate) fn stores_of(&self, kind: &KindInfo) -> Vec<Arc<SharedStore>> {
        let opened =
            Vec::from_iter(self.opened.lock().get(kind).into_iter().flatten().filter_map(Weak::upgrade));
        let opened = opened.iter().filter_map(|watch| watch.store().ok());
        self.declared.iter().filter(|store| *store.kind == *kind).cloned().chain(opened).collect()
    }

    /// The kind with this `apiVersion` and `kind`, if it has a store.
    pub(crate) fn kind_called(&self, api_version: &str, kind: &str) -> Option<Arc<KindInfo>> {
        let opened = self.opened.lock();
        let mut known = self.declared.iter().map(|store| &store.kind).chain(opened.keys());
        known.find(|known| known.api_version == api_version && *known.kind == *kind).cloned()
    }

    /// What the informers of `kind` know about how the server defines it.
    pub(crate) fn definitions_of(&self, kind: &KindInfo) -> Vec<Definition> {
        let stores = self.stores_of(kind);
        stores
            .iter()
            .flat_map(|store| &store.informers)
            .map(|informer| informer.definition.lock().clone())
            .collect()
    }

    /// Returns the parser for a reply about `kind`. Prefers an informer's parser, so that the object shares a
    /// compression dictionary with the cached objects.
    pub(crate) fn parser_of(&self, kind: &KindInfo) -> Arc<Parser> {
        let known =
            self.stores_of(kind).iter().find_map(|store| Some(store.informers.first()?.parser.clone()));
        known.unwrap_or_else(|| Arc::new(Parser::new(&self.operator)))
    }

    /// The informers that have a holder, and so are running.
    pub(crate) fn held_informers(&self) -> Vec<Arc<Informer>> {
        let informers: Vec<_> = self.informers.lock().iter().filter_map(Weak::upgrade).collect();
        informers.into_iter().filter(|informer| informer.state.borrow().holders > 0).collect()
    }

    /// The informers that fill `stores`, without duplicates.
    pub(crate) fn informers_of<'a>(
        &self,
        stores: impl IntoIterator<Item = &'a StoreId>,
    ) -> Vec<Arc<Informer>> {
        let mut informers = Vec::<Arc<Informer>>::new();
        for informer in stores.into_iter().flat_map(|id| &self.store(*id).informers) {
            if !informers.iter().any(|known| Arc::ptr_eq(known, informer)) {
                informers.push(informer.clone());
            }
        }
        informers
    }

    /// Like [`informers_of`](Self::informers_of), and adds the informer that a namespace selector needs.
    pub(crate) fn informers_for_hooks<'a>(
        &'a self,
        stores: impl Iterator<Item = &'a StoreId>,
    ) -> Vec<Arc<Informer>> {
        self.informers_of(stores.chain(self.selected_namespaces().map(|selected| &selected.store)))
    }

    pub(crate) fn subscribe(&self, subscriber: Weak<dyn Subscriber>) {
        let mut subscribers = self.subscribers.write();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(subscriber);
    }

    pub(crate) fn unsubscribe(&self, subscriber: &dyn Subscriber) {
        self.subscribers.write().retain(|known| !std::ptr::addr_eq(known.as_ptr(), subscriber));
    }

    /// Applies the API server's reply to every store of `kind`, without waiting for the watch.
    pub(crate) fn replied(&self, kind: &KindInfo, observation: &Observation) {
        self.stores_of(kind).iter().for_each(|store| store.replied(observation));
    }

    /// Like [`replied`](Self::replied), for a write that the server applied on top of the version `basis`. A store that
    /// has not seen `basis` yet gets it first, as a separate change. Otherwise someone else's change would look like
    /// part of our write.
    pub(crate) fn written(&self, kind: &KindInfo, basis: Option<&Arc<Record>>, reply: &Observation) {
        for store in self.stores_of(kind) {
            let lacks = |basis: &&Arc<Record>| {
                store.record(&basis.key).is_none_or(|shown| shown.version < basis.version)
            };
            if let Some(basis) = basis.filter(lacks) {
                store.replied(&Observation::Present(basis.clone()));
            }
            store.replied(reply);
        }
    }

    /// Tells the subscribers of the watches that were opened at run time that other namespaces are served now.
    pub(crate) fn announce_namespaces(&self) {
        let opened = Vec::from_iter(self.opened.lock().values().flatten().filter_map(Weak::upgrade));
        opened.iter().filter(|watch| watch.view.follows_the_operator()).for_each(|watch| watch.resync());
    }

    /// The declared stores, and those that hooks have opened.
    pub(crate) fn stores_for_hooks(&self) -> Vec<Arc<SharedStore>> {
        let opened = Vec::from_iter(self.opened.lock().values().flatten().filter_map(Weak::upgrade));
        let all = self.declared.iter().cloned().chain(opened.iter().filter_map(|watch| watch.store().ok()));
        all.filter(|store| store.is_for_hooks()).collect()
    }

    /// The informers of the watches that were opened at run time.
    pub(crate) fn opened_informers(&self) -> Vec<Arc<Informer>> {
        let opened = Vec::from_iter(self.opened.lock().values().flatten().filter_map(Weak::upgrade));
        let stores = opened.iter().filter_map(|watch| watch.store().ok());
        stores.flat_map(|store| store.informers.clone()).collect()
    }

    fn new_store(
        &self,
        view: &View,
        decoder: Decoder,
        origin: Origin,
        when_absent: WhenAbsent,
        routes: Option<ShardRoutes>,
    ) -> Arc<SharedStore> {
        let id = StoreId::at(self.next_id.fetch_add(1, Ordering::Relaxed));
        let informers = self.informers_for(view, origin);
        let policy = StorePolicy {
            when_absent,
            residency: self.residency.clone(),
            routes,
            follows_selector: view.follows_the_operator(),
            // A watch that is opened at run time may fail for good, and loading it must not hold up a namespace.
            stubs_namespaces: origin == Origin::Declared,
        };
        SharedStore::attached(id, view.source.clone(), decoder, policy, informers, self.subscribers.clone())
    }

    fn informers_for(&self, view: &View, origin: Origin) -> Vec<Arc<Informer>> {
        let mut informers = self.informers.lock();
        informers.retain(|informer| informer.strong_count() > 0);
        let informer_for = |scope| {
            let mut known = informers.iter().filter_map(Weak::upgrade);
            if let Some(informer) =
                known.find(|known| known.scope == scope && known.source.serves(&view.source))
            {
                return informer;
            }
            let informer =
                Informer::new(view.source.clone(), scope, origin, &self.operator, self.reflectors.clone());
            informers.push(Arc::downgrade(&informer));
            informer
        };
        view.scopes(&self.namespaces.own, &self.namespaces.watched).into_iter().map(informer_for).collect()
    }
}
