//! Detects a fight, in which another writer keeps undoing one of our writes, and slows down and reports that write.
//!
//! The write is postponed, and its key is requeued for the end of the delay. No worker waits for the write, and the
//! hook continues.

use std::{collections::BTreeSet, sync::Arc};

use super::{at_rest::DesiredState, target::Target};
use crate::{
    cache::Record,
    context::LiveCx,
    diff::{Difference, FieldSet, Mismatch, compare::name_fields},
    events::ObjectRef,
    telemetry::{ObjectName, RunEvent, incidents::Fight},
    term::RepeatedWrites,
    types::{Cause, Digest, KindInfo, ObjectKey},
};

/// The details of one write that are needed to detect and report a fight.
pub(super) struct Repeat<'a> {
    pub(super) desired: &'a DesiredState<'a>,
    pub(super) current: Option<&'a Record>,
    pub(super) differences: &'a [Difference],
    /// Present for a child, whose fights are reported on its owner.
    pub(super) owner: Option<&'a ObjectRef>,
}

impl Repeat<'_> {
    /// Identifies the write. A child uses its owner's UID, so that the hash stays the same when the child is deleted
    /// and recreated.
    fn hash(&self) -> u64 {
        let uid = self.owner.map(|owner| &*owner.uid).or(self.current.map(|current| &*current.uid));
        self.desired.hash ^ crate::types::digest::of_lines(uid)
    }
}

impl Target<'_> {
    /// Whether the write has to wait. If so, the key is requeued. If not, the caller is expected to send the write.
    pub(super) async fn postpones(&self, write: &Repeat<'_>) -> bool {
        let is_postponed = self.wait_in_a_fight(write).await;
        // Forget the previous write's fingerprint. If this write's reply is lost, that fingerprint would be mistaken
        // for current.
        if let Some(current) = write.current.filter(|_| !is_postponed) {
            self.edit_notes(&current.uid, write.desired.write, |notes| notes.last_write = None);
        }
        is_postponed
    }

    async fn wait_in_a_fight(&self, write: &Repeat<'_>) -> bool {
        // A task is not woken by changes, so it sets its own pace.
        let Some((_, item)) = self.cx.keyed() else { return false };
        let fight =
            self.cx.term().memory().repeats.get(self.cx.env().now(), &self.repeats_id()).and_then(|writes| {
                let pause = writes.pause(self.cx.env().now(), write.desired.write, write.hash())?;
                let flags = [&mut writes.is_reported, &mut writes.is_logged]
                    .map(|flag| std::mem::replace(flag, true));
                Some((pause, flags))
            });
        let Some((pause, [is_reported, is_logged])) = fight else { return false };
        if !is_reported {
            Box::pin(self.report_fight(write, is_logged)).await;
        }
        if pause.is_zero() || item.is_hurried {
            return false;
        }
        self.cx.note(|| RunEvent::Postponed(format!("{} {}", self.kind.kind, self.key)));
        self.cx.with_run(|run| run.postpone(pause));
        if write.owner.is_some() {
            self.note_unwritten("another writer keeps undoing the write");
        }
        true
    }

    /// Counts a successful write towards detecting a fight.
    pub(super) fn count_write(&self, write: &Repeat) {
        // Recreating an object that a timer run finds missing, such as an expired Job, is not a fight.
        let is_by_timer = self.cx.keyed().is_none_or(|(_, item)| item.cause == Cause::Timer);
        let (now, id, mut memory) = (self.cx.env().now(), self.repeats_id(), self.cx.term().memory());
        let known =
            memory.repeats.get(now, &id).copied().filter(|_| !(is_by_timer && write.current.is_none()));
        let mut writes = known.unwrap_or(RepeatedWrites::new(now));
        writes.record(now, write.desired.write, write.hash());
        memory.repeats.insert(now, id, writes, writes.expiry());
    }

    /// Resets the count when the controller has itself undone its last write, so that the next write is not taken for a
    /// repeat.
    pub(super) fn forget_repeats(&self) {
        self.cx.term().memory().repeats.remove(&self.repeats_id());
    }

    pub(super) fn has_written_lately(&self) -> bool {
        self.cx.term().memory().repeats.get(self.cx.env().now(), &self.repeats_id()).is_some()
    }

    fn repeats_id(&self) -> Digest {
        Digest::of((self.cx.manager(), self.kind, &self.key))
    }

    async fn report_fight(&self, write: &Repeat<'_>, is_logged: bool) {
        let object = format!("{} {}", self.kind.kind, self.key);
        let (what, remedy) = match write.current {
            None => (
                format!("another writer keeps deleting {object}"),
                "Stop that writer, or stop making the object",
            ),
            Some(_) => {
                // Where we still own a field that differs, it is the server that has rewritten it.
                let mut contested = self.rewrites_among(write.differences);
                if contested.iter().any(|found| found.mismatch == Mismatch::Unowned) {
                    contested.retain(|found| found.mismatch == Mismatch::Unowned);
                }
                let (others, fields) =
                    (self.name_competitors(write.differences).await, name_fields(contested));
                (format!("{others} keeps changing {fields} of {object}"), "Let only one of the two set it")
            }
        };
        let note = format!("{what}, and {} keeps undoing that, ever more slowly. {remedy}", self.manager);
        self.cx.meters().fights.inc();
        if !is_logged {
            tracing::warn!("{note}");
        }
        if let Some(history) = &self.cx.term().telemetry().history {
            let named = |kind: &Arc<KindInfo>, key: &ObjectKey, cx: &LiveCx| ObjectName {
                kind: kind.clone(),
                key: key.clone(),
                member: cx.term().member_name(),
            };
            let owner = write.owner.map(|owner| named(&owner.kind, &owner.key, self.cx.home()));
            let (object, at) = (named(self.kind, &self.key, self.cx), self.cx.env().now());
            history.lock().incidents.add_fight(Fight { object, owner, note: note.clone(), at });
        }
        self.record_warning(write.owner, write.current, "WriteFight", note);
    }

    /// Names the managers that own the contested fields. A manager that only removes a field does not appear in
    /// `managedFields`.
    async fn name_competitors(&self, differences: &[Difference]) -> String {
        let (_, entries) = self.read_with_managers().await.ok().flatten().unzip();
        let others = entries.iter().flatten().filter(|entry| {
            let fields = FieldSet::of_entries([*entry]);
            entry.manager.as_deref() != Some(&self.manager)
                && differences.iter().any(|found| fields.touches(&found.path))
        });
        let names =
            BTreeSet::from_iter(others.filter_map(|entry| Some(format!("{:?}", entry.manager.as_ref()?))));
        match names.is_empty() {
            true => "another writer".into(),
            false => format!("the field manager {}", Vec::from_iter(names).join(" or ")),
        }
    }
}
