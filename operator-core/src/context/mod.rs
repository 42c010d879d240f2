//! What a hook is given besides its object: the contexts, and the term behind them.
//!
//! The [`pending_writes`] knows which writes could still land. The [`recorder`] sends the Events that the [`event_log`] lets through.
//! The [`write_memory`] has what the term has learned from its writes, such as its [`fights`], and a [`child_log`] has what one run did with children.

pub(crate) mod admission;
pub(crate) mod cached;
pub(crate) mod child_log;
pub(crate) mod live;
pub(crate) mod reader;

pub(crate) use self::{
    admission::{AdmissionCx, Remarks},
    cached::Cx,
    child_log::{ChildField, ChildLog, PruneRequest, Unseen},
    live::{LiveCx, RunKind},
    reader::{AnyCx, CacheCx, Reader},
};
