//! Whether the garbage collector has work left.

use std::collections::HashMap;

use kube::{
    Discovery, Resource,
    api::{DynamicObject, ObjectMeta},
    discovery::{ApiGroup, verbs},
};

use super::{Cluster, waiting::Progress};
use crate::error::Result;

/// Whether its deletion waits for the collector to deal with its children.
fn awaits_collector(object: &ObjectMeta) -> bool {
    let mut finalizers = object.finalizers.iter().flatten();
    object.deletion_timestamp.is_some()
        && finalizers.any(|name| matches!(&**name, "foregroundDeletion" | "orphan"))
}

impl Cluster {
    /// What the collector is about to do counts as a write so far. After a deletion, it looks beyond the objects that the
    /// operator watches: the Pods of a Job that was replaced are garbage too.
    pub(super) async fn check_collected(&self, mut watched: Vec<ObjectMeta>) -> Result<Progress<()>> {
        if !self.collects_garbage {
            return Ok(Ok(()));
        }
        let (deletions, collected) = *self.writes.deletions.lock();
        if deletions > collected {
            watched.extend(self.objects_of_every_kind().await?);
        }
        let progress = self.find_garbage(watched).await?;
        if progress.is_ok() {
            self.writes.deletions.lock().1 = deletions;
        }
        Ok(progress)
    }

    /// Those outside other people's namespaces. A kind that cannot be listed is passed over, as the collector does.
    async fn objects_of_every_kind(&self) -> Result<Vec<ObjectMeta>> {
        let discovery = Discovery::new(self.client()).run_aggregated().await?;
        let kinds = discovery.groups().flat_map(ApiGroup::recommended_resources);
        let kinds = kinds.filter(|(kind, can)| {
            can.supports_operation(verbs::WATCH)
                && can.supports_operation(verbs::DELETE)
                && kind.plural != "events"
        });
        let paths = Vec::from_iter(kinds.map(|(kind, _)| DynamicObject::url_path(&kind, None)));
        let lists = futures::future::join_all(paths.iter().map(|path| self.list_metadata(path))).await;
        let is_foreign = |namespace: &String| {
            *namespace != self.territory.own && self.territory.foreign.contains(namespace)
        };
        Ok(lists
            .into_iter()
            .flatten()
            .flatten()
            .flatten()
            .filter(|object| !object.namespace.as_ref().is_some_and(is_foreign))
            .collect())
    }

    /// Owners are followed up through kinds that `unchecked` does not have.
    async fn find_garbage(&self, mut unchecked: Vec<ObjectMeta>) -> Result<Progress<()>> {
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
