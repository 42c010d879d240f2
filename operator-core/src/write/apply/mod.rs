//! Server-side apply of one object, for a child or for a `Writer`.
//!
//! An ordinary apply takes one request, or none. Some need more: a [`takeover`] of fields beforehand, a [`repair`] if
//! the server refuses the apply, and a patch of our [`annotations`] afterwards if the server has rewritten fields. If
//! the apply still fails, [`refusal`] explains why. An apply that restarts a workload can be held back by
//! [`pacing`], unless it follows from one of a user's [`edits`].

mod annotations;
mod edits;
mod pacing;
mod refusal;
mod repair;
mod takeover;

use std::{
    borrow::Cow,
    sync::{Arc, OnceLock},
};

use serde_json::{Value, json};

use self::repair::{Repair, Repaired, keep_as_stored};
use super::{
    at_rest::{DesiredState, FINGERPRINT_PREFIX},
    attempt::{Attempt, Guard},
    fight::Repeat,
    target::Target,
};
use crate::{
    cache::Record,
    client::{BodyFields, Call, body},
    diff::{
        Difference, FieldPath, FieldSet, Mismatch,
        compare::{compare, empties_a_collection, name_fields},
        fingerprint, merge, unchanged,
    },
    events::ObjectRef,
    term::WriteType,
    types::{ClusterError, managers},
};

pub(crate) use self::{
    annotations::{ChildAnnotation, annotation_path},
    edits::finish_edits,
    pacing::Pacing,
    refusal::Refusal,
};

/// Decides, before each try, whether the object that is there may be written.
pub(crate) trait Precondition: Sync {
    /// `Ok(false)` leaves the object as it is, with no error.
    fn allows(&self, current: Option<&Record>) -> impl Future<Output = Result<bool, ClusterError>> + Send;
}

impl<Check: Fn(Option<&Record>) -> Result<(), ClusterError> + Sync> Precondition for Check {
    async fn allows(&self, current: Option<&Record>) -> Result<bool, ClusterError> {
        self(current).map(|()| true)
    }
}

pub(crate) struct Apply<'a> {
    pub(crate) target: Target<'a>,
    /// What the hook set, with a child's owner reference.
    desired: Value,
    /// The `metadata` that the hook set, if any.
    hooks_metadata: Option<Value>,
    /// The result of [`hash`](Self::hash), which most applies never need.
    hash: OnceLock<u64>,
    pub(super) marks: Vec<ChildAnnotation>,
    pub(super) owner: Option<ObjectRef>,
    /// Whether each write records what was desired, so that `recreate` can tell when that changes.
    pub(super) records_desired: bool,
    /// Present for a workload whose restarts are paced.
    pub(super) pacing: Option<Pacing<'a>>,
    /// Whether the handle has the right to create objects.
    may_create: bool,
}

/// One stored version of the object (null if it does not exist), the desired object, and their differences.
struct Comparison<'a> {
    stored: Value,
    desired: Cow<'a, Value>,
    differences: Vec<Difference>,
}

/// How far the tries of one apply have come.
#[derive(Default)]
struct Progress {
    has_claimed_restart: bool,
    has_taken_over: bool,
    /// The fields that are sent as they are stored. They are looked for after the first refusal.
    kept_as_stored: Option<Vec<Difference>>,
    /// The refusal that calls for a repair.
    refusal: Option<ClusterError>,
    /// Whether a repair was looked for ahead of any refusal, and none was found.
    has_looked_ahead: bool,
    has_repaired: bool,
}

impl<'a> Apply<'a> {
    pub(crate) fn new(target: Target<'a>, mut desired: BodyFields, may_create: bool) -> Self {
        // A hook may have copied fingerprint annotations from another object.
        body::retain_annotations(&mut desired, |key| !key.starts_with(FINGERPRINT_PREFIX));
        Self {
            target,
            hooks_metadata: desired.get("metadata").cloned(),
            desired: desired.into(),
            hash: OnceLock::new(),
            marks: Vec::new(),
            owner: None,
            records_desired: false,
            pacing: None,
            may_create,
        }
    }

    /// The hash of what the hook set. It leaves out the owner references and our own labels, since a restore gives the
    /// same owner another UID.
    fn hash(&self) -> u64 {
        *self.hash.get_or_init(|| fingerprint::hash_members(self.hooks_members()))
    }

    /// The hash without a Secret's data, which is safe to store in an annotation.
    fn public_hash(&self) -> u64 {
        if !self.target.kind.is_secret() {
            return self.hash();
        }
        let public = self.hooks_members().filter(|(name, _)| *name != "data");
        fingerprint::hash_members(public.chain([("data", &Value::Null)]))
    }

