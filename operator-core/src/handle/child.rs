//! One child of an [`Owned`](crate::Owned): whose it is, and so what may be done to it.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;

use super::cache::decoded;
use crate::{
    cache::record::Record,
    client::body::Fields,
    context::live::LiveCx,
    vocabulary::{
        cluster_error::{ClusterError, ErrorKind},
        kind::Kind,
    },
    write::guarded::Target,
};

/// A child that has passed every check that needs no request.
pub(super) struct Child<'a> {
    pub(super) target: Target<'a>,
    pub(super) desired: Fields,
    pub(super) owner: OwnerReference,
}

impl Child<'_> {
    pub(super) async fn apply<K: Kind>(&self) -> Result<Arc<K>, ClusterError> {
        let Self { target, desired, owner } = self;
        decoded(
            &*target.apply(desired, |current| check_controlled(target, current, owner)).await?,
            target.kind,
        )
    }

    pub(super) async fn apply_or_recreate<K: Kind>(&self) -> Result<Arc<K>, ClusterError> {
        let refusal = match self.apply().await {
            // Only validation gives this. An apply has checks before that, which a create and its dry run lack.
            Err(refusal) if refusal.code == Some(422) => refusal,
            result => return result,
        };
        let is_ours = |record: &Record| is_applied_for(record, self.target.cx, &self.owner.uid);
        match self.target.newest_known().await?.filter(|old| !old.deleting && is_ours(old)) {
            Some(old) if self.target.lacks_only_its_name(&self.desired).await => {
                self.target.delete(&old.uid, is_ours).await?;
                self.apply().await
            }
            _ => Err(refusal),
        }
    }
}

fn references_of(record: &Record) -> Vec<OwnerReference> {
    record.field(&["metadata", "ownerReferences"]).unwrap_or_default()
}

pub(super) fn controller_among(references: &[OwnerReference]) -> Option<&OwnerReference> {
    references.iter().find(|reference| reference.controller == Some(true))
}

/// Whether the controller of `cx` has applied it, for the owner with that UID.
pub(super) fn is_applied_for(record: &Record, cx: &LiveCx, uid: &str) -> bool {
    record.applied_by(cx.manager(), false).is_some()
        && controller_among(&references_of(record)).is_some_and(|holder| holder.uid == uid)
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
