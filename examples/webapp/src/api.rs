//! The custom resource, and the part of Prometheus's ServiceMonitor that the operator writes.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::CustomResource;
use operator_core::Conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A container to keep running.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "webapp.example.com", version = "v1", kind = "WebApp", namespaced, status = "WebAppStatus")]
#[kube(doc = "A container to keep running.")]
#[kube(printcolumn(name = "Image", type_ = "string", json_path = ".spec.image"))]
#[kube(printcolumn(name = "Replicas", type_ = "integer", json_path = ".spec.replicas"))]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].status"#
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].reason"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct WebAppSpec {
    /// The container's image.
    #[schemars(length(min = 1))]
    pub image: String,
    /// How many pods run it.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 10_000))]
    pub replicas: i32,
    /// The port that it listens on. With one, it gets a Service.
    #[schemars(range(min = 1, max = 65_535))]
    pub port: Option<i32>,
}

fn one() -> i32 {
    1
}

/// How a WebApp is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WebAppStatus {
    /// `Ready` says whether all its replicas are available, and if not why.
    #[serde(default)]
    pub conditions: Conditions,
}

/// Others' ServiceMonitors are in the cache too, so every field has a default.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize)]
#[kube(
    group = "monitoring.coreos.com",
    version = "v1",
    kind = "ServiceMonitor",
    namespaced,
    schema = "disabled"
)]
#[serde(default)]
pub struct ServiceMonitorSpec {
    /// The Services to scrape.
    pub selector: LabelSelector,
    /// Which of their ports.
    pub endpoints: Vec<Endpoint>,
}

/// One port to scrape.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Endpoint {
    /// Its name.
    pub port: Option<String>,
}
