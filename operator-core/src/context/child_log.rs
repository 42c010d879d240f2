//! Records which children one call of a hook has written. When the hook returns, the record decides what is pruned.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;

use crate::{
    cache::{GroupingId, StoreId},
    types::{Digest, KindInfo, ObjectKey},
};

/// One `Owned` field of a controller.
pub(crate) struct ChildField {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) store: StoreId,
    /// The index of the children by the UID of their controlling owner.
    pub(crate) by_owner: GroupingId,
    pub(crate) recreates: bool,
    pub(crate) name: String,
    /// The names of all the controller's `Owned` fields of this kind.
    pub(crate) siblings: Arc<Mutex<Vec<String>>>,
}

/// Objects that a run should have seen and could not. Some children may exist for those objects, so the
/// run prunes nothing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Unseen {
    /// Objects that never decoded, and so are in no group.
    Undecoded(StoreId),
    /// A watched namespace that the operator may not list.
    DeniedNamespace(StoreId),
}

/// One call of `apply_only`.
#[derive(Clone)]
pub(crate) struct PruneRequest {
    pub(crate) field: Arc<ChildField>,
    pub(crate) owner_uid: String,
    /// Whether one of the children could not be created. The missing child may be meant to replace an existing child.
    pub(crate) lacks_a_child: bool,
    /// Whether the hook has read the kind since the call, and so has seen the children that are about to be pruned.
    pub(crate) was_read: bool,
}

#[derive(Clone, Default)]
pub(crate) struct ChildLog {
    /// Each child that the hook has named, whether or not that write succeeded.
    named: HashSet<Digest>,
    pub(crate) requests: Vec<PruneRequest>,
    /// How many of the requests had been made when the hook last set a status.
    pub(crate) pruned_early: usize,
}

impl ChildLog {
    pub(crate) fn name(&mut self, kind: &KindInfo, key: &ObjectKey) {
        self.named.insert(Digest::of((kind.resource(), key)));
    }

    pub(crate) fn has_named(&self, kind: &KindInfo, key: &ObjectKey) -> bool {
        self.named.contains(&Digest::of((kind.resource(), key)))
    }

    pub(crate) fn has_request_for(&self, kind: &KindInfo, owner_uid: &str) -> bool {
        self.requests
            .iter()
            .any(|request| request.field.kind.resource() == kind.resource() && request.owner_uid == owner_uid)
    }

    pub(super) fn note_read(&mut self, kind: &KindInfo) {
        for request in &mut self.requests {
            request.was_read |= request.field.kind.resource() == kind.resource();
        }
    }
}
