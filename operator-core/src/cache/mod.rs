//! The caches, which hold this process's copy of the cluster's objects. Nothing here sends a request.
//!
//! In reading order:
//!
//! - [`parser`] turns the JSON of one object into a [`record`], which has our own [`managed_fields`] and a compressed
//!   [`text`].
//! - [`entry`] decodes a record as one Rust type, and [`parts`] hashes its spec, status, labels and annotations.
//! - [`store`] holds the entries of one Rust type and view, each in one of the forms in [`held`].
//! - [`informer`] is the state of one list-and-watch loop.
//! - [`shared`] puts a store behind a lock, and connects it to its informers and subscribers.
//! - [`catalog`] lists the stores that controllers declare, and [`opened`] has the watches that are opened at run time.
//! - [`residency`] says which objects are kept only as stubs, and [`namespaces`] follows a namespace selector.
//! - [`caches`] owns all the stores and informers of one cluster.
//! - [`handover`] proves that a new leader's caches are current.

pub(crate) mod caches;
pub(crate) mod catalog;
mod conditions;
pub(crate) mod entry;
pub(crate) mod handover;
mod held;
pub(crate) mod informer;
mod managed_fields;
pub(crate) mod namespaces;
pub(crate) mod opened;
pub(crate) mod parser;
pub(crate) mod parts;
pub(crate) mod record;
pub(crate) mod residency;
pub(crate) mod shared;
pub(crate) mod store;
mod text;

pub(crate) use self::{
    caches::{Caches, HeldStore},
    catalog::{Catalog, Namespaces},
    conditions::{StatusCondition, is_about_readiness},
    entry::{AnyObject, DecodeError, Decoder, Entry, Grouping, GroupingId},
    handover::Handover,
    held::HeldObject,
    informer::{Definition, Informer, InformerHold, InformerState, Origin, Presence},
    namespaces::{NamespaceStanding, SelectedNamespaces},
    opened::{OpenWatch, WatchUpdate},
    parser::{ObjectHead, Parser},
    record::{Observation, Record},
    residency::{ResidentShards, ShardRoutes},
    shared::{SharedStore, Subscriber, WhenAbsent},
    store::{Change, NamespaceScope, ReplyMark, Store},
};

/// Identifies the store of one Rust type and view. Several stores can share one informer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreId(pub(crate) u64);

impl StoreId {
    /// Stands for the member clusters, so that a key can depend on them as it does on objects.
    pub(crate) const MEMBERS: Self = Self(u64::MAX);

    /// Where a member's number begins in an ID. No process opens so many stores.
    const MEMBER_SHIFT: u32 = 40;

    pub(super) fn at(position: usize) -> Self {
        Self(position as u64)
    }

    pub(super) fn position(self) -> usize {
        self.0.try_into().unwrap_or(usize::MAX)
    }

    /// The ID by which the keys at home know this store of the member cluster with the given number, which is above 0.
    pub(crate) fn in_member(self, number: u32) -> Self {
        Self(self.0 | u64::from(number) << Self::MEMBER_SHIFT)
    }

    /// The reverse of [`in_member`](Self::in_member). The number is 0 for a store of the key's own cluster.
    pub(crate) fn split(self) -> (Self, u32) {
        (Self(self.0 & ((1 << Self::MEMBER_SHIFT) - 1)), (self.0 >> Self::MEMBER_SHIFT) as u32)
    }
}
