//! What a term has learned from its writes. It holds hashes, and never a copy of an object.
//!
//! The next term starts without it. A write may then cost one more request, a child or a condition may stay that would have
//! been removed, and a workload that is being made again may lose its replica count.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use super::fights::RepeatedWrites;
use crate::{
    diff::Fingerprint,
    types::{Digest, ExpiringMap, LONGEST_DELAY},
};

/// No watch reports the deletion of an object whose kind is not cached, so its notes are kept this long.
const UNCACHED_NOTES: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(crate) struct WriteMemory {
    /// By the object's UID, and then by the writer.
    notes: ExpiringMap<Digest, Vec<(Digest, Notes)>>,
    /// By the child's UID, the field whose `apply_only` last named it.
    pub(crate) listed_by: HashMap<Digest, Digest>,
    /// By controller, kind and name.
    pub(crate) repeats: ExpiringMap<Digest, RepeatedWrites>,
    /// By kind, field and empty value: whether to send it changes nothing, and when the server showed that.
    pub(crate) ignored_values: ExpiringMap<Digest, (bool, Instant)>,
    /// The objects, by kind and name, whose writes have outlasted the ordinary timeout.
    pub(crate) slow_objects: ExpiringMap<Digest, ()>,
    /// By the owner's UID and the namespace: those in which the server has refused to create a child.
    pub(crate) terminating: ExpiringMap<Digest, ()>,
    /// By kind and name, the replica count of a child that was deleted to be made again.
    pub(crate) replica_counts: ExpiringMap<Digest, serde_json::Value>,
}

/// What one writer knows about one object.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Notes {
    /// Present if the server has stored something other than what was sent.
    pub(crate) last_write: Option<LastWrite>,
    /// The conditions that the writer has set in atomic lists, where `managedFields` cannot tell whose they are.
    pub(crate) conditions: Vec<Digest>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LastWrite {
    pub(crate) fingerprint: Fingerprint,
    /// The empty values that the server ignored in it, which are no part of the fingerprint.
    pub(crate) empty_values: Digest,
    /// When a reply or a dry run last showed this.
    pub(crate) shown_at: Instant,
}

impl WriteMemory {
    pub(crate) fn notes(&mut self, now: Instant, uid: &str, writer: Digest) -> Notes {
        let found =
            self.notes.get(now, &Digest::of(uid)).and_then(|all| all.iter().find(|(of, _)| *of == writer));
        found.map(|(_, notes)| notes.clone()).unwrap_or_default()
    }

    pub(crate) fn edit_notes(
        &mut self,
        now: Instant,
        uid: &str,
        writer: Digest,
        is_cached: bool,
        edit: impl FnOnce(&mut Notes),
    ) {
        let mut notes = self.notes(now, uid, writer);
        edit(&mut notes);
        let mut all = self.notes.remove(&Digest::of(uid)).unwrap_or_default();
        all.retain(|(of, _)| *of != writer);
        all.extend((notes != Notes::default()).then_some((writer, notes)));
        if !all.is_empty() {
            all.shrink_to_fit();
            let lifetime = if is_cached { LONGEST_DELAY } else { UNCACHED_NOTES };
            self.notes.insert(now, Digest::of(uid), all, now + lifetime);
        }
    }

    pub(crate) fn forget(&mut self, uid: &str) {
        self.notes.remove(&Digest::of(uid));
        self.listed_by.remove(&Digest::of(uid));
    }
}
