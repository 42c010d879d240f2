//! Deleting the children that `apply_only` has left out.
//!
//! Pruning happens when the hook returns, so it spares every child that the hook has applied, through any field and in
//! any order. A status reports on the children, so deletions that do not depend on the rest of the hook are made before
//! the hook sets a status.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    ApplyMethod,
    ownership::{FIELD_MARK, LISTED_MARK, PRUNE_MARK, is_applied_for},
};
use crate::{
    cache::Record,
    context::{ChildField, ChildLog, LiveCx, PruneRequest},
    types::{Cause, ChangedObject, ClusterError, Digest, KindInfo, ObjectKey},
    write::target::{Propagation, Target},
};

/// How much is known about the children that a hook wants.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Completeness {
    /// The hook has succeeded, so it has named every child that it wants.
    Complete,
    /// The hook may not have reached all its applies, since it has failed, was cancelled or is still running.
    Partial,
    /// A task never returns, so only the children of one call are known.
    OneCall,
}

/// From now on `apply_only` deletes nothing, until [`finish`] is called.
pub(crate) fn defer(cx: &LiveCx) {
    *cx.children() = Some(ChildLog::default());
}

/// Prunes after the hook has returned. One failed deletion does not stop the others.
pub(crate) async fn finish(cx: &LiveCx, has_succeeded: bool) -> Result<(), ClusterError> {
    let Some(log) = cx.children().take().filter(|log| !log.requests.is_empty()) else { return Ok(()) };
    let is_complete = has_succeeded && !cx.is_cancelled() && !cx.is_stale();
    Box::pin(prune(cx, &log, if is_complete { Completeness::Complete } else { Completeness::Partial })).await
}

/// Prunes the children that can already be deleted, just before the hook sets a status.
pub(crate) async fn before_status(cx: &LiveCx) -> Result<(), ClusterError> {
    let is_due = |log: &&ChildLog| log.pruned_early < log.requests.len();
    let Some(log) = cx.children().as_ref().filter(is_due).cloned() else { return Ok(()) };
    let pruned = Box::pin(prune(cx, &log, Completeness::Partial)).await;
    // Mark the requests as pruned even after a failure, so that the hook can go on to set a status that reports the
    // failure.
    cx.children().iter_mut().for_each(|deferred| deferred.pruned_early = log.requests.len());
    pruned
}

