//! A watch that is opened at run time. All users of the same view share one watch, which ends when the last user drops
//! it.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use tokio::sync::broadcast;

use super::{
    StoreId,
    caches::{Caches, HeldStore},
    entry::Decoder,
    informer::Origin,
    namespaces::NamespaceStanding,
    shared::{SharedStore, Subscriber},
    store::Change,
};
use crate::types::{ClusterError, ObjectKey, View};

/// A subscriber that falls more than this many updates behind loses the oldest updates, and is told that it lagged.
const BACKLOG: usize = 1024;

#[derive(Clone)]
pub(crate) enum WatchUpdate {
    Listed,
    Changed(ObjectKey),
    Deleted(ObjectKey),
    Absent,
    Failed(ClusterError),
}

pub(crate) struct OpenWatch {
    pub(crate) id: StoreId,
    pub(crate) view: View,
    origin: Origin,
    /// The store, or the reason why the watch was stopped.
    held: Mutex<Result<HeldStore, Arc<str>>>,
    broadcast: Mutex<Broadcast>,
}

#[derive(Default)]
struct Broadcast {
    /// Created only when the first subscriber arrives, because the channel's buffer is large.
    channel: Option<broadcast::Sender<WatchUpdate>>,
    /// Whether the first list is complete. Earlier changes belong to that list, and are not broadcast.
    is_listed: bool,
}

impl OpenWatch {
    /// Returns the running watch of `view`, or opens a new watch.
    pub(crate) fn of(caches: &Caches, view: View, origin: Origin) -> Arc<Self> {
        let mut all = caches.opened.lock();
        if !all.contains_key(&view.source.kind) {
            all.retain(|_, watches| watches.iter().any(|watch| watch.strong_count() > 0));
        }
        let opened = all.entry(view.source.kind.clone()).or_default();
        opened.retain(|watch| watch.strong_count() > 0);
        let mut running = opened.iter().filter_map(Weak::upgrade);
        let is_same =
            |watch: &Arc<Self>| watch.view == view && watch.origin == origin && watch.store().is_ok();
        if let Some(watch) = running.find(is_same) {
            return watch;
        }
        let decoder = if origin == Origin::Set { Decoder::by_owner_label } else { Decoder::dynamic };
        let held = caches.open(&view, decoder(view.source.kind.clone()), origin);
        let store = held.store.clone();
        let watch = Arc::new(Self {
            id: store.id,
            view,
            origin,
            held: Mutex::new(Ok(held)),
            broadcast: Mutex::default(),
        });
        let _ = store.listener.set(Arc::downgrade(&watch) as Weak<dyn Subscriber>);
        opened.push(Arc::downgrade(&watch));
        // The list may have completed before the listener was set.
        watch.state_changed(&store);
        watch
    }

    pub(crate) fn store(&self) -> Result<Arc<SharedStore>, Arc<str>> {
        self.held.lock().as_ref().map(|held| held.store.clone()).map_err(Clone::clone)
    }

    /// Waits until the store is listed or its kind is absent.
    pub(crate) async fn settled(&self) -> Result<(), Arc<str>> {
        let mut changes = self.store()?.updates.subscribe();
        while self.store().map(|store| !store.is_readable())? {
            let _ = changes.changed().await;
        }
        Ok(())
    }

    /// Waits until the store is listed, its kind is absent, or a request has failed.
    pub(crate) async fn tried(&self) -> Result<Arc<SharedStore>, Arc<str>> {
        let store = self.store()?;
        let mut changes = store.updates.subscribe();
        while !self.store()?.is_readable() && store.last_error().is_none() {
            let _ = changes.changed().await;
        }
        Ok(store)
    }

    /// Stops the watch. If the watch is stopped already, the earlier reason is kept.
    pub(crate) fn stop(&self, reason: Arc<str>) {
        let mut held = self.held.lock();
        let Ok(store) = held.as_ref().map(|held| held.store.clone()) else { return };
        *held = Err(reason);
        drop(held);
        self.broadcast.lock().channel = None;
        store.announce_state();
    }

    /// Subscribes to all future updates. The channel closes when the watch stops.
    pub(crate) fn subscribe(&self) -> broadcast::Receiver<WatchUpdate> {
        let mut broadcast = self.broadcast.lock();
        match self.store() {
            Ok(_) => broadcast.channel.get_or_insert_with(|| broadcast::Sender::new(BACKLOG)).subscribe(),
            Err(_) => broadcast::channel(1).1,
        }
    }

    /// Tells the subscribers to read the objects again, as they do after a list.
    pub(super) fn resync(&self) {
        if let Broadcast { channel: Some(channel), is_listed: true } = &*self.broadcast.lock() {
            let _ = channel.send(WatchUpdate::Listed);
        }
    }

    pub(crate) fn subscribers(&self) -> usize {
        self.broadcast.lock().channel.as_ref().map_or(0, broadcast::Sender::receiver_count)
    }
}

impl Subscriber for OpenWatch {
    fn changed(&self, store: &SharedStore, changes: &[Change]) {
        if let Broadcast { channel: Some(channel), is_listed: true } = &*self.broadcast.lock() {
            for change in
                changes.iter().filter(|change| store.standing_of(&change.key) == NamespaceStanding::Served)
            {
                let deleted = change.vanished().map(|_| WatchUpdate::Deleted(change.key.clone()));
                let changed = change.new.as_ref().map(|_| WatchUpdate::Changed(change.key.clone()));
                deleted.into_iter().chain(changed).for_each(|update| drop(channel.send(update)));
            }
        }
    }

    fn state_changed(&self, store: &SharedStore) {
        let (is_listed, is_absent, last_error) = (store.is_listed(), store.is_absent(), store.last_error());
        let mut broadcast = self.broadcast.lock();
        // Once listed, the watch counts as listed until the server stops serving the kind.
        let is_new = is_listed && !broadcast.is_listed;
        broadcast.is_listed = is_listed || (broadcast.is_listed && !is_absent);
        let updates = [
            is_new.then_some(WatchUpdate::Listed),
            (is_absent && last_error.is_none()).then_some(WatchUpdate::Absent),
            last_error.map(WatchUpdate::Failed),
        ];
        if let Some(channel) = &broadcast.channel {
            updates.into_iter().flatten().for_each(|update| drop(channel.send(update)));
        }
    }
}
