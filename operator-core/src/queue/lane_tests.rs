//! The queue against a naive model, which scans every key on every step.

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
enum Step {
    Wake(u8),
    Pass(u64),
    Start,
    Finish(usize, Sequel),
}

fn steps() -> impl Strategy<Value = Vec<Step>> {
    let sequel = prop_oneof![
        3 => Just(Sequel::Rest(None)),
        1 => Just(Sequel::Rest(Some(millis(50)))),
        1 => Just(Sequel::Resume(millis(20))),
        2 => Just(Sequel::Retry(BACKOFF)),
        1 => Just(Sequel::Stall(None)),
        1 => Just(Sequel::Stall(Some(millis(50)))),
    ];
    let step = prop_oneof![
        (0..6u8).prop_map(Step::Wake),
        (1..30u64).prop_map(Step::Pass),
        Just(Step::Start),
        (0..3usize, sequel).prop_map(|(position, sequel)| Step::Finish(position, sequel)),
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
    /// Once a key was due, a later wake-up may or may not put it off.
    was_due: bool,
}

impl Model {
    fn is_due(&self, now: Instant, pacing: Pacing) -> bool {
        let quiet = self.wakes.last().is_some_and(|last| now >= *last + pacing.debounce);
        let overdue = self.wakes.first().is_some_and(|first| now >= *first + pacing.max_wait);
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
        let pacing = Pacing { concurrency, debounce: millis(debounce * 15), max_wait: millis(debounce * 40) };
        let (mut now, mut lane) = (Instant::now(), Lane::new(pacing));
        let mut models = BTreeMap::<ObjectKey, Model>::new();
        let mut running = Vec::<Ticket>::new();
        for key in (0..4).map(testing::key) {
            lane.seed(now, key.clone());
            models.entry(key).or_default().timer = Some(now);
        }
        for step in steps {
            models.values_mut().for_each(|model| model.was_due |= model.is_due(now, pacing));
            match step {
                Step::Wake(name) => {
                    lane.wake(now, testing::key(name), outside());
                    models.entry(testing::key(name)).or_default().wakes.push(now);
                }
                Step::Pass(time) => now += millis(time),
                Step::Start => {
                    let due: Vec<_> = models.values().filter(|model| model.is_due(now, pacing)).collect();
                    let (any_due, any_live) = (!due.is_empty(), due.iter().any(|model| model.is_live()));
                    let Some(ticket) = lane.start(now, Priority::Background) else {
                        prop_assert!(!any_due || running.len() == concurrency, "a due key was left waiting");
                        continue;
                    };
                    let model = models.get_mut(&ticket.key).unwrap();
                    prop_assert!(model.was_due && !model.running);
                    prop_assert!(model.is_live() || !any_live, "background work went ahead of a live change");
                    prop_assert_eq!(ticket.attempt, model.failures + 1);
                    *model = Model { running: true, failures: model.failures, ..Model::default() };
                    running.push(ticket);
                    prop_assert!(running.len() <= concurrency);
                }
                Step::Finish(position, sequel) if position < running.len() => {
                    let ticket = running.remove(position);
                    lane.finish(now, &ticket, sequel);
                    let model = models.get_mut(&ticket.key).unwrap();
                    model.running = false;
                    (model.failures, model.timer) = match sequel {
                        Sequel::Rest(delay) => (0, delay.map(|delay| now + delay)),
                        Sequel::Resume(delay) => (0, Some(now + delay)),
                        Sequel::Retry(_) => (model.failures + 1, Some(now + millis(10 << model.failures.min(3)))),
                        Sequel::Stall(delay) => (model.failures + 1, delay.map(|delay| now + delay)),
                        Sequel::Requeue => unreachable!("no step has it"),
                    };
                    model.is_retried = matches!(sequel, Sequel::Retry(_) | Sequel::Resume(_));
                }
                Step::Finish(..) => {}
            }
        }
        let at_rest = |model: &&Model| !(model.running || model.is_live() || model.failures > 0 || model.timer.is_some());
        prop_assert_eq!(lane.slots.len(), models.len() - models.values().filter(at_rest).count());
    }
}

#[test]
fn a_failing_key_keeps_its_backoff_through_a_new_first_pass() {
    let mut lane = Lane::new(Pacing { concurrency: 1, debounce: Duration::ZERO, max_wait: Duration::ZERO });
    let now = Instant::now();
    lane.seed(now, testing::key(0));
    let ticket = lane.start(now, Priority::Background).unwrap();
    lane.finish(now, &ticket, Sequel::Retry(BACKOFF));
    lane.seed(now, testing::key(0));
    assert!(lane.start(now, Priority::Background).is_none());
    assert_eq!(lane.start(now + millis(10), Priority::Background).unwrap().attempt, 2);
}

#[test]
fn a_backoff_that_is_cut_short_does_not_lengthen_the_next() {
    let (now, key) = (Instant::now(), ObjectKey::new(None, "a"));
    let mut lane = Lane::new(Pacing { concurrency: 1, debounce: Duration::ZERO, max_wait: Duration::ZERO });
    let fail = |lane: &mut Lane, at: Instant| {
        let ticket = lane.start(at, Priority::Background).unwrap();
        lane.finish(at, &ticket, Sequel::Retry(BACKOFF));
        lane.timer_of(&key).unwrap() - at
    };
    lane.seed(now, key.clone());
    for _ in 0..5 {
        lane.hurry(now);
        lane.hurry(now);
        assert_eq!(fail(&mut lane, now), millis(10));
    }
    assert_eq!(fail(&mut lane, now + millis(10)), millis(20));
    assert_eq!(lane.position_of(&key).1, 6);
}

#[test]
fn background_keys_can_be_left_to_another_taker() {
    let mut lane = Lane::new(Pacing { concurrency: 2, debounce: Duration::ZERO, max_wait: Duration::ZERO });
    let now = Instant::now();
    lane.seed(now, testing::key(0));
    lane.wake(now, testing::key(1), outside());
    let started =
        [Priority::Live, Priority::Live, Priority::Background].map(|least| Some(lane.start(now, least)?.key));
    assert_eq!(started, [Some(testing::key(1)), None, Some(testing::key(0))]);
}
