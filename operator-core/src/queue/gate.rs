//! Lets a test choose which keys start. Outside tests the gate is always open.

use std::time::Instant;

use super::{
    QueueId, QueueKey,
    ready::Priority,
    work_queue::{WorkItem, WorkQueue},
};

#[derive(Default, PartialEq, Eq)]
pub(crate) enum Gate {
    #[default]
    Open,
    /// Each of these keys starts once, whether or not it is due, and no other key starts.
    Only(Vec<QueueKey>),
}

impl Gate {
    /// Takes the next key that may start from `queue`, whose id is `id`.
    pub(super) fn start(
        &mut self,
        now: Instant,
        id: QueueId,
        queue: &mut WorkQueue,
        least: Priority,
    ) -> Option<WorkItem> {
        let Self::Only(allowed) = self else { return queue.start(now, least) };
        let position = allowed.iter().position(|allowed| allowed.queue == id)?;
        let item = queue.start_key(now, allowed.get(position)?.key.clone())?;
        allowed.remove(position);
        Some(WorkItem { is_hurried: true, ..item })
    }
}
