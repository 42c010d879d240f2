//! The rights that follow from an operator's declarations.

use std::collections::{BTreeMap, BTreeSet};

use k8s_openapi::{
    api::{
        coordination::v1::Lease,
        core::v1::{ConfigMap, Event},
        rbac::v1::PolicyRule,
    },
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};

use crate::{
    cache::{NamespaceScope, Namespaces},
    election::{Lock, LockType},
    types::{Action, KindInfo, Need, Verb, View, kind::is_built_in_group},
};

/// The namespace for Events about cluster-scoped objects.
const CLUSTER_EVENTS_NAMESPACE: &str = "default";

const READ: &[Verb] = &[Verb::Get, Verb::List, Verb::Watch];

/// One verb on one resource. `None` is every namespace, or every name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Right {
    pub(crate) namespace: NamespaceScope,
    pub(crate) group: String,
    /// With its subresource, as in `claims/status`.
    pub(crate) resource: String,
    pub(crate) name: Option<String>,
    pub(crate) verb: Verb,
}

impl Right {
    /// The rights to list and to watch a resource in the whole cluster.
    fn to_watch(group: &str, resource: &str, name: Option<&str>) -> [Self; 2] {
        [Verb::List, Verb::Watch].map(|verb| Self {
            namespace: None,
            group: group.into(),
            resource: resource.into(),
            name: name.map(str::to_owned),
            verb,
        })
    }

    fn includes(&self, other: &Self) -> bool {
        self.verb == other.verb
            && (self.namespace.is_none() || self.namespace == other.namespace)
            && (self.name.is_none() || self.name == other.name)
            && (self.group == "*" || self.group == other.group)
            && (self.resource == "*" || self.resource == other.resource)
    }
}

/// A set of RBAC rights. [`Rights::of`] returns a minimal set, in which no right implies another.
pub(crate) struct Rights(Vec<Right>);

impl Rights {
    /// Derives the rights from an operator's needs. `lock` is `None` if there is no election.
    pub(crate) fn of(needs: &[Need], namespaces: &Namespaces, lock: Option<&Lock>) -> Self {
        let mut grants = Grants { needs, namespaces, granted: BTreeSet::new() };
        needs.iter().for_each(|need| grants.meet(need));
        lock.into_iter().for_each(|lock| grants.allow_lock(lock));
        let all = &grants.granted;
        let is_implied = |right| all.iter().any(|other| other != right && other.includes(right));
        Self(all.iter().filter(|right| !is_implied(right)).cloned().collect())
    }

    /// The rights to find Leases called `name` in all namespaces. The generated roles do not grant these, but a person
    /// who runs the operator outside a pod may have them.
    pub(crate) fn to_watch_all_leases(name: &str) -> Self {
        Self(Right::to_watch(&KindInfo::of::<Lease>().group, "leases", Some(name)).into())
    }

    pub(crate) fn each(&self) -> &[Right] {
        &self.0
    }

    /// The rules for each namespace, and under `None` for the whole cluster.
    pub(crate) fn rules(&self) -> BTreeMap<NamespaceScope, Vec<PolicyRule>> {
        let mut rules = BTreeMap::<_, Vec<_>>::new();
        for (Right { namespace, group, resource, name, .. }, verbs) in self.by_target() {
            rules.entry(namespace.clone()).or_default().push(PolicyRule {
                api_groups: Some(vec![group.clone()]),
                resources: Some(vec![resource.clone()]),
                resource_names: name.clone().map(|name| vec![name]),
                verbs,
                non_resource_urls: None,
            });
        }
        rules
    }