/// Ends a call of `apply_only`, which has named the children at `keys`. Prunes at once, unless [`defer`] was called.
pub(crate) async fn request(
    cx: &LiveCx,
    request: PruneRequest,
    keys: impl Iterator<Item = &ObjectKey>,
) -> Result<(), ClusterError> {
    let mut own_log = ChildLog::default();
    {
        let mut deferred = cx.children();
        let log = deferred.as_mut().unwrap_or(&mut own_log);
        keys.for_each(|key| log.name(&request.field.kind, key));
        log.requests.push(request);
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
    log.requests.extend(fields.iter().map(|field| PruneRequest {
        field: field.clone(),
        owner_uid: owner_uid.into(),
        lacks_a_child: false,
        was_read: false,
    }));
    prune(cx, &log, Completeness::Complete).await
}

/// The children that the controller has applied for an owner and that are not being deleted, each as its kind and key.
pub(crate) fn applied_for(cx: &LiveCx, fields: &[Arc<ChildField>], owner_uid: &str) -> BTreeSet<String> {
    let of_field = |field: &Arc<ChildField>| {
        let children = candidates(cx, field, owner_uid).into_iter();
        let applied = children.filter(|child| is_applied_for(child, cx, owner_uid) && !child.deleting);
        Vec::from_iter(applied.map(|child| format!("{} {}", field.kind.kind, child.key)))
    };
    fields.iter().flat_map(of_field).collect()
}

/// The cached objects that the owner controls, plus those that do not decode, since their owner is not indexed.
fn candidates(cx: &LiveCx, field: &ChildField, owner_uid: &str) -> Vec<Arc<Record>> {
    cx.term().caches().store(field.store).read(|store| {
        let owner = ObjectKey::new(None, owner_uid);
        store
            .members(field.by_owner, &owner)
            .chain(store.undecodable())
            .map(|entry| entry.record.clone())
            .collect()
    })
}

/// Remembers which field's `apply_only` has last named `child`, if any. The child may not have its [`LISTED_MARK`] yet.
pub(super) fn note_method(cx: &LiveCx, field: &ChildField, child: &Record, method: ApplyMethod) {
    let listed_by = &mut cx.term().memory().listed_by;
    match method {
        ApplyMethod::ApplyOnly => listed_by.insert(Digest::of(&*child.uid), field_id(cx, field)),
        ApplyMethod::Apply => listed_by.remove(&Digest::of(&*child.uid)),
    };
}

/// Whether deleting this object loses data. A StatefulSet can be configured to delete its claims with it.
pub(super) fn holds_data(kind: &KindInfo, object: &Record) -> bool {
    let policy = || object.field::<String>(&["spec", "persistentVolumeClaimRetentionPolicy", "whenDeleted"]);
    kind.holds_data()
        || (kind.resource() == ("apps", "statefulsets") && policy().as_deref() == Some("Delete"))
}

fn field_id(cx: &LiveCx, field: &ChildField) -> Digest {
    Digest::of((cx.manager(), &field.name))
}

async fn prune(cx: &LiveCx, log: &ChildLog, completeness: Completeness) -> Result<(), ClusterError> {
    let family = |request: &PruneRequest| Digest::of((&request.owner_uid, request.field.kind.resource()));
    let incomplete = Vec::from_iter(log.requests.iter().filter(|request| request.lacks_a_child).map(family));
    let mut result = Ok(());
    for request in log.requests.iter().filter(|request| !incomplete.contains(&family(request))) {
        let PruneRequest { field, owner_uid, was_read, .. } = request;
        let mut unnamed = candidates(cx, field, owner_uid);
        unnamed.retain(|child| !log.has_named(&field.kind, &child.key));
        let is_unwanted = |child: &Record| {
            is_applied_for(child, cx, owner_uid) && may_prune(cx, field, child, completeness)
        };
        for child in unnamed.iter().filter(|child| is_unwanted(child)) {
            if let Some(reason) = cx.depend_on_unseen() {
                let held = format!("{} {} is not pruned, because {reason}", field.kind.kind, child.key);
                cx.term().telemetry().log_failure(
                    &cx.trace().subject,
                    &held,
                    "The hook runs again when that changes",
                );
                break;
            }
            let target = Target::named(cx, &field.kind, child.key.clone());
            let deleted = target.delete(&child.uid, Propagation::Background, is_unwanted).await;
            // The hook has read the child that was just pruned, and may be waiting for it to go. So run the key again.
            if deleted.is_ok() && *was_read && !child.deleting {
                let cause = Cause::Change(ChangedObject { kind: field.kind.clone(), key: child.key.clone() });
                cx.schedule(|scheduler, run| scheduler.wake(cx.env().now(), run.queue_key.clone(), cause));
            }
            result = result.and(deleted);
        }
    }
    result
}

fn may_prune(cx: &LiveCx, field: &ChildField, child: &Record, completeness: Completeness) -> bool {
    let is_a_siblings = child
        .annotation(FIELD_MARK)
        .is_some_and(|mark| mark != field.name && field.siblings.lock().contains(&mark));
    let lister = cx.term().memory().listed_by.get(&Digest::of(&*child.uid)).copied();
    let was_listed = || match lister {
        Some(lister) => lister == field_id(cx, field),
        None => child.annotation(LISTED_MARK).is_some_and(|mark| mark == field.name),
    };
    !is_a_siblings
        && child.annotation(PRUNE_MARK).is_none_or(|mark| mark != "false")
        && match completeness {
            Completeness::Complete => true,
            Completeness::Partial => was_listed() && !holds_data(&field.kind, child),
            Completeness::OneCall => was_listed() || !holds_data(&field.kind, child),
        }
}
