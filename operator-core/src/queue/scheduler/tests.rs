//! The scheduler, driven by hand: which keys a change, a write or a notification wakes.

use k8s_openapi::api::core::v1::ConfigMap;

use super::*;
use crate::{
    cache::{entry::Entry, record::Observation},
    queue::{triggers::Keys, work_queue::KeyState},
    testing::{self, key},
};

const OWN: StoreId = StoreId(0);
const OTHER: StoreId = StoreId(1);

fn own_write() -> OwnWrite {
    OwnWrite { target: crate::queue::WriteTarget::new(&KindInfo::of::<ConfigMap>(), &key(0)), member: None }
}
const QUEUE: QueueId = QueueId(0);
const DONE: Outcome = Outcome::Done { every: None };
const BACKOFF: Backoff = Backoff::new(Duration::from_secs(10), Duration::from_secs(10));

/// One queue for the objects of the store `OWN`, and a clock that stands still.
struct Fixture {
    scheduler: Scheduler,
    now: Instant,
}

impl Fixture {
    fn new() -> Self {
        let mut scheduler = Scheduler::default();
        let trigger = Trigger { store: OWN, parts: None, keys: Keys::Objects { reports_gone: true } };
        scheduler.add_queue(
            trigger,
            QueueSettings { concurrency: 8, debounce: Duration::ZERO, max_wait: Duration::ZERO },
        );
        Self { scheduler, now: Instant::now() }
    }

    /// The object `name` goes from one resource version to another. `None` means that it does not exist.
    fn change(&mut self, store: StoreId, name: u8, old: Option<u64>, new: Option<u64>) {
        let [old, new] = [old, new].map(|version| version.map(|version| entry(name, version)));
        self.scheduler.changed(
            self.now,
            &KindInfo::of::<ConfigMap>(),
            store,
            &Change { key: key(name), old, new },
            Relevance { is_key: true, was_key: false, is_member: true },
        );
    }

    /// Starts a run of the key `name`.
    fn run(&mut self, name: u8) -> RunId {
        self.scheduler.wake(self.now, QueueKey { queue: QUEUE, key: key(name) }, Cause::Outside);
        let (id, item) = self.scheduler.start(self.now, QUEUE, Priority::Pass).unwrap();
        assert_eq!(item.key, key(name));
        id
    }

    fn finish(&mut self, run: &RunId, outcome: Outcome) {
        self.scheduler.finish(self.now, run, outcome);
    }

    fn state_of(&self, name: u8) -> KeyState {
        self.scheduler.queue(QUEUE).unwrap().keys.state_of(&key(name)).0
    }

    fn read(&mut self, run: &RunId, name: u8) {
        self.scheduler.depend(run, Dependency { store: OTHER, scope: ReadScope::Name(key(name)) });
    }

    /// The run writes its own object, from version 1 to `written`. The watch delivers `watched` before the reply.
    fn write(&mut self, run: &RunId, written: u64, watched: &[(u64, u64)]) {
        let target = own_write();
        self.scheduler.run(run).unwrap().begin_write(target.clone());
        watched.iter().for_each(|(old, new)| self.change(OWN, 0, Some(*old), Some(*new)));
        let (basis, reply) = (entry(0, 1), Observation::Present(entry(0, written).record.clone()));
        self.scheduler.end_write(
            run,
            &target,
            WriteEffect::Changed { basis: Some(&basis.record), reply: &reply },
        );
    }
}

fn entry(name: u8, version: u64) -> Arc<Entry> {
    Arc::new(testing::grouping_decoder().entry(testing::record(name, "uid", version, Some(0))))
}

fn failure() -> Outcome {
    Outcome::Retry { backoff: BACKOFF, error: "no".into(), is_quiet: false }
}

#[test]
fn a_change_wakes_its_own_key_and_marks_the_queue_dirty_unless_the_key_is_not_ours() {
    let mut fixture = Fixture::new();
    let change = Change { key: key(1), old: None, new: Some(entry(1, 1)) };
    fixture.scheduler.changed(
        fixture.now,
        &KindInfo::of::<ConfigMap>(),
        OWN,
        &change,
        Relevance { is_key: false, was_key: false, is_member: true },
    );
    fixture.change(OTHER, 1, None, Some(1));
    assert_eq!((fixture.state_of(1), fixture.scheduler.take_dirty()), (KeyState::AtRest, vec![]));
    fixture.change(OWN, 1, None, Some(1));
    assert_eq!((fixture.state_of(1), fixture.scheduler.take_dirty()), (KeyState::Due, vec![QUEUE]));
}

#[test]
fn a_key_is_woken_by_other_writers_during_its_write_and_not_by_that_write() {
    let cases: [(&[_], _); 4] = [
        (&[], KeyState::AtRest),
        (&[(1, 2)], KeyState::AtRest),
        (&[(1, 2), (2, 3)], KeyState::Due),
        // A relist brings someone else's version 1 and our version 2 as one change.
        (&[(0, 2)], KeyState::Due),
    ];
    for (watched, expected) in cases {
        let mut fixture = Fixture::new();
        let run = fixture.run(0);
        fixture.write(&run, 2, watched);
        fixture.finish(&run, DONE);
        assert_eq!(fixture.state_of(0), expected, "{watched:?}");
    }
}

