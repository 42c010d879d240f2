//! The keys that are due, and the order in which they get a worker.
//!
//! There is a line for each [`Priority`] and namespace. A priority is chosen first, and within it the namespaces take turns.

use std::{collections::BTreeMap, time::Instant};

use crate::types::{ObjectKey, digest};

/// A priority that has keys is passed over at most this many times in a row, and once more for each other that is as late.
pub(super) const MOST_PASSED_OVER: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Priority {
    /// Something woke the key, or a run that was woken is tried again.
    Live,
    Timer,
    /// The key is part of a pass over everything, and has yet to succeed in it.
    Pass,
}

/// A hash of the namespace, and a number that grows with each key that is added.
type Order = (u64, u64);

/// Where one key stands.
#[derive(Clone, Copy, Debug)]
pub(super) struct ReadyPosition {
    pub(super) priority: Priority,
    order: Order,
}

#[derive(Default)]
struct FairQueue {
    /// Each with when it fell due.
    keys: BTreeMap<Order, (ObjectKey, Instant)>,
    /// The namespace that had the last turn.
    last_namespace: u64,
    passed_over: u32,
}

impl FairQueue {
    /// The oldest key of the namespace after the one that had the last turn.
    fn next(&self) -> Option<(u64, &ObjectKey)> {
        let mut later = self.keys.range((self.last_namespace.wrapping_add(1), 0)..);
        let next = later.next().or(self.keys.first_key_value());
        next.map(|((namespace, _), (key, _))| (*namespace, key))
    }
}

#[derive(Default)]
pub(super) struct Ready {
    by_priority: [FairQueue; 3],
    added: u64,
    /// The namespace of the last key that was chosen, if that key was live.
    last_live: Option<u64>,
}

impl Ready {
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

    /// Uses up a turn. The caller removes the key. A key below `least` is chosen only if its priority is overdue.
    pub(super) fn choose(&mut self, least: Priority) -> Option<ObjectKey> {
        let next = self.by_priority.each_ref().map(FairQueue::next);
        let [live, timer, _] = next.map(|next| next.map(|(namespace, _)| namespace));
        let passed_over = |priority: &Priority| self.by_priority[*priority as usize].passed_over;
        let background = [Priority::Pass, Priority::Timer].into_iter();
        let starved =
            background.filter(|priority| next[*priority as usize].is_some()).max_by_key(passed_over);
        let priority = match (live, starved) {
            (_, Some(starved)) if passed_over(&starved) >= MOST_PASSED_OVER => starved,
            // One namespace does not get two turns in a row while another's timer is due.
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
