//! Every store and feed of a process. Whoever asks for the same objects gets the same feed.

use std::{
    any::TypeId,
    collections::{BTreeSet, HashMap},
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicUsize, Ordering},
    },
};

use parking_lot::Mutex;
use tokio::sync::mpsc;

use super::{
    StoreId,
    entry::{Decoder, Grouping, GroupingId},
    feed::{Feed, FeedHold, Origin},
    opened::OpenWatch,
    parser::Parser,
    record::{Record, Sighting},
    shared::{SharedStore, Subscriber, Subscribers, WhenAbsent},
};
use crate::vocabulary::{
    key::ObjectKey,
    kind::{Kind, KindInfo},
    view::View,
};

/// What an operator's controllers declare that they read. It is filled in with no cluster at hand.
#[derive(Default)]
pub(crate) struct Catalog {
    stores: Vec<Declared>,
    /// Every kind that is read or written, in each of its versions.
    used: Vec<Arc<KindInfo>>,
}

struct Declared {
    type_id: TypeId,
    view: View,
    when_absent: WhenAbsent,
    decoder: Decoder,
}

impl Catalog {
    pub(crate) fn store_of<K: Kind>(&mut self, view: View, when_absent: WhenAbsent) -> StoreId {
        let type_id = TypeId::of::<K>();
        let is_same = |known: &Declared| {
            known.type_id == type_id && known.view == view && known.when_absent == when_absent
        };
        StoreId(self.stores.iter().position(is_same).unwrap_or_else(|| {
            self.stores.push(Declared { type_id, view, when_absent, decoder: Decoder::of::<K>() });
            self.stores.len() - 1
        }))
    }

    pub(crate) fn note_use(&mut self, kind: &Arc<KindInfo>) {
        if !self.used.contains(kind) {
            self.used.push(kind.clone());
        }
    }

    pub(crate) fn view_of(&self, StoreId(position): StoreId) -> &View {
        &self.stores[position].view
    }

    pub(crate) fn add_grouping(&mut self, StoreId(position): StoreId, grouping: Grouping) -> GroupingId {
        self.stores[position].decoder.add_grouping(grouping)
    }
}

/// The namespaces that a view's defaults refer to.
pub(crate) struct Namespaces {
    pub(crate) own: Arc<str>,
    /// With none, all are watched.
    pub(crate) watched: BTreeSet<String>,
}

impl Namespaces {
    /// Whether it is a Namespace that is not watched. A hook could read nothing in that, so none runs for it.
    pub(crate) fn leave_out(&self, kind: &KindInfo, key: &ObjectKey) -> bool {
        !self.watched.is_empty() && kind.is_namespace() && !self.watched.contains(key.name())
    }
}

pub(crate) struct Caches {
    /// The operator's name, which its field managers start with.
    pub(crate) operator: Arc<str>,
    pub(crate) namespaces: Namespaces,
    /// False once the server has refused to send a list as a stream.
    pub(crate) may_stream: AtomicBool,
    pub(super) opened: Mutex<HashMap<Arc<KindInfo>, Vec<Weak<OpenWatch>>>>,
    declared: Vec<Arc<SharedStore>>,
    used: Vec<Arc<KindInfo>>,
    feeds: Mutex<Vec<Weak<Feed>>>,
    next_id: AtomicUsize,
    subscribers: Subscribers,
    followers: mpsc::UnboundedSender<Arc<Feed>>,
}

/// A store that was made at run time, and keeps its feeds running.
pub(crate) struct HeldStore {
    pub(crate) store: Arc<SharedStore>,
    _holds: Vec<FeedHold>,
}

impl HeldStore {
    pub(crate) fn new(store: Arc<SharedStore>) -> Self {
        Self { _holds: store.feeds.iter().map(Feed::hold).collect(), store }
    }
}

impl Caches {
    /// Each feed is sent to `followers` when it needs to be followed.
    pub(crate) fn new(
        operator: Arc<str>,
        catalog: Catalog,
        namespaces: Namespaces,
        followers: mpsc::UnboundedSender<Arc<Feed>>,
    ) -> Self {
        let (opened, declared, feeds, next_id, subscribers) = Default::default();
        let may_stream = AtomicBool::new(true);
        let mut caches = Self {
            operator,
            namespaces,
            may_stream,
            opened,
            declared,
            used: catalog.used,
            feeds,
            next_id,
            subscribers,
            followers,
        };
        // The full watches come first, so that metadata-only stores can share them.
        let full = catalog.stores.iter().filter(|store| !store.view.source.metadata_only);
        let _full: Vec<_> = full.map(|store| caches.feeds_for(&store.view, Origin::Declared)).collect();
        caches.declared =
            Vec::from_iter(catalog.stores.into_iter().map(|store| {
                caches.new_store(&store.view, store.decoder, Origin::Declared, store.when_absent)
            }));
        caches
    }

    /// A store that starts empty, and is filled by a list of its own.
    pub(crate) fn open(&self, view: &View, decoder: Decoder, origin: Origin) -> HeldStore {
        let store = self.new_store(view, decoder, origin, WhenAbsent::Empty);
        store.feeds.iter().for_each(|feed| _ = feed.ask_for_list());
        HeldStore::new(store)
    }

    /// An id comes only from the catalog that these caches were made of.
    pub(crate) fn store(&self, id: StoreId) -> &Arc<SharedStore> {
        &self.declared[id.0]
    }

    pub(crate) fn declared(&self) -> &[Arc<SharedStore>] {
        &self.declared
    }