#[test]
fn a_change_wakes_the_key_if_the_run_ends_before_its_write_has_a_reply() {
    let mut fixture = Fixture::new();
    let run = fixture.run(0);
    fixture.scheduler.run(&run).unwrap().begin_write(own_write());
    fixture.change(OWN, 0, Some(1), Some(2));
    fixture.finish(&run, DONE);
    assert_eq!(fixture.state_of(0), KeyState::Due);
}

#[test]
fn a_success_replaces_what_a_key_depends_on_and_a_failure_adds_to_it() {
    for (outcome, is_woken) in [(DONE, false), (failure(), true)] {
        let mut fixture = Fixture::new();
        let first = fixture.run(0);
        fixture.read(&first, 5);
        fixture.finish(&first, DONE);
        let second = fixture.run(0);
        fixture.finish(&second, outcome);
        fixture.change(OTHER, 5, None, Some(1));
        assert_eq!(fixture.state_of(0) == KeyState::Due, is_woken);
    }
}

#[test]
fn a_context_that_outlives_its_run_has_no_effect_on_the_next() {
    let mut fixture = Fixture::new();
    let first = fixture.run(0);
    fixture.finish(&first, DONE);
    let second = fixture.run(0);
    fixture.read(&first, 5);
    fixture.scheduler.wait_for(&first, "pool".into());
    fixture.finish(&second, DONE);
    fixture.change(OTHER, 5, None, Some(1));
    fixture.scheduler.notify(fixture.now, None, &"pool".into(), Waiters::All);
    assert_eq!(fixture.state_of(0), KeyState::AtRest);
}

#[test]
fn a_failed_run_waits_for_the_shorter_of_its_backoff_and_its_timer_and_keeps_its_error_until_a_success() {
    for (asked, expected) in [(None, 10_000), (Some(60_000), 10_000), (Some(1000), 1000), (Some(0), 500)] {
        let mut fixture = Fixture::new();
        let run = fixture.run(0);
        asked.inspect(|millis| {
            fixture.scheduler.run(&run).unwrap().rerun_after(Duration::from_millis(*millis))
        });
        fixture.finish(&run, failure());
        assert_eq!(fixture.scheduler.next_due(QUEUE), Some(fixture.now + Duration::from_millis(expected)));
        for (outcome, errors) in [(Outcome::Interrupted, 1), (DONE, 0)] {
            let run = fixture.run(0);
            fixture.finish(&run, outcome);
            assert_eq!(fixture.scheduler.queue(QUEUE).unwrap().errors.len(), errors);
        }
    }
}

#[test]
fn a_notification_goes_to_the_next_waiter_if_a_change_also_woke_the_first() {
    for (is_changed, expected) in [(false, KeyState::AtRest), (true, KeyState::Due)] {
        let mut fixture = Fixture::new();
        for name in [0, 1] {
            let run = fixture.run(name);
            fixture.scheduler.wait_for(&run, "pool".into());
            fixture.finish(&run, DONE);
        }
        fixture.scheduler.notify(fixture.now, None, &"pool".into(), Waiters::One);
        is_changed.then(|| fixture.change(OWN, 0, Some(1), Some(2)));
        let (run, _) = fixture.scheduler.start(fixture.now, QUEUE, Priority::Pass).unwrap();
        fixture.finish(&run, DONE);
        assert_eq!(fixture.state_of(1), expected);
    }
}

#[test]
fn each_deleted_object_is_kept_for_on_gone_in_order() {
    let mut fixture = Fixture::new();
    [1, 3].into_iter().for_each(|version| fixture.change(OWN, 0, Some(version), None));
    let seen = [(); 3].map(|()| {
        let oldest = fixture.scheduler.queue(QUEUE).unwrap().oldest_deleted(&key(0));
        fixture.scheduler.pop_deleted(&QueueKey { queue: QUEUE, key: key(0) });
        oldest?.record.version.number()
    });
    assert_eq!(seen, [Some(1), Some(3), None]);
}

#[test]
fn a_paused_queue_takes_only_the_keys_that_have_something_to_drop() {
    let mut fixture = Fixture::new();
    let run = fixture.run(0);
    fixture.read(&run, 5);
    fixture.finish(&run, DONE);
    fixture.scheduler.set_paused(QUEUE, true);
    [0, 1].into_iter().for_each(|name| fixture.change(OWN, name, Some(1), None));
    assert_eq!([0, 1].map(|name| fixture.state_of(name)), [KeyState::Due, KeyState::AtRest]);
    assert!(fixture.scheduler.queue(QUEUE).unwrap().oldest_deleted(&key(0)).is_none());
}
