//! Finds out whether the garbage collector has work left to do.

use std::collections::HashMap;

use kube::{
    Discovery, Resource,
    api::{DynamicObject, ObjectMeta},
    discovery::{ApiGroup, verbs},
};

use super::{Cluster, waiting::Progress};
use crate::error::Result;

/// Whether the object's deletion is waiting for the garbage collector to delete or orphan its children.
fn awaits_collector(object: &ObjectMeta) -> bool {
    let mut finalizers = object.finalizers.iter().flatten();
    object.deletion_timestamp.is_some()
        && finalizers.any(|name| matches!(&**name, "foregroundDeletion" | "orphan"))
}

impl Cluster {
    /// Checks that the garbage collector has nothing left to do, because `settle` treats the collector's pending work
    /// as writes that the operator must see.
    ///
    /// After a deletion, the check covers objects of every kind, and not only the `watched` ones. For example, the Pods
    /// of a Job that was replaced are garbage too.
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

    /// Lists the objects of every kind, except in other namespaces that existed before the test. A kind that cannot be
    /// listed is skipped, as the garbage collector also skips it.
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

    /// Looks for an object that the garbage collector has yet to handle. An owner that is not in `unchecked` is fetched
    /// from the API server, and its own owners are then checked too.
    async fn find_garbage(&self, mut unchecked: Vec<ObjectMeta>) -> Result<Progress<()>> {
        let pending = |object: &ObjectMeta| {
            Ok(Err(format!(
                "the garbage collector has yet to deal with {}",
                object.name.as_deref().unwrap_or_default()
            )))
        };
        // Do not wait for an owner whose child is being deleted, because the child's finalizers can block the owner
        // forever.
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
