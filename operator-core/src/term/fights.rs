//! Detects a fight with another writer, by counting how often a controller repeats the same write to one object.

use std::time::{Duration, Instant};

use crate::types::Backoff;

/// This many repeats are sent without a pause, since a few manual edits are not a fight.
const FREE_REPEATS: u32 = 5;
/// The pause before each further repeat.
const PAUSES: Backoff = Backoff::new(Duration::from_millis(250), Duration::from_secs(30));
/// At this count the pause is at its longest.
const MAX_COUNTED: u32 = FREE_REPEATS + 8;
/// The count drops by one for each period of this length with no write.
const DECAY: Duration = Duration::from_mins(1);

/// The ways in which one controller can set fields of one object. Each has a desired state of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum WriteType {
    Apply,
    Status,
    Patch,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct RepeatedWrites {
    /// For each [`WriteType`], the hash of what was last written.
    desired: [u64; 3],
    count: u32,
    written_at: Instant,
    /// Whether the fight has been reported since the last write.
    pub(crate) is_reported: bool,
    pub(crate) is_logged: bool,
}

impl RepeatedWrites {
    pub(crate) fn new(now: Instant) -> Self {
        Self { desired: [0; 3], count: 0, written_at: now, is_reported: false, is_logged: false }
    }

    /// How long a write of `desired` must wait, which may be zero. `None` if the write is not part of a fight.
    pub(crate) fn pause(&self, now: Instant, write: WriteType, desired: u64) -> Option<Duration> {
        let excess =
            self.count_at(now).checked_sub(FREE_REPEATS).filter(|_| self.is_repeat(write, desired))?;
        Some((self.written_at + PAUSES.delay(excess + 1)).saturating_duration_since(now))
    }

    pub(crate) fn record(&mut self, now: Instant, write: WriteType, desired: u64) {
        self.count = (self.count_at(now) + u32::from(self.is_repeat(write, desired))).min(MAX_COUNTED);
        (self.desired[write as usize], self.written_at, self.is_reported) = (desired, now, false);
    }

    /// When the count will have decayed to zero, so that this record can be dropped.
    pub(crate) fn expiry(&self) -> Instant {
        self.written_at + DECAY * (self.count + 1)
    }

    fn is_repeat(&self, write: WriteType, desired: u64) -> bool {
        self.desired[write as usize] == desired
    }

    fn count_at(&self, now: Instant) -> u32 {
        let forgotten = now.saturating_duration_since(self.written_at).as_secs() / DECAY.as_secs();
        self.count.saturating_sub(forgotten.try_into().unwrap_or(u32::MAX))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(200))]

        #[test]
        fn repeats_are_few_and_never_wait_long_and_a_new_value_never_waits(
            steps in prop::collection::vec((0..3000u64, prop::bool::weighted(0.05)), 0..300),
        ) {
            let mut now = Instant::now();
            let (mut writes, mut desired, mut repeats) = (RepeatedWrites::new(now), 1, Vec::new());
            writes.record(now, WriteType::Apply, desired);
            for (millis, is_new) in steps {
                now += Duration::from_millis(millis * millis / 3000);
                desired += u64::from(is_new);
                let pause = writes.pause(now, WriteType::Apply, desired).unwrap_or_default();
                prop_assert!(pause <= PAUSES.longest && (pause.is_zero() || !is_new));
                if pause.is_zero() {
                    writes.record(now, WriteType::Apply, desired);
                    repeats.extend((!is_new).then_some(now));
                }
            }
            prop_assert!(repeats.windows(11).all(|run| run[10] - run[0] > Duration::from_secs(5)));
        }
    }

    #[test]
    fn a_fight_is_forgotten_once_it_has_stopped() {
        let now = Instant::now();
        let mut writes = RepeatedWrites::new(now);
        (0..100).for_each(|_| writes.record(now, WriteType::Status, 7));
        assert_eq!(writes.pause(now, WriteType::Status, 7), Some(PAUSES.longest));
        assert_eq!(writes.pause(writes.expiry(), WriteType::Status, 7), None);
    }
}
