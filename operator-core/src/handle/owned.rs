//! The handle for children.

use std::{fmt, sync::Arc};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::Resource;
use serde::Serialize;
use serde_json::json;

use super::{
    Fields, Handle, Seal,
    cache::{Cache, decoded},
};
use crate::{
    cache::record::Record,
    context::cached::Cx,
    queue::dependencies::Scope,
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        key::{IntoKey, ObjectKey},
        kind::{AsObject, Kind},
    },
    write::{body, guarded::Target},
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
pub struct Owned<K>(Cache<K>);

impl<K: Kind + Serialize> Handle for Owned<K> {
    fn declare(fields: &mut Fields<'_>, _: Seal) -> Self {
        Self(fields.handle())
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
        let (Cache { kind, store, .. }, owner) = (&self.0, owner.as_object());
        let owners_namespace = owner.meta().namespace.as_deref();
        let namespace = child.meta().namespace.as_deref().or(owners_namespace).filter(|_| kind.namespaced);
        let key = ObjectKey::new(namespace, child.meta().name.as_deref().unwrap_or_default());
        let target = Target { cx, kind, key };
        let invalid = |reason: &str| target.error(ErrorKind::Invalid, reason);
        if owners_namespace.is_some() && namespace != owners_namespace {
            return Err(invalid(
                "Kubernetes lets a namespaced owner own only objects in its own namespace. Use a `Writer`",
            ));
        }
        target.check_named()?;
        self.0.check_watched(cx, namespace)?;
        let mut reference = owner
            .controller_owner_ref(&())
            .ok_or_else(|| invalid("its owner has no UID. Pass an owner that was read from the cluster"))?;
        reference.block_owner_deletion = Some(true);

        let mut desired = body::desired(&child, kind)?;
        let others =
            child.meta().owner_references.iter().flatten().filter(|other| other.uid != reference.uid);
        let references = json!(others.chain([&reference]).collect::<Vec<_>>());
        body::edit_metadata(&mut desired, |metadata| {
            drop(metadata.insert("ownerReferences".into(), references))
        });

        cx.depend(*store, Scope::Name(target.key.clone()));
        let record = target.apply(&desired, |current| check_controlled(&target, current, &reference)).await?;
        decoded(&record, kind)
    }

    /// The object of that name, whoever owns it. As [`Cache::get`].
    pub fn get(&self, cx: &Cx, key: impl IntoKey<K>) -> Result<Option<Arc<K>>, ClusterError> {
        self.0.get(cx, key)
    }
}

fn check_controlled(
    target: &Target,
    current: Option<&Record>,
    owner: &OwnerReference,
) -> Result<(), ClusterError> {
    let Some(current) = current else { return Ok(()) };
    let references: Vec<OwnerReference> = current.field(&["metadata", "ownerReferences"]).unwrap_or_default();
    let reason = match references.iter().find(|reference| reference.controller == Some(true)) {
        Some(holder) if holder.uid == owner.uid => return Ok(()),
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
        Self(self.0.clone())
    }
}

impl<K> fmt::Debug for Owned<K> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Owned<{}>", self.0.kind.kind)
    }
}
