//! Keeps a key from being woken by its own writes.
//!
//! A watch can deliver a write before the reply does. So while a write is in flight, changes to its object are
//! deferred. The reply then shows which change was the write itself, and the other changes wake the key.

use std::{sync::Arc, time::Instant};

use crate::{
    cache::{Change, Observation, Record},
    types::{ChangedObject, KindInfo, ObjectKey},
};

/// The object of a write. `key` is `None` if the name is not known beforehand, as with `generateName`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct WriteTarget {
    pub(crate) kind: Arc<KindInfo>,
    pub(crate) key: Option<ObjectKey>,
}

impl WriteTarget {
    pub(crate) fn new(kind: &Arc<KindInfo>, key: &ObjectKey) -> Self {
        Self { kind: kind.clone(), key: Some(key.clone()).filter(|key| !key.name().is_empty()) }
    }
}

/// A write of a run, with the member cluster that it goes to if that is not the cluster of the run's key.
#[derive(Clone, PartialEq)]
pub(crate) struct OwnWrite {
    pub(crate) target: WriteTarget,
    pub(crate) member: Option<Arc<str>>,
}

impl OwnWrite {
    fn covers(&self, object: &ChangedObject) -> bool {
        let WriteTarget { kind, key } = &self.target;
        key.as_ref().is_none_or(|key| *key == object.key)
            && *kind == object.kind
            && self.member == object.member
    }
}

#[derive(Clone, Copy)]
pub(crate) enum WriteEffect<'a> {
    /// The write changed `basis` into `reply`. The write was conditional on the version of `basis`, so `reply` holds no
    /// other writer's change.
    Changed { basis: Option<&'a Record>, reply: &'a Observation },
    /// The write changed nothing, or nothing that can be told apart from other writers' changes.
    None,
    /// There was no conclusive reply, so the write may have landed or may still land.
    Unknown,
}

/// A change to an object that the run is writing to.
pub(super) struct DeferredChange {
    pub(super) at: Instant,
    pub(super) object: ChangedObject,
    change: Change,
}

impl DeferredChange {
    fn is_caused_by(&self, effect: WriteEffect) -> bool {
        let WriteEffect::Changed { basis, reply } = effect else { return false };
        match (reply, &self.change.old, &self.change.new) {
            // A relist can skip versions, and its change then includes someone else's write before ours.
            (_, Some(old), _) if !basis.is_some_and(|basis| basis.is_same_version(&old.record)) => false,
            (Observation::Present(record), _, Some(new)) => new.record.is_same_version(record),
            (Observation::Gone(record), Some(old), None) => old.record.uid == record.uid,
            _ => false,
        }
    }
}

/// The writes that one run has in flight.
#[derive(Default)]
pub(super) struct OwnWrites {
    pub(super) in_flight: Vec<OwnWrite>,
    pub(super) deferred: Vec<DeferredChange>,
}

impl OwnWrites {
    /// Defers `change` if a write in flight may have caused it, and returns whether it did so.
    pub(super) fn defer(&mut self, at: Instant, object: &ChangedObject, change: &Change) -> bool {
        let is_written = self.in_flight.iter().any(|write| write.covers(object));
        if is_written {
            self.deferred.push(DeferredChange { at, object: object.clone(), change: change.clone() });
        }
        is_written
    }

    /// Ends a write. Returns the deferred changes that are now known to be someone else's.
    pub(super) fn end(&mut self, ended: &OwnWrite, effect: WriteEffect) -> Vec<DeferredChange> {
        let Self { in_flight, deferred } = self;
        in_flight.iter().position(|write| write == ended).map(|position| in_flight.swap_remove(position));
        deferred.retain(|change| !change.is_caused_by(effect));
        deferred
            .extract_if(.., |change| !in_flight.iter().any(|write| write.covers(&change.object)))
            .collect()
    }
}
