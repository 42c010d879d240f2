//! The write path that all handles share. It guards writes against stale reads and skips writes that change nothing.
//!
//! In reading order: a [`target`] is the object that a write is about. An [`attempt`] ties the write to the version
//! that it was planned from, and an [`exchange`] fences and accounts for one request. [`at_rest`] finds the writes that
//! need not be sent, and [`fight`] slows those that another writer keeps undoing. [`nulls`] completes a write
//! that lacks a required, nullable field.
//!
//! [`apply`], [`children`], [`status`], [`patch`] and [`finalizer`] build on those modules, and [`set`] applies
//! children of mixed kinds. [`raw`] fences the requests of a user's own `kube::Api`. [`definition`] gives what the API
//! server says about a kind, such as its schema.

pub(crate) mod apply;
mod at_rest;
mod attempt;
pub(crate) mod children;
mod definition;
mod exchange;
mod fight;
mod finalizer;
mod nulls;
mod patch;
pub(crate) mod raw;
pub(crate) mod set;
pub(crate) mod status;
pub(crate) mod target;
mod trace;

pub(crate) use self::{
    apply::Apply,
    at_rest::FINGERPRINT_PREFIX,
    children::{ApplyMethod, Child, Owner},
    raw::RawAccess,
    status::{SharedList, StatusWrite},
    target::{Propagation, Target},
};
