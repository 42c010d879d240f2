//! Waiting for an object to be ready, with `?`.

use std::{sync::Arc, time::Duration};

use k8s_openapi::api::storage::v1::StorageClass;
use kube::{
    Resource,
    api::{ApiResource, DynamicObject, GroupVersionKind, ObjectMeta},
};
use serde::Serialize;
use serde_json::Value;

use crate::{
    cache::{GroupingId, OpenWatch, Origin, Record},
    context::{AnyCx, Cx},
    queue::ReadScope,
    readiness::{KindFacts, Readiness},
    types::{ClusterError, ErrorKind, Kind, KindInfo, ObjectKey, Seal, Selectors, Source, View, marks},
};

/// How often a key looks again at an object that no cache has, since no change of that object would wake the key.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Lets a hook wait for an object, or for each of several, before it takes its next step.
///
/// `?` ends the run while the object is not ready. That is no failure: no error is logged, there is no backoff, and the
/// children of later steps are not pruned. The hook runs again, from its start, when the object changes.
///
/// ```
/// use k8s_openapi::api::{apps::v1::Deployment, batch::v1::Job, core::v1::Namespace};
/// use operator_core::prelude::*;
///
/// # fn migration() -> Job { Job::default() }
/// # fn server() -> Deployment { Deployment::default() }
/// #[derive(Controller)]
/// struct Shop {
///     jobs: Owned<Job>,
///     deployments: Owned<Deployment>,
/// }
///
/// #[hooks]
/// impl Shop {
///     #[reconcile]
///     async fn deploy(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
///         self.jobs.create_once(cx, namespace, migration()).await?.ready(cx)?;
///         self.deployments.apply(cx, namespace, server()).await?.ready(cx)?;
///         Ok(())
///     }
/// }
/// ```
///
/// The parameter `Form` only tells Rust types from `DynamicObject`. The compiler always infers it.
pub trait Ready<Form> {
    #[doc(hidden)]
    const SEAL: Seal;

    /// The type of one object.
    type Object;

    /// Succeeds if the object is ready by the rule for its kind: a workload has rolled out, a Job has completed, a
    /// custom object has a true `Ready` condition, and so on.
    ///
    /// The error is [`ErrorKind::Waiting`] if it is not ready yet, and [`ErrorKind::ChildFailed`] if it has failed. It
    /// is also `Waiting` if this run had to leave the write of a child for later.
    fn ready(&self, cx: &Cx) -> Result<(), ClusterError>;

    /// As [`ready`](Self::ready), by your own rule, which returns a `bool` or a [`Readiness`]. The rule is not asked
    /// about an object that is being deleted.
    fn ready_by<R: Into<Readiness>>(
        &self,
        cx: &Cx,
        rule: impl Fn(&Self::Object) -> R,
    ) -> Result<(), ClusterError>;
}

pub enum Typed {}
pub enum Dynamic {}

impl<K: Kind + Serialize> Ready<Typed> for K {
    const SEAL: Seal = Seal;

    type Object = K;

    fn ready(&self, cx: &Cx) -> Result<(), ClusterError> {
        Awaited::new(cx, KindInfo::of::<K>(), self.meta()).by_usual_rule(&|| serde_json::json!(self))
    }

    fn ready_by<R: Into<Readiness>>(&self, cx: &Cx, rule: impl Fn(&K) -> R) -> Result<(), ClusterError> {
        Awaited::new(cx, KindInfo::of::<K>(), self.meta()).conclude(|| rule(self).into())
    }
}

impl Ready<Dynamic> for DynamicObject {
    const SEAL: Seal = Seal;

    type Object = Self;

    fn ready(&self, cx: &Cx) -> Result<(), ClusterError> {
        Awaited::new(cx, kind_of(cx, self)?, self.meta()).by_usual_rule(&|| serde_json::json!(self))
    }

    fn ready_by<R: Into<Readiness>>(&self, cx: &Cx, rule: impl Fn(&Self) -> R) -> Result<(), ClusterError> {
        Awaited::new(cx, kind_of(cx, self)?, self.meta()).conclude(|| rule(self).into())
    }
}

/// The error names an object that has failed if there is one, and else the first that is not ready.
impl<Form, T: Ready<Form>> Ready<Form> for [Arc<T>] {
    const SEAL: Seal = Seal;

    type Object = T::Object;

    fn ready(&self, cx: &Cx) -> Result<(), ClusterError> {
        all_ready(cx, self.iter().map(|object| object.ready(cx)))
    }

    fn ready_by<R: Into<Readiness>>(
        &self,
        cx: &Cx,
        rule: impl Fn(&T::Object) -> R,
    ) -> Result<(), ClusterError> {
        all_ready(cx, self.iter().map(|object| object.ready_by(cx, &rule)))
    }
}

fn all_ready(cx: &Cx, each: impl Iterator<Item = Result<(), ClusterError>>) -> Result<(), ClusterError> {
    check_written(cx)?;
    let errors = Vec::from_iter(each.filter_map(Result::err));
    let others = errors.len().saturating_sub(1);
    match errors.into_iter().min_by_key(|error| error.kind() == ErrorKind::Waiting) {
        Some(error) if others > 0 => {
            Err(error.and(format_args!("Other objects that are not ready: {others}")))
        }
        first => first.map_or(Ok(()), Err),
    }
}

