//! The queue against a naive model, which scans every key on every step.

use std::collections::BTreeMap;

use proptest::prelude::*;

use super::*;
use crate::testing;

const BACKOFF: Backoff = Backoff::new(Duration::from_millis(10), Duration::from_millis(80));

fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn outside() -> Cause {
    Cause::Topic("outside".into())
}

#[derive(Clone, Debug)]
enum QueueStep {
    Wake(u8),
    Pass(u64),
    Start,
    Finish(usize, Requeue),
}

fn steps() -> impl Strategy<Value = Vec<QueueStep>> {
    let requeue = prop_oneof![
        3 => Just(Requeue::AfterSuccess(None)),
        1 => Just(Requeue::AfterSuccess(Some(millis(50)))),
        1 => Just(Requeue::ForPostponedWrite(millis(20))),
        2 => Just(Requeue::WithBackoff(BACKOFF)),
        1 => Just(Requeue::AfterPermanentError(None)),
        1 => Just(Requeue::AfterPermanentError(Some(millis(50)))),
    ];
    let step = prop_oneof![
        (0..6u8).prop_map(QueueStep::Wake),
        (1..30u64).prop_map(QueueStep::Pass),
        Just(QueueStep::Start),
        (0..3usize, requeue).prop_map(|(position, requeue)| QueueStep::Finish(position, requeue)),
    ];
    proptest::collection::vec(step, 0..150)
}

#[derive(Default)]
struct Model {
    wakes: Vec<Instant>,
    timer: Option<Instant>,
    failures: u32,
    is_retried: bool,
    running: bool,
    /// Whether the key has been due. A later wake-up may or may not delay such a key.
    was_due: bool,
}

impl Model {
    fn is_due(&self, now: Instant, settings: QueueSettings) -> bool {
        let quiet = self.wakes.last().is_some_and(|last| now >= *last + settings.debounce);
        let overdue = self.wakes.first().is_some_and(|first| now >= *first + settings.max_wait);
        !self.running && (quiet || overdue || self.timer.is_some_and(|timer| now >= timer))
    }

    fn is_live(&self) -> bool {
        !self.wakes.is_empty() || self.is_retried
    }
}

proptest! {
    #![proptest_config(testing::seeded(600))]

    #[test]
    fn keys_run_when_due_and_only_then(steps in steps(), concurrency in 1..4usize, debounce in 0..3u64) {
        let settings = QueueSettings { concurrency, debounce: millis(debounce * 15), max_wait: millis(debounce * 40) };
        let (mut now, mut queue) = (Instant::now(), WorkQueue::new(settings));
        let mut models = BTreeMap::<ObjectKey, Model>::new();
        let (mut running, mut starts) = (Vec::<WorkItem>::new(), Vec::<ObjectKey>::new());
        for key in (0..4).map(testing::key) {
            queue.seed(now, key.clone());
            models.entry(key).or_default().timer = Some(now);
        }
        for step in steps {
            models.values_mut().for_each(|model| model.was_due |= model.is_due(now, settings));
            match step {
                QueueStep::Wake(name) => {
                    queue.wake(now, testing::key(name), outside());
                    models.entry(testing::key(name)).or_default().wakes.push(now);
                }
                QueueStep::Pass(time) => now += millis(time),
                QueueStep::Start => {
                    let due: Vec<_> = models.values().filter(|model| model.is_due(now, settings)).collect();
                    let (any_due, any_live) = (!due.is_empty(), due.iter().any(|model| !model.wakes.is_empty()));
                    let Some(item) = queue.start(now, Priority::Pass) else {
                        prop_assert!(!any_due || running.len() == concurrency, "a due key was left waiting");
                        continue;
                    };
                    let model = models.get_mut(&item.key).unwrap();
                    prop_assert!(model.was_due && !model.running);
                    let follows_another = starts.last().is_some_and(|last| last.namespace() != item.key.namespace());
                    let has_aged = starts.len() >= ready::MAX_PASSED_OVER as usize;
                    let may_go_ahead = has_aged || (item.cause == Cause::Timer && follows_another);
                    prop_assert!(model.is_live() || !any_live || may_go_ahead, "background work went ahead of a live change");
                    starts.push(item.key.clone());
                    prop_assert_eq!(item.attempt, model.failures + 1);
                    *model = Model { running: true, failures: model.failures, ..Model::default() };
                    running.push(item);
                    prop_assert!(running.len() <= concurrency);
                }
                QueueStep::Finish(position, requeue) if position < running.len() => {
                    let item = running.remove(position);
                    queue.finish(now, &item, requeue);
                    let model = models.get_mut(&item.key).unwrap();
                    model.running = false;
                    (model.failures, model.timer) = match requeue {
                        Requeue::AfterSuccess(delay) => (0, delay.map(|delay| now + delay)),
                        Requeue::ForPostponedWrite(delay) => (0, Some(now + delay)),
                        Requeue::WithBackoff(_) => (model.failures + 1, Some(now + millis(10 << model.failures.min(3)))),
                        Requeue::AfterPermanentError(delay) => (model.failures + 1, delay.map(|delay| now + delay)),
                        Requeue::Immediately => unreachable!("no step has it"),
                    };
                    model.is_retried = matches!(requeue, Requeue::WithBackoff(_) | Requeue::ForPostponedWrite(_));
                }
                QueueStep::Finish(..) => {}
            }
        }
        let at_rest = |model: &&Model| !(model.running || model.is_live() || model.failures > 0 || model.timer.is_some());
        prop_assert_eq!(queue.slots.len(), models.len() - models.values().filter(at_rest).count());
    }

    /// Each key that has run comes back at once, as `returns` says: woken, failed, or by a timer.
    #[test]
    fn no_key_waits_without_bound_however_busy_the_others_are(
        sizes in proptest::collection::vec(1..30usize, 1..5),
        returns in proptest::collection::vec(0..3u8, 1..6),
    ) {
        let (mut now, mut queue) = (Instant::now(), one_at_a_time());
        let keys = sizes.iter().enumerate().flat_map(|(namespace, size)| (0..*size).map(move |name| (namespace, name)));
        let keys = Vec::from_iter(keys.map(|(namespace, name)| ObjectKey::new(Some(&namespace.to_string()), &name.to_string())));
        keys.iter().for_each(|key| queue.seed(now, key.clone()));
        let mut last_run = vec![0; keys.len()];
        for run in 1..1500 {
            let item = queue.start(now, Priority::Pass).unwrap();
            let position = keys.iter().position(|key| *key == item.key).unwrap();
            last_run[position] = run;
            match returns[position % returns.len()] {
                0 => {
                    queue.wake(now, item.key.clone(), outside());
                    queue.finish(now, &item, Requeue::AfterSuccess(None));
                }
                1 => queue.finish(now, &item, Requeue::WithBackoff(BACKOFF)),
                _ => queue.finish(now, &item, Requeue::AfterSuccess(Some(millis(1)))),
            }
            now += BACKOFF.longest;
            for (key, last) in keys.iter().zip(&last_run) {
                // The bound depends only on the size of the key's own namespace and on the number of namespaces.
                let own = sizes[key.namespace().unwrap().parse::<usize>().unwrap()];
                let bound = own * sizes.len() * (ready::MAX_PASSED_OVER as usize + 2);
                prop_assert!(run - last <= bound, "{} has waited {} turns", key, run - last);
            }
        }
    }
}

