//! Finds an object in the caches of any cluster, with its owner and its children.

use std::sync::Arc;

use serde_json::{Value, json};

use super::object_json;
use crate::{
    cache::{Caches, Entry, NamespaceStanding, Record, SharedStore, StatusCondition, is_about_readiness},
    observe::{ProcessView, server::PageRequest},
    readiness::{KindFacts, READY_TYPES, Readiness},
    telemetry::ObjectName,
    types::{KindInfo, ObjectKey, kind::group_of, marks},
    write::children::controller_of,
};

const MAX_CHILDREN: usize = 200;

/// A store, and the member cluster that it watches.
pub(super) struct PlacedStore {
    pub(super) member: Option<Arc<str>>,
    pub(super) store: Arc<SharedStore>,
}

impl PlacedStore {
    pub(super) fn name_of(&self, key: &ObjectKey) -> ObjectName {
        ObjectName { kind: self.store.kind.clone(), key: key.clone(), member: self.member.clone() }
    }
}

/// Every store that hooks read, those of the operator's own cluster first.
pub(super) struct AllStores(pub(super) Vec<PlacedStore>);

/// An object that a cache has.
pub(super) struct CachedObject {
    pub(super) name: ObjectName,
    pub(super) entry: Arc<Entry>,
    /// Whether the operator serves the object's namespace, in the object's own cluster.
    pub(super) namespace: NamespaceStanding,
    /// `None` if the cache does not have the object's status.
    facts: Option<KindFacts>,
}

impl AllStores {
    pub(super) fn of(view: &ProcessView) -> Self {
        let (lists, drivers) = (view.member_lists(), view.health.active_drivers());
        let remote = lists
            .iter()
            .flatten()
            .flat_map(|listed| listed.by_name.values())
            .filter_map(|it| it.term.as_deref());
        let terms = remote.chain(drivers.iter().map(|driver| driver.term()));
        let mut places: Vec<(Option<Arc<str>>, &Caches)> = vec![(None, &view.caches)];
        for term in terms {
            if places.iter().all(|(_, known)| !std::ptr::eq(*known, term.caches())) {
                places.push((term.member_name(), term.caches()));
            }
        }
        let stores = places.into_iter().flat_map(|(member, caches)| {
            caches
                .stores_for_hooks()
                .into_iter()
                .map(move |store| PlacedStore { member: member.clone(), store })
        });
        Self(stores.collect())
    }

    /// Prefers a cache that has the whole object to one that has only its metadata or its name.
    pub(super) fn find(&self, name: &ObjectName) -> Option<CachedObject> {
        let fitting =
            self.0.iter().filter(|placed| placed.member == name.member && name.is_of(&placed.store.kind));
        let found =
            fitting.filter_map(|placed| Some((placed, placed.store.read(|store| store.get(&name.key))?)));
        let (placed, entry) =
            found.min_by_key(|(placed, entry)| (entry.is_stub(), placed.store.source.metadata_only))?;
        Some(CachedObject::new(placed, entry))
    }

    /// The owner may be in another cluster than the child, or in none of the caches.
    pub(super) fn owner_of(&self, CachedObject { name, entry, .. }: &CachedObject) -> Option<ObjectName> {
        let (kind, group, key) = named_owner(&entry.record)?;
        let known = self
            .0
            .iter()
            .map(|placed| &placed.store.kind)
            .find(|known| *known.kind == *kind && known.group == group);
        let api_version = if group.is_empty() { "v1".into() } else { format!("{group}/v1") };
        let kind = known.cloned().unwrap_or_else(|| KindInfo::new(&api_version, &kind, "", true));
        let key = match key.split_once('/') {
            Some((namespace, name)) => ObjectKey::new(Some(namespace), name),
            None => ObjectKey::new(name.key.namespace().filter(|_| kind.namespaced), &key),
        };
        let member = name.member.clone().filter(|_| entry.record.label(marks::REMOTE).is_none());
        Some(ObjectName { kind, key, member })
    }

    /// Returns the first children, and whether there are more. No index has a retained child, so those are looked for
    /// among the objects that the owner's hooks have `read`.
    pub(super) fn children_of(
        &self,
        owner: &CachedObject,
        read: impl Iterator<Item = ObjectName>,
    ) -> (Vec<CachedObject>, bool) {
        let (uid, mut children) = (ObjectKey::new(None, &owner.entry.record.uid), Vec::<CachedObject>::new());
        for placed in &self.0 {
            let entries = placed
                .store
                .read(|store| Vec::from_iter(store.in_any_group(&uid).take(MAX_CHILDREN + 1).cloned()));
            for child in entries.into_iter().map(|entry| CachedObject::new(placed, entry)) {
                if children.len() <= MAX_CHILDREN && children.iter().all(|known| known.name != child.name) {
                    children.push(child);
                }
            }
        }
        for child in read.filter_map(|name| self.find(&name)).take(MAX_CHILDREN) {
            if children.iter().all(|known| known.name != child.name)
                && self.owner_of(&child).as_ref() == Some(&owner.name)
            {
                children.push(child);
            }
        }
        let has_more = children.drain(children.len().min(MAX_CHILDREN)..).len() > 0;
        (children, has_more)
    }
}

