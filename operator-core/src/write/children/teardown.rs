//! Deleting an owner's children when the garbage collector would miss them, or would ignore their order.
//!
//! A finalizer keeps the owner until that is done. The teardown finds the children by their labels and by the owner's
//! inventory, so it calls no hook and needs nothing from the owner's spec.

use std::{sync::Arc, time::Duration};

use super::{Owner, controller_of, link::is_retained, ownership::goes_with, prune, remote};
use crate::{
    cache::Record,
    context::{AnyCx, ChildField, Cx, LiveCx, SetKinds},
    queue::ReadScope,
    types::{ClusterError, Digest, ErrorKind, KindInfo, ObjectKey, marks},
    write::{set, target::Target},
};

/// How long the watch may take to deliver a write that has landed at its deadline.
const WATCH_DELAY: Duration = Duration::from_secs(1);

/// Whether [`add_finalizer`] can work for this owner in the running hook.
pub(crate) fn can_add_finalizer(owner: &Owner) -> bool {
    let children = owner.cx.children();
    children.iter().flat_map(|log| &log.finalizable).any(|(_, object)| *object.uid == *owner.uid())
}

/// Makes sure that `owner` has the controller's finalizer, and names the member cluster if `cx` reaches one. Call this
/// before writing a child that needs the finalizer.
///
/// Only the owner's own key may do so. The teardown runs under that key too, so no child can be created beside it.
pub(crate) async fn add_finalizer(cx: &LiveCx, owner: &Owner<'_>) -> Result<(), ClusterError> {
    match cx.visit().filter(|_| owner.is_in_another_cluster) {
        Some(visit) => remote::record(visit, owner).await,
        None => add_only_finalizer(owner).await,
    }
}

pub(super) async fn add_only_finalizer(owner: &Owner<'_>) -> Result<(), ClusterError> {
    let cx = owner.cx;
    let (target, name) = (Target::of(cx, &owner.kind, owner.meta), marks::finalizer_of(cx.manager()));
    let refusal = |kind, reason| {
        ClusterError::cannot(
            kind,
            format_args!("put a finalizer on {} {}", owner.kind.kind, target.key),
            reason,
        )
    };
    if !can_add_finalizer(owner) {
        let reason = "only that object's own `#[reconcile]` hook can, and only if the hook has no `labels` or \
            `fields`. Apply the child from there and select with `only_if`, or use `#[handle(retain)]`";
        return Err(refusal(ErrorKind::Invalid, reason));
    } else if owner.meta.finalizers.iter().flatten().any(|present| *present == name) {
        return Ok(());
    } else if owner.meta.deletion_timestamp.is_some() {
        return Err(refusal(
            ErrorKind::Invalid,
            "it is being deleted. Make the child in the owner's own namespace",
        ));
    }
    target.add_finalizers(owner.uid(), &[&name]).await?;
    let current = target.newest_known().await?;
    match target.same_object(current.as_deref(), owner.uid())?.finalizers().contains(&name) {
        true => Ok(()),
        false => Err(target.stale("it is being deleted")),
    }
}

/// Deletes the children of `fields` that have no owner reference, and then the objects of the controller's sets.
/// Returns whether any child was kept because pruning spares it.
pub(crate) async fn run(
    cx: &Cx,
    fields: &[Arc<ChildField>],
    set_kinds: &SetKinds,
    (kind, owner): (&Arc<KindInfo>, &Record),
) -> Result<bool, ClusterError> {
    wait_out_creations(cx, &owner.uid).await?;
    let mut has_kept_any = false;
    let may_lack_reference = |field: &&Arc<ChildField>| {
        cx.visit().is_some() || !field.kind.namespaced || field.policy.crosses_namespaces
    };
    for field in fields.iter().filter(may_lack_reference).filter(|field| !field.policy.retains) {
        if let Some((store, _)) = field.index(cx.term().caches()) {
            cx.reader().depend(store.id, ReadScope::State);
            if !field.sees_all(cx) && !store.is_absent() {
                return Err(ClusterError::waiting(format_args!("the list of {}", field.kind)));
            }
        }
        let is_unreferenced =
            |child: &Record| controller_of(child).is_none() && child.label(marks::SET).is_none();
        has_kept_any |= delete_all(cx, field, owner, is_unreferenced).await?;
    }
    has_kept_any |= set::teardown::run(cx, set_kinds, kind, owner).await?;
    fields
        .iter()
        .filter(|field| !field.policy.retains)
        .try_for_each(|field| check_gone_from_member(cx, field, owner))?;
    Ok(has_kept_any)
}

