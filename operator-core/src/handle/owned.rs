//! The handle for children.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kube::{Resource, ResourceExt};
use serde::Serialize;

use super::cache::{Cache, CacheOptions, decoded, written};
use crate::{
    client::body,
    context::{AnyCx, CacheCx, ChildField, Cx, PruneRequest},
    declare::{Fields, Handle},
    queue::ReadScope,
    types::{
        Action, AsObject, ClusterError, ErrorKind, IntoKey, Kind, KindInfo, ObjectKey, Seal, Selection, Verb,
        view::selection_options,
    },
    write::{
        ApplyMethod, Child, Owner, Target,
        children::{controller_among, prune},
    },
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
    field: Arc<ChildField>,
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

    /// [`Owned::apply_only`] deletes a child and makes it again, if the hook asks for a change that the server refuses,
    /// and the server would take the child as a new object. That is for immutable fields, such as a Job's template.
    ///
    /// The deleted child's contents are lost, so a claim, a volume, a namespace or a CRD is never recreated. A
    /// workload's Pods keep running, if the new workload selects them.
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
        fields.need_within(cache.store, Action::on_object(&[Verb::Create, Verb::Patch, Verb::Delete]));
        let by_owner = fields.declarations.catalog.add_grouping(
            cache.store,
            Box::new(|child| {
                let owner =
                    child.downcast_ref::<K>().and_then(|child| controller_among(child.owner_references()));
                Vec::from_iter(owner.map(|owner| ObjectKey::new(None, &owner.uid)))
            }),
        );
        let (name, siblings) = fields.name_owned(&cache.kind);
        let field =
            ChildField { kind: cache.kind.clone(), store: cache.store, by_owner, recreates, name, siblings };
        let field = Arc::new(field);
        fields.owned.push(field.clone());
        Self { cache, field }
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
    ///
    /// No child is made while its namespace is terminating, or while `owner` is being deleted in the foreground. That
    /// is no error: `child` comes back as it was given, with no UID. In a fight with another writer the write can be
    /// postponed. The child then comes back as it is, and the key runs again.
    pub async fn apply<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        child: K,
    ) -> Result<Arc<K>, ClusterError> {
        let owner = owner.as_object();
        cx.children().iter_mut().for_each(|log| log.name(&self.cache.kind, &self.key_of(owner, &child)));
        let child = self.prepare(cx, owner, &child, ApplyMethod::Apply)?;
        written(child.write().await?, &child.apply)
    }

    /// Applies each of `children`, prunes the owner's other children, and returns the children that exist. Pass an
    /// `Option` for one child or none.
    ///
    /// When the hook returns, every other `K` that this field has ever applied for `owner` is deleted. A child that the
    /// hook has applied in this run stays, whichever method or field applied it. If the hook fails, only children that
    /// an earlier `apply_only` has named are deleted, and none that holds data. The same limited pruning also happens
    /// before the hook sets a status.
    ///
    /// One failure does not stop the other writes, and the first error is returned at the end. Nothing is deleted while
    /// a new child cannot be created, since it may replace an old child. A new child whose name is taken does not block
    /// pruning. If an optional kind is not served, this does nothing.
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

        // A run can end, or set a status, between two calls for the same owner. Pruning must not then delete the second
        // call's children, so they are applied as by `apply`.
        let is_again = cx
            .children()
            .iter()
            .flat_map(|log| &log.requests)
            .any(|earlier| Arc::ptr_eq(&earlier.field, &self.field) && earlier.owner_uid == uid);
        let method = if is_again { ApplyMethod::Apply } else { ApplyMethod::ApplyOnly };
        let (mut results, mut lacks_a_child) = (Vec::new(), false);
        for child in children {
            let key = self.key_of(owner, &child);
            let is_repeated = wanted.get(&key) != Some(&1);
            let result = match self.prepare(cx, owner, &child, method) {
                Err(mistake) => Err(mistake),
                Ok(child) if is_repeated => Err(child
                    .apply
                    .target
                    .error(ErrorKind::Invalid, "two children have that name. Rename one")),
                Ok(child) => child.write().await,
            };
            let may_come_later = match &result {
                Ok(child) => child.is_none() && cx.has_postponed_a_write(),
                Err(error) => !is_repeated && error.kind() != ErrorKind::NotOwned,
            };
            lacks_a_child |= may_come_later && store.record(&key).is_none();
            results.extend(result.transpose().map(|child| decoded(&*child?, kind)));
        }
        cx.note_implied_read(format_args!("{} * owned by {}", kind.kind, ObjectKey::of(owner.meta())));
        cx.reader().depend(store.id, ReadScope::Indexed(self.field.by_owner, ObjectKey::new(None, &uid)));
        let request =
            PruneRequest { field: self.field.clone(), owner_uid: uid, lacks_a_child, was_read: false };
        let pruned = prune::request(cx, request, wanted.keys()).await;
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

    fn prepare<'a, O: Kind>(
        &'a self,
        cx: &'a Cx,
        owner: &'a O,
        child: &K,
        method: ApplyMethod,
    ) -> Result<Child<'a>, ClusterError> {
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

        let desired = body::desired(child, kind)?;
        if !store.source.selectors.matches_labels(child.labels()) {
            return Err(invalid(
                "it lacks the labels that its field is narrowed to, and would never be seen again. Add them",
            ));
        }
        cx.note_implied_read(format_args!("{} {}", kind.kind, target.key));
        cx.reader().depend(store.id, ReadScope::Name(target.key.clone()));
        let owner = Owner { kind: KindInfo::of::<O>(), meta: owner.meta(), reference };
        Ok(Child::new(target, &self.field, owner, desired, child.owner_references(), method))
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
        Self { cache: self.cache.clone(), field: self.field.clone() }
    }
}

impl<K> fmt::Debug for Owned<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned<{}>", self.cache.kind.kind)
    }
}
