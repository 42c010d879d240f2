//! Decides whether an object is "at rest": a write would change nothing, even if the stored object differs from the
//! desired one.
//!
//! The server and its webhooks fill in, rewrite and drop fields. No table could list all such rewrites, so they are
//! learned from replies: the differences that are left after a write are remembered as a fingerprint. While the desired
//! object and those differences stay the same, there is nothing to send. If no fingerprint settles the question, a dry
//! run does.

use std::{sync::Arc, time::Duration};

use serde_json::Value;

use super::{attempt::Guard, definition::TRUSTED_FOR, target::Target};
use crate::{
    cache::Record,
    client::Call,
    context::LiveCx,
    diff::{
        Difference, Fingerprint, Mismatch,
        compare::is_zero,
        fingerprint::{hash_paths, hash_values},
    },
    term::{LastWrite, Notes, WriteType},
    types::{Digest, ErrorKind, digest},
};

/// The prefix of the annotations that hold fingerprints. Each field manager has its own annotation.
pub(crate) const FINGERPRINT_PREFIX: &str = "operator-core/fingerprint-";

/// For this long after an init hook or a task starts, its writes are treated like those of a key's first pass.
const START_OF_A_TASK: Duration = Duration::from_mins(1);

/// How long the reply to a dropped write is kept for the hook's next run.
const UNEXAMINED_REPLY_LIFETIME: Duration = Duration::from_hours(1);

/// What a hook has asked to be stored in one object.
pub(super) struct DesiredState<'a> {
    pub(super) write: WriteType,
    pub(super) hash: u64,
    /// Finds where a given version of the object differs from the desired state.
    pub(super) differences: &'a (dyn Fn(&Record) -> Vec<Difference> + Sync),
}

/// Identifies one writer's [`DesiredState`] for one object, in the task that sends the write.
#[derive(Clone, Copy)]
pub(super) struct DesiredId {
    object_and_writer: Digest,
    hash: u64,
}

impl DesiredId {
    /// Keeps `reply` until the writer has learned from it, which a later run does if the hook has dropped the write.
    pub(super) fn keep_reply(self, cx: &LiveCx, reply: Arc<Record>) {
        let now = cx.env().now();
        let (entry, expiry) = ((self.hash, reply), now + UNEXAMINED_REPLY_LIFETIME);
        cx.term().memory().unexamined_replies.insert(now, self.object_and_writer, entry, expiry);
    }
}

/// What the object's fingerprint annotation says about its present differences from the desired state.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Annotation {
    /// The differences are the server's rewrites of this desired state.
    Matches,
    Differs,
    /// The annotation cannot record the differences, as for a status or a Secret's data.
    Unusable,
}

