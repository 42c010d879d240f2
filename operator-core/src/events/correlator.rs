//! Decides which Events to send, and when. This is a pure state machine.
//!
//! A repeated Event raises the `count` of the first Event, and is sent at growing intervals. New Events are rate
//! limited for each object, with client-go's limits. Events over the limit are dropped.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    cache::record::Record,
    types::{Backoff, HashMap, KindInfo, ObjectKey, TokenBucket},
};

const MAX_SERIES: usize = 4096;
const BURST: u32 = 25;
const REFILL: Duration = Duration::from_mins(5);
const REPEAT_BACKOFF: Backoff = Backoff::new(Duration::from_secs(1), Duration::from_mins(10));
/// An Event that recurs after this long starts a new series. The server keeps an Event for an hour.
const SERIES_TTL: Duration = Duration::from_mins(30);

/// The object that an Event is about.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct ObjectRef {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: ObjectKey,
    pub(crate) uid: Box<str>,
}

impl ObjectRef {
    pub(crate) fn of(kind: &Arc<KindInfo>, record: &Record) -> Self {
        Self { kind: kind.clone(), key: record.key.clone(), uid: record.uid.clone() }
    }
}

/// The identity of an Event. Two Events with equal keys are repeats of each other.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct EventKey {
    pub(crate) object: ObjectRef,
    pub(crate) reporter: Arc<str>,
    pub(crate) is_warning: bool,
    pub(crate) reason: String,
    pub(crate) note: String,
}

/// An Event and its repeats, which are stored as one Event object in the cluster.
#[derive(Clone, Debug)]
pub(crate) struct EventSeries {
    pub(crate) event: Arc<EventKey>,
    pub(crate) number: u64,
    pub(crate) count: u32,
    pub(crate) first: Instant,
    pub(crate) last: Instant,
    sends: u32,
    not_before: Instant,
}

#[derive(Default)]
pub(crate) struct EventCorrelator {
    numbers: HashMap<Arc<EventKey>, u64>,
    /// The series by number. The oldest series is dropped when the map is full.
    series: BTreeMap<u64, EventSeries>,
    unsent: BTreeSet<(Instant, u64)>,
    buckets: HashMap<Box<str>, TokenBucket>,
    last_number: u64,
}

impl EventCorrelator {
    pub(crate) fn record(&mut self, now: Instant, mut event: EventKey) {
        event.reason.truncate(event.reason.floor_char_boundary(128));
        event.note.truncate(event.note.floor_char_boundary(1024));
        if let Some(series) = self.numbers.get(&event).and_then(|number| self.series.get_mut(number)) {
            if now < series.last + SERIES_TTL {
                (series.count, series.last) = (series.count.saturating_add(1), now);
                self.unsent.insert((series.not_before, series.number));
                return;
            }
            let stale = series.number;
            self.forget(stale);
        }
        if !self.is_allowed(now, &event.object.uid) {
            return;
        }
        if let Some(&oldest) = self.series.keys().next().filter(|_| self.series.len() >= MAX_SERIES) {
            self.forget(oldest);
        }
        self.last_number += 1;
        let (event, number) = (Arc::new(event), self.last_number);
        self.numbers.insert(event.clone(), number);
        self.series.insert(
            number,
            EventSeries { event, number, count: 1, first: now, last: now, sends: 0, not_before: now },
        );
        self.unsent.insert((now, number));
    }

    pub(crate) fn next_due(&self) -> Option<Instant> {
        self.unsent.first().map(|(due, _)| *due)
    }

    /// The next Event to send, if one is due.
    pub(crate) fn take(&mut self, now: Instant) -> Option<EventSeries> {
        self.next_due().filter(|due| *due <= now)?;
        let series = self.series.get_mut(&self.unsent.pop_first()?.1)?;
        series.sends = series.sends.saturating_add(1);
        series.not_before = now + REPEAT_BACKOFF.delay(series.sends);
        Some(series.clone())
    }

    fn is_allowed(&mut self, now: Instant, uid: &str) -> bool {
        if self.buckets.len() >= MAX_SERIES * 2 {
            // Drop the buckets that still have tokens first, because resetting those buckets changes the least.
            self.buckets.retain(|_, bucket| !bucket.wait(now).is_zero());
            self.buckets.extract_if(|_, _| true).take(MAX_SERIES).for_each(drop);
        }
        let bucket = self.buckets.entry(uid.into()).or_insert_with(|| TokenBucket::new(now, REFILL, BURST));
        bucket.wait(now).is_zero().then(|| bucket.take(now)).is_some()
    }

    fn forget(&mut self, number: u64) {
        if let Some(series) = self.series.remove(&number) {
            self.numbers.remove(&series.event);
            self.unsent.remove(&(series.not_before, number));
        }
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::core::v1::Pod;
    use proptest::prelude::*;

    use super::*;
    use crate::testing;

    fn event(object: usize, note: impl ToString) -> EventKey {
        let (kind, key, uid) = (KindInfo::of::<Pod>(), testing::key(0), object.to_string().into());
        EventKey {
            object: ObjectRef { kind, key, uid },
            reporter: "test".into(),
            is_warning: false,
            reason: "Test".into(),
            note: note.to_string(),
        }
    }

    proptest! {
        #![proptest_config(testing::seeded(200))]

        #[test]
        fn every_repeat_is_counted_in_one_event_that_is_sent_ever_less_often(
            steps in proptest::collection::vec((0..2usize, 0..3u8, 0..3000u64), 0..200),
        ) {
            let (mut log, mut now) = (EventCorrelator::default(), Instant::now());
            let (mut recorded, mut sent) = (HashMap::<EventKey, u32>::default(), HashMap::<EventKey, Vec<(Instant, EventSeries)>>::default());
            let mut send = |log: &mut EventCorrelator, now| while let Some(series) = log.take(now) {
                sent.entry((*series.event).clone()).or_default().push((now, series));
            };
            for (object, note, millis) in steps {
                now += Duration::from_millis(millis);
                log.record(now, event(object, note));
                *recorded.entry(event(object, note)).or_default() += 1;
                send(&mut log, now);
            }
            send(&mut log, now + REPEAT_BACKOFF.longest);
            for (event, count) in recorded {
                let sends = &sent[&event];
                prop_assert_eq!(sends.last().map(|(_, series)| (series.count, series.number)), Some((count, sends[0].1.number)));
                prop_assert!(sends.windows(2).zip(1..).all(|(pair, sends)| pair[1].0 - pair[0].0 >= REPEAT_BACKOFF.delay(sends)));
            }
        }
    }

    #[test]
    fn one_object_gets_a_burst_and_then_a_trickle() {
        let (mut log, now) = (EventCorrelator::default(), Instant::now());
        (0..100).for_each(|note| log.record(now, event(0, note)));
        (100..200).for_each(|note| log.record(now + REFILL, event(0, note)));
        assert_eq!(std::iter::from_fn(|| log.take(now + REFILL)).count(), 26);
    }

    #[test]
    fn it_stays_small_however_many_objects_there_are() {
        let (mut log, now) = (EventCorrelator::default(), Instant::now());
        (0..MAX_SERIES * 5).for_each(|object| log.record(now, event(object, "")));
        assert_eq!([log.series.len(), log.numbers.len(), log.unsent.len()], [MAX_SERIES; 3]);
        assert!(log.buckets.len() <= MAX_SERIES * 2);
    }
}
