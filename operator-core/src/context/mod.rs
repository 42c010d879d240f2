//! The contexts that hooks are given.
//!
//! [`live`] has [`LiveCx`], for live reads and writes, and [`cached`] has [`Cx`], which adds cached reads.
//! [`admission`] has the context of a webhook. [`reader`] implements the reads that all contexts share, and
//! [`child_log`] records which children a hook has written.

pub(crate) mod admission;
pub(crate) mod cached;
pub(crate) mod child_log;
pub(crate) mod live;
pub(crate) mod reader;

pub(crate) use self::{
    admission::{AdmissionCx, AdmissionNotes},
    cached::Cx,
    child_log::{ChildField, ChildLog, PruneRequest, Unseen},
    live::{LiveCx, RunKind},
    reader::{AnyCx, CacheCx, Reader},
};
