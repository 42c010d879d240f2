//! The fields of a controller that make children, and where each finds the children that exist.

use std::sync::Arc;

use parking_lot::Mutex;

use super::{live::LiveCx, reader::AnyCx};
use crate::{
    cache::{Caches, GroupingId, OpenWatch, Record, SharedStore, StoreId},
    types::{KindInfo, ObjectKey, ResourceName, marks},
};

/// An `Owned` field, or one kind of an `OwnedSet` field.
pub(crate) struct ChildField {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) name: Arc<FieldName>,
    pub(crate) policy: ChildPolicy,
    pub(crate) source: ChildSource,
}

pub(crate) struct FieldName {
    pub(crate) text: String,
    /// The names of all the controller's `Owned` fields of the same kind, or of all its `OwnedSet` fields.
    pub(crate) siblings: Arc<Mutex<Vec<String>>>,
}

/// The options that decide how a field treats its children.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct ChildPolicy {
    pub(crate) recreates: bool,
    pub(crate) retains: bool,
    pub(crate) adopts: bool,
    pub(crate) crosses_namespaces: bool,
    /// Whether the children get no owner reference, even where Kubernetes allows one.
    pub(crate) avoids_references: bool,
}

pub(crate) enum ChildSource {
    /// The store of an `Owned` field, and its index by the owner's UID.
    Declared(StoreId, GroupingId),
    /// The watch of one kind in a set.
    Opened(Arc<OpenWatch>),
    /// One owner's children of a retired kind, as a list has just shown them.
    Listed(Mutex<Vec<Arc<Record>>>),
}

impl FieldName {
    pub(crate) fn has_siblings(&self) -> bool {
        self.siblings.lock().len() > 1
    }

    pub(crate) fn is_sibling(&self, name: &String) -> bool {
        *name != self.text && self.siblings.lock().contains(name)
    }
}

impl ChildField {
    pub(crate) fn is_of_a_set(&self) -> bool {
        self.declared_store().is_none()
    }

    pub(crate) fn declared_store(&self) -> Option<StoreId> {
        if let ChildSource::Declared(store, _) = self.source { Some(store) } else { None }
    }

    /// The store that holds the children, and its index by the owner's UID.
    pub(crate) fn index(&self, caches: &Caches) -> Option<(Arc<SharedStore>, GroupingId)> {
        match &self.source {
            ChildSource::Declared(store, by_owner) => Some((caches.store(*store).clone(), *by_owner)),
            ChildSource::Opened(watch) => Some((watch.store().ok()?, GroupingId::BY_OWNER_LABEL)),
            ChildSource::Listed(_) => None,
        }
    }

    /// The objects that name the owner, plus those that do not decode, since their owner is not indexed.
    pub(crate) fn candidates(&self, cx: &LiveCx, owner_uid: &str) -> Vec<Arc<Record>> {
        let mut candidates = self.in_either_role(cx, owner_uid);
        candidates.retain(|child| child.label(marks::REMOTE).is_some() == cx.visit().is_some());
        candidates
    }

    fn in_either_role(&self, cx: &LiveCx, owner_uid: &str) -> Vec<Arc<Record>> {
        if let ChildSource::Listed(children) = &self.source {
            return children.lock().clone();
        }
        let Some((store, by_owner)) = self.index(cx.term().caches()) else { return Vec::new() };
        let owner = ObjectKey::new(None, owner_uid);
        store.read(|store| {
            store
                .members(by_owner, &owner)
                .chain(store.undecodable())
                .map(|entry| entry.record.clone())
                .collect()
        })
    }

    /// Whether `child` is outside the namespaces that the operator's selector chooses, and so must be left as it is.
    pub(crate) fn is_out_of_reach(&self, cx: &LiveCx, child: &Record) -> bool {
        let follows_selector = self
            .declared_store()
            .is_none_or(|id| cx.term().caches().store(id).selected_namespaces().is_some());
        follows_selector && !cx.reader().reaches(child.key.namespace())
    }

    /// Whether [`candidates`](Self::candidates) covers every namespace that the field is meant to see.
    pub(crate) fn sees_all(&self, cx: &LiveCx) -> bool {
        match self.index(cx.term().caches()) {
            Some((store, _)) => store.is_listed() && store.denied_informers().next().is_none(),
            None => matches!(self.source, ChildSource::Listed(_)),
        }
    }
}

/// What a controller's fields with `in_members` have between them.
#[derive(Clone, Default)]
pub(crate) struct RemoteFields {
    pub(crate) stores: Vec<StoreId>,
    pub(crate) owned: Vec<Arc<ChildField>>,
    pub(crate) set_kinds: SetKinds,
}

impl RemoteFields {
    pub(crate) fn has_children(&self) -> bool {
        !self.owned.is_empty() || !self.set_kinds.current.is_empty() || !self.set_kinds.retired.is_empty()
    }
}

/// The resources that one `OwnedSet` field states, or that several state between them.
#[derive(Clone, Debug, Default)]
pub(crate) struct SetKinds {
    pub(crate) current: Vec<ResourceName>,
    pub(crate) retired: Vec<ResourceName>,
}

/// How a controller may find its sets' objects of one kind.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum SetAccess {
    Watch,
    List,
}

impl SetKinds {
    pub(crate) fn access_to(&self, resource: (&str, &str)) -> Option<SetAccess> {
        let is_among = |names: &[ResourceName]| names.iter().any(|name| name.includes(resource));
        match (is_among(&self.current), is_among(&self.retired)) {
            (true, _) => Some(SetAccess::Watch),
            (false, is_retired) => is_retired.then_some(SetAccess::List),
        }
    }
}
