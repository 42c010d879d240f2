//! Decides which keys run, and when.
//!
//! The [`scheduler`] is the entry point. It has a [`hook_queue`] for each hook, built on a [`work_queue`] whose due
//! keys are ordered by [`ready`]. [`triggers`], [`dependencies`] and [`topics`] find the keys that a change or a
//! notification wakes, and [`own_writes`] keeps a key's own writes from waking it. [`run`] has the state of a run in
//! progress. [`filter`] rejects the keys that a term must not run, and [`gate`] lets a test choose which keys start.
//!
//! This module is pure. Time comes in as an argument, and nothing here awaits, locks or logs.

pub(crate) mod dependencies;
pub(crate) mod filter;
pub(crate) mod gate;
pub(crate) mod hook_queue;
pub(crate) mod own_writes;
pub(crate) mod ready;
pub(crate) mod run;
pub(crate) mod scheduler;
pub(crate) mod topics;
pub(crate) mod triggers;
pub(crate) mod work_queue;

use crate::types::ObjectKey;

pub(crate) use self::{
    dependencies::{Dependency, Labels, ReadScope},
    filter::KeyFilter,
    gate::Gate,
    hook_queue::HookQueue,
    own_writes::{OwnWrite, WriteEffect, WriteTarget},
    ready::Priority,
    run::{ActiveRun, Outcome, RunId},
    scheduler::{Pass, Scheduler, Waiters},
    triggers::{Keys, PermanentGroups, Trigger},
    work_queue::{KeyState, QueueSettings, WorkItem},
};

/// One queue of a term: the objects of one kind in one controller, or the groups of one hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueId(pub(crate) usize);

/// A key together with the queue that it belongs to. A queue key never has two runs at the same time.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueKey {
    pub(crate) queue: QueueId,
    pub(crate) key: ObjectKey,
}
