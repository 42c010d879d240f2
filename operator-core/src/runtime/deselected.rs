//! Handles owners that still exist but that their hook no longer selects. Their children are reported in an Event, or
//! pruned if the hook has `prune_deselected`.

use std::{collections::BTreeSet, sync::Arc};

use super::{
    controller::ControllerDriver,
    reconcile::{OrOutcome, Reconciliation},
};
use crate::{
    cache::Record,
    context::AnyCx,
    controller::{ObjectHooks, QueueHooks, QueuePlan},
    queue::Outcome,
    types::{ErrorKind, ObjectKey},
    write::{
        children::{controller_of, prune, remote},
        set::inventory,
    },
};

impl ControllerDriver {
    /// The owners that the controller's children name, and that the selectors of `plan` leave out of its cache.
    pub(super) fn uncached_owners(&self, plan: &QueuePlan) -> BTreeSet<ObjectKey> {
        let caches = self.term().caches();
        let owners = caches.store(plan.trigger.store);
        if !matches!(plan.hooks, QueueHooks::Objects(_)) || owners.source.selectors.is_empty() {
            return BTreeSet::new();
        }
        let indexes = self.spec.child_fields.iter().filter_map(|field| field.index(caches));
        let children = indexes.flat_map(|(store, by_owner)| {
            store.read(|store| {
                let one_of_each =
                    store.groups(by_owner).filter_map(|uid| store.members(by_owner, uid).next());
                Vec::from_iter(one_of_each.map(|entry| entry.record.clone()))
            })
        });
        let keys = children.filter_map(|child| {
            let owner = controller_of(&child).filter(|owner| *owner.kind == *owners.kind.kind)?;
            Some(ObjectKey::new(child.key.namespace().filter(|_| owners.kind.namespaced), &owner.name))
        });
        keys.filter(|key| owners.check_watched(key.namespace()).is_ok() && owners.record(key).is_none())
            .collect()
    }
}

impl Reconciliation<'_> {
    /// Runs a key whose object is not in the cache. Only the API server can tell whether the object was deleted or no
    /// longer matches the selectors.
    pub(super) async fn run_uncached(&self, hooks: &ObjectHooks) -> OrOutcome<Outcome> {
        let (store, key) = (self.store(), &self.queue_key.key);
        if store.source.selectors.is_empty()
            || (self.spec.child_fields.is_empty() && self.spec.set_kinds.current.is_empty())
            || store.check_watched(key.namespace()).is_err()
            || !self.cx.term().is_ours(store.id, key)
        {
            return Ok(Outcome::Gone);
        }
        let owner = match Box::pin(self.cx.reader().read_live(&store.kind, key)).await {
            // If the selector names one object, the RBAC role forbids reading any other object.
            Err(error) if error.kind() == ErrorKind::Forbidden => None,
            owner => owner.map_err(|error| self.request_failure("looking for the owner", error))?,
        };
        if let Some(owner) =
            owner.filter(|owner| !owner.deleting && !store.source.selectors.matches(|path| owner.field(path)))
        {
            Box::pin(self.release_children(hooks, &owner)).await?;
        }
        Ok(Outcome::Gone)
    }

    pub(super) async fn release_children(&self, hooks: &ObjectHooks, owner: &Arc<Record>) -> OrOutcome<()> {
        let fields = &self.spec.child_fields;
        if hooks.prunes_deselected {
            let pruned = prune::all_of(self.cx, fields, &owner.uid).await;
            pruned.map_err(|error| self.request_failure("pruning", error))?;
            return self.tear_down(owner).await;
        }
        let mut children = prune::applied_for(self.cx, fields, &owner.uid);
        children.extend(inventory::read(self.cx, owner).iter().map(|kind| format!("its set's {kind}")));
        let members = remote::recorded_on(self.cx, owner)
            .unwrap_or_default()
            .into_values()
            .flat_map(|cluster| cluster.names);
        children.extend(members.map(|name| format!("those in the cluster {name:?}")));
        if let Some(first) = children.first() {
            let others =
                if children.len() > 1 { format!(" and {} more", children.len() - 1) } else { String::new() };
            let note = format!(
                "the controller `{}` no longer selects {} {}, and leaves its children as they are: {first}{others}. \
                 Delete them, or give the hook `prune_deselected`",
                self.spec.name,
                self.store().kind.kind,
                owner.key,
            );
            tracing::warn!("{note}");
            self.cx.term().report(self.store(), owner, "Deselected", note);
        }
        Ok(())
    }
}
