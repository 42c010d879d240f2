//! Checks an invariant on each state of a timeline, and finds the objects that break the invariant.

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
    /// This is `Some` while the thread is in `catch_quietly`. The panic hook then stores the panic's message here
    /// instead of printing it.
    static CAUGHT: RefCell<Option<String>> = const { RefCell::new(None) };
}

/// If a state has more objects than this, the failure report is not narrowed to the objects that break the invariant.
const MOST_SUSPECTS: usize = 500;

pub(crate) struct Invariant<'a> {
    check: &'a (dyn Fn(&State) + Sync),
    asked: Mutex<BTreeSet<Resource>>,
    sees_members: bool,
}

pub(crate) struct Violation {
    /// The location and the message of the invariant's panic.
    pub(crate) message: String,
    /// How many transitions of the timeline lead to the state that breaks the invariant.
    pub(crate) length: usize,
    /// The objects that are needed for this failure. Without any one of them, the invariant would hold or would fail at
    /// a different assertion.
    pub(crate) culprits: BTreeSet<Address>,
}

impl<'a> Invariant<'a> {
    pub(crate) fn new(check: &'a (dyn Fn(&State) + Sync), sees_members: bool) -> Self {
        let invariant = Self { check, asked: Mutex::default(), sees_members };
        // Call the invariant on an empty state to learn which kinds it reads. Most invariants read all their kinds on
        // every call, so this usually saves repeating the scenario with more kinds observed.
        invariant.complaint(&Snapshot::new(), &Snapshot::new(), &Territory::default());
        invariant
    }

    /// The kinds that the invariant has read so far.
    pub(crate) fn kinds(&self) -> BTreeSet<Resource> {
        self.asked.lock().clone()
    }

    /// Finds the first state of `timeline` that breaks the invariant.
    pub(crate) fn first_violation(&self, timeline: &Timeline, territory: &Territory) -> Option<Violation> {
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

    /// Finds the objects that the failure needs, by removing each object in turn if the same assertion still fails
    /// without it.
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
        catch_quietly(|| {
            (self.check)(&State {
                objects,
                before,
                territory,
                asked: &self.asked,
                member: None,
                has_members: self.sees_members,
            })
        })
        .err()
    }
}

/// Calls `work`. If it panics, returns the location and the message of the panic instead of printing them.
pub(crate) fn catch_quietly<T>(work: impl FnOnce() -> T) -> Result<T, String> {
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
    CAUGHT.set(Some(String::new()));
    let outcome = catch_unwind(AssertUnwindSafe(work));
    let caught = CAUGHT.take().filter(|caught| !caught.is_empty());
    outcome.map_err(|_| caught.unwrap_or_else(|| "it panicked".into()))
}
