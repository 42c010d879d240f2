//! The kinds that the benchmark uses. They do not depend on the framework.

use k8s_openapi::api::core::v1::Pod;
use kube::{CustomResource, api::ObjectMeta};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "bench.example.com", version = "v1", kind = "Route", namespaced, status = "RouteStatus")]
pub struct RouteSpec {
    pub router: String,
    pub host: String,
    pub path: String,
    pub backend: String,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct RouteStatus {
    pub accepted: bool,
    pub url: String,
    pub observed_generation: Option<i64>,
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "bench.example.com", version = "v1", kind = "Router", namespaced)]
pub struct RouterSpec {
    pub listen: u16,
}

/// What a scheduler or a network controller needs of a Pod.
#[derive(Clone, Debug, Serialize, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
pub struct SlimPod {
    pub metadata: ObjectMeta,
    pub spec: SlimSpec,
    pub status: SlimStatus,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct SlimSpec {
    pub node_name: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlimStatus {
    pub phase: Option<String>,
    #[serde(rename = "podIP")]
    pub pod_ip: Option<String>,
}
