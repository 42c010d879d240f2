//! The namespaces that `--watch-namespace-selector` chooses.
//!
//! With a selector, each kind has one watch of the whole cluster, and the objects in other namespaces are kept as
//! stubs. A namespace that starts to match is served once its objects are loaded. When it stops matching it is
//! *retired*: its objects stay loaded, so that they can still be finalized, and so that they are never taken for
//! deleted.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use tokio::sync::watch;

use super::{
    StoreId,
    caches::Caches,
    record::Record,
    shared::{SharedStore, Subscriber},
    store::Change,
};
use crate::types::{LabelTest, Selectors};

/// How much of a namespace's UID is remembered, to tell the namespace from a later one of the same name.
const UID_LENGTH: usize = 8;

/// How long a deleted namespace is remembered, since other watches may report the deletion of its objects later.
const DELETED_FOR: Duration = Duration::from_mins(10);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum NamespaceStanding {
    Served,
    Retired,
    /// The namespace has never been served, or is still being loaded.
    Foreign,
    Missing,
}

impl NamespaceStanding {
    /// Whether hooks run for `object` in such a namespace. In a retired one, they only finalize.
    pub(crate) fn has_work_for(self, object: &Record) -> bool {
        match self {
            Self::Served => true,
            Self::Retired => object.deleting,
            Self::Foreign | Self::Missing => false,
        }
    }
}

/// The namespaces that have been served, each with the start of its UID.
pub(crate) type ServedNamespaces = BTreeMap<String, Box<str>>;

pub(crate) struct SelectedNamespaces {
    pub(crate) selector: Selectors,
    /// The store of all Namespaces.
    pub(crate) store: StoreId,
    /// Signalled whenever anything here changes.
    pub(crate) updates: watch::Sender<()>,
    test: LabelTest,
    state: RwLock<SelectionState>,
}

#[derive(Default)]
struct SelectionState {
    namespaces: BTreeMap<Arc<str>, NamespaceFacts>,
    /// What the lock says that earlier leaders have served.
    recalled: ServedNamespaces,
    /// A number that grows whenever the standing of a namespace changes.
    generation: u64,
}

#[derive(Default)]
struct NamespaceFacts {
    uid: Box<str>,
    matches: bool,
    /// Whether the namespace matches or is retired. Its objects are then kept whole.
    is_wanted: bool,
    is_loaded: bool,
    is_deleted: bool,
    forget_at: Option<Instant>,
    /// The generation in which the standing last changed.
    changed_in: u64,
}

impl NamespaceFacts {
    fn standing(&self) -> NamespaceStanding {
        match (self.is_loaded, self.matches) {
            (true, true) => NamespaceStanding::Served,
            (true, false) => NamespaceStanding::Retired,
            (false, _) => NamespaceStanding::Foreign,
        }
    }
}

impl SelectionState {
    fn edit(&mut self, name: &str, edit: impl FnOnce(&mut NamespaceFacts)) {
        let facts = self.namespaces.entry(name.into()).or_default();
        let before = facts.standing();
        edit(facts);
        facts.is_wanted |= facts.matches || self.recalled.get(name) == Some(&facts.uid);
        facts.is_loaded &= facts.is_wanted;
        if facts.standing() != before {
            self.generation += 1;
            facts.changed_in = self.generation;
        }
    }
}

impl SelectedNamespaces {
    pub(super) fn new(selector: Selectors, store: StoreId) -> Self {
        let (test, (updates, state)) = (selector.labels().clone().into(), Default::default());
        Self { selector, store, updates, test, state }
    }

    pub(crate) fn standing(&self, name: &str) -> NamespaceStanding {
        self.state.read().namespaces.get(name).map_or(NamespaceStanding::Missing, NamespaceFacts::standing)
    }

    pub(super) fn is_wanted(&self, name: &str) -> bool {
        self.state.read().namespaces.get(name).is_some_and(|facts| facts.is_wanted)
    }

