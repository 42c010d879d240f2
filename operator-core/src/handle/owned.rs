//! The handle for children.

use std::{collections::BTreeMap, fmt, sync::Arc};

use kube::ResourceExt;
use serde::Serialize;

use super::cache::{Cache, CacheOptions, decoded, written};
use crate::{
    cache::AnyObject,
    client::body,
    context::{AnyCx, CacheCx, ChildField, ChildPolicy, ChildSource, Cx, PruneRequest},
    declare::{Fields, Handle},
    queue::ReadScope,
    telemetry::TraceLine,
    types::{
        Action, AsObject, ClusterError, ErrorKind, IntoKey, Kind, ObjectKey, Seal, Selection, Verb, marks,
        view::selection_options,
    },
    write::{
        ApplyMethod, Child, Owner, Target,
        children::{controller_among, prune},
    },
};

/// Applies children of kind `K`, which are deleted with their owner.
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
    policy: ChildPolicy,
    escalates: bool,
}

/// The options that an `Owned` and an `OwnedSet` share, for a type that has a `policy` and `escalates`.
macro_rules! child_options {
    () => {
        /// `apply_only` deletes a child and makes it again, if the hook asks for a change that the server refuses, and
        /// the server would take the child as a new object. That is for immutable fields, such as a Job's template.
        ///
        /// The deleted child's contents are lost, so a claim, a volume, a namespace, a CRD or a retained child is never
        /// recreated. A workload's Pods keep running, if the new workload selects them.
        pub fn recreate(mut self) -> Self {
            self.policy.recreates = true;
            self
        }

        /// The children outlive their owner, and are never pruned. A retained child returns to a later owner of the
        /// same kind, namespace and name, and to no other.
        ///
        /// To retain only one child, give it the annotation `operator-core/retain: "true"` instead, in the hook or by
        /// hand.
        pub fn retain(mut self) -> Self {
            self.policy.retains = true;
            self
        }

        /// Takes over an existing object that has a child's name and belongs to no owner. From then on the object is
        /// pruned and deleted as any other child is.
        pub fn adopt(mut self) -> Self {
            self.policy.adopts = true;
            self
        }

        /// Lets the field write roles and bindings that grant rights which the operator does not have itself.
        ///
        /// The operator's role gains the verbs `escalate` and `bind`, with which it could give itself any right.
        pub fn escalate(mut self) -> Self {
            self.escalates = true;
            self
        }
    };
}
pub(super) use child_options;

impl OwnedOptions {
    selection_options!();
    child_options!();

    /// As [`CacheOptions::optional`].
    pub fn optional(self) -> Self {
        Self { is_optional: true, ..self }
    }

    /// Lets a namespaced owner have children in other namespaces.
    ///
    /// Such a child can have no owner reference, so its owner gets a finalizer, and the operator deletes the child. The
    /// operator's role gains the right to patch the kinds that the controller reconciles.
    pub fn cross_namespace(mut self) -> Self {
        self.policy.crosses_namespaces = true;
        self
    }
}

impl<K: Kind + Serialize> Handle for Owned<K> {
    type Options = OwnedOptions;

    fn declare(fields: &mut Fields<'_>, options: OwnedOptions, _: Seal) -> Self {
        let OwnedOptions { selection, is_optional, policy, escalates } = options;
        let cache = Cache::<K>::of(fields, CacheOptions { selection, is_optional });
        if K::metadata_api() {
            fields.refuse(format_args!("owns {} as metadata only. Use the whole type", cache.kind));
        }
        fields.need_within(cache.store, Action::on_object(&[Verb::Create, Verb::Patch, Verb::Delete]));
        fields.need_for_children(|resource| resource == cache.kind.resource(), policy, escalates);
        let owner_of = |child: &K| {
            let controller = controller_among(child.owner_references()).map(|owner| &owner.uid);
            controller.or(child.labels().get(marks::OWNER_UID)).map(|uid| ObjectKey::new(None, uid))
        };
        let grouping =
            Box::new(move |child: &AnyObject| Vec::from_iter(child.downcast_ref().and_then(owner_of)));
        let by_owner = fields.declarations.catalog.add_grouping(cache.store, grouping);
        let (kind, source) = (cache.kind.clone(), ChildSource::Declared(cache.store, by_owner));
        let field = Arc::new(ChildField { name: fields.name_owned(Some(&kind)), kind, policy, source });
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
        let owner = Owner::of(cx, owner.as_object())?;
        self.load_children_of(cx, &owner).await;
        let child = self.named(cx, &owner, &child, ApplyMethod::Apply)?;
        written(child.write().await?, &child.apply)
    }