impl Target<'_> {
    /// Whether the write can be skipped. `differences` are between `current` and `desired`. `call` builds the request
    /// for a dry run, and must not depend on the object's version.
    pub(super) async fn is_at_rest(
        &self,
        desired: &DesiredState<'_>,
        current: &Record,
        differences: &[Difference],
        annotation: Annotation,
        call: impl FnOnce() -> Call,
    ) -> bool {
        if differences.is_empty() {
            return true;
        }
        let empty_values = self.empty_values_among(differences);
        let are_ignored = Vec::from_iter(empty_values.iter().map(|value| self.is_ignored(*value)));
        if are_ignored.contains(&Some(false)) {
            return false;
        }
        let rewrites = self.rewrites_among(differences);
        let present = LastWrite {
            fingerprint: desired.fingerprint(&rewrites),
            empty_values: Digest::of(&empty_values),
            shown_at: self.cx.env().now(),
        };
        let last = self.notes(&current.uid, desired.write).last_write;
        let remembered = last.filter(|last| last.fingerprint == present.fingerprint);
        let is_known_rewrite = remembered.is_some() || annotation == Annotation::Matches;
        let is_explained = is_known_rewrite || rewrites.is_empty();
        if is_explained {
            // The server may start to keep a field that it used to drop, so a dry run checks that from time to time.
            let has_dropped = rewrites.iter().any(|rewrite| is_absent(rewrite));
            if has_dropped {
                self.depend_on_definition();
            }
            let was_shown = |last: LastWrite| {
                last.empty_values == present.empty_values && self.is_still_true(last.shown_at)
            };
            if !(has_dropped || are_ignored.contains(&None)) || remembered.is_some_and(was_shown) {
                return true;
            }
        } else if annotation != Annotation::Unusable
            || last.is_some()
            || !rewrites.iter().all(|found| may_be_a_rewrite(found))
            || !self.is_first_look()
        {
            return false;
        }

        let needs_check =
            |found: &&Difference| !is_explained || is_absent(found) || self.empty_value(found).is_some();
        let mut to_check = differences.iter().filter(needs_check);
        let is_at_rest = match Box::pin(self.dry_run(call())).await {
            Ok(result) => {
                let left = (desired.differences)(&result);
                self.learn_empty_values(differences, &left);
                to_check.all(|found| left.contains(found))
            }
            Err(error) if error.kind() == ErrorKind::Unavailable => {
                return is_known_rewrite && to_check.all(is_absent);
            }
            // The write would be refused too, as when admission has extended a field that cannot change.
            Err(_) => is_known_rewrite && to_check.all(is_absent),
        };
        let last_write = Some(present).filter(|_| is_at_rest && !rewrites.is_empty());
        self.edit_notes(&current.uid, desired.write, |notes| notes.last_write = last_write);
        is_at_rest
    }

    /// Learns from the differences that are `left` in the `reply` to a write, which was meant to remove the differences
    /// `sent`. Returns the fields that the server has rewritten.
    pub(super) fn learn_from(
        &self,
        desired: &DesiredState,
        sent: &[Difference],
        reply: &Record,
        left: Vec<Difference>,
    ) -> Vec<Difference> {
        self.take_unexamined_reply(desired);
        self.learn_empty_values(sent, &left);
        let rewrites = self.rewrites_among(&left);
        let last_write = (!rewrites.is_empty()).then(|| LastWrite {
            fingerprint: desired.fingerprint(&rewrites),
            empty_values: Digest::of(self.empty_values_among(&left)),
            shown_at: self.cx.env().now(),
        });
        self.edit_notes(&reply.uid, desired.write, |notes| notes.last_write = last_write);
        if rewrites.iter().any(|rewrite| is_absent(rewrite)) {
            self.depend_on_definition();
        }
        rewrites.into_iter().cloned().collect()
    }

    /// As [`learn_from`](Self::learn_from), for a status or a patch. A write without the version guard may have landed
    /// after another writer changed a field that we did not send. That change must not be learned as a rewrite by the
    /// server.
    pub(super) fn learn_from_patch(
        &self,
        desired: &DesiredState,
        sent: &[Difference],
        reply: &Record,
        left: Vec<Difference>,
        guard: Guard,
    ) {
        let was_sent = |found: &Difference| sent.iter().any(|sent| sent.path.overlaps(&found.path));
        if guard == Guard::Version || left.iter().all(was_sent) {
            self.learn_from(desired, sent, reply, left);
        }
    }

    /// As [`learn_from`](Self::learn_from), for an earlier write of `desired` to `current` that the hook has dropped.
    /// Without this, a hook that never waits long enough would send the same write for ever.
    pub(super) fn learn_from_dropped_write(
        &self,
        desired: &DesiredState,
        current: &Record,
    ) -> Vec<Difference> {
        match self.take_unexamined_reply(desired) {
            Some((hash, reply)) if hash == desired.hash && reply.uid == current.uid => {
                self.learn_from(desired, &[], &reply, (desired.differences)(&reply))
            }
            _ => Vec::new(),
        }
    }

    pub(super) fn id_of(&self, desired: &DesiredState) -> DesiredId {
        let object_and_writer = Digest::of((self.kind, &self.key, &self.manager, desired.write));
        DesiredId { object_and_writer, hash: desired.hash }
    }

    fn take_unexamined_reply(&self, desired: &DesiredState) -> Option<(u64, Arc<Record>)> {
        self.cx.term().memory().unexamined_replies.remove(&self.id_of(desired).object_and_writer)
    }

    fn empty_values_among(&self, differences: &[Difference]) -> Vec<Digest> {
        differences.iter().filter_map(|found| self.empty_value(found)).collect()
    }

    /// The differences that a fingerprint covers: all except the empty values that the server may ignore.
    pub(super) fn rewrites_among<'d>(&self, differences: &'d [Difference]) -> Vec<&'d Difference> {
        differences.iter().filter(|found| self.empty_value(found).is_none()).collect()
    }

    /// The key of the annotation that holds our manager's fingerprint.
    pub(super) fn fingerprint_key(&self) -> String {
        format!("{FINGERPRINT_PREFIX}{:08x}", digest::of_lines([&*self.manager]) >> 32)
    }

    pub(super) fn notes(&self, uid: &str, write: WriteType) -> Notes {
        self.cx.term().memory().notes(self.cx.env().now(), uid, Digest::of((&self.manager, write)))
    }

    pub(super) fn edit_notes(&self, uid: &str, write: WriteType, edit: impl FnOnce(&mut Notes)) {
        let (now, is_cached) = (self.cx.env().now(), self.is_cached_kind());
        self.cx.term().memory().edit_notes(now, uid, Digest::of((&self.manager, write)), is_cached, edit);
    }

    /// Identifies a difference that may only be an empty value which the server ignores.
    ///
    /// A built-in kind leaves out `readOnly: false`, and nobody owns an empty keyed list. Neither behaviour depends on
    /// the object, so one reply settles it for the whole kind, and no object needs a fingerprint for it.
    fn empty_value(&self, difference: &Difference) -> Option<Digest> {
        let value = difference.desired.as_ref().filter(|value| is_zero(value))?;
        let may_be_ignored = match difference.mismatch {
            Mismatch::Missing => self.kind.is_built_in(),
            Mismatch::Unowned => value.is_array() && (difference.stored.is_some() || self.kind.is_built_in()),
            Mismatch::Changed | Mismatch::Unwanted => false,
        };
        let field = || (self.kind, Vec::from_iter(difference.path.names()), value.to_string());
        may_be_ignored.then(|| Digest::of((field(), difference.mismatch == Mismatch::Missing)))
    }

    fn is_ignored(&self, value: Digest) -> Option<bool> {
        let (is_ignored, learned_at) =
            *self.cx.term().memory().ignored_values.get(self.cx.env().now(), &value)?;
        self.is_still_true(learned_at).then_some(is_ignored)
    }

    /// Records that the server ignores the empty values that are `left` after a write, and stores the others that were
    /// `sent`.
    fn learn_empty_values(&self, sent: &[Difference], left: &[Difference]) {
        let now = self.cx.env().now();
        for (differences, is_ignored) in [(sent, false), (left, true)] {
            for value in self.empty_values_among(differences) {
                self.cx.term().memory().ignored_values.insert(
                    now,
                    value,
                    (is_ignored, now),
                    now + TRUSTED_FOR,
                );
            }
        }
    }

    /// Whether an earlier term may have made the last write, in which case this term has not seen the reply.
    fn is_first_look(&self) -> bool {
        let is_early = match self.cx.keyed() {
            Some((_, item)) => item.first_pass,
            None => self.cx.env().now() < self.cx.trace().began + START_OF_A_TASK,
        };
        is_early && !self.has_written_lately()
    }
}

