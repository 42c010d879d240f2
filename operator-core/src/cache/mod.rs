//! The caches: what the process knows of the cluster.
//!
//! In reading order: a [`record`] is one object as sent, an [`entry`] is a record decoded, a
//! [`store`] holds the entries of one type, and [`shared`] holds every store of the process. A
//! [`feed`] is the state of one watch, and [`follow`] is the loop behind it.

pub(crate) mod entry;
pub(crate) mod feed;
pub(crate) mod follow;
pub(crate) mod handover;
pub(crate) mod record;
pub(crate) mod shared;
pub(crate) mod store;

/// The store of one Rust type. Several types, each with its store, can share one kind's watch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StoreId(pub(crate) usize);
