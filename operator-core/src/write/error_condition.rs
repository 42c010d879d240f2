//! Showing a hook's error as a condition of its object.
//!
//! It has a field manager of its own, so that it neither removes nor repeats the rest of the status.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Time;
use serde_json::{Value, json};

use super::{guarded::Target, status::stamp_conditions};
use crate::{
    cache::record::Record,
    client::{
        api::Call,
        body::{Fields, guarded},
    },
    vocabulary::{cluster_error::ClusterError, conditions::Conditions},
};

const REASON: &str = "ReconcileFailed";

impl Target<'_> {
    /// `seen` is the object as the run found it. With no `error`, it withdraws the one that it has shown.
    pub(crate) async fn show_error(
        &self,
        seen: &Record,
        type_: &str,
        reason: Option<&str>,
        error: Option<&str>,
    ) -> Result<(), ClusterError> {
        let cx = self.cx.under_manager(format!("{}/errors", self.cx.manager()).into());
        let target = Target::named(&cx, self.kind, self.key.clone());
        let written = target.write_unasked(|current| {
            let Some(current) = current.filter(|current| current.uid == seen.uid) else { return Ok(None) };
            let mut shown: Vec<Value> = current.field(&["status", "conditions"]).unwrap_or_default();
            let desired = Fields::from_iter(error.map(|error| {
                let conditions = Conditions::new().with(type_, false, reason.unwrap_or(REASON), error);
                let mut status = Fields::from_iter([("conditions".into(), json!(conditions))]);
                stamp_conditions(
                    &mut status,
                    &shown,
                    seen.field(&["metadata", "generation"]),
                    &Time(cx.now()),
                );
                ("status".into(), status.into())
            }));
            if target.would_not_change(&desired, current, true) {
                return Ok(None);
            }
            // The hook may own the condition's `type` too, and an empty apply would then leave a stump.
            let is_still_ours = current.applied_by(cx.manager(), true).is_some_and(|applied| {
                let owned: Value = serde_json::from_str(&applied.fields).unwrap_or_default();
                owned["f:status"]["f:conditions"][format!("k:{}", json!({"type": type_}))]
                    .get("f:message")
                    .is_some()
            });
            let is_the_error = |condition: &mut Value| is_still_ours && condition["type"] == type_;
            if error.is_none() && shown.extract_if(.., is_the_error).count() > 0 {
                let patch = Fields::from_iter([("status".into(), json!({"conditions": shown}))]);
                return Ok(Some(Call::MergePatchStatus(guarded(patch, Some(current)))));
            }
            Ok(Some(Call::ApplyStatus(target.body(desired, Some(current)))))
        });
        written.await.map(drop)
    }
}
