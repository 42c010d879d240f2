//! Children in member clusters, whose owner is at home.
//!
//! Before the first child is written to a member, the owner gets the controller's finalizer and an annotation that
//! names the member. A member leaves that record only when the owner has no child left there, or when the member is
//! given up. So any later leader knows where to look, and whom to wait for.

use std::sync::Arc;

use futures::future::join_all;

use super::{Owner, prune, teardown};
use crate::{
    cache::Record,
    client::Call,
    context::{
        Cx, LiveCx, RecordedCluster, RecordedClusters, RemoteFields, Visit, VisitError, VisitPurpose,
        Withdrawal, child_log::RemoteLog,
    },
    events::ObjectRef,
    member::Member,
    queue::ReadScope,
    term::Whereabouts,
    types::{ClusterError, ErrorKind, KindInfo, ObjectKey, marks},
    write::{apply::annotation_path, target::Target},
};

/// An owner at home, with its kind.
type HomeOwner<'a> = (&'a Arc<KindInfo>, &'a Record);

/// Whether an object that a hook uses in a member cluster is one at home, and not one that was read in the member.
pub(crate) fn is_at_home(cx: &LiveCx, kind: &KindInfo, key: &ObjectKey, uid: &str) -> bool {
    cx.home().children().iter().flat_map(|log| &log.finalizable).any(|(_, own)| *own.uid == *uid)
        || cx
            .term()
            .caches()
            .stores_of(kind)
            .iter()
            .all(|store| store.record(key).is_none_or(|found| *found.uid != *uid))
}

/// Fails if the annotation does not parse, because the members that it was meant to name would be forgotten.
pub(crate) fn recorded_on(cx: &LiveCx, owner: &Record) -> Result<RecordedClusters, ClusterError> {
    let name = marks::placement_of(cx.manager());
    let Some(text) = owner.annotation(&name) else { return Ok(RecordedClusters::new()) };
    serde_json::from_str(&text).map_err(|_| {
        let reason = format!(
            "its annotation {name} has been edited. Undo that, or remove it to give those children up"
        );
        ClusterError::cannot(
            ErrorKind::Invalid,
            format_args!("tell in which clusters {} has children", owner.key),
            reason,
        )
    })
}

/// Makes sure that `owner` has the finalizer, and names the cluster of `visit`.
pub(super) async fn record(visit: &Visit, owner: &Owner<'_>) -> Result<(), ClusterError> {
    let names = visit.cluster.aliases.lock().iter().map(|member| member.name().into()).collect();
    let (uid, placement, members) = (&*visit.cluster.uid, &visit.placement, owner.cx.listed_members()?);
    let merge = |clusters: &mut RecordedClusters, uid: &str, new: &RecordedCluster| {
        let known = clusters.entry(uid.into()).or_insert_with(|| new.clone());
        known.names.retain(|name| members.by_name.contains_key(name.as_str()));
        known.names.extend(new.names.iter().cloned());
        known.listed &= new.listed;
    };
    let own = RecordedCluster { names, listed: visit.purpose.is_listing };
    merge(&mut placement.wanted.lock(), uid, &own);
    let mut write = visit.begin_owner_write().await;
    let stored = &mut *write.recorded;
    let is_recorded =
        |known: &RecordedCluster| known.names.is_superset(&own.names) && (own.listed || !known.listed);
    if !stored.as_ref().and_then(|stored| stored.get(uid)).is_some_and(is_recorded) {
        teardown::add_only_finalizer(owner).await?;
        let (target, wanted) =
            (Target::of(owner.cx, &owner.kind, owner.meta), placement.wanted.lock().clone());
        *stored = Some(
            edit(&target, owner.uid(), |clusters| {
                wanted.iter().for_each(|(uid, new)| merge(clusters, uid, new))
            })
            .await?,
        );
    }
    Ok(())
}