/// The kind, the API group and the name of a child's owner. The name has a namespace if that is not the child's.
fn named_owner(child: &Record) -> Option<(String, String, String)> {
    if let Some(owner) = controller_of(child) {
        return Some((owner.kind, group_of(&owner.api_version).into(), owner.name));
    }
    let mark = child.annotation(marks::BELONGS_TO)?;
    let (kind, key) = mark.split_once('/')?;
    let (kind, group) = kind.split_once('.').unwrap_or((kind, ""));
    Some((kind.into(), group.into(), key.into()))
}

impl CachedObject {
    pub(super) fn new(placed: &PlacedStore, entry: Arc<Entry>) -> Self {
        let has_no_conditions =
            placed.store.informers.iter().any(|informer| informer.definition.lock().has_no_conditions);
        let (key, has_status) = (&entry.record.key, !entry.is_stub() && !placed.store.source.metadata_only);
        let facts = has_status.then(|| KindFacts { has_no_conditions, ..KindFacts::default() });
        Self { name: placed.name_of(key), namespace: placed.store.standing_of(key), entry, facts }
    }

    /// Returns `None` if the usual rules cannot tell, as for a custom kind with none of the usual conditions, or for a
    /// claim whose readiness depends on its StorageClass.
    pub(super) fn readiness(&self) -> Option<Readiness> {
        let (kind, record, facts) = (&self.name.kind, &self.entry.record, self.facts?);
        let readiness = Readiness::of_record(kind, record, facts);
        let is_known = match readiness {
            Readiness::Ready | Readiness::Failed(_) => true,
            Readiness::Waiting(_) if kind.is_built_in() || record.deleting => {
                Readiness::of_record(kind, record, KindFacts { binds_on_first_use: true, ..facts })
                    == readiness
            }
            Readiness::Waiting(_) => record
                .conditions()
                .iter()
                .any(|it| it.path == "status.conditions" && READY_TYPES.contains(&&*it.r#type)),
        };
        is_known.then_some(readiness)
    }

    /// The object's name, with a word and a reason for how it stands by its own status.
    pub(super) fn summary(&self) -> Value {
        let (state, reason) = match (self.entry.record.refusal(), self.readiness()) {
            _ if let Some(error) = &self.entry.error => (Some("undecodable"), Some(error.to_string())),
            (Some(found), _) if is_about_readiness(&found.r#type) => {
                (Some("unready"), Some(explained(&found)))
            }
            (Some(refusal), _) => (Some("refused"), Some(explained(&refusal))),
            (None, Some(Readiness::Ready)) => (Some("ready"), None),
            (None, Some(Readiness::Waiting(reason))) => (Some("unready"), Some(reason)),
            (None, Some(Readiness::Failed(reason))) => (Some("failed"), Some(reason)),
            (None, None) => (None, None),
        };
        json!({"object": object_json(&self.name), "state": state, "reason": reason})
    }
}

pub(super) fn explained(condition: &StatusCondition) -> String {
    let stop = if condition.message.is_empty() { "" } else { ". " };
    let by =
        String::from_iter(condition.controller.iter().map(|name| format!(", from the controller {name}")));
    format!("{}{by}{stop}{}", condition.headline(), condition.message)
}

/// Reads an object's name from the query. The kind may be in any case, and needs its group only if it has a namesake.
pub(super) fn name_in(request: &PageRequest, view: &ProcessView) -> Result<ObjectName, String> {
    let [kind, group, namespace, name, cluster] =
        ["kind", "group", "namespace", "name", "cluster"].map(|name| request.parameters(name).next());
    let (Some(kind), Some(name)) = (kind, name) else {
        return Err(
            "`kind` or `name` is missing. Pass them, and `namespace` and `cluster` if the object has those"
                .into(),
        );
    };
    let (key, member) = (ObjectKey::new(namespace.as_deref(), &name), cluster.map(Arc::from));
    let stores = AllStores::of(view);
    let fitting = stores.0.iter().filter(|placed| {
        placed.store.kind.kind.eq_ignore_ascii_case(&kind)
            && group.as_ref().is_none_or(|group| placed.store.kind.group == *group)
    });
    let known = fitting.min_by_key(|placed| placed.member != member || placed.store.record(&key).is_none());
    let api_version = group.map_or("v1".into(), |group| format!("{group}/v1"));
    let kind = known.map_or_else(
        || KindInfo::new(&api_version, &kind, "", namespace.is_some()),
        |placed| placed.store.kind.clone(),
    );
    Ok(ObjectName { kind, key, member })
}