    pub(crate) fn generation(&self) -> u64 {
        self.state.read().generation
    }

    /// The namespaces whose standing has changed after `generation`.
    pub(crate) fn changed_since(&self, generation: u64) -> Vec<Arc<str>> {
        self.names(|facts| facts.changed_in > generation)
    }

    /// The existing namespaces that have this standing.
    pub(crate) fn with_standing(&self, standing: NamespaceStanding) -> Vec<Arc<str>> {
        self.names(|facts| facts.standing() == standing && !facts.is_deleted)
    }

    /// The namespaces whose objects have to be loaded.
    pub(crate) fn unloaded(&self) -> Vec<Arc<str>> {
        self.names(|facts| facts.is_wanted && !facts.is_loaded)
    }

    pub(crate) fn mark_loaded(&self, names: &[Arc<str>]) {
        self.update(|state| names.iter().for_each(|name| state.edit(name, |facts| facts.is_loaded = true)));
    }

    /// Waits until the Namespaces are listed, and those that are wanted then have been loaded.
    pub(crate) async fn until_known(&self, caches: &Caches) {
        self.until(|| caches.store(self.store).is_listed()).await;
        let awaited = self.unloaded();
        self.until(|| self.unloaded().iter().all(|name| awaited.binary_search(name).is_err())).await;
    }

    pub(crate) async fn until(&self, condition: impl Fn() -> bool) {
        // `wait_for` would lock the channel while `condition` locks a store, and a store's watch locks them in the
        // other order.
        let mut updates = self.updates.subscribe();
        while !condition() && updates.changed().await.is_ok() {}
    }

    /// What a leader records on the lock, so that a namespace which leaves while no replica runs is still retired.
    pub(crate) fn to_record(&self) -> ServedNamespaces {
        let state = self.state.read();
        let served = state.namespaces.iter().filter(|(_, facts)| facts.is_wanted && !facts.is_deleted);
        served.map(|(name, facts)| (name.to_string(), facts.uid.clone())).collect()
    }

    /// Takes in what a leader has [recorded](Self::to_record).
    pub(crate) fn recall(&self, recorded: ServedNamespaces) {
        self.update(|state| {
            let known = Vec::from_iter(
                recorded.keys().filter(|name| state.namespaces.contains_key(name.as_str())).cloned(),
            );
            state.recalled = recorded;
            known.iter().for_each(|name| state.edit(name, |_| {}));
        });
    }

    /// Forgets the namespaces that have been deleted for a while.
    pub(crate) fn forget_deleted(&self, now: Instant) {
        self.state
            .write()
            .namespaces
            .retain(|_, facts| !facts.is_deleted || now < *facts.forget_at.get_or_insert(now + DELETED_FOR));
    }

    fn names(&self, is_meant: impl Fn(&NamespaceFacts) -> bool) -> Vec<Arc<str>> {
        let state = self.state.read();
        state.namespaces.iter().filter(|(_, facts)| is_meant(facts)).map(|(name, _)| name.clone()).collect()
    }

    fn update(&self, update: impl FnOnce(&mut SelectionState)) {
        update(&mut self.state.write());
        self.updates.send_replace(());
    }
}

impl Subscriber for SelectedNamespaces {
    fn changed(&self, _: &SharedStore, changes: &[Change]) {
        self.update(|state| {
            for Change { key, new, .. } in changes {
                state.edit(key.name(), |facts| {
                    (facts.is_deleted, facts.forget_at) = (new.is_none(), None);
                    let Some(record) = new.as_ref().map(|entry| &entry.record) else { return };
                    let uid = record.uid.get(..UID_LENGTH).unwrap_or(&record.uid);
                    facts.is_wanted &= *facts.uid == *uid;
                    (facts.uid, facts.matches) = (uid.into(), self.test.matches(|key| record.label(key)));
                });
            }
        });
    }

    fn state_changed(&self, _: &SharedStore) {
        self.updates.send_replace(());
    }
}
