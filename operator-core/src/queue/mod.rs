//! What runs when: the queues, what each key read, and the topics that keys wait for.
//!
//! All of it is pure. Time comes in as an argument, and nothing here awaits, locks or logs.

pub(crate) mod dependencies;
pub(crate) mod lane;
pub(crate) mod ready;
pub(crate) mod scheduler;
mod topics;
pub(crate) mod triggers;

use crate::vocabulary::key::ObjectKey;

/// One queue of a term: the objects of one kind in one controller, or the groups of one hook.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct LaneId(pub(crate) usize);

/// A key in its lane. No task runs twice at once.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Task {
    pub(crate) lane: LaneId,
    pub(crate) key: ObjectKey,
}
