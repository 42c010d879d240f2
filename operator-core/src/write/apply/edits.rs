//! Tells a user's edit of an owner, which is never paced, from every other reason to change the owner's workload.
//!
//! An edit can take several steps, as when a hook waits for a backup before it changes the image. So the first apply
//! after an edit labels the workload, and the edit lasts until a run succeeds and removes the label. A label that
//! another version of the operator has set is dropped, or an upgrade would at once restart the workloads of all the
//! owners that are stuck in an edit.

use std::sync::Arc;

use serde_json::{Value, json};

use super::pacing::{Pacing, is_in_template};
use crate::{
    cache::Record,
    client::{Call, Patch, body},
    context::LiveCx,
    diff::{Difference, FieldPath, fingerprint, versions::changed_fields},
    types::{ClusterError, KindInfo, ObjectKey, marks},
    write::{
        attempt::{Attempt, Guard},
        children::Owner,
        target::Target,
    },
};

/// The value for [`marks::OWNER_REVISION`].
pub(super) fn revision_of(owner: &Owner) -> String {
    let hash = |value: Value| format!("{:016x}", fingerprint::hash(&value));
    let metadata = hash(json!(Vec::from_iter(labels_and_annotations(owner))));
    let spec = match owner.meta.generation {
        Some(generation) => generation.to_string(),
        // A hash of a Secret's data would let someone test a guess.
        None if owner.kind.is_secret() => owner.meta.resource_version.clone().unwrap_or_default(),
        None => {
            let content = |name| cached(owner).and_then(|record| record.field::<Value>(&[name]));
            hash(json!([content("spec"), content("data"), content("binaryData"), metadata]))
        }
    };
    format!("{spec}/{metadata}")
}

pub(super) fn label_path() -> FieldPath {
    FieldPath::of_fields(["metadata", "labels", marks::EDIT_IN_PROGRESS])
}

impl Pacing<'_> {
    /// Labels `body` if it is a step of an edit. Only a hook that returns can say when the edit is over.
    pub(super) fn label_any_edit(
        &self,
        current: Option<&Record>,
        differences: &[Difference],
        body: &mut Value,
    ) {
        let is_deferred = self.owner.cx.children().is_some();
        if is_deferred && current.is_some_and(|workload| self.is_edited(workload, differences)) {
            label_path().set(body, json!(self.limit.version_hash));
        }
    }

    /// The value of the workload's label, if this version has set it.
    pub(super) fn edit_in_progress<'w>(&self, workload: &'w Record) -> Option<&'w str> {
        workload.label(marks::EDIT_IN_PROGRESS).filter(|value| *value == self.limit.version_hash)
    }

    /// Whether the owner has been edited since the workload was last applied, or an earlier edit is still in
    /// progress. An edit of its labels or annotations
    /// counts only if one of their values goes into the pod template, since tools relabel many owners in an upgrade.
    pub(super) fn is_edited(&self, workload: &Record, differences: &[Difference]) -> bool {
        if self.edit_in_progress(workload).is_some() {
            return true;
        }
        let Some(recorded) = workload.annotation(marks::OWNER_REVISION) else { return self.is_unobserved() };
        let is_copied = |found: &Difference| {
            let desired = found.desired.as_ref().filter(|_| is_in_template(found));
            let values = desired.map(|desired| changed_fields(None, Some(desired))).unwrap_or_default();
            labels_and_annotations(self.owner)
                .any(|(_, value)| values.iter().any(|it| it.new == Some(&json!(value))))
        };
        recorded.split('/').next() != self.revision.split('/').next()
            || (recorded != self.revision && differences.iter().any(is_copied))
    }

    /// Whether the owner's status describes an earlier generation.
    fn is_unobserved(&self) -> bool {
        let status: Value = cached(self.owner).and_then(|owner| owner.field(&["status"])).unwrap_or_default();
        let parts = status["conditions"].as_array().into_iter().flatten().chain([&status]);
        let observed = parts.filter_map(|part| part["observedGeneration"].as_i64()).max();
        observed.is_some() && observed < self.owner.meta.generation
    }
}

fn cached(owner: &Owner) -> Option<Arc<Record>> {
    owner.cx.cached(&owner.kind, &ObjectKey::of(owner.meta)).flatten()
}

/// The owner's labels and annotations, without those that the runtime or kubectl maintains.
fn labels_and_annotations<'o>(owner: &Owner<'o>) -> impl Iterator<Item = (&'o String, &'o String)> {
    let all = [&owner.meta.labels, &owner.meta.annotations].into_iter().flatten().flatten();
    all.filter(|(key, _)| !key.starts_with("operator-core/") && !key.ends_with("/last-applied-configuration"))
}

/// Removes the label from the workloads of a run that has succeeded. Unlike an annotation, a label does not change a
/// Deployment's generation, so the Deployment stays ready.
pub(crate) async fn finish_edits(
    cx: &LiveCx,
    workloads: Vec<(Arc<KindInfo>, Arc<Record>)>,
) -> Result<(), ClusterError> {
    for (kind, workload) in workloads {
        let target = Target::named(cx, &kind, workload.key.clone());
        let removal = body::into_fields(json!({"metadata": {"labels": {marks::EDIT_IN_PROGRESS: null}}}));
        let patch = Patch::Merge(Guard::Uid.body(removal, Some(&workload)));
        Attempt::on_any_version(&target, workload).send(Call::Patch(patch), &[]).await?;
    }
    Ok(())
}
