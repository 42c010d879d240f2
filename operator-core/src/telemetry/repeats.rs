//! Decides which failures to log: a pure state machine. An error is logged once for each of the first few keys that
//! have it. Further occurrences are counted, and the count is logged at growing intervals.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    time::{Duration, Instant},
};

use super::trace::Subject;
use crate::types::{Backoff, HashMap};

const MAX_KEYS: usize = 10;
const MAX_ERRORS: usize = 1000;
const COUNTS: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_hours(1));

/// An error that has not occurred for this long is logged as new. This is longer than the usual longest backoff.
const MEMORY: Duration = Duration::from_mins(30);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum LogDecision {
    Error,
    /// Log the error, with the number of times that it has occurred since it was last logged.
    Count(u64),
    Nothing,
}

#[derive(Default)]
pub(crate) struct Repeats(HashMap<u64, RepeatedError>);

struct RepeatedError {
    /// The subjects that the error was logged for, and that have not succeeded since.
    subjects: Vec<Subject>,
    unlogged: u64,
    counts_logged: u32,
    logged_at: Instant,
    seen_at: Instant,
}

impl Repeats {
    /// Records a failure, and decides how to log it. Errors that differ only in the names of their keys count as one.
    pub(crate) fn failed(&mut self, now: Instant, subject: &Subject, error: &str) -> LogDecision {
        let mut hasher = DefaultHasher::new();
        let names = [subject.key.namespace().unwrap_or_default(), subject.key.name()];
        let words = error.split(|letter: char| !letter.is_alphanumeric() && letter != '-');
        let is_own = |word: &&str| names.iter().any(|name| name.split('.').any(|part| part == *word));
        (subject.controller, Vec::from_iter(words.filter(|word| !is_own(word)))).hash(&mut hasher);
        let id = hasher.finish();

        if self.0.get(&id).is_some_and(|series| now > series.seen_at + MEMORY) {
            self.0.remove(&id);
        } else if self.0.len() >= MAX_ERRORS && !self.0.contains_key(&id) {
            let oldest = self.0.iter().min_by_key(|(_, series)| series.seen_at).map(|(id, _)| *id);
            oldest.map(|id| self.0.remove(&id));
        }
        let new = || RepeatedError {
            subjects: Vec::new(),
            unlogged: 0,
            counts_logged: 0,
            logged_at: now,
            seen_at: now,
        };
        let series = self.0.entry(id).or_insert_with(new);
        series.seen_at = now;
        if series.subjects.len() < MAX_KEYS && !series.subjects.contains(subject) {
            series.subjects.push(subject.clone());
            return LogDecision::Error;
        }
        series.unlogged += 1;
        if now < series.logged_at + COUNTS.delay(series.counts_logged + 1) {
            return LogDecision::Nothing;
        }
        (series.logged_at, series.counts_logged) = (now, series.counts_logged + 1);
        LogDecision::Count(std::mem::take(&mut series.unlogged))
    }

    /// Records a success, so that the subject's next error is logged again. Returns whether an error had
    /// been logged for `subject`.
    pub(crate) fn recovered(&mut self, subject: &Subject) -> bool {
        let forget =
            |series: &mut RepeatedError| series.subjects.extract_if(.., |known| known == subject).count();
        self.0.values_mut().map(forget).sum::<usize>() > 0
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::{testing, types::key::ObjectKey};

    fn subject(key: usize) -> Subject {
        Subject {
            member: None,
            controller: "test",
            queue: Some(0),
            key: ObjectKey::new(Some("shop"), &format!("item-{key}")),
        }
    }

    proptest! {
        #![proptest_config(testing::seeded(100))]

        #[test]
        fn every_failure_is_logged_or_counted_in_few_lines(steps in proptest::collection::vec((0..500usize, 0..2000u64), 1..1500)) {
            let (mut repeats, mut now, mut lines, mut reported) = (Repeats::default(), Instant::now(), 0, 0);
            let last = (steps[0].0, MEMORY.as_millis() as u64);
            for (key, millis) in steps.iter().chain([&last]) {
                now += Duration::from_millis(*millis);
                match repeats.failed(now, &subject(*key), &format!("cannot reach the database for shop/item-{key}")) {
                    LogDecision::Error => (lines, reported) = (lines + 1, reported + 1),
                    LogDecision::Count(count) => (lines, reported) = (lines + 1, reported + count),
                    LogDecision::Nothing => {}
                }
            }
            prop_assert!(lines <= MAX_KEYS + 10 && reported == steps.len() as u64 + 1);
        }
    }

    #[test]
    fn another_error_or_one_after_a_success_is_logged() {
        let (mut repeats, now, key) = (Repeats::default(), Instant::now(), subject(0));
        let decisions =
            ["status 500", "status 500", "status 503"].map(|error| repeats.failed(now, &key, error));
        assert_eq!(decisions, [LogDecision::Error, LogDecision::Nothing, LogDecision::Error]);
        assert!(repeats.recovered(&key) && !repeats.recovered(&key));
        assert_eq!(repeats.failed(now, &key, "status 500"), LogDecision::Error);

        (0..MAX_ERRORS * 2).for_each(|number| _ = repeats.failed(now, &key, &number.to_string()));
        assert_eq!(repeats.0.len(), MAX_ERRORS);
    }
}