/// A child whose write was left for later still shows its old state, which may be ready.
fn check_written(cx: &Cx) -> Result<(), ClusterError> {
    cx.unwritten().as_ref().map_or(Ok(()), |child| Err(ClusterError::waiting(child)))
}

fn kind_of(cx: &Cx, object: &DynamicObject) -> Result<Arc<KindInfo>, ClusterError> {
    let action = format_args!("tell whether {} is ready", ObjectKey::of(&object.metadata));
    let types = (object.types.as_ref()).ok_or_else(|| {
        ClusterError::cannot(ErrorKind::Invalid, action, "it has no `apiVersion` and `kind`")
    })?;
    Ok(cx.term().caches().kind_called(&types.api_version, &types.kind).unwrap_or_else(|| {
        let plural = ApiResource::from_gvk(&GroupVersionKind::gvk("", "", &types.kind)).plural;
        KindInfo::new(&types.api_version, &types.kind, &plural, object.metadata.namespace.is_some())
    }))
}

/// One version of an object that a hook waits for.
struct Awaited<'a> {
    cx: &'a Cx,
    kind: Arc<KindInfo>,
    meta: &'a ObjectMeta,
    key: ObjectKey,
    /// That version, if a cache has it. The key has then subscribed to the object.
    record: Option<Arc<Record>>,
}

impl<'a> Awaited<'a> {
    fn new(cx: &'a Cx, kind: Arc<KindInfo>, meta: &'a ObjectMeta) -> Self {
        let key = ObjectKey::of(meta);
        let is_that_version = |record: &Arc<Record>| {
            meta.uid.as_deref() == Some(&record.uid)
                && meta.resource_version.as_deref() == Some(record.version.as_str())
        };
        let stores = cx.term().caches().stores_of(&kind);
        let whole = stores.iter().filter(|store| store.is_listed() && !store.source.metadata_only);
        let record = whole
            .filter(|store| store.record(&key).is_some_and(|record| is_that_version(&record)))
            .find_map(|store| {
                // A set has subscribed to all its owner's objects at once. One entry for each would widen that.
                let by_owner = meta.labels.as_ref().and_then(|labels| labels.get(marks::OWNER_UID));
                let scope = match by_owner
                    .filter(|_| store.informers.iter().all(|informer| informer.origin == Origin::Set))
                {
                    Some(uid) => ReadScope::Indexed(GroupingId::BY_OWNER_LABEL, ObjectKey::new(None, uid)),
                    None => ReadScope::Name(key.clone()),
                };
                cx.reader().depend(store.id, scope);
                store.record(&key).filter(is_that_version)
            });
        Self { cx, kind, meta, key, record }
    }

    /// Judges the cached text if there is one, because the hook's Rust type may leave out the status.
    fn by_usual_rule(&self, serialized: &dyn Fn() -> Value) -> Result<(), ClusterError> {
        self.conclude(|| {
            let cached = self.record.as_ref().and_then(|record| serde_json::from_str(&record.json()).ok());
            let object = cached.unwrap_or_else(serialized);
            let definitions = self.cx.term().caches().definitions_of(&self.kind);
            let facts = KindFacts {
                has_no_conditions: definitions.iter().any(|definition| definition.has_no_conditions),
                binds_on_first_use: self.binds_on_first_use(&object),
            };
            Readiness::of(&self.kind, &object, facts)
        })
    }

    fn conclude(&self, rule: impl FnOnce() -> Readiness) -> Result<(), ClusterError> {
        check_written(self.cx)?;
        let readiness = match self.meta.deletion_timestamp {
            Some(_) => Readiness::Waiting("it is being deleted".into()),
            None => rule(),
        };
        if readiness != Readiness::Ready && self.record.is_none() {
            self.cx.rerun_after(POLL_INTERVAL);
        }
        readiness.into_result(&self.kind.kind, &self.key)
    }

    /// Whether `object` is a pending claim whose StorageClass waits for a Pod. The classes are watched only while some
    /// key asks this. Until they are listed the answer is no, and their list wakes the key.
    fn binds_on_first_use(&self, object: &Value) -> bool {
        let is_pending =
            self.kind.resource() == ("", "persistentvolumeclaims") && object["status"]["phase"] != "Bound";
        let Some(name) =
            object["spec"]["storageClassName"].as_str().filter(|name| is_pending && !name.is_empty())
        else {
            return false;
        };
        let source = Source {
            kind: KindInfo::of::<StorageClass>(),
            selectors: Selectors::default(),
            metadata_only: false,
        };
        let watch = OpenWatch::of(self.cx.term().caches(), View::of(source), Origin::Opened);
        self.cx.keep_open(&watch);
        let key = ObjectKey::new(None, name);
        self.cx.reader().depend(watch.id, ReadScope::Name(key.clone()));
        let mode =
            watch.store().ok().and_then(|store| store.record(&key)?.field::<String>(&["volumeBindingMode"]));
        mode.as_deref() == Some("WaitForFirstConsumer")
    }
}
