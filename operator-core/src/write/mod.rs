//! How writes are made safe and cheap, whichever handle they come through.
//!
//! In reading order: a [`target`] is the object that a write is about. An [`attempt`] ties the write to the version
//! that it was planned from, and an [`exchange`] fences and accounts for one request. [`at_rest`] finds the writes that
//! need not be sent, and [`fight`] slows those that another writer keeps undoing.
//!
//! On these stand [`apply`], [`children`], [`status`], [`patch`] and [`finalizer`].
//! [`raw`] fences users' own requests. [`definition`] is what the server says about a kind.

pub(crate) mod apply;
mod at_rest;
mod attempt;
pub(crate) mod children;
mod definition;
mod exchange;
mod fight;
mod finalizer;
mod patch;
pub(crate) mod raw;
pub(crate) mod status;
pub(crate) mod target;

pub(crate) use self::{
    apply::Apply,
    children::{ApplyMethod, Child, Owner},
    raw::RawAccess,
    status::{SharedList, StatusWrite},
    target::{Propagation, Target},
};
