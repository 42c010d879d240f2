//! Keys that wait for something that no cache shows, and the notices that wake them.
//!
//! A notice is never lost: not between a hook's check and its `wait_for`, and not with a waiter
//! that is gone, fails, or may have stopped caring.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use foldhash::HashMap;

use super::Task;

pub(crate) type Topic = Arc<str>;

/// A run that overlaps more unclaimed topics than this is taken to have missed them all.
const MOST_MISSED: usize = 256;

/// A place in the line for one topic. A waiter that has to wait again keeps it.
type Turn = u64;

#[derive(Default)]
struct Run {
    /// The topics that the key waited for before this run.
    turns: BTreeMap<Topic, Turn>,
    /// The notices, each meant for one waiter, that started this run.
    notices: Vec<Topic>,
    wanted: BTreeSet<Topic>,
    missed: BTreeSet<Topic>,
}

#[derive(Default)]
pub(super) struct Topics {
    lines: HashMap<Topic, BTreeMap<Turn, Task>>,
    turns: HashMap<Task, BTreeMap<Topic, Turn>>,
    notices: HashMap<Task, Vec<Topic>>,
    runs: BTreeMap<Task, Run>,
    last_turn: Turn,
}

impl Topics {
    /// A running key is in no line: it may be about to find that it needs nothing.
    pub(super) fn start(&mut self, task: &Task) {
        let turns = self.turns.remove(task).unwrap_or_default();
        for (topic, turn) in &turns {
            if self.lines.get_mut(topic).is_some_and(|line| line.remove(turn).is_some() && line.is_empty()) {
                self.lines.remove(topic);
            }
        }
        let notices = self.notices.remove(task).unwrap_or_default();
        self.runs.insert(task.clone(), Run { turns, notices, ..Run::default() });
    }

    pub(super) fn wait(&mut self, task: &Task, topic: Topic) {
        if let Some(run) = self.runs.get_mut(task) {
            run.wanted.insert(topic);
        }
    }

    /// Returns the key to wake. `sender` does not get its own notice.
    pub(super) fn notify_one(&mut self, topic: &Topic, sender: Option<&Task>) -> Option<Task> {
        let Some((_, task)) = self.lines.get_mut(topic).and_then(BTreeMap::pop_first) else {
            self.miss(topic, sender);
            return None;
        };
        if self.lines.get(topic).is_some_and(BTreeMap::is_empty) {
            self.lines.remove(topic);
        }
        self.notices.entry(task.clone()).or_default().push(topic.clone());
        Some(task)
    }

    pub(super) fn notify_all(&mut self, topic: &Topic, sender: Option<&Task>) -> Vec<Task> {
        self.miss(topic, sender);
        self.lines.remove(topic).unwrap_or_default().into_values().collect()
    }

    /// Ends a run, and returns the keys to wake.
    ///
    /// `served` says that the hook surely took what it was notified of. If that is in doubt the
    /// notice moves on, unless the hook waits again, which shows that there was nothing to take.
    pub(super) fn finish(&mut self, task: &Task, served: bool) -> Vec<(Task, Topic)> {
        let Some(run) = self.runs.remove(task) else { return Vec::new() };
        let mut woken = Vec::new();
        let served = served && run.notices.len() == 1;
        for topic in run.notices.into_iter().filter(|topic| !served && !run.wanted.contains(topic)) {
            woken.extend(self.notify_one(&topic, None).map(|next| (next, topic)));
        }
        for topic in run.wanted {
            self.last_turn += 1;
            let turn = run.turns.get(&topic).copied().unwrap_or(self.last_turn);
            self.turns.entry(task.clone()).or_default().insert(topic.clone(), turn);
            self.lines.entry(topic.clone()).or_default().insert(turn, task.clone());
            if run.missed.contains(&topic) || run.missed.len() > MOST_MISSED {
                woken.push((task.clone(), topic));
            }
        }
        woken
    }

    pub(super) fn has(&self, task: &Task) -> bool {
        self.turns.contains_key(task)
    }

    pub(super) fn wants_any(&self, task: &Task) -> bool {
        self.runs.get(task).is_some_and(|run| !run.wanted.is_empty())
    }

    /// A running hook may have looked already, and be about to wait for this topic.
    fn miss(&mut self, topic: &Topic, sender: Option<&Task>) {
        for (_, run) in self.runs.iter_mut().filter(|(task, _)| Some(*task) != sender) {
            if run.missed.len() <= MOST_MISSED {
                run.missed.insert(topic.clone());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{queue::LaneId, testing};

    fn task(name: u8) -> Task {
        Task { lane: LaneId(0), key: testing::key(name) }
    }

    fn pool() -> Topic {
        "pool".into()
    }

    fn run(topics: &mut Topics, name: u8, waits: bool, served: bool) -> Vec<Task> {
        topics.start(&task(name));
        if waits {
            topics.wait(&task(name), pool());
        }
        topics.finish(&task(name), served).into_iter().map(|(task, _)| task).collect()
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
        assert_eq!(topics.notify_one(&pool(), None), Some(task(2)));
        assert_eq!(run(&mut topics, 2, true, true), []);
        assert_eq!(topics.notify_one(&pool(), None), Some(task(2)));
        assert_eq!(topics.notify_all(&pool(), None), [task(0), task(1)]);
    }

    #[test]
    fn a_notice_moves_on_until_it_is_served_and_then_nothing_is_left() {
        let mut topics = with_waiters([0, 1, 2]);
        topics.notify_one(&pool(), None);
        assert_eq!(run(&mut topics, 0, false, false), [task(1)]);
        assert_eq!(run(&mut topics, 1, false, true), []);
        assert_eq!(run(&mut topics, 2, false, true), []);
        assert!(topics.lines.is_empty() && topics.turns.is_empty() && topics.notices.is_empty());
    }

    #[test]
    fn a_notice_between_the_check_and_the_wait_is_not_lost() {
        let mut topics = Topics::default();
        topics.start(&task(0));
        assert_eq!(topics.notify_one(&pool(), None), None);
        topics.wait(&task(0), pool());
        assert_eq!(topics.finish(&task(0), true), [(task(0), pool())]);
    }

    #[test]
    fn a_key_does_not_wake_itself() {
        let mut topics = Topics::default();
        topics.start(&task(0));
        topics.notify_all(&pool(), Some(&task(0)));
        topics.wait(&task(0), pool());
        assert_eq!(topics.finish(&task(0), true), []);
    }
}
