//! Holding a timeline against an invariant, and finding the objects that break it.

use std::{
    cell::RefCell,
    collections::BTreeSet,
    panic::{AssertUnwindSafe, catch_unwind},
    sync::Once,
};

use parking_lot::Mutex;

use super::{
    observer::Timeline,
    state::{Resource, Snapshot, State},
};
use crate::naming::{Address, Territory};

thread_local! {
    /// There while this thread checks an invariant. It takes the panic, which is then not printed.
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// Above this many objects, the story is not narrowed to the culprits.
const MOST_SUSPECTS: usize = 500;

pub(super) struct Invariant<'a> {
    check: &'a (dyn Fn(&State) + Sync),
    asked: Mutex<BTreeSet<Resource>>,
}

pub(super) struct Violation {
    /// What the invariant said, and where.
    pub(super) message: String,
    /// How many transitions lead up to it.
    pub(super) length: usize,
    /// The objects without any one of which it would hold, or fail otherwise.
    pub(super) culprits: BTreeSet<Address>,
}

impl<'a> Invariant<'a> {
    pub(super) fn new(check: &'a (dyn Fn(&State) + Sync)) -> Self {
        static HOOK: Once = Once::new();
        HOOK.call_once(|| {
            let usual = std::panic::take_hook();
            std::panic::set_hook(Box::new(move |panic| {
                let place = panic.location().map(|place| format!("{place}: ")).unwrap_or_default();
                let note = |caught: &mut String| {
                    *caught = format!("{place}{}", panic.payload_as_str().unwrap_or("it panicked"))
                };
                if CAUGHT.try_with(|caught| caught.borrow_mut().as_mut().map(note)).ok().flatten().is_none() {
                    usual(panic);
                }
            }));
        });
        let invariant = Self { check, asked: Mutex::default() };
        // Most invariants ask for all their kinds at once, and so need not be run again to learn of them.
        invariant.complaint(&Snapshot::new(), &Snapshot::new(), &Territory::default());
        invariant
    }

    /// The kinds that it has asked for so far.
    pub(super) fn kinds(&self) -> BTreeSet<Resource> {
        self.asked.lock().clone()
    }

    /// The first state that breaks it.
    pub(super) fn first_violation(&self, timeline: &Timeline, territory: &Territory) -> Option<Violation> {
        let (mut before, mut objects) = (timeline.start.clone(), timeline.start.clone());
        for length in 0..=timeline.transitions.len() {
            if let Some(transition) = length.checked_sub(1).and_then(|last| timeline.transitions.get(last)) {
                before.clone_from(&objects);
                transition.apply_to(&mut objects);
            }
            if let Some(message) = self.complaint(&objects, &before, territory) {
                let culprits = self.culprits(objects, before, territory, &message);
                return Some(Violation { message, length, culprits });
            }
        }
        None
    }

    /// Leaves out one object after another, for as long as the same assertion still fails.
    fn culprits(
        &self,
        mut objects: Snapshot,
        mut before: Snapshot,
        territory: &Territory,
        message: &str,
    ) -> BTreeSet<Address> {
        let place = |message: &str| message.split(": ").next().map(str::to_owned);
        let mut suspects: BTreeSet<_> = objects.keys().chain(before.keys()).cloned().collect();
        let is_narrowed = suspects.len() <= MOST_SUSPECTS;
        suspects.retain(|suspect| {
            let [mut fewer, mut fewer_before] = [&objects, &before].map(Clone::clone);
            let _ = (fewer.remove(suspect), fewer_before.remove(suspect));
            let still_fails = is_narrowed
                && self
                    .complaint(&fewer, &fewer_before, territory)
                    .is_some_and(|other| place(&other) == place(message));
            if still_fails {
                (objects, before) = (fewer, fewer_before);
            }
            !still_fails
        });
        suspects
    }

    fn complaint(&self, objects: &Snapshot, before: &Snapshot, territory: &Territory) -> Option<String> {
        CAUGHT.set(Some("it panicked".into()));
        let outcome = catch_unwind(AssertUnwindSafe(|| {
            (self.check)(&State { objects, before, territory, asked: &self.asked })
        }));
        CAUGHT.take().filter(|_| outcome.is_err())
    }
}
