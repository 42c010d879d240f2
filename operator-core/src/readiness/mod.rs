//! The rules that say from an object's status whether it is ready. Nothing here reads a cache or sends a request.
//!
//! The rules follow kstatus, the library behind Flux's health checks, but are stricter in four cases. A Job that has
//! only started, a failed Pod, a LoadBalancer with no address and a custom object with no status are not ready.
//! [`workloads`] has the rules for the kinds that run Pods.

mod workloads;

use serde_json::Value;

use crate::{
    cache::Record,
    types::{ClusterError, KindInfo, ObjectKey},
};

/// The conditions by which a custom object says that it is ready. The first type that the object has decides.
pub(crate) const READY_TYPES: [&str; 5] = ["Ready", "Available", "Programmed", "Succeeded", "Accepted"];

/// A message that is quoted from a child's status is cut to this many bytes.
const MAX_QUOTED: usize = 300;

/// Whether an object is ready, as a rule for [`Ready::ready_by`](crate::Ready::ready_by) returns it.
///
/// Each text completes a message that already names the object, so write it as in `2 of 3 shards are up`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Readiness {
    /// The hook can go on.
    Ready,
    /// The object is not ready yet, for this reason.
    Waiting(String),
    /// The object will not become ready unless something changes, for this reason.
    Failed(String),
}

impl From<bool> for Readiness {
    fn from(is_ready: bool) -> Self {
        if is_ready { Self::Ready } else { Self::Waiting("it is not ready".into()) }
    }
}

/// What the rules need to know besides the object itself.
#[derive(Clone, Copy, Default)]
pub(crate) struct KindFacts {
    /// Whether the CRD shows that the kind's status has no conditions, so that there is nothing to wait for.
    pub(crate) has_no_conditions: bool,
    /// For a claim, whether its StorageClass binds it only once a Pod uses it.
    pub(crate) binds_on_first_use: bool,
}

impl Readiness {
    pub(crate) fn of(kind: &KindInfo, object: &Value, facts: KindFacts) -> Self {
        if !object["metadata"]["deletionTimestamp"].is_null() {
            return waiting("it is being deleted");
        }
        match kind.resource() {
            ("apps", "deployments") => workloads::deployment(object),
            ("apps", "statefulsets") => workloads::stateful_set(object),
            ("apps", "daemonsets") => workloads::daemon_set(object),
            ("apps", "replicasets") | ("", "replicationcontrollers") => workloads::replica_set(object),
            ("batch", "jobs") => workloads::job(object),
            ("", "pods") => workloads::pod(object),
            ("", "services") => service(object),
            ("", "persistentvolumeclaims") => claim(object, facts),
            ("apiextensions.k8s.io", "customresourcedefinitions") => definition(object),
            ("", "nodes") | ("apiregistration.k8s.io", "apiservices") => by_conditions(object),
            _ if kind.is_built_in() => Self::Ready,
            _ if facts.has_no_conditions && object["status"]["conditions"].is_null() => Self::Ready,
            _ => by_conditions(object),
        }
    }

    pub(crate) fn of_record(kind: &KindInfo, record: &Record, facts: KindFacts) -> Self {
        match serde_json::from_str(&record.json()) {
            Ok(object) => Self::of(kind, &object, facts),
            Err(_) => waiting("it is nested too deeply to be read"),
        }
    }

    /// The error with which a hook waits for the object, or fails because of it.
    pub(crate) fn into_result(self, kind: &str, key: &ObjectKey) -> Result<(), ClusterError> {
        match self {
            Self::Ready => Ok(()),
            Self::Waiting(reason) => Err(ClusterError::waiting(format_args!("{kind} {key}: {reason}"))),
            Self::Failed(reason) => Err(ClusterError::child_failed(format_args!("{kind} {key}"), reason)),
        }
    }
}