/// In a member cluster, makes the run wait until the children are really gone. Once the owner no longer names the
/// member, nothing at home would show that a child is stuck there.
pub(in crate::write) fn check_gone_from_member(
    cx: &LiveCx,
    field: &ChildField,
    owner: &Record,
) -> Result<(), ClusterError> {
    if cx.visit().is_none() {
        return Ok(());
    } else if let Some((store, by_owner)) = field.index(cx.term().caches()) {
        cx.reader().depend(store.id, ReadScope::Indexed(by_owner, ObjectKey::new(None, &owner.uid)));
    }
    prune::check_gone(cx, field, &owner.uid, |child| is_to_go_with(cx, field, child, owner))
}

/// Deletes each of the owner's children in `field` that `is_meant`. One failure does not stop the others. Returns
/// whether one was kept because pruning spares it.
pub(in crate::write) async fn delete_all(
    cx: &LiveCx,
    field: &ChildField,
    owner: &Record,
    is_meant: impl Fn(&Record) -> bool,
) -> Result<bool, ClusterError> {
    let is_going = |child: &Record| is_meant(child) && is_to_go_with(cx, field, child, owner);
    let (mut result, mut has_kept_any) = (Ok(()), false);
    for child in &field.candidates(cx, &owner.uid) {
        if is_going(child) {
            result = result.and(prune::delete(cx, field, child, is_going).await);
        } else {
            has_kept_any |= is_meant(child) && goes_with(child, &owner.uid) && is_spared(cx, field, child);
        }
    }
    result.map(|()| has_kept_any)
}

/// Whether the teardown deletes `child`. For an owner that is only deselected, that counts as pruning.
pub(in crate::write) fn is_to_go_with(
    cx: &LiveCx,
    field: &ChildField,
    child: &Record,
    owner: &Record,
) -> bool {
    child.managed(false).any(|entry| *entry.manager == **cx.manager())
        && goes_with(child, &owner.uid)
        && !is_retained(child)
        && (owner.deleting || !is_spared(cx, field, child))
}

/// Whether pruning leaves `child` as it is.
fn is_spared(cx: &LiveCx, field: &ChildField, child: &Record) -> bool {
    prune::is_never_pruned(child)
        || field.is_out_of_reach(cx, child)
        || (cx.keeps_data() && prune::holds_data(&field.kind, child))
}

/// Waits until no write of unknown outcome can still create a child for the owner. Nothing would ever delete a child
/// that landed after the owner's finalizer, or its kind in the inventory, was gone.
pub(super) async fn wait_out_creations(cx: &LiveCx, owner_uid: &str) -> Result<(), ClusterError> {
    if cx.term().memory().open_creations.get(&Digest::of(owner_uid)).is_none_or(|count| *count == 0) {
        return Ok(());
    }
    if cx.keyed().is_some_and(|(run, _)| cx.pending_writes().has_writes_in_flight_for(&run.queue_key)) {
        cx.mark_stale();
        return Err(ClusterError::new(ErrorKind::Stale, "an earlier write is still in flight"));
    }
    if let Some(deadline) = cx.pending_writes().may_land_until() {
        let slept = cx.unless_cancelled(tokio::time::sleep_until((deadline + WATCH_DELAY).into())).await;
        slept.ok_or_else(|| ClusterError::new(ErrorKind::Cancelled, "the run was cancelled"))?;
    }
    cx.term().memory().open_creations.remove(&Digest::of(owner_uid));
    Ok(())
}