    pub(crate) fn is_declared(&self, id: StoreId) -> bool {
        id.0 < self.declared.len()
    }

    /// Whether the operator also uses another version of `kind`. A write to that shows in this one only through the watch.
    pub(super) fn uses_another_version_of(&self, kind: &KindInfo) -> bool {
        self.used
            .iter()
            .any(|used| used.resource() == kind.resource() && used.api_version != kind.api_version)
    }

    /// The namespaces that cannot be listed, and that the operator does without while it serves the others.
    pub(crate) fn denied_namespaces(&self) -> BTreeSet<Arc<str>> {
        let stores = self.declared.iter().filter(|store| !store.is_wholly_denied());
        stores.flat_map(|store| store.denied_feeds()).filter_map(|feed| feed.shard.clone()).collect()
    }

    /// The stores of a kind, the declared ones first.
    pub(crate) fn stores_of(&self, kind: &KindInfo) -> Vec<Arc<SharedStore>> {
        let opened =
            Vec::from_iter(self.opened.lock().get(kind).into_iter().flatten().filter_map(Weak::upgrade));
        let opened = opened.iter().filter_map(|watch| watch.store().ok());
        self.declared.iter().filter(|store| *store.kind == *kind).cloned().chain(opened).collect()
    }

    /// For a reply. That of a feed packs it as its fellows in the store are.
    pub(crate) fn parser_of(&self, kind: &KindInfo) -> Arc<Parser> {
        let known = self.stores_of(kind).iter().find_map(|store| Some(store.feeds.first()?.parser.clone()));
        known.unwrap_or_else(|| Arc::new(Parser::new(&self.operator)))
    }

    /// The feeds that are running.
    pub(crate) fn held_feeds(&self) -> Vec<Arc<Feed>> {
        let feeds: Vec<_> = self.feeds.lock().iter().filter_map(Weak::upgrade).collect();
        feeds.into_iter().filter(|feed| feed.state.borrow().holders > 0).collect()
    }

    /// The feeds behind `stores`, each once.
    pub(crate) fn feeds_of<'a>(&self, stores: impl IntoIterator<Item = &'a StoreId>) -> Vec<Arc<Feed>> {
        let mut feeds = Vec::<Arc<Feed>>::new();
        for feed in stores.into_iter().flat_map(|id| &self.store(*id).feeds) {
            if !feeds.iter().any(|known| Arc::ptr_eq(known, feed)) {
                feeds.push(feed.clone());
            }
        }
        feeds
    }

    pub(crate) fn subscribe(&self, subscriber: Weak<dyn Subscriber>) {
        let mut subscribers = self.subscribers.write();
        subscribers.retain(|subscriber| subscriber.strong_count() > 0);
        subscribers.push(subscriber);
    }

    pub(crate) fn unsubscribe(&self, subscriber: &dyn Subscriber) {
        self.subscribers.write().retain(|known| !std::ptr::addr_eq(known.as_ptr(), subscriber));
    }

    /// Shows a reply in every store of its kind, without waiting for the watch.
    pub(crate) fn replied(&self, kind: &KindInfo, sighting: &Sighting) {
        self.stores_of(kind).iter().for_each(|store| store.replied(sighting));
    }

    /// As [`replied`](Self::replied), for a write that landed on `basis`. A store that lags behind that gets it as a
    /// change of its own, which would else pass for a part of the write.
    pub(crate) fn written(&self, kind: &KindInfo, basis: Option<&Arc<Record>>, reply: &Sighting) {
        for store in self.stores_of(kind) {
            let lacks = |basis: &&Arc<Record>| {
                store.record(&basis.key).is_none_or(|shown| shown.version < basis.version)
            };
            if let Some(basis) = basis.filter(lacks) {
                store.replied(&Sighting::Present(basis.clone()));
            }
            store.replied(reply);
        }
    }

    /// The feeds behind the watches that were opened at run time.
    pub(crate) fn opened_feeds(&self) -> Vec<Arc<Feed>> {
        let opened = Vec::from_iter(self.opened.lock().values().flatten().filter_map(Weak::upgrade));
        opened.iter().filter_map(|watch| watch.store().ok()).flat_map(|store| store.feeds.clone()).collect()
    }

    fn new_store(
        &self,
        view: &View,
        decoder: Decoder,
        origin: Origin,
        when_absent: WhenAbsent,
    ) -> Arc<SharedStore> {
        let (id, feeds) =
            (StoreId(self.next_id.fetch_add(1, Ordering::Relaxed)), self.feeds_for(view, origin));
        SharedStore::attached(id, view.source.clone(), decoder, when_absent, feeds, self.subscribers.clone())
    }

    fn feeds_for(&self, view: &View, origin: Origin) -> Vec<Arc<Feed>> {
        let mut feeds = self.feeds.lock();
        feeds.retain(|feed| feed.strong_count() > 0);
        let feed_for = |shard| {
            let mut known = feeds.iter().filter_map(Weak::upgrade);
            known.find(|feed| feed.shard == shard && feed.source.serves(&view.source)).unwrap_or_else(|| {
                let feed = Feed::new(
                    view.source.clone(),
                    shard,
                    origin,
                    Arc::new(Parser::new(&self.operator)),
                    self.followers.clone(),
                );
                feeds.push(Arc::downgrade(&feed));
                feed
            })
        };
        view.shards(&self.namespaces.own, &self.namespaces.watched).into_iter().map(feed_for).collect()
    }
}
