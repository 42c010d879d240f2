//! Showing a hook's error as a condition of its object.
//!
//! It has a field manager of its own, so that it neither removes nor repeats the rest of the status.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use super::{api::Call, body::Fields, guarded::Target, status::stamp_conditions};
use crate::vocabulary::{cluster_error::ClusterError, conditions::Conditions};

impl Target<'_> {
    /// With no `error`, it withdraws the one that it has shown.
    pub(crate) async fn show_error(
        &self,
        uid: &str,
        type_: &str,
        error: Option<&str>,
    ) -> Result<(), ClusterError> {
        let cx = self.cx.under_manager(format!("{}/errors", self.cx.manager()).into());
        let target = Target { cx: &cx, kind: self.kind, key: self.key.clone() };
        let written = target.write(|current| {
            let Some(current) = current.filter(|current| *current.uid == *uid) else { return Ok(None) };
            let desired = Fields::from_iter(error.map(|error| {
                let conditions = Conditions::new().with(type_, false, "ReconcileFailed", error);
                let mut status = Fields::from_iter([("conditions".into(), json!(conditions))]);
                let shown: Vec<Value> = current.field(&["status", "conditions"]).unwrap_or_default();
                stamp_conditions(
                    &mut status,
                    &shown,
                    current.field(&["metadata", "generation"]),
                    &Time(Timestamp::now()),
                );
                ("status".into(), status.into())
            }));
            let is_needless = target.would_not_change(&desired, current, true);
            Ok((!is_needless).then(|| Call::ApplyStatus(target.body(desired, Some(current)))))
        });
        written.await.map(drop)
    }
}
