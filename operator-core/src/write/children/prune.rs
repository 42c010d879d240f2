//! Deleting the children that `apply_only` has left out.
//!
//! Pruning happens when the hook returns, so it spares every child that the hook has applied, through any field and in
//! any order. A status reports on the children, so deletions that do not depend on the rest of the hook are made before
//! the hook sets a status.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use super::{ApplyMethod, link::is_retained, ownership::is_applied_for, remote, teardown};
use crate::{
    cache::Record,
    context::{ChildField, ChildLog, ChildSource, LiveCx, PruneRequest},
    types::{Cause, ClusterError, Digest, KindInfo, ObjectKey, ResourceName, marks},
    write::{
        apply::finish_edits,
        set::{inventory, order::DeletionStage},
        target::{Propagation, Target},
    },
};

/// How often a retired kind is listed while its objects are awaited. No watch shows when they go.
const RELIST_INTERVAL: Duration = Duration::from_secs(5);

/// How much is known about the children that a hook wants.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Completeness {
    /// The hook has succeeded, so it has named every child that it wants.
    Complete,
    /// The hook may not have reached all its applies, since it has failed, waits, was cancelled or still runs.
    Partial,
    /// A task never returns, so only the children of one call are known.
    OneCall,
}

/// From now on `apply_only` deletes nothing, until [`finish`] is called. `finalizable` is the hook's own object, if
/// the runtime can keep a finalizer on it for its children.
pub(crate) fn defer(cx: &LiveCx, finalizable: Option<(Arc<KindInfo>, Arc<Record>)>) {
    let mut log = ChildLog::default();
    log.finalizable = finalizable;
    *cx.children() = Some(log);
}

/// Prunes after the hook has returned, and ends the edits that it has completed. One failed deletion does not stop the others.
pub(crate) async fn finish(cx: &LiveCx, has_succeeded: bool) -> Result<(), ClusterError> {
    let is_complete = has_succeeded && !cx.is_cancelled() && !cx.is_stale();
    let in_members = match cx.term().members() {
        Some(_) => Box::pin(remote::finish(cx, is_complete)).await,
        None => Ok(()),
    };
    let edited = cx.children().as_mut().map(|log| std::mem::take(&mut log.edited_workloads));
    let edits_finished = match edited.filter(|workloads| is_complete && !workloads.is_empty()) {
        Some(workloads) => Box::pin(finish_edits(cx, workloads)).await,
        None => Ok(()),
    };
    finish_in_one_cluster(cx, is_complete).await.and(in_members).and(edits_finished)
}

pub(super) async fn finish_in_one_cluster(cx: &LiveCx, is_complete: bool) -> Result<(), ClusterError> {
    let Some(log) = cx.children().take().filter(|log| !log.requests.is_empty()) else { return Ok(()) };
    Box::pin(prune(cx, &log, if is_complete { Completeness::Complete } else { Completeness::Partial })).await
}

/// Prunes the children that can already be deleted, just before the hook sets a status.
pub(crate) async fn before_status(cx: &LiveCx) -> Result<(), ClusterError> {
    if cx.term().members().is_some() {
        Box::pin(remote::before_status(cx)).await;
    }
    before_status_in_one_cluster(cx).await
}

pub(super) async fn before_status_in_one_cluster(cx: &LiveCx) -> Result<(), ClusterError> {
    let is_due = |log: &&ChildLog| log.pruned_early < log.requests.len();
    let Some(log) = cx.children().as_ref().filter(is_due).cloned() else { return Ok(()) };
    let pruned = Box::pin(prune(cx, &log, Completeness::Partial)).await;
    // Mark the requests as pruned even after a failure, so that the hook can go on to set a status that reports the
    // failure.
    cx.children().iter_mut().for_each(|deferred| deferred.pruned_early = log.requests.len());
    pruned
}

/// Ends a call of `apply_only`, which has `named` these children. Prunes at once, unless [`defer`] was called.
pub(crate) async fn request<'a>(
    cx: &LiveCx,
    requests: Vec<PruneRequest>,
    named: impl Iterator<Item = (&'a KindInfo, &'a ObjectKey)>,
) -> Result<(), ClusterError> {
    let mut own_log = ChildLog::default();
    {
        let mut deferred = cx.children();
        let log = deferred.as_mut().unwrap_or(&mut own_log);
        named.for_each(|(kind, key)| log.name(kind, key));
        log.requests.extend(requests);
    }
    prune(cx, &own_log, Completeness::OneCall).await
}

