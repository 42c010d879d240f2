//! Showing how a hook's last run has ended, as a condition that is `True` after a success.
//!
//! Like an error condition, it is written by a separate field manager. `kubectl wait` compares the condition's
//! `observedGeneration` with the object's generation. Flux reads `status.observedGeneration` and `Stalled` as well.

use serde_json::json;

use crate::{
    cache::{Record, SharedStore},
    client::BodyFields,
    types::{ClusterError, Conditions, conditions::CONDITIONS, managers},
    write::target::Target,
};

/// The condition type that stands for the object as a whole.
pub(crate) const READY: &str = "Ready";

pub(crate) const WAITING: &str = "Waiting";
pub(crate) const CHILD_FAILED: &str = "ChildFailed";
pub(crate) const RECONCILE_FAILED: &str = "ReconcileFailed";
pub(crate) const DELETING: &str = "Deleting";
const RECONCILED: &str = "Reconciled";

/// Why an object's condition is `False`.
pub(crate) struct NotDone {
    pub(crate) reason: String,
    pub(crate) message: String,
    /// Whether the hook is not retried until something changes.
    pub(crate) is_stalled: bool,
}

impl Target<'_> {
    /// Sets the condition `type_`, which is `True` unless the run is `not_done`. `seen` is the object as the run found
    /// it in `store`.
    pub(crate) async fn show_readiness(
        &self,
        store: &SharedStore,
        seen: &Record,
        type_: &str,
        not_done: Option<&NotDone>,
    ) -> Result<(), ClusterError> {
        // The hook's own value wins, or the two writes would undo each other in every run.
        let parts = self.cx.own_status().take();
        let is_hooks =
            |type_: &str| parts.iter().any(|parts| parts.condition_types.iter().any(|set| set == type_));
        // Only one controller can speak for the whole object, and on another project's kind that is theirs.
        let speaks_for_object = type_ == READY && self.cx.term().replica().defines(self.kind);

        let mut conditions = match not_done {
            Some(NotDone { reason, message, .. }) => Conditions::new().with(type_, false, reason, message),
            None if is_hooks(type_) => Conditions::new(),
            None => Conditions::new().with(type_, true, RECONCILED, ""),
        };
        if let Some(NotDone { reason, message, is_stalled: true }) = not_done.filter(|_| speaks_for_object) {
            conditions = conditions.with("Stalled", true, reason, message);
        }
        let mut status = BodyFields::from_iter([(CONDITIONS.into(), json!(conditions))]);
        if speaks_for_object
            && !parts.is_some_and(|parts| parts.has_observed_generation)
            && self.definitions().iter().any(|definition| definition.has_observed_generation)
        {
            status.extend(
                seen.field(&["metadata", "generation"]).map(|value| ("observedGeneration".into(), value)),
            );
        }
        self.written_by(self.manager_with(managers::READY)).show(store, seen, status).await
    }
}