fn service(service: &Value) -> Readiness {
    let has_address = service["status"]["loadBalancer"]["ingress"].get(0).is_some();
    if service["spec"]["type"] == "LoadBalancer" && !has_address {
        return waiting("its load balancer has no address");
    }
    Readiness::Ready
}

/// A claim that binds on first use counts as ready until a Pod uses it. Otherwise a hook that waits for the claim
/// before it makes the Pod would wait forever.
fn claim(claim: &Value, facts: KindFacts) -> Readiness {
    let has_consumer = !claim["metadata"]["annotations"]["volume.kubernetes.io/selected-node"].is_null();
    let names_a_volume = claim["spec"]["volumeName"].as_str().is_some_and(|name| !name.is_empty());
    match claim["status"]["phase"].as_str() {
        Some("Bound") => Readiness::Ready,
        Some("Lost") => Readiness::Failed("its volume is lost".into()),
        _ if facts.binds_on_first_use && !has_consumer && !names_a_volume => Readiness::Ready,
        _ => waiting("it is not bound"),
    }
}

fn definition(crd: &Value) -> Readiness {
    match (condition(crd, "NamesAccepted"), condition(crd, "Established")) {
        (Some(names), _) if names["status"] == "False" => Readiness::Failed(explained(names)),
        (_, Some(established)) if established["status"] == "True" => Readiness::Ready,
        _ => waiting("it is not established"),
    }
}

fn by_conditions(object: &Value) -> Readiness {
    let is_outdated = |part: &Value| {
        // Some kinds store the generation as a string.
        let observed = &part["observedGeneration"];
        let observed = observed.as_i64().or_else(|| observed.as_str()?.parse().ok());
        observed.is_some() && observed < object["metadata"]["generation"].as_i64()
    };
    let is_set =
        |type_| condition(object, type_).filter(|found| found["status"] == "True" && !is_outdated(found));
    let ready = READY_TYPES.iter().find_map(|type_| condition(object, type_));
    if is_outdated(&object["status"]) || ready.is_some_and(is_outdated) {
        return unobserved();
    }
    match (is_set("Stalled"), is_set("Reconciling"), ready) {
        (Some(stalled), _, _) => Readiness::Failed(explained(stalled)),
        (_, Some(reconciling), _) => waiting(explained(reconciling)),
        (_, _, Some(ready)) if ready["status"] == "True" => Readiness::Ready,
        // `Succeeded` marks an object that runs once. It is `Unknown` until the run is over.
        (_, _, Some(ready)) if ready["type"] == "Succeeded" && ready["status"] == "False" => {
            Readiness::Failed(explained(ready))
        }
        (_, _, Some(ready)) => waiting(explained(ready)),
        _ if object["status"].is_null() => waiting("it has no status yet"),
        _ => waiting(format!("its status has none of the conditions {}", READY_TYPES.join(", "))),
    }
}

fn waiting(reason: impl Into<String>) -> Readiness {
    Readiness::Waiting(reason.into())
}

fn unobserved() -> Readiness {
    waiting("its controller has not seen its latest change")
}

fn condition<'a>(object: &'a Value, type_: &str) -> Option<&'a Value> {
    object["status"]["conditions"].as_array()?.iter().find(|condition| condition["type"] == type_)
}

/// The reason and the message of a condition, or of a Pod's or a container's status.
fn explained(part: &Value) -> String {
    let text = |name: &str| part[name].as_str().filter(|text| !text.is_empty());
    let mut quoted = match (text("reason"), text("message"), text("type")) {
        (Some(reason), Some(message), _) => format!("{reason}: {message}"),
        (Some(only), None, _) | (None, Some(only), _) => only.to_owned(),
        (None, None, Some(type_)) => {
            format!("its condition {type_} is {}", text("status").unwrap_or("Unknown"))
        }
        (None, None, None) => "it gives no reason".to_owned(),
    };
    quoted.truncate(quoted.floor_char_boundary(MAX_QUOTED));
    quoted
}

#[cfg(test)]
mod tests;
