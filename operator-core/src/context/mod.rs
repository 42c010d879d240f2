//! The contexts that hooks are given.
//!
//! [`live`] has [`LiveCx`], for live reads and writes, and [`cached`] has [`Cx`], which adds cached reads.
//! [`admission`] has the context of a webhook. [`reader`] implements the reads that all contexts share. [`child_field`]
//! describes the fields that make children, and [`child_log`] records which children a hook has written. [`outside`]
//! wraps calls to outside systems, and [`visit`] takes a run into a member cluster, for as long as its
//! [`patience`] lasts.

pub(crate) mod admission;
pub(crate) mod cached;
pub(crate) mod child_field;
pub(crate) mod child_log;
pub(crate) mod live;
pub(crate) mod outside;
pub(crate) mod patience;
pub(crate) mod reader;
pub(crate) mod visit;

pub(crate) use self::{
    admission::{AdmissionCx, AdmissionNotes},
    cached::Cx,
    child_field::{ChildField, ChildPolicy, ChildSource, FieldName, RemoteFields, SetAccess, SetKinds},
    child_log::{ChildLog, PruneRequest, Unseen, Withdrawal},
    live::{LiveCx, RunKind, StatusParts},
    reader::{AnyCx, CacheCx, Reader},
    visit::{Place, RecordedCluster, RecordedClusters, Visit, VisitError, VisitPurpose},
};
