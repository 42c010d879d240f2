//! The content of a lock, independent of the kinds of objects that store it.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;

use crate::types::Version;

/// client-go's `LeaderElectionRecord`. Its times are never used to decide whether the lock has expired.
#[derive(Clone, Debug, Default, PartialEq)]
pub(super) struct LockRecord {
    /// Empty once the lock is released.
    pub(super) holder: String,
    pub(super) duration: Duration,
    pub(super) acquired: Option<Timestamp>,
    pub(super) renewed: Option<Timestamp>,
    pub(super) transitions: i32,
}

/// One object of a lock.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Stored {
    pub(super) uid: Box<str>,
    pub(super) version: Version,
    pub(super) record: LockRecord,
}

/// Every object of a lock, in the order of writing, with the Lease last. A missing object is `None`.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Snapshot(pub(super) Vec<Option<Stored>>);

impl Snapshot {
    pub(super) fn records(&self) -> impl Iterator<Item = &LockRecord> {
        self.0.iter().flatten().map(|stored| &stored.record)
    }

    pub(super) fn lease(&self) -> Option<&Stored> {
        self.0.last()?.as_ref()
    }

    /// Whether every object exists and names `identity`.
    pub(super) fn is_held_by(&self, identity: &str) -> bool {
        self.0.iter().all(|part| part.as_ref().is_some_and(|stored| stored.record.holder == identity))
    }

    pub(super) fn holder_other_than(&self, identity: &str) -> Option<&str> {
        self.records()
            .map(|record| record.holder.as_str())
            .find(|holder| !holder.is_empty() && *holder != identity)
    }
}
