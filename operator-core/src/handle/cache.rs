//! The handle for reading.

use std::{marker::PhantomData, sync::Arc};

use super::{Fields, Handle, Seal, impl_clone_and_debug, listing::Listing};
use crate::{
    cache::{
        StoreId,
        entry::{Decoder, decode},
        record::Record,
    },
    context::{cached::Cx, live::LiveCx},
    queue::dependencies::Scope,
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        key::{IntoKey, ObjectKey},
        kind::{Kind, KindInfo, Namespaced},
    },
    write::api::Pages,
};

/// Reads objects of kind `K` from a cache that all controllers share.
///
/// Every cached read subscribes the running key to what it asked for, found or not. It never shows
/// less than this process has written, and never waits.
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
    marker: PhantomData<fn() -> K>,
}

impl_clone_and_debug!(Cache { store, kind });

impl<K: Kind> Handle for Cache<K> {
    fn declare(fields: &mut Fields<'_>, _: Seal) -> Self {
        Self { store: fields.watch::<K>(), kind: KindInfo::of::<K>(), marker: PhantomData }
    }
}

impl<K: Kind> Cache<K> {
    /// The object of that name, or `None` if there is none.
    ///
    /// An object that no longer decodes reads as its last good version. It is an error if it never
    /// decoded, or if its namespace is not watched: neither may pass for absent.
    pub fn get(&self, cx: &Cx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        let key = key.into_key().untyped;
        self.check_watched(cx, key.namespace())?;
        let entry = cx.read(self.store, Scope::Name(key.clone()), |store| store.get(&key).cloned());
        entry.map(|entry| entry.require()).transpose()
    }

    /// Every object in the watched namespaces.
    pub fn list(&self, cx: &Cx) -> Listing<K> {
        Listing::new(cx.read(self.store, Scope::All, |store| store.entries(None).cloned().collect()))
    }

    /// Every object in `namespace`. It is an error if that namespace is not watched.
    pub fn list_in(&self, cx: &Cx, namespace: impl AsRef<str>) -> Result<Listing<K>, ClusterError>
    where
        K: Namespaced,
    {
        let namespace = namespace.as_ref();
        self.check_watched(cx, Some(namespace))?;
        let scope = Scope::Namespace(namespace.into());
        Ok(Listing::new(
            cx.read(self.store, scope, |store| store.entries(Some(namespace)).cloned().collect()),
        ))
    }

    /// Asks the API server for the object. This subscribes to nothing.
    pub async fn get_live(&self, cx: &LiveCx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        let record = cx.read_live(&self.kind, &key.into_key().untyped).await?;
        record.map(|record| decoded(&record, &self.kind)).transpose()
    }

    /// Asks the API server for every object in the watched namespaces. This subscribes to nothing.
    pub async fn list_live(&self, cx: &LiveCx) -> Result<Listing<K>, ClusterError> {
        let (term, decoder) = (cx.term(), Decoder::of::<K>());
        let mut entries = Vec::new();
        for feed in term.caches.feeds().iter().filter(|feed| feed.kind == self.kind) {
            let mut pages = Pages::new(&*term.api, &self.kind, feed.shard.as_deref(), &term.caches.operator);
            while let Some(records) = pages
                .next()
                .await
                .map_err(|failure| failure.to_error(format_args!("list {feed}"), &self.kind))?
            {
                entries.extend(records.into_iter().map(|record| Arc::new(decoder.entry(record))));
            }
        }
        entries.sort_by(|a, b| ObjectKey::cmp(&a.record.key, &b.record.key));
        Ok(Listing::new(entries))
    }

    pub(super) fn check_watched(&self, cx: &LiveCx, namespace: Option<&str>) -> Result<(), ClusterError> {
        if cx.term().caches.feed_covering(&self.kind, namespace).is_some() {
            return Ok(());
        }
        let action = format_args!("use {} in the namespace {:?}", self.kind, namespace.unwrap_or_default());
        Err(ClusterError::cannot(
            ErrorKind::NotWatched,
            action,
            "it is not watched. Add it with --watch-namespace",
        ))
    }
}

pub(super) fn decoded<K: Kind>(record: &Record, kind: &KindInfo) -> Result<Arc<K>, ClusterError> {
    decode(record).map(Arc::new).map_err(|error| error.about(kind, &record.key))
}