/// Deletes the children that the controller has applied for an owner, through any of its `fields`.
pub(crate) async fn all_of(
    cx: &LiveCx,
    fields: &[Arc<ChildField>],
    owner_uid: &str,
) -> Result<(), ClusterError> {
    let mut log = ChildLog::default();
    log.requests.extend(fields.iter().map(|field| PruneRequest::new(field.clone(), owner_uid, false)));
    prune(cx, &log, Completeness::Complete).await
}

/// The children that the controller has applied for an owner and that are not being deleted, each as its kind and key.
pub(crate) fn applied_for(cx: &LiveCx, fields: &[Arc<ChildField>], owner_uid: &str) -> BTreeSet<String> {
    let of_field = |field: &Arc<ChildField>| {
        let children = field.candidates(cx, owner_uid).into_iter();
        let applied = children.filter(|child| is_applied_for(child, cx, owner_uid) && !child.deleting);
        Vec::from_iter(applied.map(|child| format!("{} {}", field.kind.kind, child.key)))
    };
    fields.iter().flat_map(of_field).collect()
}

/// Remembers which field's `apply_only` has last named `child`, if any. The child may not have [`marks::LISTED_BY`]
/// yet.
pub(super) fn note_method(cx: &LiveCx, field: &ChildField, child: &Record, method: ApplyMethod) {
    let listed_by = &mut cx.term().memory().listed_by;
    match method {
        ApplyMethod::ApplyOnly => listed_by.insert(Digest::of(&*child.uid), field_id(cx, field)),
        ApplyMethod::Apply | ApplyMethod::CreateOnce => listed_by.remove(&Digest::of(&*child.uid)),
    };
}

/// Whether deleting this object loses data. A StatefulSet can be configured to delete its claims with it.
pub(super) fn holds_data(kind: &KindInfo, object: &Record) -> bool {
    let policy = || object.field::<String>(&["spec", "persistentVolumeClaimRetentionPolicy", "whenDeleted"]);
    kind.holds_data()
        || (kind.resource() == ("apps", "statefulsets") && policy().as_deref() == Some("Delete"))
}

fn field_id(cx: &LiveCx, field: &ChildField) -> Digest {
    Digest::of((cx.manager(), &field.name.text))
}

async fn prune(cx: &LiveCx, log: &ChildLog, completeness: Completeness) -> Result<(), ClusterError> {
    let family = |request: &PruneRequest| Digest::of((&request.owner_uid, request.field.kind.resource()));
    let incomplete = Vec::from_iter(log.requests.iter().filter(|request| request.lacks_a_child).map(family));
    let mut result = Ok(());
    let may_go_ahead = |request: &&PruneRequest| {
        !incomplete.contains(&family(request)) && !log.is_held_back(&request.field.name, &request.owner_uid)
    };
    let stage_of = |request: &PruneRequest| {
        request.field.is_of_a_set().then(|| DeletionStage::of(request.field.kind.resource()))
    };
    let mut requests = Vec::from_iter(log.requests.iter().filter(may_go_ahead));
    requests.sort_by_key(|request| stage_of(request));
    // For each owner, the first awaited stage of its sets that still has an unwanted object.
    let mut awaited = Vec::<(&String, Option<DeletionStage>, ClusterError)>::new();
    for request @ PruneRequest { field, owner_uid, .. } in requests {
        if awaited.iter().any(|(uid, stage, _)| *uid == owner_uid && *stage < stage_of(request)) {
            continue;
        }
        let may_have_moved = request.is_siblings_kind && !log.has_every_set(&field.name, owner_uid);
        if completeness == Completeness::Complete || !may_have_moved {
            result = result.and(prune_kind(cx, log, request, completeness).await);
        }
        let is_unwanted = |child: &Record| is_unwanted(cx, log, request, child, Completeness::Complete);
        if stage_of(request).is_some_and(DeletionStage::is_awaited)
            && let Err(waiting) = check_gone(cx, field, owner_uid, is_unwanted)
        {
            awaited.push((owner_uid, stage_of(request), waiting));
        }
    }
    let waiting = awaited.into_iter().next().filter(|_| completeness == Completeness::Complete);
    result.and(waiting.map_or(Ok(()), |(.., waiting)| Err(waiting)))
}

/// Makes the run wait while the owner still has a child in `field` that `is_going`.
pub(in crate::write) fn check_gone(
    cx: &LiveCx,
    field: &ChildField,
    owner_uid: &str,
    is_going: impl Fn(&Record) -> bool,
) -> Result<(), ClusterError> {
    let Some(child) = field.candidates(cx, owner_uid).into_iter().find(|child| is_going(child)) else {
        return Ok(());
    };
    if matches!(field.source, ChildSource::Listed(_)) {
        cx.with_run(|run| run.rerun_after(RELIST_INTERVAL));
    }
    let held_by =
        String::from_iter(child.finalizers().first().map(|name| format!(", and has the finalizer {name}")));
    Err(ClusterError::waiting(format_args!(
        "{} {}: it is being deleted{held_by}",
        field.kind.kind, child.key
    )))
}

