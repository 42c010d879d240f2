//! The statuses that Kubernetes' own controllers and a kubelet would write, for tests in which none of them runs.

use k8s_openapi::{apimachinery::pkg::apis::meta::v1::Time, jiff::Timestamp};
use serde_json::{Value, json};

use crate::{
    error::{Error, Result},
    naming::{Address, text_at},
};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Ending {
    Ready,
    Failed,
}

const MESSAGE: &str = "set by the test";

/// The JSON merge patch that gives `object` the status for `ending`.
pub(crate) fn patch_for(address: &Address, object: &Value, ending: Ending, now: Timestamp) -> Result<Value> {
    let (now, generation, spec) = (json!(Time(now)), &object["metadata"]["generation"], &object["spec"]);
    let (is_ready, replicas) = (ending == Ending::Ready, spec["replicas"].as_i64().unwrap_or(1));
    let condition = |type_: &str, is_true: bool, reason: &str| {
        let status = if is_true { "True" } else { "False" };
        json!({"type": type_, "status": status, "reason": reason, "message": MESSAGE, "lastTransitionTime": now})
    };
    let with_counts = |names: &[&str], count: i64, mut status: Value| {
        names.iter().for_each(|name| status[name] = json!(count));
        status["observedGeneration"] = generation.clone();
        status
    };
    let (up, current) = (["replicas", "readyReplicas", "availableReplicas"], ["updatedReplicas"]);
    let started = object["status"].get("startTime").unwrap_or(&now);
    let status = match ((&*address.group, &*address.plural), is_ready) {
        (("apps", "deployments"), true) => {
            let conditions = [
                condition("Available", true, "MinimumReplicasAvailable"),
                condition("Progressing", true, "NewReplicaSetAvailable"),
            ];
            with_counts(&[&up[..], &current].concat(), replicas, json!({"conditions": conditions}))
        }
        (("apps", "deployments"), false) => {
            let conditions = [condition("Progressing", false, "ProgressDeadlineExceeded")];
            with_counts(&[&up[..], &current].concat(), 0, json!({"conditions": conditions}))
        }
        (("apps", "statefulsets"), true) => {
            let revision = format!("{}-{generation}", address.name);
            let status = json!({"currentRevision": revision, "updateRevision": revision});
            with_counts(&[&up[..], &current, &["currentReplicas"]].concat(), replicas, status)
        }
        (("apps", "replicasets"), true) => with_counts(&up, replicas, json!({})),
        (("apps", "daemonsets"), true) => {
            let names = [
                "desiredNumberScheduled",
                "currentNumberScheduled",
                "updatedNumberScheduled",
                "numberReady",
                "numberAvailable",
            ];
            with_counts(&names, 1, json!({}))
        }
        // The API server takes a Job's final condition only together with the one that precedes it.
        (("batch", "jobs"), true) => json!({
            "conditions": (["SuccessCriteriaMet", "Complete"].map(|type_| condition(type_, true, "CompletionsReached"))),
            "startTime": started, "completionTime": now, "succeeded": spec["completions"].as_i64().unwrap_or(1),
        }),
        (("batch", "jobs"), false) => json!({
            "conditions": (["FailureTarget", "Failed"].map(|type_| condition(type_, true, "BackoffLimitExceeded"))),
            "startTime": started, "failed": 1,
        }),
        (("", "pods"), true) => json!({"phase": "Running", "conditions": [condition("Ready", true, "")]}),
        (("", "pods"), false) => json!({"phase": "Failed", "reason": "Failed", "message": MESSAGE}),
        (("", "services"), true) if spec["type"] == "LoadBalancer" => {
            json!({"loadBalancer": {"ingress": [{"ip": "192.0.2.1"}]}})
        }
        (("", "services"), true) => json!({}),
        (("", "persistentvolumeclaims"), _) => json!({"phase": if is_ready { "Bound" } else { "Lost" }}),
        ((group, _), _) if !operator_core::inspection::is_built_in_group(group) => {
            let ours = [
                Some(condition("Ready", is_ready, if is_ready { "Ready" } else { "Failed" })),
                (!is_ready).then(|| condition("Stalled", true, "Failed")),
            ];
            let mut conditions = object["status"]["conditions"].as_array().cloned().unwrap_or_default();
            conditions
                .retain(|other| !matches!(text_at(other, "/type"), "Ready" | "Stalled" | "Reconciling"));
            conditions.extend(ours.into_iter().flatten());
            match object["status"].get("observedGeneration") {
                Some(_) => with_counts(&[], 0, json!({"conditions": conditions})),
                None => json!({"conditions": conditions}),
            }
        }
        _ => {
            let (kind, state) = (text_at(object, "/kind"), if is_ready { "is ready" } else { "has failed" });
            return Err(Error(format!(
                "no status of a {kind} says that it {state}. Write its status yourself"
            )));
        }
    };
    Ok(json!({"status": status}))
}
