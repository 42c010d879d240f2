//! The keys that are due, and the order in which they start.
//!
//! Each pair of [`Priority`] and namespace has a FIFO queue. A priority is chosen first, and within that priority the
//! namespaces are served round-robin.

use std::{collections::BTreeMap, time::Instant};

use crate::types::{ObjectKey, digest};

/// A priority that has due keys is skipped at most this many times in a row, plus once for each other priority that has
/// also reached this limit.
pub(super) const MAX_PASSED_OVER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Something woke the key, or the key is being retried outside the first pass.
    Live,
    Timer,
    /// The key is part of a pass over all keys, and has not yet succeeded in that pass.
    Pass,
}

/// A hash of the namespace, and a number that grows with each key that is added.
type Order = (u64, u64);

/// The position of one key in [`ReadyKeys`].
#[derive(Clone, Copy, Debug)]
pub(super) struct ReadyPosition {
    pub(super) priority: Priority,
    order: Order,
}

#[derive(Default)]
struct FairQueue {
    /// Each key, with the time at which it became due.
    keys: BTreeMap<Order, (ObjectKey, Instant)>,
    /// The hash of the namespace that was served last.
    last_namespace: u64,
    passed_over: u32,
}

impl FairQueue {
    /// The oldest key of the next namespace in round-robin order.
    fn next(&self) -> Option<(u64, &ObjectKey)> {
        let mut later = self.keys.range((self.last_namespace.wrapping_add(1), 0)..);
        let next = later.next().or(self.keys.first_key_value());
        next.map(|((namespace, _), (key, _))| (*namespace, key))
    }
}

#[derive(Default)]
pub(super) struct ReadyKeys {
    by_priority: [FairQueue; 3],
    added: u64,
    /// The namespace of the last key that was chosen, if that key was live.
    last_live: Option<u64>,
}

impl ReadyKeys {
    pub(super) fn add(&mut self, priority: Priority, key: ObjectKey, due_since: Instant) -> ReadyPosition {
        self.added += 1;
        let order = (digest::of_lines(key.namespace()), self.added);
        self.by_priority[priority as usize].keys.insert(order, (key, due_since));
        ReadyPosition { priority, order }
    }

    /// Returns when the key fell due.
    pub(super) fn remove(&mut self, ReadyPosition { priority, order }: ReadyPosition) -> Option<Instant> {
        self.by_priority[priority as usize].keys.remove(&order).map(|(_, due_since)| due_since)
    }

    pub(super) fn len(&self) -> usize {
        self.by_priority.iter().map(|queue| queue.keys.len()).sum()
    }

    /// Chooses the next key and advances the round-robin. The caller must remove the key. A key whose priority is lower
    /// than `least` is chosen only if that priority has been skipped [`MAX_PASSED_OVER`] times.
    pub(super) fn choose(&mut self, least: Priority) -> Option<ObjectKey> {
        let next = self.by_priority.each_ref().map(FairQueue::next);
        let [live, timer, _] = next.map(|next| next.map(|(namespace, _)| namespace));
        let passed_over = |priority: &Priority| self.by_priority[*priority as usize].passed_over;
        let background = [Priority::Pass, Priority::Timer].into_iter();
        let starved =
            background.filter(|priority| next[*priority as usize].is_some()).max_by_key(passed_over);
        let priority = match (live, starved) {
            (_, Some(starved)) if passed_over(&starved) >= MAX_PASSED_OVER => starved,
            // One namespace is not served twice in a row while a timer is due in another namespace.
            (Some(_), _) if live == self.last_live && timer.is_some() && timer != live => Priority::Timer,
            (Some(_), _) => Priority::Live,
            (None, starved) => starved.filter(|starved| *starved <= least)?,
        };
        let (namespace, key) = next[priority as usize].map(|(namespace, key)| (namespace, key.clone()))?;
        for queue in &mut self.by_priority {
            queue.passed_over = if queue.keys.is_empty() { 0 } else { queue.passed_over + 1 };
        }
        let queue = &mut self.by_priority[priority as usize];
        (queue.last_namespace, queue.passed_over) = (namespace, 0);
        self.last_live = (priority == Priority::Live).then_some(namespace);
        Some(key)
    }
}
