//! Records which children one call of a hook has written. When the hook returns, the record decides what is pruned.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use parking_lot::Mutex;

use super::{
    child_field::{ChildField, FieldName, RemoteFields},
    visit::{Placement, VisitPurpose},
};
use crate::{
    cache::{Record, StoreId},
    member::Member,
    types::{
        Digest, HashSet, KindInfo, ObjectKey,
        kind::{CRDS, NAMESPACES},
    },
};

/// Objects that a run should have seen and could not. Some children may exist for those objects, so the
/// run prunes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unseen {
    /// Objects that never decoded, and so are in no group.
    Undecoded(StoreId),
    /// A watched namespace that the operator may not list.
    DeniedNamespace(StoreId),
    /// Members of the run's group, in a namespace that no longer matches the selector.
    RetiredMembers(StoreId),
    /// The objects of a member cluster that has not answered, or in which the hook's work has failed.
    Member,
}

/// What a hook has written in one member cluster.
#[derive(Clone)]
pub(crate) struct MemberLog {
    pub(crate) member: Member,
    pub(crate) children: Arc<Mutex<Option<ChildLog>>>,
    /// Whether any of the hook's work there has failed or waits.
    pub(crate) is_incomplete: bool,
    /// The purpose of the visits that prune after that work.
    pub(crate) purpose: VisitPurpose,
}

/// The calls of `Members::only_in`, which ask that the hook's own object keep no children in any other member.
#[derive(Clone)]
pub(crate) struct Withdrawal {
    pub(crate) fields: Arc<Mutex<RemoteFields>>,
    /// It is listing if any of the calls was, and follows a miss if any did.
    pub(crate) purpose: VisitPurpose,
}

/// One call of `apply_only`, for one kind.
#[derive(Clone)]
pub(crate) struct PruneRequest {
    pub(crate) field: Arc<ChildField>,
    pub(crate) owner_uid: String,
    /// Whether one of the children could not be created. The missing child may be meant to replace an existing child.
    pub(crate) lacks_a_child: bool,
    /// Whether the hook has read the kind since the call, and so has seen the children that are about to be pruned.
    pub(crate) was_read: bool,
    /// Present for a kind that a set no longer has. It is the owner whose inventory loses the kind, once that owner has
    /// no child of the kind left.
    pub(crate) dropped_from: Option<(Arc<KindInfo>, ObjectKey)>,
    /// Whether another set of the controller states the kind, so that an object may have moved to that set.
    pub(crate) is_siblings_kind: bool,
}

impl PruneRequest {
    pub(crate) fn new(field: Arc<ChildField>, owner_uid: &str, lacks_a_child: bool) -> Self {
        Self {
            field,
            owner_uid: owner_uid.into(),
            lacks_a_child,
            was_read: false,
            dropped_from: None,
            is_siblings_kind: false,
        }
    }
}

#[derive(Clone, Default)]
pub(crate) struct ChildLog {
    /// Each child that the hook has named, whether or not that write succeeded.
    named: HashSet<Digest>,
    pub(crate) requests: Vec<PruneRequest>,
    /// The set fields for which a call has failed, each with the owner's UID. They prune nothing for that owner.
    held_back: Vec<(Arc<FieldName>, String)>,
    /// How many of the requests had been made when the hook last set a status.
    pub(crate) pruned_early: usize,
    /// The object that the hook runs for, if the runtime can keep a finalizer on it for its children.
    pub(crate) finalizable: Option<(Arc<KindInfo>, Arc<Record>)>,
    /// The paced workloads whose owners' edits are over if the hook succeeds.
    pub(crate) edited_workloads: Vec<(Arc<KindInfo>, Arc<Record>)>,
    /// Present once the hook has used a member cluster.
    pub(crate) remote: Option<Box<RemoteLog>>,
}

#[derive(Clone, Default)]
pub(crate) struct RemoteLog {
    /// By the UID of each cluster that the hook has entered.
    pub(crate) visited: BTreeMap<Arc<str>, MemberLog>,
    /// The names of the members that the hook has asked for, whether or not it got there.
    pub(crate) wanted: BTreeSet<Arc<str>>,
    /// How many calls have begun to work in members.
    pub(crate) calls: usize,
    pub(crate) withdrawal: Option<Withdrawal>,
    pub(crate) placement: Arc<Placement>,
}

impl ChildLog {
    pub(crate) fn name(&mut self, kind: &KindInfo, key: &ObjectKey) {
        self.named.insert(Digest::of((kind.resource(), key)));
        self.named.insert(Digest::of((CRDS, kind.resource())));
        self.named.extend(key.namespace().map(|namespace| Digest::of((NAMESPACES, namespace))));
    }

    /// Whether the hook has named this child. A Namespace or a CRD also counts if deleting it would delete a named
    /// child.
    pub(crate) fn has_named(&self, kind: &KindInfo, key: &ObjectKey) -> bool {
        let as_container = match (kind.resource(), key.name().split_once('.')) {
            (NAMESPACES, _) => Some(Digest::of((NAMESPACES, key.name()))),
            (CRDS, Some((plural, group))) => Some(Digest::of((CRDS, (group, plural)))),
            _ => None,
        };
        as_container
            .into_iter()
            .chain([Digest::of((kind.resource(), key))])
            .any(|id| self.named.contains(&id))
    }

    /// Records that a set has objects of `kind` in this run, whether or not they get written.
    pub(crate) fn name_kind(&mut self, kind: &KindInfo) {
        self.named.insert(Digest::of(kind.resource()));
    }

    pub(crate) fn has_named_kind(&self, kind: &KindInfo) -> bool {
        self.named.contains(&Digest::of(kind.resource()))
    }

    pub(crate) fn hold_back(&mut self, field: &Arc<FieldName>, owner_uid: &str) {
        self.held_back.push((field.clone(), owner_uid.into()));
    }

    pub(crate) fn is_held_back(&self, field: &Arc<FieldName>, owner_uid: &str) -> bool {
        self.held_back.iter().any(|(held, uid)| Arc::ptr_eq(held, field) && uid == owner_uid)
    }

    pub(crate) fn has_request_for(&self, kind: &KindInfo, owner_uid: &str) -> bool {
        self.requests
            .iter()
            .any(|request| request.field.kind.resource() == kind.resource() && request.owner_uid == owner_uid)
    }

    /// Whether `apply_only` was called through `field` for the owner.
    pub(crate) fn has_request_by(&self, field: &Arc<FieldName>, owner_uid: &str) -> bool {
        let is_it = |request: &PruneRequest| {
            Arc::ptr_eq(&request.field.name, field) && request.owner_uid == owner_uid
        };
        self.requests.iter().any(is_it) || self.is_held_back(field, owner_uid)
    }

    /// Whether each of the controller's sets has been applied for the owner. `field` is one of them.
    pub(crate) fn has_every_set(&self, field: &FieldName, owner_uid: &str) -> bool {
        let of_sets = self
            .requests
            .iter()
            .filter(|request| request.field.is_of_a_set() && request.owner_uid == owner_uid);
        field
            .siblings
            .lock()
            .iter()
            .all(|name| of_sets.clone().any(|request| request.field.name.text == *name))
    }

    pub(super) fn note_read(&mut self, kind: &KindInfo) {
        for request in &mut self.requests {
            request.was_read |= request.field.kind.resource() == kind.resource();
        }
    }
}
