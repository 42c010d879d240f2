//! What an [`Operator`] needs from a cluster, and what it does there.

use std::sync::Arc;

use super::Operator;
use crate::{
    cache::catalog::Namespaces,
    controller::blueprint::{Blueprint, LaneHooks},
    election::Lock,
    install::{outline::Outline, rights::Rights},
    vocabulary::{kind::KindInfo, need::Need},
};

impl Operator {
    /// Whether any controller must run on only one replica.
    pub(super) fn needs_a_leader(&self) -> bool {
        self.blueprints.iter().any(|blueprint| !blueprint.every_replica)
    }

    /// There is none without an election.
    pub(super) fn contested_lock(&self) -> Option<&Lock> {
        (self.leader_elect && self.needs_a_leader()).then_some(&self.candidacy.lock)
    }

    /// A controller, and a cluster-scoped kind whose keys every deployment would run, whichever namespaces it watches.
    pub(super) fn shared_cluster_objects(&self) -> Option<(&'static str, &KindInfo)> {
        let is_exposed = |blueprint: &&Arc<Blueprint>| {
            !(self.watched.is_empty()
                || blueprint.every_replica
                || blueprint.shares_cluster_objects
                || blueprint.spans_namespaces)
        };
        let mut lanes = self.blueprints.iter().filter(is_exposed).flat_map(|blueprint| &blueprint.lanes);
        lanes.find_map(|lane| {
            let shared = lane.trigger.stores().find_map(|store| {
                let kind = &self.declarations.catalog.view_of(store).source.kind;
                let are_members = store == lane.trigger.store && matches!(lane.hooks, LaneHooks::Groups(_));
                // A key that is a Namespace runs only where that is watched.
                (!kind.namespaced && (are_members || !kind.is_namespace())).then_some(&**kind)
            });
            Some((lane.address.controller, shared?))
        })
    }

    pub(super) fn namespace_or<'a>(&'a self, otherwise: &'a str) -> &'a str {
        self.candidacy.lock.namespace.as_deref().unwrap_or(otherwise)
    }

    pub(super) fn rights(&self, own_namespace: &str) -> Rights {
        let namespaces = Namespaces { own: own_namespace.into(), watched: self.watched.clone() };
        let for_certificates = self.declarations.webhooks.needs(&self.wiring(own_namespace));
        Rights::of(
            &[self.declarations.needs.clone(), for_certificates].concat(),
            &namespaces,
            self.contested_lock(),
        )
    }

    /// Those that it reads or writes, each once.
    pub(super) fn kinds(&self) -> Vec<&Arc<KindInfo>> {
        let mut kinds = Vec::new();
        for kind in self.declarations.needs.iter().filter_map(Need::kind) {
            kinds.extend((!kinds.contains(&kind)).then_some(kind));
        }
        kinds
    }

    /// Whether a controller has a cache of `kind` that is required, or one that is not.
    pub(super) fn caches(&self, kind: &KindInfo, as_required: bool) -> bool {
        let mut stores = self.blueprints.iter().flat_map(|blueprint| &blueprint.stores);
        stores.any(|(id, is_required)| {
            *is_required == as_required && *self.declarations.catalog.view_of(*id).source.kind == *kind
        })
    }

    pub(super) fn outline(&self) -> Outline {
        Outline {
            name: self.name.clone(),
            crds: self.crds.iter().filter_map(|crd| crd.metadata.name.clone()).collect(),
            conversions: self.declarations.webhooks.conversions.iter().map(ToString::to_string).collect(),
            lock: self.contested_lock().map(|lock| lock.name.clone()),
            controllers: self.declarations.outlines.clone(),
        }
    }
}
