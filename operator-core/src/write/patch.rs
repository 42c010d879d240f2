//! A JSON merge patch of one object.

use std::sync::Arc;

use serde_json::Value;

use super::{
    at_rest::{Annotation, DesiredState},
    attempt::{Attempt, Guard},
    fight::Repeat,
    target::Target,
};
use crate::{
    cache::Record,
    client::{BodyFields, Call, Patch, body},
    diff::{compare::compare_values, fingerprint, merge::merge_patch},
    term::WriteType,
    types::ClusterError,
};

impl Target<'_> {
    /// Patches the object with the given UID, provided that `check` accepts the object. The second argument of `check`
    /// says whether the patch would change anything.
    pub(crate) async fn patch(
        &self,
        uid: &str,
        patch: BodyFields,
        check: impl Fn(&Record, bool) -> Result<(), ClusterError>,
    ) -> Result<Arc<Record>, ClusterError> {
        let patch = Value::Object(patch);
        let patched = |record: &Record| {
            let stored = self.json_of(record)?;
            let mut patched = stored.clone();
            merge_patch(&mut patched, &patch);
            // A `resourceVersion` in the patch is a precondition, so it must not count as a difference.
            patched["metadata"]["resourceVersion"] = stored["metadata"]["resourceVersion"].clone();
            Ok::<_, ClusterError>((stored, patched))
        };
        let differences_of = |record: &Record| {
            patched(record).map(|(stored, patched)| compare_values(&patched, &stored)).unwrap_or_default()
        };
        let state = DesiredState {
            write: WriteType::Patch,
            hash: fingerprint::hash(&patch),
            differences: &differences_of,
        };
        let mut attempt = Attempt::begin(self).await?;
        loop {
            let basis =
                attempt.basis().filter(|basis| *basis.uid == *uid).ok_or_else(|| self.stale("it is gone"))?;
            let (stored, patched) = patched(&basis)?;
            let differences = compare_values(&patched, &stored);
            let call = |guard| match guard {
                Guard::Version => {
                    Call::Patch(Patch::Merge(guard.body(body::into_fields(patch.clone()), Some(&basis))))
                }
                Guard::Uid => Call::Patch(guard.json_patch(&basis, &stored, &patched, &[])),
            };
            self.learn_from_dropped_write(&state, &basis);
            let is_at_rest = self
                .is_at_rest(&state, &basis, &differences, Annotation::Unusable, || call(Guard::Uid))
                .await;
            check(&basis, !is_at_rest)?;
            let repeat =
                Repeat { desired: &state, current: Some(&basis), differences: &differences, owner: None };
            if is_at_rest {
                self.note_skip();
                return Ok(basis);
            } else if self.postpones(&repeat).await {
                return Ok(basis);
            }
            let (manager, id) = (self.manager.clone(), Some(self.id_of(&state)));
            if let Some(reply) = attempt.send_as(manager, call(attempt.guard()), &differences, id).await? {
                self.count_write(&repeat);
                let left = differences_of(reply.record());
                self.learn_from_patch(&state, &differences, reply.record(), left, attempt.guard());
                return Ok(reply.record().clone());
            }
        }
    }
}