async fn edit(
    owner: &Target<'_>,
    uid: &str,
    change: impl Fn(&mut RecordedClusters),
) -> Result<RecordedClusters, ClusterError> {
    let manager = owner.cx.manager();
    let written = owner.write(|current, guard| {
        let current = owner.same_object(current, uid)?;
        let before = recorded_on(owner.cx, current)?;
        let mut after = before.clone();
        change(&mut after);
        if after == before {
            return Ok(None);
        }
        let (stored, path) = (owner.json_of(current)?, annotation_path(&marks::placement_of(manager)));
        let mut changed = stored.clone();
        if after.is_empty() {
            path.remove(&mut changed);
            annotation_path(&marks::remote_inventory_of(manager)).remove(&mut changed);
        } else {
            path.set(&mut changed, serde_json::json!(after).to_string().into());
        }
        Ok(Some(Call::Patch(guard.json_patch(current, &stored, &changed, &[]))))
    });
    written.await?.map_or(Ok(RecordedClusters::new()), |reply| recorded_on(owner.cx, reply.record()))
}

fn log_of(cx: &LiveCx) -> RemoteLog {
    cx.children().as_ref().and_then(|log| log.remote.as_deref().cloned()).unwrap_or_default()
}

/// Prunes early in each member that the hook has worked in. A failure comes up again in [`finish`].
pub(super) async fn before_status(cx: &LiveCx) {
    let log = log_of(cx);
    let due = log.visited.values().filter(|visited| {
        visited
            .children
            .lock()
            .as_ref()
            .is_some_and(|children| children.pruned_early < children.requests.len())
    });
    let prune = |cx: Cx| async move { Ok(prune::before_status_in_one_cluster(&cx).await?) };
    join_all(Vec::from_iter(due.map(|visited| cx.visit_member(&visited.member, visited.purpose, prune))))
        .await;
}

/// Prunes in each member that the hook has worked in, and then updates the record on the hook's own object.
pub(super) async fn finish(cx: &LiveCx, is_complete: bool) -> Result<(), ClusterError> {
    let log = log_of(cx);
    let due = log.visited.values().filter(|visited| {
        visited.children.lock().as_ref().is_some_and(|children| !children.requests.is_empty())
    });
    let pruned = join_all(Vec::from_iter(due.map(|visited| async move {
        let is_complete = is_complete && !visited.is_incomplete;
        let prune = move |cx: Cx| async move { Ok(prune::finish_in_one_cluster(&cx, is_complete).await?) };
        let result = cx.visit_member(&visited.member, visited.purpose, prune).await;
        result.map_err(|error| in_member(&visited.member, error))
    })));
    let own = cx.children().as_ref().and_then(|children| children.finalizable.clone());
    let updated = async {
        let Some((kind, seen)) = own.filter(|(_, seen)| !seen.deleting) else { return Ok(()) };
        let newest =
            cx.cached(&kind, &seen.key).flatten().filter(|newest| newest.uid == seen.uid && !newest.deleting);
        let Some(owner) = newest else { return Ok(()) };
        let withdrawal =
            log.withdrawal.as_ref().map(|Withdrawal { fields, purpose }| (fields.lock().clone(), *purpose));
        let plan = withdrawal.as_ref().map(|(fields, purpose)| Departure {
            fields,
            purpose: *purpose,
            keeps_data: !is_complete,
        });
        let stays_in = |uid: &str, cluster: &RecordedCluster| {
            let is_left_out =
                is_complete || (cluster.listed && plan.is_some_and(|plan| plan.purpose.is_listing));
            !is_left_out
                || log.visited.contains_key(uid)
                || cluster.names.iter().any(|name| log.wanted.contains(name.as_str()))
        };
        leave(cx, (&kind, &owner), plan, stays_in).await.map(drop)
    };
    let (pruned, updated) = tokio::join!(pruned, updated);
    worst(pruned.into_iter().chain([updated]))
}

/// Deletes the owner's children in every member that is not given up. Returns whether any child was kept because
/// pruning spares it.
pub(crate) async fn tear_down(
    cx: &LiveCx,
    fields: &RemoteFields,
    owner: HomeOwner<'_>,
) -> Result<bool, ClusterError> {
    leave(
        cx,
        owner,
        Some(Departure { fields, purpose: VisitPurpose::default(), keeps_data: false }),
        |_, _| false,
    )
    .await
}

/// How the children are deleted in the members that an owner leaves.
#[derive(Clone, Copy)]
struct Departure<'a> {
    fields: &'a RemoteFields,
    purpose: VisitPurpose,
    /// A hook that has failed or waits may not have replaced a child's data elsewhere yet.
    keeps_data: bool,
}

