//! Shows the outcome of a run in the condition that the hook's `error_condition` or `ready_condition` names.

use super::{
    reconcile::{ONLY_IF, Reconciliation},
    run::log_failure,
};
use crate::{
    cache::Entry,
    context::StatusParts,
    controller::{ObjectHooks, ShownCondition},
    queue::Outcome,
    types::{ClusterError, ErrorKind},
    write::status::ready_condition::{DELETING, NotDone, RECONCILE_FAILED, WAITING},
};

impl Reconciliation<'_> {
    /// Makes the run record what the hook itself sets in the status of `seen`, if a ready condition has to know.
    pub(super) fn follow_status_writes(&self, shown: &ShownCondition, seen: &Entry) {
        if let ShownCondition::Ready(_) = shown {
            let uid = seen.record.uid.clone();
            *self.cx.own_status() =
                Some(StatusParts { uid, condition_types: Vec::new(), has_observed_generation: false });
        }
    }

    /// Returns `outcome`, unless a failure to update the condition has to be retried.
    pub(super) async fn update_condition(
        &self,
        hooks: &ObjectHooks,
        shown: &ShownCondition,
        seen: &Entry,
        outcome: Outcome,
    ) -> Outcome {
        let Some(now) = self.entry() else { return outcome };
        let reason = self.reason.lock().take();
        let because = |usual: &str, message: &str, is_stalled| {
            Some(NotDone {
                reason: reason.as_deref().unwrap_or(usual).into(),
                message: message.into(),
                is_stalled,
            })
        };
        let not_done = match (&outcome, shown) {
            // If `only_if` gave no answer, the object may belong to another vendor's controller, so it is not written
            // to.
            (
                Outcome::Retry { error: text, .. }
                | Outcome::Stalled { error: text, .. }
                | Outcome::Waiting { message: text, .. },
                _,
            ) if text.starts_with(ONLY_IF) => {
                return outcome;
            }
            (Outcome::Retry { error, is_quiet: false, .. }, _) => because(RECONCILE_FAILED, error, false),
            (Outcome::Stalled { error, .. }, _) => because(RECONCILE_FAILED, error, true),
            (Outcome::Waiting { message, .. }, _) if now.record.deleting => because(DELETING, message, false),
            (Outcome::Waiting { message, .. }, _) => because(WAITING, message, false),
            (Outcome::Done { .. } | Outcome::Finalizing { .. }, ShownCondition::Error(_)) => None,
            (Outcome::Done { .. }, ShownCondition::Ready(_)) => {
                let unwritten = self.cx.unwritten().clone();
                unwritten.and_then(|child| because(WAITING, &ClusterError::waiting(child).to_string(), false))
            }
            (Outcome::Finalizing { .. }, ShownCondition::Ready(_))
                if self.has_our_finalizer(hooks, &now) && now.record.deleting =>
            {
                because(DELETING, "it is being finalized", false)
            }
            _ => return outcome,
        };
        let (target, store, seen) = (self.target(), self.store(), &seen.record);
        let updated = match (shown, &not_done) {
            (ShownCondition::Ready(type_), _) => {
                target.show_readiness(store, seen, type_, not_done.as_ref()).await
            }
            (ShownCondition::Error(type_), Some(not_done)) => {
                target.show_error(store, seen, type_, not_done).await
            }
            (ShownCondition::Error(type_), None) => target.withdraw_error(seen, type_).await,
        };
        // A failed run is retried anyway. A permanent error is not run again only for a condition that can never be
        // set.
        let keeps_outcome = |failure: &ClusterError| match outcome {
            Outcome::Retry { .. } => true,
            Outcome::Stalled { .. } => failure.kind() != ErrorKind::Unavailable,
            _ => false,
        };
        match updated {
            Ok(()) => outcome,
            Err(failure) if keeps_outcome(&failure) => {
                log_failure(self.cx, &failure.to_string(), "So the error does not show on the object");
                outcome
            }
            Err(failure) => self.request_failure("updating the condition", failure),
        }
    }
}
