//! The result of a list, and the objects in it that do not decode.

use std::{
    fmt,
    marker::PhantomData,
    sync::{Arc, OnceLock},
};

use kube::core::Selector;
use serde::de::DeserializeOwned;

use crate::{
    cache::{Entry, SharedStore},
    context::Reader,
    queue::{Labels, ReadScope},
    types::{ClusterError, Key},
};

/// A snapshot of objects, ordered by namespace and name.
///
/// Some objects may not decode as a `K`. Omitting them silently could make an allocator hand out an address twice, so
/// the caller has to choose how to treat them.
///
/// ```
/// use k8s_openapi::api::core::v1::Service;
/// use operator_core::prelude::*;
///
/// fn names(cx: &Cx, services: &Cache<Service>) -> Vec<String> {
///     let (sound, broken) = services.list(cx).with_undecodable();
///     let of_broken = broken.iter().map(|service| service.key().name().to_owned());
///     sound.iter().map(|service| service.name_any()).chain(of_broken).collect()
/// }
/// ```
#[must_use = "choose `all`, `decoded` or `with_undecodable`"]
pub struct Listing<K> {
    entries: Vec<Arc<Entry>>,
    /// Whether the list is of a whole cache. All its objects are then decoded at the same time, so keeping them decoded
    /// hardly raises the peak memory.
    is_whole: bool,
    marker: PhantomData<fn() -> K>,
}

impl<K: Send + Sync + 'static> Listing<K> {
    pub(crate) fn new(entries: Vec<Arc<Entry>>) -> Self {
        Self { entries, is_whole: false, marker: PhantomData }
    }

    /// Reads the objects that match `namespace` and `labels`, where given, and subscribes the key to exactly that
    /// selection.
    pub(super) fn read(
        cx: Reader,
        store: &SharedStore,
        namespace: Option<&str>,
        labels: Option<Selector>,
    ) -> Self {
        let labels =
            labels.filter(|labels| !labels.selects_all()).map(|labels| Labels(Arc::new(labels.into())));
        let scope = match (namespace.map(Arc::from), &labels) {
            (namespace, Some(labels)) => ReadScope::Labels(namespace, labels.clone()),
            (Some(namespace), None) => ReadScope::Namespace(namespace),
            (None, None) => ReadScope::All,
        };
        let read = || {
            // The newest version's labels count, even if it does not decode.
            let matches = |entry: &&Arc<Entry>| {
                labels.as_ref().is_none_or(|Labels(labels)| labels.matches(|key| entry.record.label(key)))
            };
            cx.read(store, scope.clone(), |store| {
                Vec::from_iter(store.entries(namespace).filter(matches).cloned())
            })
        };
        let entries = if namespace.is_some() { read() } else { cx.among_served(store, read) };
        Self { is_whole: scope == ReadScope::All, ..Self::new(entries) }
    }

    fn object_of(&self, entry: &Entry) -> Result<Arc<K>, ClusterError> {
        if self.is_whole { entry.require_and_keep() } else { entry.require() }
    }

    /// How many objects there are, whether or not they decode.
    pub fn len(&self) -> usize {
        self.entries.len()
    }

    /// Whether there is no object, not even one that does not decode.
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }

    /// Every object in its last good version, or an error that names one that never decoded.
    pub fn all(self) -> Result<Vec<Arc<K>>, ClusterError> {
        self.entries.iter().map(|entry| self.object_of(entry)).collect()
    }

    /// Every object in its last good version, without those that never decoded.
    pub fn decoded(self) -> Vec<Arc<K>> {
        self.entries.iter().filter_map(|entry| self.object_of(entry).ok()).collect()
    }

    /// Every object in its newest version: those that decode, and the rest as JSON.
    pub fn with_undecodable(self) -> (Vec<Arc<K>>, Vec<Undecodable<K>>) {
        let (mut decoded, mut bad) = (Vec::new(), Vec::new());
        for entry in &self.entries {
            match entry.error.is_none().then(|| self.object_of(entry).ok()).flatten() {
                Some(object) => decoded.push(object),
                None => bad.push(Undecodable::new(entry.clone())),
            }
        }
        (decoded, bad)
    }
}

impl<K> fmt::Debug for Listing<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.entries.iter().map(|entry| &entry.record.key)).finish()
    }
}

/// An object whose newest version does not decode as a `K`. It prints as the reason.
pub struct Undecodable<K> {
    pub(super) entry: Arc<Entry>,
    json: OnceLock<String>,
    marker: PhantomData<fn() -> K>,
}

impl<K: Send + Sync + 'static> Undecodable<K> {
    pub(crate) fn new(entry: Arc<Entry>) -> Self {
        Self { entry, json: OnceLock::new(), marker: PhantomData }
    }

    /// The object's key.
    pub fn key(&self) -> Key<K> {
        Key::typed(self.entry.record.key.clone())
    }

    /// The object's UID.
    pub fn uid(&self) -> &str {
        &self.entry.record.uid
    }

    /// The object as JSON, without its `managedFields`.
    pub fn json(&self) -> &str {
        self.json.get_or_init(|| self.entry.record.json().into_owned())
    }

    /// One field, as in `field(&["status", "address"])`, or `None` if it is absent or not a `T`.
    pub fn field<T: DeserializeOwned>(&self, path: &[&str]) -> Option<T> {
        self.entry.record.field(path)
    }

    /// The last version that this process could decode.
    pub fn last_good(&self) -> Option<Arc<K>> {
        self.entry.object()
    }
}

impl<K> fmt::Display for Undecodable<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} does not decode", self.entry.record.key)?;
        self.entry.error.iter().try_for_each(|error| write!(f, ": {error}"))
    }
}

impl<K> fmt::Debug for Undecodable<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
