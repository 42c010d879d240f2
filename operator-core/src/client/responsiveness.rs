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

/// A cluster has stalled when a request has waited this many times as long as usual, within these bounds. One that
/// usually takes longer than the upper bound is always stalled.
const STALL_FACTOR: u32 = 5;
pub(crate) const SHORTEST_STALL: Duration = Duration::from_millis(100);
const LONGEST_STALL: Duration = Duration::from_millis(250);

/// Each answer moves the usual time this fraction of the way to its own time.
const SMOOTHING: u32 = 8;

#[derive(Default)]
pub(crate) struct Responsiveness(Mutex<UnansweredRequests>);

#[derive(Default)]
struct UnansweredRequests {
    /// When each was sent, by a number that rises.
    sent_at: BTreeMap<u64, Instant>,
    slow_until: Option<Instant>,
    usual_time: Option<Duration>,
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

    /// Whether the cluster is slow, or may be about to turn out so. By the time that it is known to be slow, it could
    /// have occupied every worker.
    pub(crate) fn is_stalled(&self, now: Instant) -> bool {
        let requests = self.0.lock();
        let usual = requests.usual_time.unwrap_or(LONGEST_STALL);
        let limit = (usual * STALL_FACTOR).clamp(SHORTEST_STALL, LONGEST_STALL);
        usual > LONGEST_STALL
            || requests.slow_until > Some(now)
            || requests.sent_at.values().next().is_some_and(|sent_at| now > *sent_at + limit)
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
        let (mut requests, now) = (self.of.0.lock(), self.env.now());
        let took = requests.sent_at.remove(&self.number).map_or(Duration::ZERO, |sent_at| now - sent_at);
        let usual = requests.usual_time.unwrap_or(took);
        requests.usual_time = Some((usual * (SMOOTHING - 1) + took.min(SLOW_ANSWER)) / SMOOTHING);
        drop(requests);
        if took > SLOW_ANSWER {
            self.of.note_delay(now);
        }
    }
}
