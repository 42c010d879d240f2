//! Limits how many of a hook's workers may wait for slow member clusters, so that the others stay free.

use parking_lot::Mutex;

use crate::queue::QueueId;

/// One slow member may occupy a quarter of a hook's workers, and all slow members together half of them.
const SHARE_OF_ONE: usize = 4;
const SHARE_OF_ALL: usize = 2;

/// The right of one run to wait for one slow member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Turn {
    pub(crate) member: u32,
    pub(crate) queue: QueueId,
    pub(crate) run: u64,
}

#[derive(Default)]
pub(crate) struct Turns(Mutex<Vec<Turn>>);

impl Turns {
    /// Returns whether the run has the turn now. `workers` is the concurrency of its queue.
    pub(crate) fn take(&self, turn: Turn, workers: usize) -> bool {
        let mut taken = self.0.lock();
        let is_new = !taken.contains(&turn) && has_room(&taken, turn, workers);
        taken.extend(is_new.then_some(turn));
        taken.contains(&turn)
    }

    /// Whether a new run of `queue` would get a turn.
    pub(crate) fn is_free(&self, member: u32, queue: QueueId, workers: usize) -> bool {
        has_room(&self.0.lock(), Turn { member, queue, run: u64::MAX }, workers)
    }

    pub(crate) fn give_back(&self, turn: Turn) {
        self.0.lock().retain(|taken| *taken != turn);
    }
}

fn has_room(taken: &[Turn], turn: Turn, workers: usize) -> bool {
    let of_queue = || taken.iter().filter(|other| other.queue == turn.queue);
    let runs = std::collections::BTreeSet::from_iter(of_queue().map(|other| other.run));
    of_queue().filter(|other| other.member == turn.member).count() < (workers / SHARE_OF_ONE).max(1)
        && (runs.contains(&turn.run) || runs.len() < (workers / SHARE_OF_ALL).max(1))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    #[test]
    fn slow_members_never_occupy_more_than_their_share_and_can_always_use_it() {
        let mut random = fastrand::Rng::with_seed(1);
        for workers in [1, 2, 5, 16] {
            let (turns, mut held) = (Turns::default(), Vec::<Turn>::new());
            for _ in 0..2000 {
                let turn = Turn { member: random.u32(1..6), queue: QueueId(0), run: random.u64(..20) };
                if random.u8(..3) == 0 && !held.is_empty() {
                    turns.give_back(held.swap_remove(random.usize(..held.len())));
                } else if turns.take(turn, workers) {
                    held.extend((!held.contains(&turn)).then_some(turn));
                } else {
                    assert!(!held.is_empty(), "a turn is refused though none is taken");
                }
                assert!(
                    held.iter().filter(|other| other.member == turn.member).count() <= (workers / 4).max(1)
                );
                assert!(
                    BTreeSet::from_iter(held.iter().map(|other| other.run)).len() <= (workers / 2).max(1)
                );
            }
        }
    }
}
