//! The annotation on an owner that lists the kinds in which a controller's sets may have objects for it.
//!
//! A kind is added before its first object is written, and removed after its last object is deleted. So a later run, or
//! a later release of the operator, finds the objects of a kind that it no longer renders. The list has no API
//! versions, because the version that was applied may no longer be served by then.
//!
//! The sets in member clusters share a second list. A kind may be left in any member, so that list only grows, until
//! the owner has children in no member.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use futures::future::OptionFuture;

use crate::{
    cache::Record,
    client::Call,
    context::LiveCx,
    events::ObjectRef,
    types::{ClusterError, Digest, KindInfo, ObjectKey, ResourceName, marks},
    write::{apply::annotation_path, target::Target},
};

/// How long a report of leftovers is not repeated. An Event lasts for about that long.
const REPORTED_FOR: Duration = Duration::from_hours(1);

pub(crate) type Inventory = BTreeSet<ResourceName>;

fn annotation_for(cx: &LiveCx) -> String {
    if cx.visit().is_some() {
        marks::remote_inventory_of(cx.manager())
    } else {
        marks::inventory_of(cx.manager())
    }
}

/// Anyone who can edit the owner can edit the annotation, so an entry that is no resource is ignored.
pub(crate) fn read(cx: &LiveCx, owner: &Record) -> Inventory {
    let text = owner.annotation(&annotation_for(cx)).unwrap_or_default();
    text.split(',')
        .filter_map(|name| name.parse().ok())
        .filter(|name: &ResourceName| name.plural != "*")
        .collect()
}

/// Changes the inventory of the owner with this UID, and returns the result. `cx` reaches the set's objects.
pub(super) async fn edit(
    cx: &LiveCx,
    owner: &Target<'_>,
    uid: &str,
    change: impl Fn(&mut Inventory),
) -> Result<Inventory, ClusterError> {
    let _one_write_at_a_time = OptionFuture::from(cx.visit().map(|visit| visit.begin_owner_write())).await;
    let written = owner.write(|current, guard| {
        let current = owner.same_object(current, uid)?;
        let before = read(cx, current);
        let mut after = before.clone();
        change(&mut after);
        if after == before {
            return Ok(None);
        }
        let (stored, path) = (owner.json_of(current)?, annotation_path(&annotation_for(cx)));
        let mut changed = stored.clone();
        match after.is_empty() {
            true => path.remove(&mut changed),
            false => {
                path.set(&mut changed, Vec::from_iter(after.iter().map(ToString::to_string)).join(",").into())
            }
        }
        Ok(Some(Call::Patch(guard.json_patch(current, &stored, &changed, &[]))))
    });
    Ok(written.await?.map(|reply| read(cx, reply.record())).unwrap_or_default())
}

/// Removes a kind of which the owner has no child left.
pub(in crate::write) async fn remove(
    cx: &LiveCx,
    (kind, key): &(Arc<KindInfo>, ObjectKey),
    uid: &str,
    resource: ResourceName,
) -> Result<(), ClusterError> {
    if cx.visit().is_some() {
        return Ok(());
    }
    edit(cx, &Target::named(cx, kind, key.clone()), uid, |kinds| _ = kinds.remove(&resource)).await.map(drop)
}

/// Reports that the owner may have objects of a kind which the operator cannot delete.
pub(super) fn report_leftovers(cx: &LiveCx, owner: &ObjectRef, resource: &ResourceName, reason: &str) {
    let (now, id) = (cx.env().now(), Digest::of((&owner.uid, resource, reason)));
    if cx.term().memory().reported_leftovers.get(now, &id).is_some() {
        return;
    }
    cx.term().memory().reported_leftovers.insert(now, id, (), now + REPORTED_FOR);
    let place = String::from_iter(cx.visit().map(|visit| format!(" in the cluster {}", visit.member)));
    let note = format!(
        "{} {} may have {resource} left over{place}, which are not deleted because {reason}. To find them, run \
         `kubectl get {resource} -A -l {}={}`",
        owner.kind.kind,
        owner.key,
        marks::OWNER_UID,
        owner.uid
    );
    tracing::warn!("{note}");
    cx.home().term().recorder().warn(owner.clone(), cx.manager(), "LeftoverChildren", note);
}