impl DesiredState<'_> {
    fn fingerprint(&self, rewrites: &[&Difference]) -> Fingerprint {
        let differences = match self.write {
            WriteType::Apply => hash_paths(rewrites.iter().copied()),
            WriteType::Status | WriteType::Patch => hash_values(rewrites.iter().copied()),
        };
        Fingerprint { desired: self.hash, differences }
    }
}

fn is_absent(difference: &Difference) -> bool {
    difference.desired.is_some() && difference.stored.is_none()
}

/// Whether the server could have caused the difference. If not, a dry run would only put off the write.
fn may_be_a_rewrite(difference: &Difference) -> bool {
    let length = |side: &Option<Value>| side.as_ref()?.as_array().map(Vec::len);
    matches!(difference.mismatch, Mismatch::Changed | Mismatch::Missing)
        && !matches!(difference.path.names().next_back(), Some("observedGeneration" | "lastTransitionTime"))
        && length(&difference.desired)
            .zip(length(&difference.stored))
            .is_none_or(|(desired, stored)| desired <= stored)
}

/// Whether all that happened between two versions of an object is that a fingerprint was stored.
pub(super) fn differs_only_in_fingerprints(old: &Record, new: &Record) -> bool {
    let [old, new] = [old, new].map(|record| {
        let mut object: Value = serde_json::from_str(&record.json()).ok()?;
        // Objects from a list response lack `apiVersion` and `kind`. A Deployment's generation also counts changes of
        // its annotations.
        object.as_object_mut()?.retain(|name, _| name != "apiVersion" && name != "kind");
        let metadata = object.get_mut("metadata")?.as_object_mut()?;
        metadata.retain(|name, _| name != "resourceVersion" && name != "generation");
        let annotations = metadata.entry("annotations").or_insert_with(|| serde_json::Map::new().into());
        annotations.as_object_mut()?.retain(|key, _| !key.starts_with(FINGERPRINT_PREFIX));
        Some(object)
    });
    old.is_some() && old == new
}
