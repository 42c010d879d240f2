//! The settings that divide an operator's work: the namespaces that it serves, and its shards.

use std::{collections::BTreeMap, sync::Arc};

use k8s_openapi::api::coordination::v1::Lease;

use super::Operator;
use crate::{
    cache::{Namespaces, ShardRoutes, StoreId},
    controller::{ControllerSpec, QueueHooks},
    election::LockType,
    queue::{Keys, PermanentGroups},
    types::{Action, KindInfo, MAX_SHARDS, Need, Selectors, Source, Verb, View, names},
};

pub(crate) const SHARDS_RULE: &str = "Use a number from 1 to 1024";
const _: () = assert!(MAX_SHARDS == 1024);

/// The lock's name is the value of a label on each replica's Lease.
const LONGEST_LABEL_VALUE: usize = 63;

impl Operator {
    /// Adds a namespace to watch. By default all namespaces are watched. Cluster-scoped kinds are always watched.
    pub fn watch_namespace(mut self, namespace: impl Into<String>) -> Self {
        self.watched.insert(namespace.into());
        self
    }

    /// Serves only the namespaces whose labels match `selector`, such as `team=shop,!legacy`. A namespace is served
    /// from when it matches until it no longer does.
    pub fn watch_namespace_selector(self, selector: impl Into<String>) -> Self {
        Self { namespace_selector: selector.into(), ..self }
    }

    /// Divides the keys of the `sharded` controllers into this many shards, which the replicas share out. The limit is
    /// 1024. The default is 1, with which the leader does all the work.
    pub fn shards(mut self, count: u32) -> Self {
        self.candidacy.shards = count;
        self
    }

    pub(crate) fn is_sharded(&self) -> bool {
        self.candidacy.shards > 1
    }

    /// The namespace selector, if there is one and it parses.
    pub(crate) fn selector(&self) -> Option<Selectors> {
        Selectors::parse(&self.namespace_selector, "").ok().filter(|selector| !selector.is_empty())
    }

    pub(super) fn scaling_needs(&self) -> Vec<Need> {
        let namespaces = Need::Within(Namespaces::view(), Action::on_object(&[Verb::List, Verb::Watch]));
        let leases = View::in_own_namespace(Source {
            kind: KindInfo::of::<Lease>(),
            selectors: Selectors::default(),
            metadata_only: false,
        });
        let verbs = [Verb::Get, Verb::List, Verb::Watch, Verb::Update, Verb::Delete];
        let needs = [
            self.selector().map(|_| namespaces),
            self.is_sharded().then(|| Need::Within(leases, Action::on_object(&verbs))),
        ];
        needs.into_iter().flatten().collect()
    }

    pub(super) fn namespace_problems(&self) -> Vec<String> {
        let mut problems = Vec::from_iter(Selectors::parse(&self.namespace_selector, "").err());
        for namespace in self.watched.iter().filter(|namespace| !names::is_label(namespace)) {
            problems.push(format!("cannot watch the namespace {namespace:?}. {}", names::LABEL_RULE));
        }
        let (flag, variable) = match (self.watched.is_empty(), self.selector()) {
            (true, None) => return problems,
            (false, None) => ("--watch-namespace", "WATCH_NAMESPACE"),
            (true, Some(_)) => ("--watch-namespace-selector", "WATCH_NAMESPACE_SELECTOR"),
            (false, Some(_)) => {
                return vec![
                    "--watch-namespace and --watch-namespace-selector cannot be used together. To name namespaces in the \
                     selector, write `kubernetes.io/metadata.name in (a,b)`"
                        .into(),
                ];
            }
        };
        if let Some(spanning) = self.specs.iter().find(|spec| spec.spans_namespaces) {
            problems.push(format!(
                "{flag} cannot be used: the state of the controller `{}` spans namespaces, so it must see \
                 them all. Remove the flag, or unset {variable}",
                spanning.name
            ));
        }
        problems.extend(self.shared_cluster_objects().map(|(controller, kind)| {
            format!(
                "{flag} cannot be used: the controller `{controller}` has a hook for {kind}, which has no \
                 namespace, so deployments that split the namespaces would all run it. If that is safe, or there is only \
                 one deployment, give the controller `#[controller(shares_cluster_objects)]`"
            )
        }));
        problems
    }

