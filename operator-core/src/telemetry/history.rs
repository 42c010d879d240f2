//! The recent runs of each key, in bounded memory: a pure state machine.
//!
//! A busy key evicts only its own runs, until the limit on bytes is reached. Quiet runs, such as most runs of a first
//! pass, have a separate buffer and so never evict a run that wrote or failed.

use std::{
    collections::{VecDeque, hash_map::Entry},
    hash::BuildHasher,
    sync::Arc,
};

use super::{
    incidents::Incidents,
    trace::{RunRecord, Subject},
};
use crate::types::{HashMap, HashSet};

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

/// It has no index by key, which every run would have to update. Only the status page and a key that has more than
/// [`MAX_RUNS`] runs search it, and [`MAX_BYTES`] bounds that search to a few thousand hashes.
#[derive(Default)]
struct RunBuffer {
    /// The runs, in the order in which they ended.
    runs: VecDeque<KeptRun>,
    /// How many runs there are for each [`KeptRun::subject_hash`].
    counts: HashMap<u64, usize>,
    bytes: usize,
}

/// A run, beside what is needed to find and evict it. The record itself has usually left the processor's cache by then.
struct KeptRun {
    subject_hash: u64,
    weight: usize,
    record: Arc<RunRecord>,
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
        self.eventful.runs.iter().chain(&self.quiet.runs).map(|run| &run.record)
    }

    /// The last eventful run of each key, such as a run that wrote or failed, newest first.
    pub(crate) fn eventful(&self) -> impl Iterator<Item = &Arc<RunRecord>> {
        let mut seen = HashSet::default();
        self.eventful.runs.iter().rev().map(|run| &run.record).filter(move |run| seen.insert(&run.subject))
    }
}

impl RunBuffer {
    fn hash(&self, subject: &Subject) -> u64 {
        self.counts.hasher().hash_one(subject)
    }

    fn of(&self, subject: &Subject) -> impl Iterator<Item = &Arc<RunRecord>> {
        let hash = self.hash(subject);
        let runs =
            self.runs.iter().filter(move |run| run.subject_hash == hash && run.record.subject == *subject);
        runs.map(|run| &run.record)
    }

    fn add(&mut self, record: RunRecord) {
        let (subject_hash, weight) = (self.hash(&record.subject), record.weight());
        self.runs.push_back(KeptRun { subject_hash, weight, record: Arc::new(record) });
        self.bytes += weight;
        if *self.counts.entry(subject_hash).and_modify(|count| *count += 1).or_insert(1) > MAX_RUNS
            && let Some(oldest) = self.runs.iter().position(|run| run.subject_hash == subject_hash)
        {
            self.remove(oldest);
        }
        while self.bytes > MAX_BYTES {
            self.remove(0);
        }
    }

    fn remove(&mut self, position: usize) {
        let Some(run) = self.runs.remove(position) else { return };
        self.bytes -= run.weight;
        if let Entry::Occupied(mut count) = self.counts.entry(run.subject_hash) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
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
            let RunBuffer { runs, counts, bytes } = &history.eventful;
            prop_assert!(*bytes <= MAX_BYTES && *bytes == runs.iter().map(|run| run.record.weight()).sum::<usize>());
            prop_assert_eq!(counts.values().sum::<usize>(), runs.len());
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
        assert!(history.quiet.counts.len() < 10_000);
    }
}
