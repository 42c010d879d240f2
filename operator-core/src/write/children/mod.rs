//! Applies children and decides when they may be deleted, independently of their Rust type.
//!
//! [`link`] ties a child to its owner, and [`ownership`] decides which owner an existing object belongs to. [`once`]
//! creates a child that is never updated, and [`containers`] protects a retained child. [`recreate`] replaces a child
//! that cannot be changed, [`prune`] deletes the children that a hook no longer wants, and [`teardown`] deletes those
//! that the garbage collector would miss. Nothing else deletes a child. [`remote`] extends pruning and teardown to
//! member clusters.

mod containers;
mod link;
mod once;
mod ownership;
pub(crate) mod prune;
mod recreate;
pub(crate) mod remote;
pub(crate) mod teardown;

use std::{sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use kube::api::ObjectMeta;
use serde::Deserialize;
use serde_json::{Value, json};

pub(crate) use self::{
    link::Link,
    ownership::{controller_among, controller_of},
};
use super::{
    apply::{Apply, ChildAnnotation, Pacing, Precondition, Refusal},
    target::Target,
};
use crate::{
    cache::Record,
    client::{BodyFields, body},
    context::{AnyCx, ChildField, LiveCx},
    events::ObjectRef,
    term::restarts::paced_kind,
    types::{Cause, ClusterError, Digest, ErrorKind, Kind, KindInfo, ObjectKey, marks},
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
    /// The context that reaches the owner's cluster.
    pub(crate) cx: &'a LiveCx,
    /// Whether the children are in a member cluster, and the owner is not.
    pub(crate) is_in_another_cluster: bool,
}

impl<'a> Owner<'a> {
    /// `cx` is the context with which the children are written.
    pub(crate) fn of<O: Kind>(cx: &'a LiveCx, owner: &'a O) -> Result<Self, ClusterError> {
        let (kind, meta) = (KindInfo::of::<O>(), owner.meta());
        let mut reference = owner.controller_owner_ref(&()).ok_or_else(|| {
            let action = format_args!("make a child of {} {}", kind.kind, ObjectKey::of(meta));
            let reason = "the owner has no UID. Pass an owner that was read from the cluster";
            ClusterError::cannot(ErrorKind::Invalid, action, reason)
        })?;
        reference.block_owner_deletion = Some(true);
        let is_in_another_cluster =
            cx.visit().is_some() && remote::is_at_home(cx, &kind, &ObjectKey::of(meta), &reference.uid);
        let cx = if is_in_another_cluster { cx.home() } else { cx };
        Ok(Self { kind, meta, reference, cx, is_in_another_cluster })
    }

    pub(crate) fn uid(&self) -> &str {
        &self.reference.uid
    }

    /// Whether Kubernetes lets an object with this key refer to the owner.
    pub(crate) fn can_be_referred_to_by(&self, child: &ObjectKey) -> bool {
        !self.is_in_another_cluster && !self.is_in_another_namespace(child)
    }

    pub(crate) fn is_in_another_namespace(&self, child: &ObjectKey) -> bool {
        self.meta.namespace.is_some() && self.meta.namespace.as_deref() != child.namespace()
    }

    /// The value of [`marks::BELONGS_TO`] on a child with this key. A namespace that the child shares is left out, so
    /// that the two can be restored together into another.
    fn mark_on(&self, child: &ObjectKey) -> String {
        let name = match self.can_be_referred_to_by(child) {
            true => self.reference.name.clone(),
            false => ObjectKey::of(self.meta).to_string(),
        };
        let dot = if self.kind.group.is_empty() { "" } else { "." };
        format!("{}{dot}{}/{name}", self.kind.kind, self.kind.group)
    }
}

/// A child that has passed every check that needs no request.
pub(crate) struct Child<'a> {
    pub(crate) apply: Apply<'a>,
    field: &'a ChildField,
    owner: &'a Owner<'a>,
    method: ApplyMethod,
    link: Link,
}

/// The method through which a hook names a child.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum ApplyMethod {
    Apply,
    ApplyOnly,
    CreateOnce,
}

impl<'a> Child<'a> {
    pub(crate) fn new(
        target: Target<'a>,
        field: &'a ChildField,
        owner: &'a Owner<'a>,
        mut desired: BodyFields,
        method: ApplyMethod,
    ) -> Self {
        link::keep_retained(&target, &mut desired);
        let link = Link::of(&target.key, &desired, field.policy, owner);
        // A hook may have copied our marks from another child.
        let copied = [marks::OWNER, marks::BELONGS_TO, marks::FIELD, marks::LISTED_BY, marks::OWNER_REVISION];
        body::retain_annotations(&mut desired, |key| !copied.contains(&key));
        body::retain_labels(&mut desired, |key| {
            ![marks::OWNER_UID, marks::SET, marks::REMOTE, marks::EDIT_IN_PROGRESS].contains(&key)
        });
        let mut given = None;
        body::edit_metadata(&mut desired, |metadata| given = metadata.remove("ownerReferences"));
        let mut references =
            given.and_then(|given| Vec::<Value>::deserialize(given).ok()).unwrap_or_default();
        references.retain(|other| other["uid"] != owner.uid());
        references.extend((link == Link::Reference).then(|| json!(owner.reference)));

        let mut child = Self { apply: Apply::new(target, desired, true), field, owner, method, link };
        let reported_on =
            ObjectRef { kind: owner.kind.clone(), key: ObjectKey::of(owner.meta), uid: owner.uid().into() };
        child.apply.set_owner(reported_on, references, &child.labels());
        child.apply.marks = child.annotations();
        child.apply.records_desired =
            field.policy.recreates && !field.kind.holds_data() && method != ApplyMethod::CreateOnce;
        child.pace_restarts();
        child
    }

