//! Decides which objects a store keeps whole, and which only as stubs.
//!
//! A stub has an object's name, UID and version, and nothing else. It stands for an object in another replica's shard,
//! or in a namespace that is not selected. So the object takes little memory, and is still never taken for absent.

use std::sync::Arc;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::OwnerReference;
use parking_lot::RwLock;

use super::{
    entry::{Entry, GroupingId},
    namespaces::SelectedNamespaces,
    record::Record,
};
use crate::types::{KindInfo, ObjectKey, ShardSet, kind::group_of, shard_of};

/// The ways in which an object of one store can matter to a shard.
#[derive(Clone, Default)]
pub(crate) struct ShardRoutes {
    /// Whether the object is a key itself.
    pub(crate) by_name: bool,
    /// If the store holds children, the kinds of the owners that are keys. Every shard needs the other objects.
    pub(crate) by_owner: Option<Vec<Arc<KindInfo>>>,
    /// The groupings whose groups are keys.
    pub(crate) by_group: Vec<GroupingId>,
}

impl ShardRoutes {
    /// The key of the owner of `child`, if that owner is a key of a sharded controller.
    pub(crate) fn owner_of(&self, child: &Record) -> Option<ObjectKey> {
        let kinds = self.by_owner.as_ref()?;
        let references: Vec<OwnerReference> = child.field(&["metadata", "ownerReferences"])?;
        let owner = references.iter().find(|reference| reference.controller == Some(true))?;
        let kind = kinds
            .iter()
            .find(|kind| *kind.kind == owner.kind && kind.group == group_of(&owner.api_version))?;
        Some(ObjectKey::new(child.key.namespace().filter(|_| kind.namespaced), &owner.name))
    }
}

/// The shards whose objects this replica keeps whole.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct ResidentShards {
    pub(crate) count: u32,
    pub(crate) shards: ShardSet,
}

/// What all the stores of a cluster consult.
#[derive(Default)]
pub(crate) struct Residency {
    pub(crate) shards: RwLock<ResidentShards>,
    pub(crate) namespaces: Option<Arc<SelectedNamespaces>>,
}

impl Residency {
    /// Whether an object is needed whole, as far as that can be told without decoding it.
    pub(super) fn may_need(&self, routes: &ShardRoutes, record: &Record) -> bool {
        !routes.by_group.is_empty() || self.needs_record(routes, record)
    }

    /// Whether an object is needed whole. One that does not decode may be a member of any group.
    pub(super) fn needs(&self, routes: &ShardRoutes, entry: &Entry) -> bool {
        let is_member = entry.groups().any(|(id, group)| routes.by_group.contains(id) && self.has(group));
        is_member
            || (entry.error.is_some() && !routes.by_group.is_empty())
            || self.needs_record(routes, &entry.record)
    }

    fn needs_record(&self, routes: &ShardRoutes, record: &Record) -> bool {
        (routes.by_name && self.has(&record.key))
            || (routes.by_owner.is_some() && routes.owner_of(record).is_none_or(|owner| self.has(&owner)))
    }

    fn has(&self, key: &ObjectKey) -> bool {
        let resident = self.shards.read();
        resident.shards.contains(&shard_of(key, resident.count))
    }
}
