//! How writes are made safe and cheap, whichever handle they come through.
//!
//! [`guarded`] ties each write to the version that it was planned from, and [`unchanged`] finds the ones that need not
//! be sent. [`raw`] fences users' own requests.

mod error_condition;
pub(crate) mod finalizer;
pub(crate) mod guarded;
pub(crate) mod raw;
pub(crate) mod status;
pub(crate) mod unchanged;
