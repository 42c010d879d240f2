//! What a hook has said of a write, and the updates that must not be refused for what the stored object already breaks.

use serde::Deserialize;
use serde_json::Value;

use crate::{context::Remarks, runtime::HookFailure, types::ClusterError, webhook::ReviewedObjects};

pub(super) struct AdmissionResult {
    /// With the JSON Patch of a hook that has edited the object.
    pub(super) result: Result<Option<Vec<u8>>, HookFailure>,
    pub(super) remarks: Remarks,
}

impl AdmissionResult {
    /// A rule on who may write would say the same of the stored object. It must still keep that user from removing a
    /// finalizer, or from adding an owner, which can each end the object.
    pub(super) fn may_be_waived_for(&self, update: &LifecycleUpdate) -> bool {
        let is_plain_yes = matches!(self.result, Ok(None)) && self.remarks.denials.is_empty();
        !is_plain_yes && (update.only_adds_finalizers || !self.remarks.depends_on_user)
    }

    /// Takes out what the hook also says of the stored object, and so not of this update.
    pub(super) fn beyond(mut self, of_stored: &Self) -> Self {
        self.remarks.denials.retain(|denial| !of_stored.remarks.denials.contains(denial));
        let is_old = match (&self.result, &of_stored.result) {
            // These are not the object's fault, and the hook may not have reached its rules.
            (Err(HookFailure::Timeout(_)), _) => false,
            (Err(HookFailure::Error(error)), _) if error.downcast_ref::<ClusterError>().is_some() => false,
            (Err(failure), Err(earlier)) => failure.to_string() == earlier.to_string(),
            // A new default would turn the update into one of the spec, which a validating hook could then deny.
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
    /// Then no hook is asked, since an object must be able to go whatever it breaks.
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
