//! Topics let a key wait for something that no cache shows, until a notification wakes the key.
//!
//! A notification is never lost. If it arrives between a hook's check and the hook's `wait_for`, the key runs again. If
//! its waiter is gone, fails or may not have used it, it is passed to the next waiter.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use super::QueueKey;
use crate::types::HashMap;

pub(crate) type Topic = Arc<str>;

/// A run remembers up to this many topics that were notified while it ran. Beyond that, the run is treated as having
/// missed a notification of every topic.
const MAX_MISSED: usize = 256;

/// A key's position among the waiters for one topic. A key that has to wait again keeps its position.
type WaitOrder = u64;

#[derive(Default)]
struct RunTopics {
    /// The topics that the key waited for before this run.
    positions: BTreeMap<Topic, WaitOrder>,
    /// The topics of the `notify_one` calls that woke the key for this run.
    notifications: Vec<Topic>,
    wanted: BTreeSet<Topic>,
    missed: BTreeSet<Topic>,
}

#[derive(Default)]
pub(super) struct Topics {
    waiters: HashMap<Topic, BTreeMap<WaitOrder, QueueKey>>,
    positions: HashMap<QueueKey, BTreeMap<Topic, WaitOrder>>,
    notifications: HashMap<QueueKey, Vec<Topic>>,
    runs: BTreeMap<QueueKey, RunTopics>,
    last_position: WaitOrder,
}

impl Topics {
    /// Removes the key from the waiters while it runs, because the hook may find that it no longer needs to wait.
    pub(super) fn start(&mut self, queue_key: &QueueKey) {
        let positions = self.positions.remove(queue_key).unwrap_or_default();
        for (topic, position) in &positions {
            let Some(waiters) = self.waiters.get_mut(topic) else { continue };
            if waiters.remove(position).is_some() && waiters.is_empty() {
                self.waiters.remove(topic);
            }
        }
        let notifications = self.notifications.remove(queue_key).unwrap_or_default();
        self.runs.insert(queue_key.clone(), RunTopics { positions, notifications, ..RunTopics::default() });
    }

    pub(super) fn wait(&mut self, queue_key: &QueueKey, topic: Topic) {
        if let Some(run) = self.runs.get_mut(queue_key) {
            run.wanted.insert(topic);
        }
    }

    /// Returns the key to wake. `sender` does not receive its own notification.
    pub(super) fn notify_one(&mut self, topic: &Topic, sender: Option<&QueueKey>) -> Option<QueueKey> {
        let Some((_, queue_key)) = self.waiters.get_mut(topic).and_then(BTreeMap::pop_first) else {
            self.miss(topic, sender);
            return None;
        };
        if self.waiters.get(topic).is_some_and(BTreeMap::is_empty) {
            self.waiters.remove(topic);
        }
        self.notifications.entry(queue_key.clone()).or_default().push(topic.clone());
        Some(queue_key)
    }

    pub(super) fn notify_all(&mut self, topic: &Topic, sender: Option<&QueueKey>) -> Vec<QueueKey> {
        self.miss(topic, sender);
        self.waiters.remove(topic).unwrap_or_default().into_values().collect()
    }

    /// Ends a run, and returns the keys to wake.
    ///
    /// `was_used` says that the hook certainly acted on its notification. Otherwise the notification is passed to the
    /// next waiter, unless the hook waits for the topic again, which shows that there was nothing to take.
    pub(super) fn finish(&mut self, queue_key: &QueueKey, was_used: bool) -> Vec<(QueueKey, Topic)> {
        let Some(run) = self.runs.remove(queue_key) else { return Vec::new() };
        let mut woken = Vec::new();
        let was_used = was_used && run.notifications.len() == 1;
        for topic in run.notifications.into_iter().filter(|topic| !was_used && !run.wanted.contains(topic)) {
            woken.extend(self.notify_one(&topic, None).map(|next| (next, topic)));
        }
        for topic in run.wanted {
            self.last_position += 1;
            let position = run.positions.get(&topic).copied().unwrap_or(self.last_position);
            self.positions.entry(queue_key.clone()).or_default().insert(topic.clone(), position);
            self.waiters.entry(topic.clone()).or_default().insert(position, queue_key.clone());
            if run.missed.contains(&topic) || run.missed.len() > MAX_MISSED {
                woken.push((queue_key.clone(), topic));
            }
        }
        woken
    }

    pub(super) fn has(&self, queue_key: &QueueKey) -> bool {
        self.positions.contains_key(queue_key)
    }

    pub(super) fn wants_any(&self, queue_key: &QueueKey) -> bool {
        self.runs.get(queue_key).is_some_and(|run| !run.wanted.is_empty())
    }

    /// Records the notification in every run but the sender's, because a running hook may have done its check already
    /// and be about to wait for this topic.
    fn miss(&mut self, topic: &Topic, sender: Option<&QueueKey>) {
        for (_, run) in self.runs.iter_mut().filter(|(queue_key, _)| Some(*queue_key) != sender) {
            if run.missed.len() <= MAX_MISSED {
                run.missed.insert(topic.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{queue::QueueId, testing};

    fn queue_key(name: u8) -> QueueKey {
        QueueKey { queue: QueueId(0), key: testing::key(name) }
    }

    fn pool() -> Topic {
        "pool".into()
    }

    fn run(topics: &mut Topics, name: u8, waits: bool, was_used: bool) -> Vec<QueueKey> {
        topics.start(&queue_key(name));
        if waits {
            topics.wait(&queue_key(name), pool());
        }
        topics.finish(&queue_key(name), was_used).into_iter().map(|(queue_key, _)| queue_key).collect()
    }

    fn with_waiters(names: [u8; 3]) -> Topics {
        let mut topics = Topics::default();
        for name in names {
            run(&mut topics, name, true, true);
        }
        topics
    }

    #[test]
    fn waiters_are_served_in_order_and_keep_their_place() {
        let mut topics = with_waiters([2, 0, 1]);
        assert_eq!(topics.notify_one(&pool(), None), Some(queue_key(2)));
        assert_eq!(run(&mut topics, 2, true, true), []);
        assert_eq!(topics.notify_one(&pool(), None), Some(queue_key(2)));
        assert_eq!(topics.notify_all(&pool(), None), [queue_key(0), queue_key(1)]);
    }

    #[test]
    fn a_notification_moves_on_until_it_is_used_and_then_nothing_is_left() {
        let mut topics = with_waiters([0, 1, 2]);
        topics.notify_one(&pool(), None);
        assert_eq!(run(&mut topics, 0, false, false), [queue_key(1)]);
        assert_eq!(run(&mut topics, 1, false, true), []);
        assert_eq!(run(&mut topics, 2, false, true), []);
        assert!(topics.waiters.is_empty() && topics.positions.is_empty() && topics.notifications.is_empty());
    }

    #[test]
    fn a_notification_between_the_check_and_the_wait_is_not_lost() {
        let mut topics = Topics::default();
        topics.start(&queue_key(0));
        assert_eq!(topics.notify_one(&pool(), None), None);
        topics.wait(&queue_key(0), pool());
        assert_eq!(topics.finish(&queue_key(0), true), [(queue_key(0), pool())]);
    }

    #[test]
    fn a_key_does_not_wake_itself() {
        let mut topics = Topics::default();
        topics.start(&queue_key(0));
        topics.notify_all(&pool(), Some(&queue_key(0)));
        topics.wait(&queue_key(0), pool());
        assert_eq!(topics.finish(&queue_key(0), true), []);
    }
}
