//! The custom resource.

use std::collections::BTreeMap;

use kube::CustomResource;
use operator_core::Conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// A PostgreSQL database.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "database.example.com",
    version = "v1",
    kind = "Database",
    namespaced,
    status = "DatabaseStatus"
)]
#[kube(doc = "A PostgreSQL database.")]
// A Service needs such a name, and a StatefulSet with a longer one cannot label its Pods.
#[kube(validation = Rule::new("self.metadata.name.matches('^[a-z]([-a-z0-9]{0,50}[a-z0-9])?$')")
    .message("the name must have at most 52 lower-case letters, digits and dashes, and start with a letter"))]
#[kube(printcolumn(name = "Version", type_ = "string", json_path = ".spec.version"))]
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
pub struct DatabaseSpec {
    /// The tag of the `postgres` image, such as "16.4". Change only the minor version.
    #[schemars(pattern(r"^[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}$"))]
    pub version: String,
    /// How many servers run. Each has data of its own.
    #[serde(default = "one")]
    #[schemars(range(min = 0, max = 1000))]
    pub replicas: i32,
    /// The size of each server's volume, such as `10Gi`. It cannot be changed later.
    #[serde(default = "one_gibibyte")]
    #[schemars(pattern(r"^\+?([0-9]+(\.[0-9]*)?|\.[0-9]+)([KMGTPE]i|[mkMGTPE]|[eE][-+]?[0-9]+)?$"))]
    pub storage: String,
    /// The settings of `postgresql.conf`. A change restarts the servers.
    #[serde(default)]
    pub config: BTreeMap<String, String>,
}

fn one() -> i32 {
    1
}

fn one_gibibyte() -> String {
    "1Gi".into()
}

/// How a Database is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct DatabaseStatus {
    /// The generation that the conditions are about.
    pub observed_generation: Option<i64>,
    /// `Ready` says whether the servers have rolled out, and if not what they wait for.
    #[serde(default)]
    pub conditions: Conditions,
}
