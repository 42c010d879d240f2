//! The recent runs of each key, in bounded memory: a pure state machine.
//!
//! A busy key evicts only its own runs, until the limit on bytes is reached. Quiet runs, such as most runs of a first
//! pass, have a separate buffer and so never evict a run that wrote or failed.

use std::{collections::BTreeMap, sync::Arc};

use super::{
    incidents::Incidents,
    trace::{RunRecord, Subject},
};
use crate::types::HashMap;

/// How many runs of one key each buffer keeps.
const MAX_RUNS: usize = 10;

/// How many bytes each buffer keeps, for all keys together.
const MAX_BYTES: usize = 2 << 20;

#[derive(Default)]
pub(crate) struct History {
    eventful: RunBuffer,
    quiet: RunBuffer,
    pub(crate) incidents: Incidents,
}

#[derive(Default)]
struct RunBuffer {
    /// The runs, in the order in which they ended.
    runs: BTreeMap<u64, Arc<RunRecord>>,
    of_subject: HashMap<Subject, Vec<u64>>,
    added: u64,
    bytes: usize,
}

impl History {
    pub(super) fn add(&mut self, record: RunRecord) {
        if record.is_eventful() { &mut self.eventful } else { &mut self.quiet }.add(record);
    }

    /// The recorded runs of `subject`, newest first.
    pub(crate) fn of(&self, subject: &Subject) -> Vec<Arc<RunRecord>> {
        let mut runs = Vec::from_iter(self.eventful.of(subject).chain(self.quiet.of(subject)).cloned());
        runs.sort_by_key(|run| std::cmp::Reverse(run.number));
        runs
    }

    /// Every recorded run, in no particular order.
    pub(crate) fn all(&self) -> impl Iterator<Item = &Arc<RunRecord>> {
        self.eventful.runs.values().chain(self.quiet.runs.values())
    }

    /// The last eventful run of each key, such as a run that wrote or failed, newest first.
    pub(crate) fn eventful(&self) -> impl Iterator<Item = &Arc<RunRecord>> {
        let RunBuffer { runs, of_subject, .. } = &self.eventful;
        let is_last = |(position, run): &(&u64, &Arc<RunRecord>)| {
            of_subject.get(&run.subject).and_then(|all| all.last()) == Some(*position)
        };
        runs.iter().rev().filter(is_last).map(|(_, run)| run)
    }
}

impl RunBuffer {
    fn of(&self, subject: &Subject) -> impl Iterator<Item = &Arc<RunRecord>> {
        self.of_subject.get(subject).into_iter().flatten().filter_map(|position| self.runs.get(position))
    }

    fn add(&mut self, record: RunRecord) {
        self.added += 1;
        self.bytes += record.weight();
        let positions = self.of_subject.entry(record.subject.clone()).or_default();
        positions.push(self.added);
        let surplus = positions.first().copied().filter(|_| positions.len() > MAX_RUNS);
        self.runs.insert(self.added, Arc::new(record));
        surplus.into_iter().for_each(|position| self.remove(position));
        while let Some(&oldest) = self.runs.keys().next().filter(|_| self.bytes > MAX_BYTES) {
            self.remove(oldest);
        }
    }

    fn remove(&mut self, position: u64) {
        let Some(record) = self.runs.remove(&position) else { return };
        self.bytes -= record.weight();
        if let Some(positions) = self.of_subject.get_mut(&record.subject) {
            positions.retain(|other| *other != position);
            if positions.is_empty() {
                self.of_subject.remove(&record.subject);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use proptest::prelude::*;

    use super::*;
    use crate::{
        telemetry::{RunResult, Trace, TraceLine},
        testing,
        types::key::ObjectKey,
    };

    fn subject(key: usize) -> Subject {
        Subject {
            controller: "test",
            queue: Some(0),
            key: ObjectKey::new(None, &key.to_string()),
            member: None,
        }
    }

    fn run(key: usize, writes: usize) -> RunRecord {
        let trace = Trace::new(Instant::now(), subject(key), String::new(), None, 1);
        (0..writes).for_each(|_| trace.steps.lock().wrote.push(TraceLine::saying(&"é".repeat(400))));
        trace.record(Instant::now(), RunResult::Succeeded)
    }

    proptest! {
        #![proptest_config(testing::seeded(20))]

        #[test]
        fn a_key_keeps_its_newest_runs_and_the_whole_stays_within_its_budget(
            runs in proptest::collection::vec((0..60usize, 0..40usize), 0..800),
        ) {
            let (mut history, mut numbers) = (History::default(), HashMap::<usize, Vec<u64>>::default());
            for (key, writes) in runs {
                let record = run(key, writes + 1);
                numbers.entry(key).or_default().insert(0, record.number);
                history.add(record);
                let kept = Vec::from_iter(history.of(&subject(key)).iter().map(|run| run.number));
                prop_assert!((1..=MAX_RUNS).contains(&kept.len()) && numbers[&key].starts_with(&kept));
            }
            let RunBuffer { runs, of_subject, bytes, .. } = &history.eventful;
            prop_assert!(*bytes <= MAX_BYTES && *bytes == runs.values().map(|run| run.weight()).sum::<usize>());
            prop_assert_eq!(of_subject.values().map(Vec::len).sum::<usize>(), runs.len());
        }
    }

    #[test]
    fn neither_a_first_pass_nor_a_busy_key_pushes_out_a_write() {
        let mut history = History::default();
        history.add(run(0, 1));
        for key in 0..100_000 {
            history.add(run(key, 0));
            history.add(run(1, 1));
        }
        assert_eq!(history.of(&subject(0)).len(), 1);
        assert_eq!(history.eventful().count(), 2);
        assert!(history.quiet.of_subject.len() < 10_000);
    }
}
