//! Whether the garbage collector has work left among the objects that an operator watches.

use std::collections::HashMap;

use kube::api::ObjectMeta;

use super::{Cluster, waiting::Progress};
use crate::error::Result;

/// Whether its deletion waits for the collector to deal with its children.
fn awaits_collector(object: &ObjectMeta) -> bool {
    let mut finalizers = object.finalizers.iter().flatten();
    object.deletion_timestamp.is_some()
        && finalizers.any(|name| matches!(&**name, "foregroundDeletion" | "orphan"))
}

impl Cluster {
    /// What the collector is about to do counts as a write so far. Owners are followed up through kinds that
    /// nobody watches.
    pub(super) async fn check_collected(&self, mut unchecked: Vec<ObjectMeta>) -> Result<Progress<()>> {
        if !self.collects_garbage {
            return Ok(Ok(()));
        }
        let pending = |object: &ObjectMeta| {
            Ok(Err(format!(
                "the garbage collector has yet to deal with {}",
                object.name.as_deref().unwrap_or_default()
            )))
        };
        // A child that has finalizers can keep its owner for good.
        let dying = unchecked.iter().filter(|object| object.deletion_timestamp.is_some());
        let kept = Vec::from_iter(
            dying.flat_map(|child| child.owner_references.iter().flatten()).map(|owner| &owner.uid),
        );
        let is_free_to_go = |object: &&ObjectMeta| {
            awaits_collector(object) && !object.uid.iter().any(|uid| kept.contains(&uid))
        };
        if let Some(owner) = unchecked.iter().find(is_free_to_go) {
            return pending(owner);
        }

        let mut is_leaving: HashMap<_, _> = unchecked
            .iter()
            .filter_map(|object| Some((object.uid.clone()?, awaits_collector(object))))
            .collect();
        while let Some(child) = unchecked.pop() {
            for owner in
                child.owner_references.iter().flatten().filter(|_| child.deletion_timestamp.is_none())
            {
                if !is_leaving.contains_key(&owner.uid) {
                    // The collector leaves a child alone while its owner's kind is unknown.
                    let Ok(api) =
                        self.objects.api(&owner.api_version, &owner.kind, child.namespace.as_deref()).await
                    else {
                        continue;
                    };
                    let found = api.get_metadata_opt(&owner.name).await?.map(|found| found.metadata);
                    let found = found.filter(|found| found.uid.as_ref() == Some(&owner.uid));
                    is_leaving.insert(owner.uid.clone(), found.as_ref().is_none_or(awaits_collector));
                    unchecked.extend(found);
                }
                if is_leaving.get(&owner.uid) == Some(&true) {
                    return pending(&child);
                }
            }
        }
        Ok(Ok(()))
    }
}
