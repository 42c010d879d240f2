//! What an [`Operator`] needs from a cluster, and what it does there.

use std::sync::Arc;

use super::Operator;
use crate::{
    cache::{Catalog, Namespaces},
    controller::{ControllerSpec, QueueHooks, QueuePlan, ShownCondition},
    declare::Declarations,
    election::Lock,
    install::{Rights, Summary},
    types::{KindInfo, Need},
    write::status::ready_condition::READY,
};

impl Operator {
    /// Whether any controller must run on only one replica.
    pub(crate) fn needs_a_leader(&self) -> bool {
        self.specs.iter().any(|spec| !spec.every_replica)
    }

    /// Returns the lock, or `None` if the operator holds no election.
    pub(crate) fn contested_lock(&self) -> Option<&Lock> {
        (self.leader_elect && self.needs_a_leader()).then_some(&self.candidacy.lock)
    }

    /// Whether a hook for the kind of this CRD has `ready_condition = "Ready"`.
    pub(super) fn shows_ready_on(&self, crd: &str) -> bool {
        self.queues().any(|(queue, catalog, _)| {
            let QueueHooks::Objects(hooks) = &queue.hooks else { return false };
            hooks.condition == Some(ShownCondition::Ready(READY.into()))
                && catalog.view_of(queue.trigger.store).source.kind.to_string() == crd
        })
    }

    /// Each queue, at home or in the members, with the catalog of its stores and with its controller.
    pub(super) fn queues(&self) -> impl Iterator<Item = (&QueuePlan, &Catalog, &ControllerSpec)> {
        let Declarations { catalog, member_catalog, .. } = &self.declarations;
        self.specs.iter().flat_map(move |spec| {
            let (spec, catalog) =
                spec.in_each_member.as_ref().map_or((spec, catalog), |spec| (spec, member_catalog));
            spec.queues.iter().map(move |queue| (&**queue, catalog, &**spec))
        })
    }

    pub(crate) fn namespace_or<'a>(&'a self, otherwise: &'a str) -> &'a str {
        self.candidacy.lock.namespace.as_deref().unwrap_or(otherwise)
    }

    pub(crate) fn rights(&self, own_namespace: &str) -> Rights {
        let namespaces = Namespaces { own: own_namespace.into(), watched: self.watched.clone() };
        let for_certificates = self.declarations.webhooks.needs(&self.endpoint(own_namespace));
        let needs = [
            self.declarations.needs.clone(),
            for_certificates,
            self.scaling_needs(),
            self.pacing_needs(),
            self.metrics_needs(),
            Vec::from_iter(self.member_source_need()),
        ]
        .concat();
        Rights::of(&needs, &namespaces, self.contested_lock())
    }

    /// Returns the kinds that the operator reads or writes, without duplicates.
    pub(crate) fn kinds(&self) -> Vec<&Arc<KindInfo>> {
        let mut kinds = Vec::new();
        for kind in self.declarations.needs.iter().filter_map(Need::kind) {
            kinds.extend((!kinds.contains(&kind)).then_some(kind));
        }
        kinds
    }

    /// Whether some controller has a required cache of `kind` or, if `as_required` is false, an optional cache.
    pub(crate) fn caches(&self, kind: &KindInfo, as_required: bool) -> bool {
        let mut stores = self.specs.iter().flat_map(|spec| &spec.stores);
        stores.any(|(id, is_required)| {
            *is_required == as_required && *self.declarations.catalog.view_of(*id).source.kind == *kind
        })
    }

    pub(crate) fn summary(&self) -> Summary {
        Summary {
            name: self.name.clone(),
            crds: self.crds.iter().filter_map(|crd| crd.metadata.name.clone()).collect(),
            conversions: self.declarations.webhooks.conversions.iter().map(ToString::to_string).collect(),
            lock: self.contested_lock().map(|lock| lock.name.clone()),
            controllers: self.declarations.summaries.clone(),
        }
    }
}
