//! What runs when: the queues, what each key read, and the topics that keys wait for.
//!
//! All of it is pure. Time comes in as an argument, and nothing here awaits, locks or logs.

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
    own_writes::{WriteEffect, WriteTarget},
    ready::Priority,
    run::{ActiveRun, Outcome, RunId},
    scheduler::{Pass, Scheduler, Waiters},
    triggers::{Keys, PermanentGroups, Trigger},
    work_queue::{KeyState, QueueSettings, WorkItem},
};

/// One queue of a term: the objects of one kind in one controller, or the groups of one hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueId(pub(crate) usize);

/// A key in its lane. No task runs twice at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct QueueKey {
    pub(crate) queue: QueueId,
    pub(crate) key: ObjectKey,
}