    /// Makes the apply count against the operator's limit on restarts, if it has one and the child is a workload.
    fn pace_restarts(&mut self) {
        let (cx, kind) = (self.apply.target.cx, self.apply.target.kind);
        let is_paced = || kind.group == "apps" && paced_kind(&kind.kind).is_some();
        if let Some(limit) = &cx.term().replica().restart_limit
            && self.method != ApplyMethod::CreateOnce
            && is_paced()
        {
            let pacing = Pacing::new(limit, self.owner, self.field.policy.recreates);
            let mark = ChildAnnotation {
                key: marks::OWNER_REVISION,
                value: pacing.revision.clone(),
                is_urgent: true,
            };
            self.apply.marks.push(mark);
            self.apply.pacing = Some(pacing);
        }
    }

    /// Returns the child as the server has it, or `None` if its creation has to wait.
    pub(crate) async fn write(&self) -> Result<Option<Arc<Record>>, ClusterError> {
        if self.link == Link::Label {
            Box::pin(teardown::add_finalizer(self.target().cx, self.owner)).await.map_err(|error| {
                error.within(format_args!(
                    "{} {} can have no owner reference",
                    self.field.kind.kind,
                    self.target().key
                ))
            })?;
        } else if self.link == Link::Retained {
            Box::pin(self.retain_containers()).await?;
        }
        let cx = self.target().cx;
        let is_counted = (self.link == Link::Label || self.field.is_of_a_set())
            && cx.cached(&self.field.kind, &self.target().key).flatten().is_none();
        let count = |change| {
            if is_counted {
                let mut memory = cx.term().memory();
                let open = memory.open_creations.entry(Digest::of(self.owner.uid())).or_default();
                *open = open.saturating_add_signed(change);
            }
        };
        count(1);
        let written = match self.method {
            ApplyMethod::CreateOnce => Box::pin(self.create_once()).await,
            ApplyMethod::Apply | ApplyMethod::ApplyOnly => self.apply_or_recreate().await,
        };
        if !written.as_ref().is_err_and(|error| error.kind() == ErrorKind::Unavailable) {
            count(-1);
        }
        if let Some(pacing) = &self.apply.pacing {
            Box::pin(self.apply.release_any_restart(pacing, &written)).await;
        }
        match &written {
            Ok(Some(child)) => {
                if self.apply.pacing.is_some()
                    && child.label(marks::EDIT_IN_PROGRESS).is_some()
                    && let Some(log) = &mut *cx.children()
                {
                    log.edited_workloads.retain(|(_, earlier)| earlier.uid != child.uid);
                    log.edited_workloads.push((self.field.kind.clone(), child.clone()));
                }
                prune::note_method(cx, self.field, child, self.method);
                if self.field.policy.recreates && !child.deleting {
                    cx.term().memory().replica_counts.remove(&self.target().object_id());
                }
            }
            Err(error) if error.refused.iter().any(|cause| cause.reason == "NamespaceTerminating") => {
                let time =
                    if self.is_beside_owner() { OWN_NAMESPACE_TERMINATING_FOR } else { TERMINATING_FOR };
                let now = cx.env().now();
                cx.term().memory().terminating.insert(now, self.namespace_id(), (), now + time);
                self.waits_for_namespace();
                return Ok(None);
            }
            Ok(None) | Err(_) => {}
        }
        written
    }

    async fn apply_or_recreate(&self) -> Result<Option<Arc<Record>>, ClusterError> {
        if self.field.policy.adopts || self.link == Link::Retained {
            Box::pin(self.relink_before_apply()).await?;
        }
        match self.apply.run(self).await {
            Err(Refusal { error, is_newly_desired: Some(is_newly_desired) }) => {
                Box::pin(self.recreate(error, is_newly_desired)).await
            }
            written => written.map_err(|refusal| refusal.error),
        }
    }

    fn target(&self) -> &Target<'a> {
        &self.apply.target
    }

    fn namespace_id(&self) -> Digest {
        Digest::of((&self.owner.reference.uid, self.target().key.namespace()))
    }

    /// Whether the child's namespace is terminating. If so, an owner that outlives the namespace is requeued.
    fn waits_for_namespace(&self) -> bool {
        let cx = self.target().cx;
        let is_terminating =
            cx.term().memory().terminating.get(cx.env().now(), &self.namespace_id()).is_some();
        if is_terminating {
            self.target().note_unwritten("its namespace is being deleted");
            if !self.is_beside_owner() {
                cx.with_run(|run| run.rerun_after(TERMINATING_FOR));
            }
        }
        is_terminating
    }

    /// Whether the child and its owner are in the same namespace.
    fn is_beside_owner(&self) -> bool {
        self.owner.kind.namespaced && self.owner.can_be_referred_to_by(&self.target().key)
    }

    /// Whether the garbage collector would delete a new child at once.
    async fn is_owner_going(&self) -> Result<bool, ClusterError> {
        let (Target { kind, key, .. }, Owner { cx, kind: owner_kind, meta, reference, .. }) =
            (self.target(), self.owner);
        if self.owner.is_in_another_cluster {
            return Ok(false);
        }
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
        let reason = match current {
            None if self.waits_for_namespace() => return Ok(false),
            None if self.is_owner_going().await? => "its owner is being deleted",
            // A child that is being deleted is created again once it is gone. Its deletion wakes the key.
            Some(current)
                if !self.may_write(current).await? || (current.deleting && self.field.policy.recreates) =>
            {
                if current.deleting {
                    "it is being deleted"
                } else {
                    "its owner is being deleted"
                }
            }
            _ => return Ok(true),
        };
        self.target().note_unwritten(reason);
        Ok(false)
    }
}