/// Takes out of the owner's record the members that are given up, and with a `departure` also those that it does
/// not stay in, once their children are gone. Returns whether any child was kept.
async fn leave(
    cx: &LiveCx,
    (kind, owner): HomeOwner<'_>,
    departure: Option<Departure<'_>>,
    stays_in: impl Fn(&str, &RecordedCluster) -> bool,
) -> Result<bool, ClusterError> {
    let recorded = recorded_on(cx, owner)?;
    if recorded.is_empty() {
        return Ok(false);
    }
    // Whether a member is given up can depend on every other member.
    cx.depend_on_members(ReadScope::State);
    let listed = cx.term().members().map(|_| cx.listed_members()).transpose()?;
    let (mut given_up, mut departures, mut results) = (Vec::new(), Vec::new(), Vec::new());
    for (uid, cluster) in &recorded {
        let name = cluster.names.first().map_or("", String::as_str);
        let whereabouts =
            listed.as_ref().map_or(Whereabouts::GivenUp, |listed| listed.whereabouts(uid, &cluster.names));
        match (whereabouts, departure.filter(|_| !stays_in(uid, cluster))) {
            (Whereabouts::GivenUp, _) => given_up.push((uid, name)),
            (_, None) => {}
            (Whereabouts::Listed(member), Some(departure)) => {
                departures
                    .push(async move { (uid, depart(cx, &member, (kind, owner), departure, uid).await) });
            }
            (Whereabouts::Unknown, Some(_)) => {
                results.push(Err(ClusterError::connecting(format_args!(
                    "the new members to connect, since one may be {name:?}"
                ))));
            }
        }
    }
    let departed = join_all(departures).await;
    let emptied = departed.iter().filter(|(_, has_kept_any)| *has_kept_any == Ok(false)).map(|(uid, _)| *uid);
    let left = Vec::from_iter(emptied.chain(given_up.iter().map(|(uid, _)| *uid)));
    let has_kept_any = departed.iter().any(|(_, has_kept_any)| *has_kept_any == Ok(true));
    results.extend(departed.iter().map(|(_, result)| result.clone().map(drop)));
    // The record of an owner that is about to go needs no update.
    let is_about_to_go = owner.deleting && results.iter().all(Result::is_ok);
    if !left.is_empty() && !is_about_to_go {
        let target = Target::named(cx, kind, owner.key.clone());
        edit(&target, &owner.uid, |members| members.retain(|uid, _| !left.contains(&uid))).await?;
    }
    for (_, name) in given_up {
        let note = format!(
            "the cluster {name:?} is no longer a member, so the children of {} {} stay there as they are",
            kind.kind, owner.key
        );
        tracing::warn!("{note}");
        cx.term().recorder().warn(ObjectRef::of(kind, owner), cx.manager(), "MemberGivenUp", note);
    }
    worst(results).map(|()| has_kept_any)
}

/// Deletes the owner's children in one member. Returns whether any child was kept.
async fn depart(
    cx: &LiveCx,
    member: &Member,
    owner: HomeOwner<'_>,
    Departure { fields, purpose, keeps_data }: Departure<'_>,
    uid: &str,
) -> Result<bool, ClusterError> {
    let delete = |cx: Cx| async move {
        // The member's kubeconfig may have led to another cluster in the meantime.
        if cx.visit().is_some_and(|visit| *visit.cluster.uid != *uid) {
            return Err(VisitError::Pending.into_error());
        } else if !owner.1.deleting && cx.depend_on_unseen().is_some() {
            return Ok(true);
        } else if keeps_data {
            cx.keep_data();
        }
        cx.wait_out_remote_writes().await.map_err(VisitError::into_error)?;
        Ok(teardown::run(&cx, &fields.owned, &fields.set_kinds, owner).await?)
    };
    cx.visit_member(member, purpose, delete).await.map_err(|error| in_member(member, error))
}

fn in_member(member: &Member, error: VisitError) -> ClusterError {
    let error = error.into_error();
    let error = error
        .downcast_ref()
        .cloned()
        .unwrap_or_else(|| ClusterError::new(ErrorKind::Unavailable, error.to_string()));
    error.within(format_args!("cluster {member}"))
}

/// A failure needs a retry, and so counts for more than a wait.
fn worst(results: impl IntoIterator<Item = Result<(), ClusterError>>) -> Result<(), ClusterError> {
    let errors = results.into_iter().filter_map(Result::err);
    errors.min_by_key(|error| (error.is_waiting(), error.kind() == ErrorKind::NotSynced)).map_or(Ok(()), Err)
}
