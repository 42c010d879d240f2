//! What a term has learned from its writes. It holds hashes, and an object only until that has been examined.
//!
//! The next term starts with an empty memory. As a result, a write may cost one more request, a child or a condition
//! that would have been removed may stay, and a workload that is being recreated may lose its replica count.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::fights::RepeatedWrites;
use crate::{
    cache::Record,
    diff::Fingerprint,
    types::{Digest, ExpiringMap, HashMap, HashSet, KindInfo, LONGEST_DELAY},
};

/// No watch reports the deletion of an object whose kind is not cached, so such an object's notes expire after this.
const UNCACHED_NOTES: Duration = Duration::from_hours(24);

#[derive(Default)]
pub(crate) struct WriteMemory {
    /// The notes on each object, by the object's UID and then by the writer.
    notes: ExpiringMap<Digest, Vec<(Digest, Notes)>>,
    /// By object and writer, a reply that nothing has been learned from yet, with the hash of the desired state that
    /// was sent. An entry outlasts its write only if the hook has dropped that write.
    pub(crate) unexamined_replies: ExpiringMap<Digest, (u64, Arc<Record>)>,
    /// By the child's UID, the `Owned` field whose `apply_only` last named the child.
    pub(crate) listed_by: HashMap<Digest, Digest>,
    /// The UIDs of the objects that were seen being deleted with `--cascade=orphan`. The garbage collector may remove
    /// that finalizer before the object's key runs.
    pub(crate) orphaning: HashSet<Digest>,
    /// By the owner's UID, how many creations of its children have not had a conclusive reply. Only the children that
    /// the runtime has to delete itself are counted.
    pub(crate) open_creations: HashMap<Digest, u32>,
    /// The kinds that discovery has named for the objects of sets.
    pub(crate) discovered: Vec<Arc<KindInfo>>,
    /// By owner and kind, the leftovers of sets that were reported lately.
    pub(crate) reported_leftovers: ExpiringMap<Digest, ()>,
    /// The counts of repeated writes, by controller, kind and name.
    pub(crate) repeats: ExpiringMap<Digest, RepeatedWrites>,
    /// By kind, field and empty value: whether the server ignores that value, and when the server last showed this.
    pub(crate) ignored_values: ExpiringMap<Digest, (bool, Instant)>,
    /// The objects, by kind and name, whose writes have outlasted the ordinary timeout.
    pub(crate) slow_objects: ExpiringMap<Digest, ()>,
    /// The namespaces in which the server has refused to create a child, by the owner's UID and the namespace.
    pub(crate) terminating: ExpiringMap<Digest, ()>,
    /// By kind and name, the replica count of a child that was deleted in order to be recreated.
    pub(crate) replica_counts: ExpiringMap<Digest, serde_json::Value>,
}

/// What one writer knows about one object.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct Notes {
    /// Present if the server has stored something other than what was sent.
    pub(crate) last_write: Option<LastWrite>,
    /// The conditions that the writer has set in atomic lists, where `managedFields` does not show who owns an item.
    pub(crate) conditions: Vec<Digest>,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct LastWrite {
    pub(crate) fingerprint: Fingerprint,
    /// The empty values that the server ignored in the write. They are not part of the fingerprint.
    pub(crate) empty_values: Digest,
    /// When a reply or a dry run last confirmed this result.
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
        self.orphaning.remove(&Digest::of(uid));
        self.open_creations.remove(&Digest::of(uid));
    }
}
