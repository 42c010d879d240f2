//! Records what each key read from the caches, in order to find the keys that a change wakes.
//!
//! Dependencies are data, never closures. A key's dependencies are dropped when its object or group is gone.

use std::{
    collections::BTreeMap,
    fmt,
    hash::{Hash, Hasher},
    sync::Arc,
};

use super::{QueueId, QueueKey};
use crate::{
    cache::{Change, GroupingId, StoreId},
    types::{HashMap, HashSet, LabelTest, ObjectKey, SmallMap},
};

/// A key with more dependencies than this on one store depends on the whole store instead.
const MAX_PER_KIND: usize = 256;

/// The objects that a read covered, whether or not any existed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) enum ReadScope {
    Name(ObjectKey),
    Namespace(Arc<str>),
    /// The objects that match a label selector, in one namespace or (with `None`) in all.
    Labels(Option<Arc<str>>, Labels),
    /// The objects that have this key in an index.
    Indexed(GroupingId, ObjectKey),
    Undecodable,
    All,
    /// The state of the store (listed, absent or failing), rather than any object in it.
    State,
    /// The server's definition of the kind (which fields it keeps), rather than any object.
    Definition,
}

impl fmt::Display for ReadScope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Name(key) => write!(f, "{key}"),
            Self::Namespace(namespace) => write!(f, "{namespace}/*"),
            Self::Labels(Some(namespace), Labels(labels)) => write!(f, "{namespace}/* with {labels}"),
            Self::Labels(None, Labels(labels)) => write!(f, "* with {labels}"),
            Self::Indexed(_, key) => write!(f, "* by {key}"),
            Self::Undecodable => f.write_str("* that do not decode"),
            Self::All => f.write_str("*"),
            Self::State => f.write_str("as a kind"),
            Self::Definition => f.write_str("as the server defines it"),
        }
    }
}

/// A label selector that implements `Hash`, so that it can be the key of a map.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Labels(pub(crate) Arc<LabelTest>);

impl Hash for Labels {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.0.to_string().hash(state);
    }
}

impl ReadScope {
    /// Describes a read of `kind` for the status page.
    pub(crate) fn in_words(&self, kind: &str) -> String {
        match self {
            Self::Name(key) => format!("{kind} {key}"),
            Self::Namespace(namespace) => format!("every {kind} in {namespace}"),
            Self::Labels(Some(namespace), Labels(labels)) => {
                format!("every {kind} in {namespace} with {labels}")
            }
            Self::Labels(None, Labels(labels)) => format!("every {kind} with {labels}"),
            Self::Indexed(_, key) => format!("every {kind} that is indexed under {key}"),
            Self::Undecodable => format!("every {kind} that does not decode"),
            Self::All => format!("every {kind}"),
            Self::State => format!("whether the cluster serves the kind {kind}"),
            Self::Definition => format!("the definition of the kind {kind}"),
        }
    }

    fn is_about_objects(&self) -> bool {
        !matches!(self, Self::State | Self::Definition)
    }