    /// Returns one line per rule, as in `get, update on leases.coordination.k8s.io named ipam, in the namespace shop`.
    pub(crate) fn lines(&self) -> Vec<String> {
        let line = |(Right { namespace, group, resource, name, .. }, verbs): (&Right, Vec<String>)| {
            let (plural, subresource) = resource.split_at(resource.find('/').unwrap_or(resource.len()));
            let dot = if group.is_empty() { "" } else { "." };
            let name = name.as_ref().map(|name| format!(" named {name}")).unwrap_or_default();
            let place =
                namespace.as_ref().map_or("the whole cluster".into(), |name| format!("the namespace {name}"));
            format!("{} on {plural}{dot}{group}{subresource}{name}, in {place}", verbs.join(", "))
        };
        self.by_target().map(line).collect()
    }

    fn by_target(&self) -> impl Iterator<Item = (&Right, Vec<String>)> {
        let same_target = |one: &Right, other: &Right| Right { verb: other.verb, ..one.clone() } == *other;
        let verbs = |rights: &[Right]| rights.iter().map(|right| right.verb.to_string()).collect();
        self.0.chunk_by(same_target).filter_map(move |rights| Some((rights.first()?, verbs(rights))))
    }
}

impl FromIterator<Right> for Rights {
    fn from_iter<Each: IntoIterator<Item = Right>>(rights: Each) -> Self {
        Self(BTreeSet::from_iter(rights).into_iter().collect())
    }
}

struct Grants<'a> {
    needs: &'a [Need],
    namespaces: &'a Namespaces,
    granted: BTreeSet<Right>,
}

impl<'a> Grants<'a> {
    fn meet(&mut self, need: &Need) {
        match need {
            Need::Watch(view) => self.allow_watch(view),
            Need::Within(view, action) => {
                self.allow(&view.source.kind, &self.scopes(view), view.source.selectors.name(), action);
            }
            Need::OnRead(kind, action) if self.views_of(kind).next().is_some() => {
                for view in Vec::from_iter(self.views_of(kind)) {
                    self.meet(&Need::Within(view.clone(), action.clone()));
                }
                // An object can also be read from the reply to a write.
                for other in self.needs.iter().filter(|other| other.kind() == Some(kind)) {
                    match other {
                        Need::Anywhere(..) => self.allow(kind, &self.usual_scopes(kind), None, action),
                        Need::Narrowed(view, _) => self.allow(kind, &self.scopes(view), None, action),
                        _ => {}
                    }
                }
            }
            Need::OnRead(kind, action) | Need::Anywhere(kind, action) => {
                let mut scopes = self.usual_scopes(kind);
                scopes.extend(self.views_of(kind).flat_map(|view| self.scopes(view)));
                self.allow_uncached(kind, &scopes, action);
            }
            Need::Narrowed(view, action) => {
                self.allow_uncached(&view.source.kind, &self.scopes(view), action)
            }
            // Do not grant `get`: on `*` it would include `pods/exec` and `nodes/proxy`.
            Need::AnyKindIn(group) => {
                self.granted.extend(Right::to_watch(group, "*", None));
                // Each informer also watches its kind's CRD, whose name is not known until run time.
                if group.contains('.') {
                    self.allow_crd_watch(None);
                }
            }
            Need::Named(name, verbs) => {
                let scopes = match name.may_be_cluster_scoped() || self.namespaces.watched.is_empty() {
                    true => vec![None],
                    false => {
                        Vec::from_iter(self.namespaces.watched.iter().map(|name| Some(name.as_str().into())))
                    }
                };
                self.allow_resource(&name.group, &name.plural, &scopes, None, verbs);
                if verbs.contains(&Verb::Watch) && !is_built_in_group(&name.group) {
                    self.allow_crd_watch(Some(name.to_string()).filter(|_| name.plural != "*").as_deref());
                }
            }
            Need::Events => {
                self.allow_events(&self.usual_scopes(&KindInfo::of::<Event>()));
                self.allow_events(&[Some(CLUSTER_EVENTS_NAMESPACE.into())]);
            }
        }
    }

