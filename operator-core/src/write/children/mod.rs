//! Applies children and decides when they may be deleted, independently of their Rust type.
//!
//! [`ownership`] decides which owner a child belongs to. [`recreate`] replaces a child that cannot be changed, and
//! [`prune`] deletes the children that a hook no longer wants. Nothing else deletes a child.

mod ownership;
pub(crate) mod prune;
mod recreate;

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde_json::json;

use self::ownership::{FIELD_MARK, LISTED_MARK, OWNER_MARK};
pub(crate) use self::ownership::{controller_among, controller_of};
use super::{
    apply::{Apply, Precondition, Refusal},
    target::Target,
};
use crate::{
    cache::Record,
    client::{BodyFields, body},
    context::{AnyCx, ChildField},
    events::ObjectRef,
    types::{Cause, ClusterError, Digest, KindInfo, ObjectKey},
};

/// How long a namespace that has refused a child is taken to be terminating.
const TERMINATING_FOR: Duration = Duration::from_secs(10);
/// The same period for the owner's own namespace. It is long, because a namespace cannot be recreated while the owner
/// in it exists.
const OWN_NAMESPACE_TERMINATING_FOR: Duration = Duration::from_hours(24);

/// The finalizer that keeps an owner while the garbage collector deletes its children.
const FOREGROUND_DELETION: &str = "foregroundDeletion";

/// An owner, as the hook has read it.
pub(crate) struct Owner<'a> {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) meta: &'a ObjectMeta,
    /// The controller reference that its children get.
    pub(crate) reference: OwnerReference,
}

/// A child that has passed every check that needs no request.
pub(crate) struct Child<'a> {
    pub(crate) apply: Apply<'a>,
    field: &'a ChildField,
    owner: Owner<'a>,
    method: ApplyMethod,
}

/// The method through which a hook names a child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApplyMethod {
    Apply,
    ApplyOnly,
}

impl<'a> Child<'a> {
    /// `references` are the owner references that the hook itself has put on the child.
    pub(crate) fn new(
        target: Target<'a>,
        field: &'a ChildField,
        owner: Owner<'a>,
        mut desired: BodyFields,
        references: &[OwnerReference],
        method: ApplyMethod,
    ) -> Self {
        body::retain_annotations(&mut desired, |key| ![OWNER_MARK, FIELD_MARK, LISTED_MARK].contains(&key));
        body::edit_metadata(&mut desired, |metadata| drop(metadata.remove("ownerReferences")));
        let marks = ownership::marks(&target, field, &owner.reference, method);
        let others = references.iter().filter(|other| other.uid != owner.reference.uid);
        let mut apply = Apply::new(target, desired, true);
        apply.set_owner(
            ObjectRef {
                kind: owner.kind.clone(),
                key: ObjectKey::of(owner.meta),
                uid: owner.reference.uid.as_str().into(),
            },
            json!(Vec::from_iter(others.chain([&owner.reference]))),
        );
        (apply.marks, apply.records_desired) = (marks, field.recreates && !field.kind.holds_data());
        Self { apply, field, owner, method }
    }

    /// Returns the child as the server has it, or `None` if its creation has to wait.
    pub(crate) async fn write(&self) -> Result<Option<Arc<Record>>, ClusterError> {
        let written = match self.apply.run(self).await {
            Err(Refusal { error, is_newly_desired: Some(is_newly_desired) }) => {
                Box::pin(self.recreate(error, is_newly_desired)).await
            }
            written => written.map_err(|refusal| refusal.error),
        };
        let cx = self.target().cx;
        match &written {
            Ok(Some(child)) => {
                prune::note_method(cx, self.field, child, self.method);
                if self.field.recreates && !child.deleting {
                    cx.term().memory().replica_counts.remove(&self.target().object_id());
                }
            }
            Err(error) if error.refused.iter().any(|cause| cause.reason == "NamespaceTerminating") => {
                let time =
                    if self.owner.kind.namespaced { OWN_NAMESPACE_TERMINATING_FOR } else { TERMINATING_FOR };
                let now = cx.env().now();
                cx.term().memory().terminating.insert(now, self.namespace_id(), (), now + time);
                self.waits_for_namespace();
                return Ok(None);
            }
            Ok(None) | Err(_) => {}
        }
        written
    }

    fn target(&self) -> &Target<'a> {
        &self.apply.target
    }

    fn namespace_id(&self) -> Digest {
        Digest::of((&self.owner.reference.uid, self.target().key.namespace()))
    }

    /// Whether the child's namespace is terminating. If so, a cluster-scoped owner, which outlives the namespace, is
    /// requeued.
    fn waits_for_namespace(&self) -> bool {
        let cx = self.target().cx;
        let is_terminating =
            cx.term().memory().terminating.get(cx.env().now(), &self.namespace_id()).is_some();
        if is_terminating && !self.owner.kind.namespaced {
            cx.with_run(|run| run.rerun_after(TERMINATING_FOR));
        }
        is_terminating
    }

    /// Whether the garbage collector would delete a new child at once.
    async fn is_owner_going(&self) -> Result<bool, ClusterError> {
        let (Target { cx, kind, key, .. }, Owner { kind: owner_kind, meta, reference }) =
            (self.target(), &self.owner);
        let is_in_foreground =
            |finalizers: &[String]| finalizers.iter().any(|name| name == FOREGROUND_DELETION);
        if meta.deletion_timestamp.is_some()
            && is_in_foreground(meta.finalizers.as_deref().unwrap_or_default())
        {
            return Ok(true);
        }
        // The child's watch can report its deletion before the owner's watch reports that the owner is being deleted.
        let was_just_deleted = cx.keyed().is_some_and(|(_, item)| {
            matches!(&item.cause, Cause::Change(changed) if changed.kind == **kind && changed.key == *key)
        });
        let owner = match cx.cached(owner_kind, &ObjectKey::of(meta)) {
            Some(_) if was_just_deleted => cx.reader().read_live(owner_kind, &ObjectKey::of(meta)).await?,
            Some(Some(cached)) if *cached.uid == *reference.uid => Some(cached),
            _ => return Ok(false),
        };
        Ok(owner.is_none_or(|owner| {
            *owner.uid != *reference.uid || (owner.deleting && is_in_foreground(&owner.finalizers()))
        }))
    }
}

impl Precondition for Child<'_> {
    async fn allows(&self, current: Option<&Record>) -> Result<bool, ClusterError> {
        let Some(current) = current else {
            return Ok(!self.waits_for_namespace() && !self.is_owner_going().await?);
        };
        // A child that is being deleted is created again once it is gone. Its deletion wakes the key.
        Ok(self.may_write(current).await? && !(current.deleting && self.field.recreates))
    }
}