    fn hooks_members(&self) -> impl Iterator<Item = (&str, &Value)> {
        let members = self.desired.as_object().into_iter().flatten().map(|(name, value)| (&**name, value));
        let metadata = self.hooks_metadata.as_ref().map(|metadata| ("metadata", metadata));
        members.filter(|(name, _)| *name != "metadata").chain(metadata)
    }

    /// Sets the owner references and our own labels.
    pub(super) fn set_owner(&mut self, owner: ObjectRef, references: Vec<Value>, labels: &[(&str, String)]) {
        if !references.is_empty() {
            FieldPath::of_fields(["metadata", "ownerReferences"]).set(&mut self.desired, references.into());
        }
        for (key, value) in labels {
            FieldPath::of_fields(["metadata", "labels", key]).set(&mut self.desired, json!(value));
        }
        self.owner = Some(owner);
    }

    /// The object as it would be sent if there were none yet.
    pub(crate) fn as_new_object(&self) -> Value {
        let Target { kind, key, .. } = &self.target;
        body::identified(body::into_fields(self.annotated(&self.comparison_with_nothing())), kind, key).into()
    }

    /// Returns the object as the server has it, or `None` if its creation has to wait.
    pub(crate) async fn run(&self, precondition: &impl Precondition) -> Result<Option<Arc<Record>>, Refusal> {
        let current = self.target.newest_known().await?;
        if current.as_deref().is_some_and(|current| self.is_unchanged(current)) {
            precondition.allows(current.as_deref()).await?;
            self.target.note_skip();
            return Ok(current);
        }
        Box::pin(self.compare_and_send(Attempt::from(&self.target, current), precondition)).await
    }

    /// Whether a quick look proves that `current` is as desired, with all the annotations in `marks`.
    fn is_unchanged(&self, current: &Record) -> bool {
        let metadata = (!self.marks.is_empty()).then(|| {
            let mut metadata = self.desired["metadata"].clone();
            for ChildAnnotation { key, value, .. } in &self.marks {
                FieldPath::of_fields(["annotations", key]).set(&mut metadata, json!(value));
            }
            metadata
        });
        let owned = self.target.applied_fields(current, false);
        self.pacing.as_ref().is_none_or(|pacing| pacing.edit_in_progress(current).is_none())
            && current.read_json(|json| unchanged::has_object(json, &self.desired, metadata.as_ref(), &owned))
    }

    async fn compare_and_send(
        &self,
        mut attempt: Attempt<'_>,
        precondition: &impl Precondition,
    ) -> Result<Option<Arc<Record>>, Refusal> {
        let target = &self.target;
        let differences_of =
            |record: &Record| self.compare(Some(record)).map(|found| found.differences).unwrap_or_default();
        let state = DesiredState { write: WriteType::Apply, hash: self.hash(), differences: &differences_of };
        let mut progress = Progress::default();
        loop {
            let basis = attempt.basis();
            let (current, comparison) = (basis.as_deref(), self.compare(basis.as_deref())?);
            if !precondition.allows(current).await? {
                target.note_skip();
                return Ok(basis);
            }
            if let Some(current) = &basis {
                let rewrites = target.learn_from_dropped_write(&state, current);
                if self.is_at_rest(&state, current, &comparison).await {
                    target.note_skip();
                    return Ok(Some(self.with_fingerprint(current.clone(), &rewrites).await));
                }
            }
            let differences = &comparison.differences;
            let repeat = Repeat { desired: &state, current, differences, owner: self.owner.as_ref() };
            if !progress.has_repaired && target.postpones(&repeat).await {
                return Ok(basis);
            }
            if let Some((pacing, current)) = self.pacing.as_ref().zip(basis.as_ref())
                && !progress.has_claimed_restart
            {
                progress.has_claimed_restart =
                    Box::pin(self.claim_any_restart(pacing, current, &comparison)).await?;
            }
            let mut body = self.annotated(&comparison);
            self.pacing.iter().for_each(|pacing| pacing.label_any_edit(current, differences, &mut body));
            keep_as_stored(&mut body, progress.kept_as_stored.as_deref().unwrap_or_default());
            if let Some(current) =
                current.filter(|current| self.needs_preparing(current, &comparison, &progress))
            {
                if Box::pin(self.prepare(&mut attempt, current, &comparison, &body, &mut progress)).await? {
                    target.count_write(&repeat);
                }
                continue;
            }
            let call = Call::Patch(target.apply_patch(body, current, attempt.guard()));
            match attempt.send_as(target.manager.clone(), call, differences, Some(target.id_of(&state))).await
            {
                Ok(None) => {}
                Ok(Some(reply)) => {
                    if !progress.has_repaired {
                        target.count_write(&repeat);
                    }
                    let reply = reply.record();
                    if progress.has_taken_over {
                        self.note_unplanned_removals(reply, differences);
                    }
                    let rewrites = target.learn_from(&state, differences, reply, differences_of(reply));
                    return Ok(Some(self.with_fingerprint(reply.clone(), &rewrites).await));
                }
                // The server names no field when a value does not parse.
                Err(error)
                    if error.is_failed_validation() && error.code == Some(500) && !differences.is_empty() =>
                {
                    return Err(error
                        .and(format_args!("The write was to change {}", name_fields(differences)))
                        .into());
                }
                Err(error) if current.is_none() || error.refused.is_empty() || progress.has_repaired => {
                    return Err(refusal::with_remedy(error, &[]).into());
                }
                Err(error) => Box::pin(self.note_refusal(error, &comparison, &mut progress)).await,
            }
        }
    }

