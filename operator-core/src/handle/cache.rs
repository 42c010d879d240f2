//! The handle for reading.

use std::{any::TypeId, marker::PhantomData, sync::Arc, time::Duration};

use kube::core::Selector;

use super::{impl_clone_and_debug, listing::Listing};
use crate::{
    cache::{Decoder, Record, SharedStore, StoreId, entry::decode},
    context::{AnyCx, CacheCx, Place, Reader},
    declare::{Fields, Handle},
    queue::ReadScope,
    reflector::pages::Pages,
    telemetry::{RunEvent, TraceLine},
    types::{
        ClusterError, ErrorKind, IntoKey, Kind, KindInfo, Namespaced, ObjectKey, Seal, Selection,
        view::selection_options,
    },
    write::{Apply, Target},
};

/// Reads objects of kind `K` from a cache that all controllers share.
///
/// Every cached read subscribes the running key to what it asked for, found or not: a later change to that runs the
/// hook again. A cached read always reflects this process's own writes, and never waits.
///
/// `K` can also be a `PartialObjectMeta<K>`, or a struct of your own with only the fields that you need.
/// [`CacheOptions`] narrow it.
///
/// ```
/// use k8s_openapi::api::core::v1::{ConfigMap, Pod};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Auditor {
///     configs: Cache<ConfigMap>,
/// }
///
/// #[hooks]
/// impl Auditor {
///     #[reconcile]
///     async fn audit(&self, cx: &Cx, pod: &Pod) -> Result<()> {
///         // Creating, changing or deleting the ConfigMap runs this again.
///         let policy = self.configs.get(cx, Key::beside(pod, "policy"))?;
///         println!("{} has a policy: {}", Key::of(pod), policy.is_some());
///         Ok(())
///     }
/// }
/// ```
pub struct Cache<K> {
    pub(super) store: StoreId,
    pub(super) kind: Arc<KindInfo>,
    pub(super) is_optional: bool,
    place: Place,
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(Cache { store, kind, is_optional, place });

/// The options of a [`Cache`], as in `#[handle(labels = "tier=web", optional)]`.
#[derive(Debug, Default)]
#[must_use]
pub struct CacheOptions {
    pub(super) selection: Selection,
    pub(super) is_optional: bool,
}

impl CacheOptions {
    selection_options!();

    /// The controller starts without waiting for the kind. While the cluster does not serve the kind, the cache reads
    /// as empty.
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }
}

impl<K: Kind> Handle for Cache<K> {
    type Options = CacheOptions;

    fn declare(fields: &mut Fields<'_>, options: CacheOptions, _: Seal) -> Self {
        let cache = Self::of(fields, options);
        fields.read_whole.insert(cache.store);
        cache
    }
}

impl<K: Kind> Cache<K> {
    pub(super) fn of(fields: &mut Fields<'_>, CacheOptions { selection, is_optional }: CacheOptions) -> Self {
        let store = fields.watch::<K>(&selection, !is_optional);
        fields.of_fields.insert((TypeId::of::<K>(), store));
        Self { store, kind: KindInfo::of::<K>(), is_optional, place: fields.place, marker: PhantomData }
    }

    /// The object of that name, or `None` if there is none within the cache's selectors.
    ///
    /// An object that no longer decodes reads as its last good version. It is an error if the object never decoded, or
    /// if its namespace is not watched, so that neither case is mistaken for an absent object.
    pub fn get(&self, cx: &impl CacheCx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        get(cx.reader(), self.open(cx.reader()), key.into_key().untyped)
    }

    /// Every object in the watched namespaces.
    pub fn list(&self, cx: &impl CacheCx) -> Listing<K> {
        Listing::read(cx.reader(), self.open(cx.reader()), None, None)
    }

    /// Every object in `namespace`. It is an error if that namespace is not watched.
    pub fn list_in(&self, cx: &impl CacheCx, namespace: impl AsRef<str>) -> Result<Listing<K>, ClusterError>
    where
        K: Namespaced,
    {
        self.select_in(cx, namespace, Selector::default())
    }

    /// The objects whose labels match. Only a change to one that matches, before or after, runs the key again.
    pub fn select(&self, cx: &impl CacheCx, labels: impl Into<Selector>) -> Listing<K> {
        Listing::read(cx.reader(), self.open(cx.reader()), None, Some(labels.into()))
    }

    /// As [`select`](Self::select), in one namespace. It is an error if that is not watched.
    pub fn select_in(
        &self,
        cx: &impl CacheCx,
        namespace: impl AsRef<str>,
        labels: impl Into<Selector>,
    ) -> Result<Listing<K>, ClusterError>
    where
        K: Namespaced,
    {
        let (store, namespace) = (self.open(cx.reader()), Some(namespace.as_ref()));
        cx.reader().check_watched(store, namespace)?;
        Ok(Listing::read(cx.reader(), store, namespace, Some(labels.into())))
    }

