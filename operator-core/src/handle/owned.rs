//! The handle for children.

use std::{collections::BTreeSet, fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::{Resource, ResourceExt};
use serde::Serialize;
use serde_json::json;

use super::{
    Fields, Handle, Seal,
    cache::{Cache, CacheOptions, decoded},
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
}

impl<K: Kind + Serialize> Handle for Owned<K> {
    type Options = CacheOptions;

    fn declare(fields: &mut Fields<'_>, options: CacheOptions, seal: Seal) -> Self {
        let cache = Cache::<K>::declare(fields, options, seal);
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
        Self { cache, by_owner }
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
        let (kind, store, owner) = (&self.cache.kind, self.cache.open(cx.reader()), owner.as_object());
        let target = Target::named(cx, kind, self.key_of(owner, &child));
        let (owners_namespace, namespace) = (owner.meta().namespace.as_deref(), target.key.namespace());
        let invalid = |reason: &str| target.error(ErrorKind::Invalid, reason);
        if owners_namespace.is_some() && namespace != owners_namespace {
            return Err(invalid(
                "Kubernetes lets a namespaced owner own only objects in its own namespace. Use a `Writer`",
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

        let mut desired = body::desired(&child, kind)?;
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
        let record = target.apply(&desired, |current| check_controlled(&target, current, &reference)).await?;
        decoded(&record, kind)
    }

    /// These and no others: applies each of `children`, and then deletes every other `K` that this
    /// controller has applied for `owner`, whenever that was. An `Option` serves for one child or none.
    ///
    /// One failure does not stop the other applies, but nothing is deleted after it. If an optional kind
    /// is not served, this does nothing.
    pub async fn apply_only<Form>(
        &self,
        cx: &Cx,
        owner: &impl AsObject<Form>,
        children: impl IntoIterator<Item = K>,
    ) -> Result<Vec<Arc<K>>, ClusterError> {
        let (kind, store, owner) = (&self.cache.kind, self.cache.open(cx.reader()), owner.as_object());
        let children = Vec::from_iter(children);
        let keys: BTreeSet<_> = children.iter().map(|child| self.key_of(owner, child)).collect();
        let invalid = |reason| ClusterError::cannot(ErrorKind::Invalid, format_args!("apply {kind}"), reason);
        let uid = owner.uid().ok_or_else(|| invalid(NO_UID))?;
        if keys.len() < children.len() {
            return Err(invalid("two children have one name. Rename one"));
        } else if self.cache.is_optional && !store.is_listed() {
            return Ok(Vec::new());
        }
        let mut results = Vec::new();
        for child in children {
            results.push(self.apply(cx, owner, child).await);
        }
        let applied = results.into_iter().collect::<Result<_, _>>()?;

        let family = ObjectKey::new(None, &uid);
        cx.note_implied_read(format_args!("{} * owned by {}", kind.kind, ObjectKey::of(owner.meta())));
        cx.reader().depend(store.id, Scope::Indexed(self.by_owner, family.clone()));
        let records = store.read(|store| {
            let entries = store.members(self.by_owner, &family).chain(store.undecodable());
            Vec::from_iter(
                entries.filter(|entry| !keys.contains(&entry.record.key)).map(|entry| entry.record.clone()),
            )
        });
        let is_ours = |record: &Record| {
            record.applied_by(cx.manager(), false).is_some()
                && controller_among(&references_of(record)).is_some_and(|holder| holder.uid == uid)
        };
        for record in records.iter().filter(|record| is_ours(record)) {
            Target::named(cx, kind, record.key.clone()).delete(&record.uid, is_ours).await?;
        }
        Ok(applied)
    }

    /// The object of that name, whoever owns it. As [`Cache::get`].
    pub fn get(&self, cx: &impl CacheCx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        self.cache.get(cx, key)
    }

    /// As [`Cache::is_served`].
    pub fn is_served(&self, cx: &impl CacheCx) -> bool {
        self.cache.is_served(cx)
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

fn references_of(record: &Record) -> Vec<OwnerReference> {
    record.field(&["metadata", "ownerReferences"]).unwrap_or_default()
}

fn controller_among(references: &[OwnerReference]) -> Option<&OwnerReference> {
    references.iter().find(|reference| reference.controller == Some(true))
}

/// A child that another program made for the same owner is taken over, as after a rewrite of the operator.
fn check_controlled(
    target: &Target,
    current: Option<&Record>,
    owner: &OwnerReference,
) -> Result<(), ClusterError> {
    let Some(current) = current else { return Ok(()) };
    let applies_it = |manager: &str| {
        current.applied_by(manager, false).is_some_and(|applied| applied.fields.contains("f:ownerReferences"))
    };
    let fellow = target
        .cx
        .term()
        .managers
        .iter()
        .find(|manager| applies_it(manager))
        .filter(|_| !applies_it(target.cx.manager()));
    let references = references_of(current);
    let reason = match controller_among(&references) {
        Some(holder) if holder.uid == owner.uid => match fellow {
            Some(fellow) => format!("the controller {fellow} applies it. Choose another name"),
            None => return Ok(()),
        },
        Some(holder) if holder.kind == owner.kind && holder.name == owner.name => format!(
            "it still belongs to an earlier {} {}. Wait for the garbage collector, or delete it",
            holder.kind, holder.name
        ),
        Some(holder) => {
            format!("it belongs to {} {}. Choose another name, or delete it", holder.kind, holder.name)
        }
        None => format!(
            "it exists, and {} {} does not own it. Choose another name, or delete it",
            owner.kind, owner.name
        ),
    };
    Err(target.error(ErrorKind::NotOwned, reason))
}

impl<K> Clone for Owned<K> {
    fn clone(&self) -> Self {
        Self { cache: self.cache.clone(), by_owner: self.by_owner }
    }
}

impl<K> fmt::Debug for Owned<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned<{}>", self.cache.kind.kind)
    }
}