    fn compare(&self, current: Option<&Record>) -> Result<Comparison<'_>, ClusterError> {
        let Some(current) = current else { return Ok(self.comparison_with_nothing()) };
        let (target, stored, mut desired) =
            (&self.target, self.target.json_of(current)?, Cow::Borrowed(&self.desired));
        let mut owned = target.applied_fields(current, false);
        if owned.field("metadata").is_some_and(|metadata| metadata.field("annotations").is_some()) {
            owned.remove(&annotation_path(&target.fingerprint_key()).0);
        }
        for ChildAnnotation { key, value, is_urgent } in &self.marks {
            if *is_urgent || annotation_path(key).get(&stored).is_some() {
                annotation_path(key).set(desired.to_mut(), json!(value));
            }
        }
        if let Some(edit) = self.pacing.as_ref().and_then(|pacing| pacing.edit_in_progress(current)) {
            edits::label_path().set(desired.to_mut(), json!(edit));
        }
        let mut differences = compare(&desired, &stored, &owned);
        // Dropping the replica count would reset it to its default, so we keep applying the stored count until an
        // autoscaler sets it. A count of 0 is dropped, because no autoscaler would raise it.
        if differences.iter().any(|found| found.mismatch == Mismatch::Unwanted)
            && let Some(path) =
                target.replicas_path().filter(|path| owned.at(path).is_some() && path.get(&desired).is_none())
            && let Some(count) = path.get(&stored).filter(|count| **count != 0)
        {
            path.set(desired.to_mut(), count.clone());
            differences = compare(&desired, &stored, &owned);
        }
        Ok(Comparison { stored, desired, differences })
    }

    /// A child that was deleted to be made again gets its old replica count, unless the hook sets one.
    fn comparison_with_nothing(&self) -> Comparison<'_> {
        let (target, mut desired) = (&self.target, Cow::Borrowed(&self.desired));
        let now = target.cx.env().now();
        let count = target.cx.term().memory().replica_counts.get(now, &target.object_id()).cloned();
        if let Some(count) = count
            && let Some(path) = target.replicas_path().filter(|path| path.get(&desired).is_none())
        {
            path.set(desired.to_mut(), count);
        }
        Comparison { stored: Value::Null, desired, differences: Vec::new() }
    }

    async fn is_at_rest(
        &self,
        state: &DesiredState<'_>,
        current: &Record,
        comparison: &Comparison<'_>,
    ) -> bool {
        let differences = &comparison.differences;
        let call =
            || Call::Patch(self.target.apply_patch(self.annotated(comparison), Some(current), Guard::Uid));
        differences.is_empty()
            || self
                .target
                .is_at_rest(state, current, differences, self.annotation(current, comparison), call)
                .await
    }

    /// Plans the try after a refusal. That try sends the stored values of the fields that admission has rewritten. If
    /// there are no such fields, it attempts a repair.
    async fn note_refusal(&self, error: ClusterError, comparison: &Comparison<'_>, progress: &mut Progress) {
        if progress.kept_as_stored.is_none() && self.may_create && error.code == Some(422) {
            progress.kept_as_stored =
                self.target.rewritten_on_creation(&comparison.desired, &comparison.stored).await;
            let mut body = Value::clone(&comparison.desired);
            keep_as_stored(&mut body, progress.kept_as_stored.as_deref().unwrap_or_default());
            if body != *comparison.desired {
                return;
            }
        }
        progress.refusal = Some(error);
    }

    fn needs_preparing(&self, current: &Record, comparison: &Comparison<'_>, progress: &Progress) -> bool {
        let Comparison { desired, differences, .. } = comparison;
        let would_store_null = || {
            !self.target.kind.is_built_in()
                && !progress.has_looked_ahead
                && empties_a_collection(desired, differences)
        };
        self.needs_takeover(current, comparison, progress)
            || (!progress.has_repaired && (progress.refusal.is_some() || would_store_null()))
    }

    fn needs_takeover(&self, current: &Record, comparison: &Comparison<'_>, progress: &Progress) -> bool {
        let drops_a_field =
            || comparison.differences.iter().any(|found| found.mismatch == Mismatch::Unwanted);
        let is_first_apply =
            self.owner.is_some() && current.applied_by(&self.target.manager, false).is_none();
        !progress.has_taken_over && (is_first_apply || (current.may_have_predecessor && drops_a_field()))
    }

    /// Takes the next step that must precede an apply of `body`: a live read, a takeover or a repair. Returns whether a
    /// repair has written our change.
    async fn prepare(
        &self,
        attempt: &mut Attempt<'_>,
        current: &Record,
        comparison: &Comparison<'_>,
        body: &Value,
        progress: &mut Progress,
    ) -> Result<bool, Refusal> {
        let (target, Comparison { stored, differences, .. }) = (&self.target, comparison);
        let Some(entries) = attempt.managed_fields() else {
            attempt.read_live().await?;
            return Ok(false);
        };
        if self.needs_takeover(current, comparison, progress) {
            let owner_uid = self.owner.as_ref().map(|owner| &*owner.uid);
            progress.has_taken_over =
                match target.takeover(current, entries, differences, owner_uid, attempt.guard()) {
                    Some(patch) => attempt.send(Call::Patch(patch), &[]).await?.is_some(),
                    None => true,
                };
            return Ok(false);
        }
        let others = FieldSet::of_entries(entries.iter().filter(|entry| !target.is_our_apply(entry)));
        let (schema, repairer) =
            (target.schema().await?, target.written_by(target.manager_with(managers::REPAIR)));
        let repair = Repair {
            target: &repairer,
            current,
            stored,
            desired: body,
            others: &others,
            schema: schema.root(),
        };
        let owned = target.applied_fields(current, false);
        let merged = merge::apply(stored, body, &owned, &others, FieldSet::EMPTY, schema.root());
        // With no schema, the merge has taken every list for atomic, and so has dropped others' items.
        let repaired = if schema.is_known() { repair.find(merged.clone()).await? } else { None };
        match (repaired, progress.refusal.clone()) {
            (Some(Repaired { object, removed }), _) => {
                let patch =
                    attempt.guard().json_patch(current, stored, &object, &["/metadata/ownerReferences"]);
                // The apply that follows changes no value. It makes our manager the owner of the fields.
                progress.has_repaired =
                    attempt.send_as(repairer.manager, Call::Patch(patch), differences, None).await?.is_some();
                if progress.has_repaired {
                    self.report_removal(current, &removed);
                }
            }
            (None, None) => progress.has_looked_ahead = true,
            (None, Some(error)) => {
                return Err(self
                    .refusal(error, &repair, &merged, differences, progress.kept_as_stored.as_deref())
                    .await);
            }
        }
        Ok(progress.has_repaired)
    }

    /// In a plan, the dry run of an apply does not see the takeover before it, and so keeps the fields that a real
    /// apply would remove.
    fn note_unplanned_removals(&self, reply: &Record, differences: &[Difference]) {
        let Target { cx, kind, key, .. } = &self.target;
        let Some(overlay) = &cx.api().overlay else { return };
        let planned = self.target.json_of(reply).unwrap_or_default();
        for Difference { path, .. } in differences.iter().filter(|found| found.mismatch == Mismatch::Unwanted)
        {
            if path.get(&planned).is_some() {
                let kind = &kind.kind;
                overlay.withhold(format_args!(
                    "show the removal of {path} from {kind} {key}, which another manager shares"
                ));
            }
        }
    }

    /// Logs the fields that a repair has removed and records an Event, so that whoever set them can find out why they
    /// are gone.
    fn report_removal(&self, current: &Record, removed: &[FieldPath]) {
        let Target { kind, key, manager, .. } = &self.target;
        if !removed.is_empty() {
            let fields = Vec::from_iter(removed.iter().map(|path| format!("`{path}`"))).join(", ");
            let note = format!(
                "{manager} removed {fields} from {} {key}, because the server refused its own fields beside that",
                kind.kind
            );
            tracing::info!("{note}");
            self.target.record_warning(self.owner.as_ref(), Some(current), "FieldRemoved", note);
        }
    }
}
