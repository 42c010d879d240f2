//! The caches, which hold this process's copy of the cluster's objects. Nothing here sends a request.
//!
//! In reading order:
//!
//! - [`parser`] turns the JSON of one object into a [`record`], whose [`text`] may be compressed.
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
pub(crate) mod entry;
pub(crate) mod handover;
mod held;
pub(crate) mod informer;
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
pub struct StoreId(pub(crate) usize);
