//! When the kinds that run Pods are ready. A workload is ready once it has rolled out, as `kubectl rollout status`
//! says.

use serde_json::Value;

use super::{Readiness, condition, explained, unobserved, waiting};

/// The counts in a workload's status, of which the API server leaves out those that are zero.
struct Counts<'a>(&'a Value);

impl Counts<'_> {
    fn of(&self, name: &str) -> i64 {
        self.0["status"][name].as_i64().unwrap_or(0)
    }

    fn wanted(&self) -> i64 {
        self.0["spec"]["replicas"].as_i64().unwrap_or(1)
    }

    fn are_current(&self) -> bool {
        self.of("observedGeneration") >= self.0["metadata"]["generation"].as_i64().unwrap_or(1)
    }

    /// Whether the workload wants no Pod and has none. It is then ready even where its controller does not run.
    fn is_empty(&self) -> bool {
        self.wanted() == 0 && self.pods() == 0 && (self.of("observedGeneration") == 0 || self.are_current())
    }

    /// Terminating Pods count only when none is wanted, since the next step may then rely on none running.
    fn pods(&self) -> i64 {
        self.of("replicas") + if self.wanted() == 0 { self.of("terminatingReplicas") } else { 0 }
    }

    /// Says how far the count `name` is from `wanted`, if it is lower.
    fn shortfall(&self, name: &str, wanted: i64, state: &str) -> Option<String> {
        (self.of(name) < wanted).then(|| format!("{} of {wanted} pods are {state}", self.of(name)))
    }

    fn surplus(&self) -> Option<String> {
        (self.pods() > self.wanted())
            .then(|| format!("it has {} pods, and wants {}", self.pods(), self.wanted()))
    }
}

pub(super) fn deployment(deployment: &Value) -> Readiness {
    let counts = Counts(deployment);
    if counts.is_empty() {
        return Readiness::Ready;
    } else if !counts.are_current() {
        return unobserved();
    }
    let lack = counts
        .shortfall("updatedReplicas", counts.wanted(), "up to date")
        .or_else(|| counts.surplus())
        .or_else(|| counts.shortfall("availableReplicas", counts.wanted(), "available"));
    match (lack, condition(deployment, "Progressing")) {
        (None, _) => Readiness::Ready,
        (Some(lack), _) if deployment["spec"]["paused"] == true => {
            waiting(format!("it is paused, and {lack}"))
        }
        (Some(lack), Some(progress)) if progress["reason"] == "ProgressDeadlineExceeded" => {
            Readiness::Failed(format!(
                "its progress deadline has passed, and {}",
                with_cause(lack, deployment)
            ))
        }
        (Some(lack), _) => waiting(with_cause(lack, deployment)),
    }
}

pub(super) fn stateful_set(set: &Value) -> Readiness {
    let (counts, strategy) = (Counts(set), &set["spec"]["updateStrategy"]);
    if counts.is_empty() {
        return Readiness::Ready;
    } else if !counts.are_current() {
        return unobserved();
    }
    // Pods below the partition are never updated, and neither is any Pod under `OnDelete`.
    let held_back = match strategy["type"].as_str() {
        Some("OnDelete") => counts.wanted(),
        _ => strategy["rollingUpdate"]["partition"].as_i64().unwrap_or(0),
    };
    let (up, state) = match set["spec"]["minReadySeconds"].as_i64() {
        Some(1..) => ("availableReplicas", "available"),
        _ => ("readyReplicas", "ready"),
    };
    let [current, update] = ["currentRevision", "updateRevision"].map(|name| set["status"][name].as_str());
    let is_updating =
        held_back == 0 && current.zip(update).is_some_and(|(current, update)| current != update);
    let lack = counts
        .shortfall("updatedReplicas", counts.wanted() - held_back, "up to date")
        .or_else(|| counts.surplus())
        .or_else(|| counts.shortfall(up, counts.wanted(), state))
        .or_else(|| is_updating.then(|| "its rolling update is not complete".into()));
    lack.map_or(Readiness::Ready, waiting)
}

pub(super) fn daemon_set(set: &Value) -> Readiness {
    let counts = Counts(set);
    if !counts.are_current() {
        return unobserved();
    }
    let wanted = counts.of("desiredNumberScheduled");
    let to_update = if set["spec"]["updateStrategy"]["type"] == "OnDelete" { 0 } else { wanted };
    let lack = counts
        .shortfall("updatedNumberScheduled", to_update, "up to date")
        .or_else(|| counts.shortfall("numberAvailable", wanted, "available"));
    lack.map_or(Readiness::Ready, waiting)
}

pub(super) fn replica_set(set: &Value) -> Readiness {
    let counts = Counts(set);
    if counts.is_empty() {
        return Readiness::Ready;
    } else if !counts.are_current() {
        return unobserved();
    }
    let lack =
        counts.surplus().or_else(|| counts.shortfall("availableReplicas", counts.wanted(), "available"));
    lack.map_or(Readiness::Ready, |lack| waiting(with_cause(lack, set)))
}

/// Adds why the controller cannot create Pods, as when a quota is used up.
fn with_cause(lack: String, workload: &Value) -> String {
    match condition(workload, "ReplicaFailure").filter(|failure| failure["status"] == "True") {
        Some(failure) => format!("{lack} ({})", explained(failure)),
        None => lack,
    }
}

pub(super) fn job(job: &Value) -> Readiness {
    let is_set = |type_| condition(job, type_).filter(|found| found["status"] == "True");
    match (is_set("Complete"), is_set("Failed")) {
        (_, Some(failure)) => Readiness::Failed(explained(failure)),
        (Some(_), None) => Readiness::Ready,
        _ if job["spec"]["suspend"] == true => waiting("it is suspended"),
        _ => waiting("it has not completed"),
    }
}

pub(super) fn pod(pod: &Value) -> Readiness {
    let status = &pod["status"];
    let containers = || {
        let lists = ["initContainerStatuses", "containerStatuses"].map(|name| status[name].as_array());
        lists.into_iter().flatten().flatten().map(|container| &container["state"])
    };
    match status["phase"].as_str() {
        Some("Succeeded") => Readiness::Ready,
        Some("Failed") => {
            let mut ends = containers().map(|state| &state["terminated"]);
            // A container's termination message can hold its log, so only the exit code is quoted.
            let code = ends.find_map(|end| end["exitCode"].as_i64().filter(|code| *code != 0));
            Readiness::Failed(match code.filter(|_| status["reason"].is_null()) {
                Some(code) => format!("a container has exited with the code {code}"),
                None => explained(status),
            })
        }
        _ if condition(pod, "Ready").is_some_and(|ready| ready["status"] == "True") => Readiness::Ready,
        _ => {
            let unscheduled = condition(pod, "PodScheduled").filter(|found| found["status"] == "False");
            let held_up = containers().map(|state| &state["waiting"]).find(|state| state.is_object());
            waiting(unscheduled.or(held_up).map_or("it is not ready".into(), explained))
        }
    }
}
