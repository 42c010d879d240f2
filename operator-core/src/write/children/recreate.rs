//! Deleting a child and making it again, because the server refuses to change it.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::Value;

use super::{ApplyMethod, Child, link::is_retained, ownership::is_applied_for, prune::holds_data};
use crate::{
    cache::Record,
    client::Call,
    types::{ClusterError, ErrorKind},
    write::target::Propagation,
};

/// How long a deleted child's replica count is remembered, so that its replacement starts with the same count.
const COUNT_KEPT_FOR: Duration = Duration::from_hours(1);

impl Child<'_> {
    /// Deletes and recreates the child if that is enabled and safe. Otherwise returns `refusal`, with the reason if one
    /// helps.
    pub(super) async fn recreate(
        &self,
        refusal: ClusterError,
        is_newly_desired: bool,
    ) -> Result<Option<Arc<Record>>, ClusterError> {
        let (target, new) = (self.target(), self.apply.as_new_object());
        let is_ours =
            |record: &Record| is_applied_for(record, target.cx, self.owner.uid()) && !is_retained(record);
        // Only a 422 says that the changed object is invalid. An apply can also fail on an object that a create would
        // accept, such as one with a repeated variable, and the deleted child could then not be applied again.
        let old = target
            .newest_known()
            .await?
            .filter(|old| !old.deleting && is_ours(old) && refusal.code == Some(422));
        let Some(old) = old else { return Err(refusal) };
        let propagation =
            if self.would_adopt_pods(&old, &new) { Propagation::Orphan } else { Propagation::Background };
        let loses_data = target.kind.holds_data()
            || (propagation == Propagation::Background && holds_data(target.kind, &old));
        let is_immutable = refusal.refused.iter().any(|field| field.is_immutable);
        match (self.field.policy.recreates && self.method == ApplyMethod::ApplyOnly, loses_data) {
            (true, true) => return Err(refusal.and("`recreate` never deletes an object that holds data")),
            (true, false) if !is_newly_desired => {
                return Err(
                    refusal.and("`recreate` does not act, because the hook asks for the same as before")
                );
            }
            (true, false) => {}
            (false, false) if is_immutable && is_newly_desired => {
                return Err(refusal.and("With `#[handle(recreate)]`, `apply_only` replaces such a child"));
            }
            (false, _) => return Err(refusal),
        }
        // The server checks for a name conflict last, so `AlreadyExists` shows that the new child is otherwise valid.
        if !target
            .dry_run(Call::Create(new))
            .await
            .is_err_and(|error| error.kind() == ErrorKind::AlreadyExists)
        {
            return Err(refusal);
        }
        if let Some(count) = target
            .replicas_path()
            .and_then(|path| path.get(&target.json_of(&old).ok()?).cloned())
            .filter(|count| *count != 0)
        {
            let (now, id) = (target.cx.env().now(), target.object_id());
            target.cx.term().memory().replica_counts.insert(now, id, count, now + COUNT_KEPT_FOR);
        }
        target.delete(&old.uid, propagation, is_ours).await?;
        self.apply.run(self).await.map_err(|refusal| refusal.error)
    }

    /// Whether `old` is a workload whose Pods or ReplicaSets the `new` one would take over, if they were orphaned.
    fn would_adopt_pods(&self, old: &Record, new: &Value) -> bool {
        let labels: Option<BTreeMap<String, String>> = old.field(&["spec", "template", "metadata", "labels"]);
        let selector = LabelSelector::deserialize(&new["spec"]["selector"])
            .ok()
            .and_then(|selector| Selector::try_from(selector).ok());
        self.target().kind.group == "apps"
            && selector.zip(labels).is_some_and(|(selector, labels)| selector.matches(&labels))
    }
}