    fn allow_uncached(&mut self, kind: &KindInfo, scopes: &[NamespaceScope], action: &Action) {
        self.allow(kind, scopes, None, action);
        // A write of a cached kind is followed by a read, if its reply does not show the object.
        let may_be_cached = self.views_of(kind).next().is_some()
            || self
                .needs
                .iter()
                .any(|need| matches!(need, Need::AnyKindIn(group) if group == "*" || *group == kind.group));
        if may_be_cached && action.verbs.iter().any(|verb| !verb.is_read()) {
            self.allow(kind, scopes, None, &Action::on_object(&[Verb::Get]));
        }
    }

    /// An informer also watches its kind's CRD, and reports undecodable objects in Events.
    fn allow_watch(&mut self, view: &View) {
        let (kind, scopes) = (&view.source.kind, self.scopes(view));
        self.allow(kind, &scopes, view.source.selectors.name(), &Action::on_object(READ));
        if !kind.is_built_in() {
            self.allow_crd_watch(Some(&kind.to_string()));
        }
        self.allow_events(&if kind.namespaced {
            scopes
        } else {
            vec![Some(CLUSTER_EVENTS_NAMESPACE.into())]
        });
    }

    fn allow_crd_watch(&mut self, name: Option<&str>) {
        let crds = KindInfo::of::<CustomResourceDefinition>();
        self.granted.extend(Right::to_watch(&crds.group, &crds.plural, name));
    }

    fn allow_events(&mut self, scopes: &[NamespaceScope]) {
        self.allow(&KindInfo::of::<Event>(), scopes, None, &Action::on_object(&[Verb::Create, Verb::Patch]));
    }

    fn allow_lock(&mut self, lock: &Lock) {
        let own = [Some(self.namespaces.own.clone())];
        let mut objects = vec![(KindInfo::of::<Lease>(), &[Verb::Get, Verb::Watch, Verb::Update][..])];
        if lock.lock_type == LockType::ConfigMapsLeases {
            objects.push((KindInfo::of::<ConfigMap>(), &[Verb::Get, Verb::Update]));
        }
        for (kind, verbs) in objects {
            self.allow(&kind, &own, Some(&lock.name), &Action::on_object(verbs));
            // A POST has no name in its path, so a rule with `resourceNames` cannot allow it.
            self.allow(&kind, &own, None, &Action::on_object(&[Verb::Create]));
        }
    }

    fn allow(&mut self, kind: &KindInfo, scopes: &[NamespaceScope], name: Option<&str>, action: &Action) {
        let resource = match &action.subresource {
            Some(subresource) => format!("{}/{subresource}", kind.plural),
            None => kind.plural.clone(),
        };
        self.allow_resource(&kind.group, &resource, scopes, name, &action.verbs);
    }

    fn allow_resource(
        &mut self,
        group: &str,
        resource: &str,
        scopes: &[NamespaceScope],
        name: Option<&str>,
        verbs: &[Verb],
    ) {
        for namespace in scopes {
            self.granted.extend(verbs.iter().map(|&verb| Right {
                namespace: namespace.clone(),
                group: group.into(),
                resource: resource.into(),
                name: name.map(str::to_owned),
                verb,
            }));
        }
    }

    fn scopes(&self, view: &View) -> Vec<NamespaceScope> {
        view.scopes(&self.namespaces.own, &self.namespaces.watched)
    }

    /// The watched namespaces and the operator's own.
    fn usual_scopes(&self, kind: &KindInfo) -> Vec<NamespaceScope> {
        let Namespaces { own, watched } = self.namespaces;
        if watched.is_empty() || !kind.namespaced {
            return vec![None];
        }
        watched.iter().map(|name| Some(name.as_str().into())).chain([Some(own.clone())]).collect()
    }

    fn views_of<'k>(&self, kind: &'k KindInfo) -> impl Iterator<Item = &'a View> + use<'a, 'k> {
        self.needs.iter().filter_map(move |need| match need {
            Need::Watch(view)
                if (&view.source.kind.group, &view.source.kind.plural) == (&kind.group, &kind.plural) =>
            {
                Some(view)
            }
            _ => None,
        })
    }
}
