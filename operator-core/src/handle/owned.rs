//! The handle for children.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::{
    Fields, Handle, Seal,
    cache::{Cache, CacheOptions},
    child::{Child, controller_among, is_applied_for},
};
use crate::{
    cache::{entry::GroupingId, record::Record},
    client::body,
    context::{
        cached::Cx,
        reader::{AnyCx, CacheCx},
    },
    queue::dependencies::Scope,
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        key::{IntoKey, ObjectKey},
        kind::{AsObject, Kind},
        need::Action,
        verb::Verb,
        view::{Selection, selection_options},
    },
    write::guarded::Target,
};

/// Applies children of kind `K`, which the garbage collector deletes with their owner.
///
/// ```
/// use k8s_openapi::api::core::v1::{ConfigMap, Namespace};
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Welcome {
///     configs: Owned<ConfigMap>,
/// }
///
/// #[hooks]
/// impl Welcome {
///     #[reconcile]
///     async fn greet(&self, cx: &Cx, namespace: &Namespace) -> Result<()> {
///         let mut greeting = ConfigMap::default();
///         greeting.metadata.name = Some("welcome".into());
///         greeting.metadata.namespace = namespace.metadata.name.clone();
///         self.configs.apply(cx, namespace, greeting).await?;
///         Ok(())
///     }
/// }
/// ```
pub struct Owned<K> {
    cache: Cache<K>,
    /// By the UID of the controlling owner.
    by_owner: GroupingId,
    recreates: bool,
}

/// The options of an [`Owned`], as in `#[handle(labels = "tier=web", recreate)]`.
#[derive(Debug, Default)]
#[must_use]
pub struct OwnedOptions {
    selection: Selection,
    is_optional: bool,
    recreates: bool,
}

impl OwnedOptions {
    selection_options!();

    /// As [`CacheOptions::optional`].
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// [`Owned::apply_only`] deletes a child and makes it again, if the server refuses the change but would take
    /// the child as a new object. That is for immutable fields, such as a Job's template. What the child held is lost.
    pub fn recreate(self) -> Self {
        Self { recreates: true, ..self }
    }
}

impl<K: Kind + Serialize> Handle for Owned<K> {
    type Options = OwnedOptions;

    fn declare(fields: &mut Fields<'_>, options: OwnedOptions, seal: Seal) -> Self {
        let OwnedOptions { selection, is_optional, recreates } = options;
        let cache = Cache::<K>::declare(fields, CacheOptions { selection, is_optional }, seal);
        if K::metadata_api() {
            fields.refuse(format_args!("owns {} as metadata only. Use the whole type", cache.kind));
        }
        fields.owned.push(cache.store);
        fields.need_within(cache.store, Action::on_object(&[Verb::Create, Verb::Patch, Verb::Delete]));
        let by_owner = fields.declarations.catalog.add_grouping(
            cache.store,
            Box::new(|child| {
                let owner =
                    child.downcast_ref::<K>().and_then(|child| controller_among(child.owner_references()));
                Vec::from_iter(owner.map(|owner| ObjectKey::new(None, &owner.uid)))
            }),
        );
        Self { cache, by_owner, recreates }
    }
}

impl<K: Kind + Serialize> Owned<K> {
    /// Makes `child` exist, controlled by `owner`, and returns it as the server has it.
    ///
    /// This is a server-side apply: the fields that `child` sets become ours, those that it no longer
    /// sets are removed, and other managers' fields stay. Nothing is sent if nothing would change. When
    /// someone else changes or deletes the child, the key runs again.
    ///
    /// The child's namespace defaults to the owner's. If its name is held by an object that `owner`
    /// does not control, that object is left alone and the error is [`ErrorKind::NotOwned`].
    pub async fn apply<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        child: K,
    ) -> Result<Arc<K>, ClusterError> {
        self.prepare(cx, owner.as_object(), &child)?.apply().await
    }

    /// These and no others: applies each of `children`, and then deletes every other `K` that this
    /// controller has applied for `owner`, whenever that was. An `Option` serves for one child or none.
    ///
    /// One failure does not stop the rest, and the first is returned at the end. But nothing is deleted while a new
    /// child cannot be made, since it may be a replacement, unless that is because its name is taken. If an
    /// optional kind is not served, this does nothing.
    pub async fn apply_only<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        children: impl IntoIterator<Item = K>,
    ) -> Result<Vec<Arc<K>>, ClusterError> {
        let (kind, store, owner) = (&self.cache.kind, self.cache.open(cx.reader()), owner.as_object());
        let children = Vec::from_iter(children);
        let no_uid = || ClusterError::cannot(ErrorKind::Invalid, format_args!("apply {kind}"), NO_UID);
        let uid = owner.uid().ok_or_else(no_uid)?;
        if self.cache.is_optional && !store.is_listed() {
            return Ok(Vec::new());
        }
        let mut wanted = BTreeMap::<_, usize>::new();
        children.iter().for_each(|child| *wanted.entry(self.key_of(owner, child)).or_default() += 1);

        let (mut results, mut lacks_a_child) = (Vec::new(), false);
        for child in children {
            let key = self.key_of(owner, &child);
            let (result, is_shared) = match self.prepare(cx, owner, &child) {
                Err(mistake) => (Err(mistake), false),
                Ok(child) if wanted.get(&key) != Some(&1) => (
                    Err(child.target.error(ErrorKind::Invalid, "two children have that name. Rename one")),
                    true,
                ),
                Ok(child) if self.recreates => (child.apply_or_recreate().await, false),
                Ok(child) => (child.apply().await, false),
            };
            lacks_a_child |= result.as_ref().is_err_and(|error| {
                !is_shared && error.kind() != ErrorKind::NotOwned && store.record(&key).is_none()
            });
            results.push(result);
        }
        let pruned = if lacks_a_child { Ok(()) } else { self.prune(cx, owner, &uid, &wanted).await };
        let applied = results.into_iter().collect::<Result<_, _>>()?;
        pruned.map(|()| applied)
    }

    /// The object of that name, whoever owns it. As [`Cache::get`].
    pub fn get(&self, cx: &impl CacheCx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        self.cache.get(cx, key)
    }

    /// As [`Cache::is_served`].
    pub fn is_served(&self, cx: &impl CacheCx) -> bool {
        self.cache.is_served(cx)
    }

    fn prepare<'a>(&'a self, cx: &'a Cx, owner: &impl Kind, child: &K) -> Result<Child<'a>, ClusterError> {
        let (kind, store) = (&self.cache.kind, self.cache.open(cx.reader()));
        let target = Target::named(cx, kind, self.key_of(owner, child));
        let (owners_namespace, namespace) = (owner.meta().namespace.as_deref(), target.key.namespace());
        let invalid = |reason: &str| target.error(ErrorKind::Invalid, reason);
        if owners_namespace.is_some() && namespace != owners_namespace {
            return Err(invalid(
                "Kubernetes lets a namespaced owner own only objects in its own namespace. Let a cluster-scoped \
                 object own it, such as its Namespace. A `Writer` would check no owner, and clean nothing up",
            ));
        }
        target.check_named()?;
        store.check_watched(namespace)?;
        if store.is_absent() {
            return Err(target
                .error(ErrorKind::NotFound, "the cluster does not serve that kind. Ask `is_served` first"));
        }
        let mut reference = owner.controller_owner_ref(&()).ok_or_else(|| invalid(NO_UID))?;
        reference.block_owner_deletion = Some(true);

        let mut desired = body::desired(child, kind)?;
        if !store.source.selectors.admit_labels(child.labels()) {
            return Err(invalid(
                "it lacks the labels that its field is narrowed to, and would never be seen again. Add them",
            ));
        }
        let others = child.owner_references().iter().filter(|other| other.uid != reference.uid);
        let references = json!(others.chain([&reference]).collect::<Vec<_>>());
        body::edit_metadata(&mut desired, |metadata| {
            drop(metadata.insert("ownerReferences".into(), references))
        });

        cx.note_implied_read(format_args!("{} {}", kind.kind, target.key));
        cx.reader().depend(store.id, Scope::Name(target.key.clone()));
        Ok(Child { target, desired, owner: reference })
    }

    /// Deletes the children of `owner` that are not `wanted`. One failure does not stop the rest.
    async fn prune(
        &self,
        cx: &Cx,
        owner: &impl Kind,
        uid: &str,
        wanted: &BTreeMap<ObjectKey, usize>,
    ) -> Result<(), ClusterError> {
        let (kind, store, family) =
            (&self.cache.kind, self.cache.open(cx.reader()), ObjectKey::new(None, uid));
        cx.note_implied_read(format_args!("{} * owned by {}", kind.kind, ObjectKey::of(owner.meta())));
        cx.reader().depend(store.id, Scope::Indexed(self.by_owner, family.clone()));
        let records = store.read(|store| {
            let entries = store.members(self.by_owner, &family).chain(store.undecodable());
            let records = entries.map(|entry| &entry.record);
            Vec::from_iter(records.filter(|record| !wanted.contains_key(&record.key)).cloned())
        });
        let (is_ours, mut result) = (|record: &Record| is_applied_for(record, cx, uid), Ok(()));
        for record in records.iter().filter(|record| is_ours(record)) {
            result =
                result.and(Target::named(cx, kind, record.key.clone()).delete(&record.uid, is_ours).await);
        }
        result
    }

    fn key_of(&self, owner: &impl Resource, child: &K) -> ObjectKey {
        let namespace = child.meta().namespace.as_deref().or(owner.meta().namespace.as_deref());
        ObjectKey::new(
            namespace.filter(|_| self.cache.kind.namespaced),
            child.meta().name.as_deref().unwrap_or_default(),
        )
    }
}

const NO_UID: &str = "the owner has no UID. Pass an owner that was read from the cluster";

impl<K> Clone for Owned<K> {
    fn clone(&self) -> Self {
        Self { cache: self.cache.clone(), by_owner: self.by_owner, recreates: self.recreates }
    }
}

impl<K> fmt::Debug for Owned<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned<{}>", self.cache.kind.kind)
    }
}