fn is_unwanted(
    cx: &LiveCx,
    log: &ChildLog,
    PruneRequest { field, owner_uid, .. }: &PruneRequest,
    child: &Record,
    completeness: Completeness,
) -> bool {
    !log.has_named(&field.kind, &child.key)
        && is_applied_for(child, cx, owner_uid)
        && may_prune(cx, field, child, completeness)
}

async fn prune_kind(
    cx: &LiveCx,
    log: &ChildLog,
    request @ PruneRequest { field, owner_uid, was_read, dropped_from, .. }: &PruneRequest,
    completeness: Completeness,
) -> Result<(), ClusterError> {
    let is_unwanted = |child: &Record| is_unwanted(cx, log, request, child, completeness);
    let unwanted =
        Vec::from_iter(field.candidates(cx, owner_uid).into_iter().filter(|child| is_unwanted(child)));
    let mut result = Ok(());
    for child in &unwanted {
        if let Some(reason) = cx.depend_on_unseen() {
            let held = format!("{} {} is not pruned, because {reason}", field.kind.kind, child.key);
            cx.term().telemetry().log_failure(
                &cx.trace().subject,
                &held,
                "The hook runs again when that changes",
            );
            return result;
        }
        let deleted = delete(cx, field, child, is_unwanted).await;
        // The hook has read the child that was just pruned, and may be waiting for it to go. So run the key again.
        if deleted.is_ok() && *was_read && !child.deleting {
            let cause = Cause::Change(cx.term().changed_object(&field.kind, child.key.clone()));
            cx.schedule(|scheduler, run| scheduler.wake(cx.env().now(), run.queue_key.clone(), cause));
        }
        result = result.and(deleted);
    }
    result?;
    let has_none_left = || {
        let is_awaited = DeletionStage::of(field.kind.resource()).is_awaited();
        field.candidates(cx, owner_uid).iter().all(|child| child.deleting && !is_awaited)
            && field.sees_all(cx)
    };
    if let Some(owner) = dropped_from.as_ref().filter(|_| !log.has_named_kind(&field.kind) && has_none_left())
    {
        Box::pin(teardown::wait_out_creations(cx, owner_uid)).await?;
        if has_none_left() {
            Box::pin(inventory::remove(cx, owner, owner_uid, ResourceName::of(&field.kind))).await?;
        }
    }
    Ok(())
}

/// Deletes `child`, unless it has changed so that `should_delete` no longer accepts it.
pub(super) async fn delete(
    cx: &LiveCx,
    field: &ChildField,
    child: &Arc<Record>,
    should_delete: impl Fn(&Record) -> bool,
) -> Result<(), ClusterError> {
    let target = Target::named(cx, &field.kind, child.key.clone());
    match &field.source {
        ChildSource::Listed(children) if !child.deleting => {
            target.delete_version(child).await?;
            // A list does not show what has happened since, so an object with finalizers is taken to be still there.
            children.lock().retain(|listed| listed.uid != child.uid || !child.finalizers().is_empty());
            Ok(())
        }
        ChildSource::Listed(_) => Ok(()),
        _ => target.delete(&child.uid, Propagation::Background, should_delete).await,
    }
}

pub(super) fn is_never_pruned(child: &Record) -> bool {
    child.annotation(marks::PRUNE).is_some_and(|mark| mark == "false")
}

fn may_prune(cx: &LiveCx, field: &ChildField, child: &Record, completeness: Completeness) -> bool {
    let is_a_siblings = child.label(marks::SET).is_some() != field.is_of_a_set()
        || child.annotation(marks::FIELD).is_some_and(|mark| field.name.is_sibling(&mark));
    let lister = cx.term().memory().listed_by.get(&Digest::of(&*child.uid)).copied();
    let was_listed = || match lister {
        Some(lister) => lister == field_id(cx, field),
        None => child.annotation(marks::LISTED_BY).is_some_and(|mark| mark == field.name.text),
    };
    // The child may exist for an object that the hook could not see.
    let may_be_needed =
        field.is_out_of_reach(cx, child) || (cx.has_missed_retired() && holds_data(&field.kind, child));
    !is_a_siblings
        && !field.policy.retains
        && !is_retained(child)
        && !is_never_pruned(child)
        && !may_be_needed
        && match completeness {
            Completeness::Complete => true,
            Completeness::Partial => was_listed() && !holds_data(&field.kind, child),
            Completeness::OneCall => was_listed() || !holds_data(&field.kind, child),
        }
}