    /// Every scope that holds the old or the new object, except those by label.
    fn touched_by(change: &Change) -> impl Iterator<Item = Self> {
        let namespace = change.key.namespace().map(|namespace| Self::Namespace(namespace.into()));
        let undecodable = change.sides().any(|entry| entry.error.is_some()).then_some(Self::Undecodable);
        let keys = change.sides().flat_map(|entry| entry.groups());
        let indexed = keys.map(|(grouping, key)| Self::Indexed(*grouping, key.clone()));
        [Self::Name(change.key.clone()), Self::All]
            .into_iter()
            .chain(namespace)
            .chain(undecodable)
            .chain(indexed)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Dependency {
    pub(crate) store: StoreId,
    pub(crate) scope: ReadScope,
}

struct Read {
    dependency: Dependency,
    /// Whether the run in progress made this read, and not only an earlier one.
    is_fresh: bool,
}

#[derive(Default)]
pub(crate) struct Dependencies {
    reads: HashMap<QueueKey, Vec<Read>>,
    readers: HashMap<Dependency, SmallMap<QueueKey, ()>>,
    counts: BTreeMap<QueueId, usize>,
    /// The selectors that have readers, by store and namespace. Each change is matched against these selectors.
    selectors: HashMap<(StoreId, Option<Arc<str>>), HashSet<Labels>>,
}

impl Dependencies {
    /// Records that the key reads `dependency`. Call this before the read, so that no change is missed in between.
    pub(crate) fn record(&mut self, queue_key: &QueueKey, mut dependency: Dependency) {
        let store = dependency.store;
        // A dependency on all objects covers any other dependency on objects, but not `State` or `Definition`.
        let is_about_objects = dependency.scope.is_about_objects();
        let is_alike = |read: &Read| {
            read.dependency.store == store && read.dependency.scope.is_about_objects() == is_about_objects
        };
        let mut alike = 0;
        for read in self.reads.entry(queue_key.clone()).or_default().iter_mut().filter(|read| is_alike(read))
        {
            if read.dependency == dependency || (read.is_fresh && read.dependency.scope == ReadScope::All) {
                read.is_fresh = true;
                return;
            }
            alike += 1;
        }
        if alike >= MAX_PER_KIND {
            self.retain(queue_key, |read| !is_alike(read));
            dependency.scope = ReadScope::All;
        }
        if let ReadScope::Labels(namespace, labels) = &dependency.scope {
            self.selectors.entry((store, namespace.clone())).or_default().insert(labels.clone());
        }
        *self.counts.entry(queue_key.queue).or_default() += 1;
        self.readers.entry(dependency.clone()).or_default().insert(queue_key.clone(), ());
        let reads = self.reads.entry(queue_key.clone()).or_default();
        // Most keys read one thing, and a `Vec` would start with room for four.
        reads.reserve_exact(usize::from(reads.is_empty()));
        reads.push(Read { dependency, is_fresh: true });
    }

    /// Ends a run. The reads of a successful run replace the key's dependencies, and those of a failed run are added.
    pub(crate) fn finish(&mut self, queue_key: &QueueKey, succeeded: bool) {
        self.retain(queue_key, |read| std::mem::take(&mut read.is_fresh) || !succeeded);
    }

    pub(crate) fn forget(&mut self, queue_key: &QueueKey) {
        self.retain(queue_key, |_| false);
    }

    pub(crate) fn forget_store(&mut self, queue_key: &QueueKey, store: StoreId) {
        self.retain(queue_key, |read| read.dependency.store != store);
    }

    pub(crate) fn reads_state(&self, queue_key: &QueueKey, store: StoreId) -> bool {
        self.readers
            .get(&Dependency { store, scope: ReadScope::State })
            .is_some_and(|queue_keys| queue_keys.contains_key(queue_key))
    }

    pub(crate) fn has(&self, queue_key: &QueueKey) -> bool {
        self.reads.contains_key(queue_key)
    }

    pub(crate) fn of(&self, queue_key: &QueueKey) -> impl Iterator<Item = &Dependency> {
        self.reads.get(queue_key).into_iter().flatten().map(|read| &read.dependency)
    }

    pub(crate) fn count_in(&self, queue: QueueId) -> usize {
        self.counts.get(&queue).copied().unwrap_or(0)
    }

    /// The keys that read the old or the new object. A key may be returned more than once.
    pub(crate) fn readers(&self, store: StoreId, change: &Change) -> impl Iterator<Item = &QueueKey> {
        let scopes = ReadScope::touched_by(change).chain(self.selectors_matching(store, change));
        scopes
            .filter_map(move |scope| self.readers.get(&Dependency { store, scope }))
            .flat_map(SmallMap::keys)
    }

    pub(crate) fn readers_of(&self, store: StoreId, scope: ReadScope) -> impl Iterator<Item = &QueueKey> {
        self.readers.get(&Dependency { store, scope }).into_iter().flat_map(SmallMap::keys)
    }

    fn selectors_matching(&self, store: StoreId, change: &Change) -> Vec<ReadScope> {
        let mut scopes = Vec::new();
        if self.selectors.is_empty() {
            return scopes;
        }
        for namespace in [None].into_iter().chain(change.key.namespace().map(|name| Some(Arc::from(name)))) {
            for labels in self.selectors.get(&(store, namespace.clone())).into_iter().flatten() {
                if change.sides().any(|side| labels.0.matches(|key| side.record.label(key))) {
                    scopes.push(ReadScope::Labels(namespace.clone(), labels.clone()));
                }
            }
        }
        scopes
    }

    fn retain(&mut self, queue_key: &QueueKey, mut keep: impl FnMut(&mut Read) -> bool) {
        let Some(reads) = self.reads.get_mut(queue_key) else { return };
        for Read { dependency, .. } in reads.extract_if(.., |read| !keep(read)) {
            self.counts.entry(queue_key.queue).and_modify(|count| *count -= 1);
            let Some(readers) = self.readers.get_mut(&dependency) else { continue };
            if readers.remove(queue_key).is_none() || !readers.is_empty() {
                continue;
            }
            self.readers.remove(&dependency);
            if let ReadScope::Labels(namespace, labels) = dependency.scope {
                let place = (dependency.store, namespace);
                if self.selectors.get_mut(&place).is_some_and(|all| all.remove(&labels) && all.is_empty()) {
                    self.selectors.remove(&place);
                }
            }
        }
        if reads.is_empty() {
            self.reads.remove(queue_key);
        }
    }
}

#[cfg(test)]
mod tests;
