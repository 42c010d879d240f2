//! Tells whether a member cluster is slow, from how long the requests of hooks have to wait for it.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::env::Env;

/// A cluster that takes longer than this to answer a request is slow.
const SLOW_ANSWER: Duration = Duration::from_secs(1);

/// How long a cluster counts as slow after a slow answer.
const SLOW_FOR: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Responsiveness(Mutex<UnansweredRequests>);

#[derive(Default)]
struct UnansweredRequests {
    /// When each was sent, by a number that rises.
    sent_at: BTreeMap<u64, Instant>,
    slow_until: Option<Instant>,
}

/// Counts a request as unanswered until it is dropped.
pub(super) struct Unanswered<'a> {
    of: &'a Responsiveness,
    env: &'a Env,
    number: u64,
}

impl Responsiveness {
    pub(crate) fn is_slow(&self, now: Instant) -> bool {
        let requests = self.0.lock();
        requests.slow_until > Some(now)
            || requests.sent_at.values().next().is_some_and(|sent_at| now > *sent_at + SLOW_ANSWER)
    }

    pub(super) fn begin<'a>(&'a self, env: &'a Env) -> Unanswered<'a> {
        let sent_at = &mut self.0.lock().sent_at;
        let number = sent_at.last_key_value().map_or(0, |(last, _)| last + 1);
        sent_at.insert(number, env.now());
        Unanswered { of: self, env, number }
    }

    /// Records a slow answer, or an answer that asks the client to wait until `time`.
    pub(super) fn note_delay(&self, time: Instant) {
        let slow_until = &mut self.0.lock().slow_until;
        *slow_until = (*slow_until).max(Some(time + SLOW_FOR));
    }
}

impl Drop for Unanswered<'_> {
    fn drop(&mut self) {
        let (sent_at, now) = (self.of.0.lock().sent_at.remove(&self.number), self.env.now());
        if sent_at.is_some_and(|sent_at| now > sent_at + SLOW_ANSWER) {
            self.of.note_delay(now);
        }
    }
}
