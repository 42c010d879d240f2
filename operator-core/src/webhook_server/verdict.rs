//! The result of an admission hook. An update that changes only finalizers or owners is not refused for a rule that the
//! stored object already breaks.

use serde::Deserialize;
use serde_json::Value;

use crate::{context::AdmissionNotes, runtime::HookFailure, types::ClusterError, webhook::ReviewedObjects};

pub(super) struct AdmissionResult {
    /// On success, the JSON Patch if the hook has edited the object.
    pub(super) result: Result<Option<Vec<u8>>, HookFailure>,
    pub(super) notes: AdmissionNotes,
}

impl AdmissionResult {
    /// Whether the result may be waived if the hook says the same of the stored object. A rule that depends on the user
    /// would say the same, but must still stop that user from removing a finalizer or adding an owner. Either change
    /// can cause the object's deletion.
    pub(super) fn may_be_waived_for(&self, update: &LifecycleUpdate) -> bool {
        let is_plain_yes = matches!(self.result, Ok(None)) && self.notes.denials.is_empty();
        !is_plain_yes && (update.only_adds_finalizers || !self.notes.depends_on_user)
    }

    /// Removes the denials, the error or the patch that the hook also produces for the stored object, since this update
    /// did not cause them.
    pub(super) fn beyond(mut self, of_stored: &Self) -> Self {
        self.notes.denials.retain(|denial| !of_stored.notes.denials.contains(denial));
        let is_old = match (&self.result, &of_stored.result) {
            // Timeouts and API errors are not caused by the object, and the hook may not have reached its rules.
            (Err(HookFailure::Timeout(_)), _) => false,
            (Err(HookFailure::Error(error)), _) if error.downcast_ref::<ClusterError>().is_some() => false,
            (Err(failure), Err(earlier)) => failure.to_string() == earlier.to_string(),
            // Applying a new default would make the update change the spec, which a validating hook could then deny.
            (Ok(Some(patch)), Ok(Some(earlier))) => paths_in(patch) == paths_in(earlier),
            _ => false,
        };
        if is_old { Self { result: Ok(None), ..self } } else { self }
    }
}

fn paths_in(patch: &[u8]) -> Vec<Value> {
    let operations: Vec<Value> = serde_json::from_slice(patch).unwrap_or_default();
    operations.into_iter().map(|mut operation| operation["path"].take()).collect()
}

/// An update that changes an object's finalizers or owner references, and nothing else.
pub(super) struct LifecycleUpdate {
    /// The update only removes finalizers from an object that is being deleted. No hook is called then, because a
    /// deletion must be able to finish whatever rules the object breaks.
    pub(super) only_releases_deleted: bool,
    only_adds_finalizers: bool,
}

impl LifecycleUpdate {
    pub(super) fn of(ReviewedObjects { new, old }: ReviewedObjects) -> Option<Self> {
        let split = |json: &str| {
            let mut object: Value = serde_json::from_str(json).ok()?;
            let metadata = object.get_mut("metadata")?.as_object_mut()?;
            metadata.remove("managedFields");
            let finalizers =
                metadata.remove("finalizers").and_then(|list| Vec::<String>::deserialize(list).ok());
            Some((finalizers.unwrap_or_default(), metadata.remove("ownerReferences"), object))
        };
        let mentions_either =
            |json: &str| json.contains("\"finalizers\"") || json.contains("\"ownerReferences\"");
        let old = old.filter(|old| mentions_either(old) || mentions_either(new))?;
        let ((finalizers_before, owners_before, old), (finalizers, owners, new)) = (split(old)?, split(new)?);
        let only_releases_deleted = old["metadata"].get("deletionTimestamp").is_some()
            && owners == owners_before
            && finalizers.iter().all(|name| finalizers_before.contains(name));
        let only_adds_finalizers =
            owners == owners_before && finalizers_before.iter().all(|name| finalizers.contains(name));
        (new == old && (finalizers != finalizers_before || owners != owners_before))
            .then_some(Self { only_releases_deleted, only_adds_finalizers })
    }
}