    /// Finds a controller with a hook for a cluster-scoped kind. Every deployment would run that hook for the same
    /// objects, whichever namespaces it watches.
    fn shared_cluster_objects(&self) -> Option<(&'static str, &KindInfo)> {
        let is_exposed = |spec: &ControllerSpec| {
            !(spec.every_replica || spec.shares_cluster_objects || spec.spans_namespaces)
        };
        self.queues().filter(|(.., spec)| is_exposed(spec)).find_map(|(queue, catalog, _)| {
            let shared = queue.trigger.stores().find_map(|store| {
                let kind = &catalog.view_of(store).source.kind;
                let are_members =
                    store == queue.trigger.store && matches!(queue.hooks, QueueHooks::Groups(_));
                // Namespaces are exempt: the hook for a Namespace runs only in the deployment that watches that
                // namespace.
                (!kind.namespaced && (are_members || !kind.is_namespace())).then_some(&**kind)
            });
            Some((queue.address.controller, shared?))
        })
    }

    pub(super) fn shard_problem(&self) -> Option<String> {
        let (count, lock) = (self.candidacy.shards, &self.candidacy.lock);
        let spanning = self.specs.iter().find(|spec| spec.spans_namespaces);
        let reason = match count {
            1 => return None,
            _ if !(1..=MAX_SHARDS).contains(&count) => {
                return Some(format!("there cannot be {count} shards. {SHARDS_RULE}"));
            }
            _ if !self.specs.iter().any(|spec| spec.sharded) => match spanning {
                Some(spec) => format!(
                    "no controller is sharded, and `{}` cannot be, since its state spans namespaces. Remove the flag",
                    spec.name
                ),
                None => "no controller is sharded. Mark one with `#[controller(sharded)]`".into(),
            },
            _ if !self.leader_elect => {
                "the leader assigns the shards, and there is no election. Remove --leader-elect=false".into()
            }
            _ if lock.lock_type != LockType::Leases => {
                "the lock has a ConfigMap. First finish the migration to --leader-elect-resource-lock=leases"
                    .into()
            }
            _ if lock.name.len() > LONGEST_LABEL_VALUE => {
                format!(
                    "the lock's name has more than {LONGEST_LABEL_VALUE} characters. Choose another with --leader-elect-resource-name"
                )
            }
            _ => return None,
        };
        Some(format!("--shards cannot be used: {reason}"))
    }

    /// Tells the caches which objects they need to keep only as stubs.
    pub(super) fn divide_caches(&mut self) {
        if let Some(selector) = self.selector() {
            self.declarations.catalog.select_namespaces(selector);
        }
        if self.is_sharded() {
            self.shard_routes()
                .into_iter()
                .for_each(|(store, routes)| self.declarations.catalog.divide(store, routes));
        }
    }

    /// The stores that hold only the keys, the members of groups and the children of sharded controllers.
    fn shard_routes(&self) -> BTreeMap<StoreId, ShardRoutes> {
        let mut routes = BTreeMap::<_, ShardRoutes>::new();
        for spec in self.specs.iter().filter(|spec| spec.sharded) {
            let mut key_kinds = Vec::new();
            for trigger in spec.queues.iter().map(|queue| &queue.trigger) {
                let keys = match trigger.keys {
                    Keys::Objects { .. } => trigger.store,
                    Keys::Groups { grouping, ref permanent } => {
                        routes.entry(trigger.store).or_default().by_group.push(grouping);
                        let PermanentGroups::PerObject(named) = permanent else { continue };
                        *named
                    }
                };
                routes.entry(keys).or_default().by_name = true;
                key_kinds.push(self.declarations.catalog.view_of(keys).source.kind.clone());
            }
            for store in spec.child_fields.iter().filter_map(|field| field.declared_store()) {
                routes.entry(store).or_default().by_owner.get_or_insert_default().extend(key_kinds.clone());
            }
        }
        let is_read_whole = |store: &StoreId| {
            let by_hooks = |spec: &Arc<ControllerSpec>| {
                if spec.sharded { spec.read_whole.contains(store) } else { spec.stores.contains_key(store) }
            };
            self.specs.iter().any(by_hooks)
                || self
                    .declarations
                    .webhooks
                    .admissions
                    .iter()
                    .any(|admission| admission.stores.contains_key(store))
        };
        routes.retain(|store, _| !is_read_whole(store));
        routes
    }
}
