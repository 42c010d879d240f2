//! Deletes all the objects that a controller's sets have for one owner.

use std::sync::Arc;

use super::{
    inventory::{self, Inventory},
    members::{self, Remains},
    order::DeletionStage,
};
use crate::{
    cache::Record,
    context::{ChildField, ChildPolicy, ChildSource, Cx, FieldName, SetKinds},
    events::ObjectRef,
    types::{ClusterError, ErrorKind, KindInfo, ResourceName, marks},
    write::{
        children::{controller_of, prune, teardown},
        target::Target,
    },
};

/// Deletes the objects stage by stage, and waits where [`DeletionStage::is_awaited`]. Returns whether any object was
/// kept because it is never pruned.
pub(in crate::write) async fn run(
    cx: &Cx,
    stated: &SetKinds,
    owners_kind: &Arc<KindInfo>,
    owner: &Record,
) -> Result<bool, ClusterError> {
    let (resources, reported_on) = (inventory::read(cx, owner), ObjectRef::of(owners_kind, owner));
    let name = Arc::new(FieldName { text: String::new(), siblings: Arc::default() });
    let (mut fields, mut remaining) = (Vec::new(), Inventory::new());
    for resource in &resources {
        match members::remains_of(cx, stated, &reported_on, resource).await? {
            Remains::Found(kind, source) => {
                fields.push(ChildField { kind, name: name.clone(), policy: ChildPolicy::default(), source });
            }
            Remains::None => {}
            Remains::Unknown => drop(remaining.insert(resource.clone())),
        }
    }
    if owner.deleting
        && fields
            .iter()
            .flat_map(|field| field.candidates(cx, &owner.uid))
            .any(|child| is_orphaned(cx, &child))
    {
        return Ok(true);
    }

    let stage_of = |field: &ChildField| DeletionStage::of(field.kind.resource());
    fields.sort_by_key(stage_of);
    let mut has_kept_any = false;
    for stage in fields.chunk_by(|one, other| stage_of(one) == stage_of(other)) {
        let mut awaited = Ok(());
        for field in stage {
            let resource = ResourceName::of(&field.kind);
            let may_leave = cx.visit().is_none() || matches!(field.source, ChildSource::Listed(_));
            match teardown::delete_all(cx, field, owner, |_| true).await {
                Err(error)
                    if error.code == Some(403) && error.kind() == ErrorKind::Forbidden && may_leave =>
                {
                    let reason = "the operator's role does not let it delete them";
                    inventory::report_leftovers(cx, &reported_on, &resource, reason);
                    remaining.insert(resource);
                    continue;
                }
                Ok(true) => {
                    has_kept_any = true;
                    remaining.insert(resource);
                }
                deleted => drop(deleted?),
            }
            if stage_of(field).is_awaited() {
                let is_going = |child: &Record| teardown::is_to_go_with(cx, field, child, owner);
                awaited = awaited.and(prune::check_gone(cx, field, &owner.uid, is_going));
            }
        }
        awaited?;
    }
    for field in fields.iter().filter(|field| !remaining.contains(&ResourceName::of(&field.kind))) {
        teardown::check_gone_from_member(cx, field, owner)?;
    }
    // An owner that is only deselected stays, and should not be searched for children in each of its runs.
    if !owner.deleting && !resources.is_empty() && cx.visit().is_none() {
        let target = Target::named(cx, owners_kind, owner.key.clone());
        inventory::edit(cx, &target, &owner.uid, |kinds| kinds.retain(|kind| remaining.contains(kind)))
            .await?;
    }
    Ok(has_kept_any)
}

/// Whether the garbage collector has removed the owner reference of one of our objects. That shows that the owner was
/// deleted with `--cascade=orphan`, even if no operator ran at the time.
fn is_orphaned(cx: &Cx, child: &Record) -> bool {
    child.applied_by(cx.manager(), false).is_some()
        && controller_of(child).is_none()
        && child.annotation(marks::BELONGS_TO).is_none()
}