    /// Whether the cluster serves the kind. This is meant for an [optional](CacheOptions::optional) kind.
    pub fn is_served(&self, cx: &impl CacheCx) -> bool {
        self.open(cx.reader()).is_listed()
    }

    /// Asks the API server for the object, whatever labels the cache selects. This subscribes to nothing.
    pub async fn get_live(
        &self,
        cx: &impl AnyCx,
        key: impl IntoKey<K>,
    ) -> Result<Option<Arc<K>>, ClusterError> {
        let cx = cx.reader();
        cx.check_place(self.place, self);
        if self.is_optional && cx.caches.store(self.store).is_absent() {
            return Ok(None);
        }
        let key = key.into_key().untyped;
        let read = cx.read_live(&self.kind, &key).await;
        if let Some(run) = cx.run {
            let (text, found) =
                (|| format!("{} {key} live", self.kind.kind), read.as_ref().ok().map(|it| it.iter().len()));
            run.tell_observer(|| RunEvent::Read(text()));
            run.trace_read(|| TraceLine::saying(&text()).about(&self.kind, Some(&key)).finding(found));
        }
        match read {
            Err(error) if self.is_optional && error.kind() == ErrorKind::NotFound => Ok(None),
            record => record?.map(|record| decoded(&record, &self.kind)).transpose(),
        }
    }

    /// Asks the API server for all that [`list`](Self::list) covers. This subscribes to nothing.
    pub async fn list_live(&self, cx: &impl AnyCx) -> Result<Listing<K>, ClusterError> {
        let cx = cx.reader();
        cx.check_place(self.place, self);
        cx.note(|| format!("{} * live", self.kind.kind));
        let decoder = Decoder::of::<K>();
        let (store, mut entries) = (cx.caches.store(self.store), Vec::new());
        for informer in store.informers.iter().filter(|_| !(self.is_optional && store.is_absent())) {
            let mut pages = Pages::new(cx.api, informer);
            loop {
                let records = match pages.next().await {
                    Ok(Some(records)) => records,
                    Ok(None) => break,
                    Err(failure) if self.is_optional && failure.code() == Some(404) => break,
                    Err(failure) => return Err(failure.to_error(format_args!("list {informer}"), &self.kind)),
                };
                entries.extend(records.into_iter().map(|record| Arc::new(decoder.entry(record))));
            }
        }
        if let Some(selected) = store.selected_namespaces() {
            selected.until_known(cx.caches).await;
            entries.retain(|entry| cx.reaches(entry.record.key.namespace()));
        }
        entries.sort_by(|a, b| ObjectKey::cmp(&a.record.key, &b.record.key));
        Ok(Listing::new(entries))
    }

    /// Returns the store. For an optional kind, also subscribes the key to the kind being installed or removed.
    pub(super) fn open<'a>(&self, cx: Reader<'a>) -> &'a SharedStore {
        cx.check_place(self.place, self);
        if self.is_optional {
            cx.depend(self.store, ReadScope::State);
        }
        cx.caches.store(self.store)
    }
}

pub(super) fn get<K: Send + Sync + 'static>(
    cx: Reader,
    store: &SharedStore,
    key: ObjectKey,
) -> Result<Option<Arc<K>>, ClusterError> {
    cx.check_watched(store, key.namespace())?;
    let entry = cx.read(store, ReadScope::Name(key.clone()), |store| store.get(&key));
    // Only an `Owned` field can meet a child of another shard. Loading that child is no change, and so wakes no key.
    if entry.as_ref().is_some_and(|entry| entry.is_stub()) {
        store.routes().inspect(|_| _ = store.keep_all_shards());
        cx.run.and_then(|cx| cx.with_run(|run| run.rerun_after(Duration::ZERO)));
    }
    entry.map(|entry| entry.require()).transpose()
}

pub(super) fn decoded<K: Kind>(record: &Record, kind: &KindInfo) -> Result<Arc<K>, ClusterError> {
    record.decode(kind).map(Arc::new).map_err(|error| error.about(&record.key))
}

/// Decodes the object that an apply has stored. If its creation has to wait, decodes the desired object instead.
pub(super) fn written<K: Kind>(record: Option<Arc<Record>>, apply: &Apply) -> Result<Arc<K>, ClusterError> {
    let Target { kind, key, .. } = &apply.target;
    match record {
        Some(record) => decoded(&record, kind),
        None => {
            decode(&apply.as_new_object().to_string(), kind).map(Arc::new).map_err(|error| error.about(key))
        }
    }
}
