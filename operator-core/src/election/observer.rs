//! Decides when a lock may be taken. Only the local times at which this candidate saw the lock change are used.

use std::time::Duration;

use super::record::{Snapshot, Stored};
use crate::env::BootTime;

#[derive(Default)]
pub(super) struct LockObserver {
    seen: Option<Snapshot>,
    changed_at: BootTime,
    /// If a lock object is deleted, its holder does not know at once, and may keep working until this time.
    deleted_holder_until: BootTime,
}

impl LockObserver {
    pub(super) fn observe(&mut self, now: BootTime, snapshot: Snapshot) {
        let Some(Snapshot(before)) = self.seen.replace(snapshot.clone()) else {
            self.changed_at = now;
            return;
        };
        for (old, new) in before.iter().zip(&snapshot.0) {
            // A new version with the same record, as after an edit of a label, does not count as a renewal.
            let content = |part: &Option<Stored>| {
                part.as_ref().map(|stored| (stored.uid.clone(), stored.record.clone()))
            };
            if content(old) != content(new) {
                self.changed_at = now;
            }
            if let Some(old) = old.as_ref().filter(|old| !old.record.holder.is_empty())
                && new.as_ref().is_none_or(|new| new.uid != old.uid)
            {
                self.deleted_holder_until = self.deleted_holder_until.max(now + old.record.duration);
            }
        }
    }

    pub(super) fn seen(&self) -> Option<&Snapshot> {
        self.seen.as_ref()
    }

    /// The time from which `identity` may take the lock, if the lock stays as it was last seen.
    pub(super) fn free_at(&self, identity: &str) -> BootTime {
        let records = || self.seen.iter().flat_map(Snapshot::records);
        let is_unanimous = |holder: &str| records().all(|record| record.holder == holder);
        // If the objects name different holders, nobody certainly holds the lock, and every candidate waits.
        let wait = if is_unanimous("") || is_unanimous(identity) {
            Duration::ZERO
        } else {
            records().map(|record| record.duration).max().unwrap_or_default()
        };
        self.deleted_holder_until.max(self.changed_at + wait)
    }
}
