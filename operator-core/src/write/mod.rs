//! How writes are made safe and cheap, whichever handle they come through.
//!
//! [`api`] is the seam to the server. [`guarded`] ties each write to the version that it was planned
//! from, and [`unchanged`] finds the ones that need not be sent. [`raw`] fences users' own
//! requests, and the [`recorder`] sends the Events that the [`event_log`] lets through.

pub(crate) mod api;
pub(crate) mod body;
mod error_condition;
pub(crate) mod event_log;
pub(crate) mod finalizer;
pub(crate) mod guarded;
pub(crate) mod ledger;
pub(crate) mod raw;
pub(crate) mod recorder;
mod refusal;
pub(crate) mod status;
pub(crate) mod unchanged;
