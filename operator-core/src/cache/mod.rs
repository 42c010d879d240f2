//! The caches: what the process knows of the cluster.
//!
//! In reading order: the [`parser`] makes a [`record`] of one object as sent, which keeps its [`text`] compact.
//! An [`entry`] is a record that is read as one Rust type, and a
//! [`store`] holds the entries of one type and view. A [`informer`] is the state of one watch. [`shared`]
//! puts a store behind a lock and ties it to its feeds, and the [`catalog`] has those of the whole
//! process, of which the [`opened`] ones were chosen at run time. Nothing here makes a request.

pub(crate) mod caches;
pub(crate) mod catalog;
pub(crate) mod entry;
pub(crate) mod handover;
pub(crate) mod informer;
pub(crate) mod opened;
pub(crate) mod parser;
pub(crate) mod parts;
pub(crate) mod record;
pub(crate) mod shared;
pub(crate) mod store;
mod text;

pub(crate) use self::{
    caches::{Caches, HeldStore},
    catalog::{Catalog, Namespaces},
    entry::{DecodeError, Decoder, Entry, Grouping, GroupingId},
    handover::Handover,
    informer::{Definition, Informer, InformerHold, InformerState, Origin, Presence},
    opened::{OpenWatch, WatchUpdate},
    parser::{ObjectHead, Parser},
    record::{Observation, Record},
    shared::{SharedStore, Subscriber, WhenAbsent},
    store::{Change, NamespaceScope, ReplyMark, Store},
};

/// The store of one Rust type and view. Several stores can share one watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreId(pub(crate) usize);