fn one_at_a_time() -> WorkQueue {
    WorkQueue::new(QueueSettings { concurrency: 1, debounce: Duration::ZERO, max_wait: Duration::ZERO })
}

#[test]
fn a_change_or_a_timer_in_a_quiet_namespace_is_next_while_another_is_busy() {
    let (now, mut queue, quiet) = (Instant::now(), one_at_a_time(), ObjectKey::new(Some("quiet"), "a"));
    let run = |queue: &mut WorkQueue, at, timer| {
        let item = queue.start(at, Priority::Pass).unwrap();
        queue.finish(at, &item, Requeue::AfterSuccess(timer));
        item.key
    };
    (0..100).for_each(|name| queue.wake(now, ObjectKey::new(Some("busy"), &name.to_string()), outside()));
    run(&mut queue, now, None);
    queue.wake(now, quiet.clone(), outside());
    assert_eq!(run(&mut queue, now, Some(millis(5))), quiet);
    assert_ne!(run(&mut queue, now, None), quiet);
    assert_eq!(run(&mut queue, now + millis(5), None), quiet);
}

#[test]
fn a_failing_key_keeps_its_backoff_through_a_new_first_pass() {
    let mut queue = one_at_a_time();
    let now = Instant::now();
    queue.seed(now, testing::key(0));
    let item = queue.start(now, Priority::Pass).unwrap();
    queue.finish(now, &item, Requeue::WithBackoff(BACKOFF));
    queue.seed(now, testing::key(0));
    assert!(queue.start(now, Priority::Pass).is_none());
    assert_eq!(queue.start(now + millis(10), Priority::Pass).unwrap().attempt, 2);
}

#[test]
fn a_backoff_that_is_cut_short_does_not_lengthen_the_next() {
    let (now, key) = (Instant::now(), ObjectKey::new(None, "a"));
    let mut queue = one_at_a_time();
    let fail = |queue: &mut WorkQueue, at: Instant| {
        let item = queue.start(at, Priority::Pass).unwrap();
        queue.finish(at, &item, Requeue::WithBackoff(BACKOFF));
        queue.timer_of(&key).unwrap() - at
    };
    queue.seed(now, key.clone());
    for _ in 0..5 {
        queue.hurry(now);
        queue.hurry(now);
        assert_eq!(fail(&mut queue, now), millis(10));
    }
    assert_eq!(fail(&mut queue, now + millis(10)), millis(20));
    assert_eq!(queue.state_of(&key).1, 6);
}

#[test]
fn background_keys_can_be_left_to_another_taker() {
    let mut queue =
        WorkQueue::new(QueueSettings { concurrency: 2, debounce: Duration::ZERO, max_wait: Duration::ZERO });
    let now = Instant::now();
    queue.seed(now, testing::key(0));
    queue.wake(now, testing::key(1), outside());
    let started =
        [Priority::Live, Priority::Live, Priority::Pass].map(|least| Some(queue.start(now, least)?.key));
    assert_eq!(started, [Some(testing::key(1)), None, Some(testing::key(0))]);
}