    /// Creates `child` unless it exists, and returns it as the server has it. An existing child's contents are never
    /// written, so this suits a generated password, or a Job that must run once.
    ///
    /// Only one version of the child is ever stored, whatever crashes and whichever replies are lost. Always go on with
    /// the child that is returned, and not with the one that was passed. The child is never pruned. If someone deletes
    /// it, it is created again.
    ///
    /// Where [`apply`](Self::apply) would return a child that does not exist, the error is [`ErrorKind::Waiting`].
    pub async fn create_once<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        child: K,
    ) -> Result<Arc<K>, ClusterError> {
        let owner = Owner::of(cx, owner.as_object())?;
        self.load_children_of(cx, &owner).await;
        let child = self.named(cx, &owner, &child, ApplyMethod::CreateOnce)?;
        match child.write().await? {
            Some(stored) => decoded(&stored, &self.cache.kind),
            None => Err(ClusterError::waiting(cx.unwritten().clone().unwrap_or_default())),
        }
    }

    /// Applies each of `children`, prunes the owner's other children, and returns the children that exist. Pass an
    /// `Option` for one child or none.
    ///
    /// When the hook returns, every other `K` that this field has ever applied for `owner` is deleted. A child that the
    /// hook has applied in this run stays, whichever method or field applied it. If the hook fails or waits, only
    /// children that an earlier `apply_only` has named are deleted, and none that holds data. The same limited pruning
    /// also happens before the hook sets a status. A child that is retained or was created once is never pruned.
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
        let (kind, store) = (&self.cache.kind, self.cache.open(cx.reader()));
        let (owner, children) = (&Owner::of(cx, owner.as_object())?, Vec::from_iter(children));
        if self.cache.is_optional && !store.is_listed() {
            return Ok(Vec::new());
        }
        self.load_children_of(cx, owner).await;
        let mut wanted = BTreeMap::<_, usize>::new();
        children.iter().for_each(|child| *wanted.entry(self.key_of(owner, child)).or_default() += 1);

        // A run can end, or set a status, between two calls for the same owner. Pruning must not then delete the second
        // call's children, so they are applied as by `apply`.
        let is_again =
            cx.children().as_ref().is_some_and(|log| log.has_request_by(&self.field.name, owner.uid()));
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
        cx.trace_read(|| {
            let text =
                format!("every {} that {} {} owns", kind.kind, owner.kind.kind, ObjectKey::of(owner.meta));
            TraceLine::saying(&text).about(kind, None)
        });
        if let ChildSource::Declared(store, by_owner) = self.field.source {
            cx.reader().depend(store, ReadScope::Indexed(by_owner, ObjectKey::new(None, owner.uid())));
        }
        let request = PruneRequest::new(self.field.clone(), owner.uid(), lacks_a_child);
        let pruned = prune::request(cx, vec![request], wanted.keys().map(|key| (&**kind, key))).await;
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

    /// Makes sure that the cache has the children of `owner`, which it lacks if the owner is a key of another shard.
    async fn load_children_of(&self, cx: &Cx, owner: &Owner<'_>) {
        let store = self.cache.open(cx.reader());
        let mut kinds = store.routes().into_iter().flat_map(|routes| routes.by_owner.iter().flatten());
        if kinds.any(|kind| kind.resource() == owner.kind.resource())
            && !cx.shard().has(&ObjectKey::of(owner.meta))
        {
            Box::pin(store.keep_all_shards()).await;
        }
    }

    /// As [`prepare`](Self::prepare), and keeps this run from pruning the child even if its write fails.
    fn named<'a>(
        &'a self,
        cx: &'a Cx,
        owner: &'a Owner<'a>,
        child: &K,
        method: ApplyMethod,
    ) -> Result<Child<'a>, ClusterError> {
        cx.children().iter_mut().for_each(|log| log.name(&self.cache.kind, &self.key_of(owner, child)));
        self.prepare(cx, owner, child, method)
    }

    fn prepare<'a>(
        &'a self,
        cx: &'a Cx,
        owner: &'a Owner<'a>,
        child: &K,
        method: ApplyMethod,
    ) -> Result<Child<'a>, ClusterError> {
        let (kind, store) = (&self.cache.kind, self.cache.open(cx.reader()));
        let target = Target::named(cx, kind, self.key_of(owner, child));
        let namespace = target.key.namespace();
        let invalid = |reason: &str| target.error(ErrorKind::Invalid, reason);
        if kind.namespaced
            && owner.is_in_another_namespace(&target.key)
            && !self.field.policy.crosses_namespaces
        {
            return Err(invalid(
                "it is not in its owner's namespace. Leave its namespace out, or add `#[handle(cross_namespace)]` to \
                 the field",
            ));
        }
        target.check_named()?;
        cx.reader().check_watched(store, namespace)?;
        if store.is_absent() {
            return Err(target
                .error(ErrorKind::NotFound, "the cluster does not serve that kind. Ask `is_served` first"));
        }
        let desired = body::desired(child, kind)?;
        if !store.source.selectors.matches_labels(child.labels()) {
            return Err(invalid(
                "it lacks the labels that its field is narrowed to, and would never be seen again. Add them",
            ));
        }
        cx.trace_read(|| {
            TraceLine::naming(kind, &target.key).finding(Some(store.record(&target.key).iter().len()))
        });
        cx.reader().depend(store.id, ReadScope::Name(target.key.clone()));
        Ok(Child::new(target, &self.field, owner, desired, method))
    }

    fn key_of(&self, owner: &Owner, child: &K) -> ObjectKey {
        let namespace = child.meta().namespace.as_deref().or(owner.meta.namespace.as_deref());
        ObjectKey::new(
            namespace.filter(|_| self.cache.kind.namespaced),
            child.meta().name.as_deref().unwrap_or_default(),
        )
    }
}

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
