//! Slowing down and reporting a write that another writer keeps undoing.
//!
//! Such a write is postponed, and its key runs again when it may go. No worker waits for it, and the hook goes on.

use std::collections::BTreeSet;

use super::{at_rest::DesiredState, target::Target};
use crate::{
    cache::Record,
    diff::{Difference, FieldSet, Mismatch, compare::name_fields},
    events::ObjectRef,
    telemetry::RunEvent,
    term::RepeatedWrites,
    types::{Cause, Digest},
};

/// One write, as far as a fight is concerned.
pub(super) struct Repeat<'a> {
    pub(super) desired: &'a DesiredState<'a>,
    pub(super) current: Option<&'a Record>,
    pub(super) differences: &'a [Difference],
    /// Present for a child, whose fights are reported on its owner.
    pub(super) owner: Option<&'a ObjectRef>,
}

impl Repeat<'_> {
    /// A child is the same from one deletion to the next for as long as its owner is.
    fn hash(&self) -> u64 {
        let uid = self.owner.map(|owner| &*owner.uid).or(self.current.map(|current| &*current.uid));
        self.desired.hash ^ crate::types::digest::of_lines(uid)
    }
}

impl Target<'_> {
    /// Whether the write has to wait. If so, the key is set to run again. If not, the caller is taken to send it.
    pub(super) async fn postpones(&self, write: &Repeat<'_>) -> bool {
        let is_postponed = self.wait_in_a_fight(write).await;
        // If the reply is lost, what we know of the write before this one must not pass for the present.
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
        true
    }

    /// The write has landed.
    pub(super) fn count_write(&self, write: &Repeat) {
        // To make again what a timer finds missing, such as a Job that has expired, is no fight.
        let is_by_timer = self.cx.keyed().is_none_or(|(_, item)| item.cause == Cause::Timer);
        let (now, id, mut memory) = (self.cx.env().now(), self.repeats_id(), self.cx.term().memory());
        let known =
            memory.repeats.get(now, &id).copied().filter(|_| !(is_by_timer && write.current.is_none()));
        let mut writes = known.unwrap_or(RepeatedWrites::new(now));
        writes.record(now, write.desired.write, write.hash());
        memory.repeats.insert(now, id, writes, writes.expiry());
    }

    /// The controller has itself undone its last write, so the next one is no repeat.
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
        self.record_warning(write.owner, write.current, "WriteFight", note);
    }

    /// Names the managers that own the contested fields. One that only removes a field leaves no trace.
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
