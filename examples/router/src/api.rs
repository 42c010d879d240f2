//! The custom resources.

use std::net::Ipv4Addr;

use kube::CustomResource;
use operator_core::{Conditions, Key};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const ADDRESS: &str = r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)$";

/// One nginx.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "router.example.com", version = "v1", kind = "RouterConfig", namespaced, status = "Status")]
#[kube(doc = "One nginx, whose configuration is kept in the ConfigMap `<name>-nginx`.")]
#[kube(printcolumn(name = "Listen", type_ = "integer", json_path = ".spec.listen"))]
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
pub struct RouterConfigSpec {
    /// The port that nginx listens on.
    #[schemars(range(min = 1, max = 65535))]
    pub listen: u16,
    /// The address that nginx listens on. The default is every address.
    #[schemars(pattern(ADDRESS))]
    pub address: Option<Ipv4Addr>,
    /// The DNS server that nginx asks for backends that are given by name.
    #[schemars(pattern(ADDRESS))]
    pub resolver: Option<Ipv4Addr>,
}

/// Sends the requests for one host and path to a backend.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "router.example.com", version = "v1", kind = "Route", namespaced, status = "Status")]
#[kube(doc = "Sends the requests for one host and path to a backend.")]
#[kube(printcolumn(name = "Router", type_ = "string", json_path = ".spec.routerConfigName"))]
#[kube(printcolumn(name = "Host", type_ = "string", json_path = ".spec.host"))]
#[kube(printcolumn(name = "Path", type_ = "string", json_path = ".spec.path"))]
#[kube(printcolumn(name = "Backend", type_ = "string", json_path = ".spec.backend"))]
#[kube(printcolumn(
    name = "Accepted",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Accepted")].status"#
))]
#[kube(printcolumn(
    name = "Reason",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Accepted")].reason"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct RouteSpec {
    /// The RouterConfig, in the same namespace.
    #[schemars(length(min = 1, max = 253))]
    pub router_config_name: String,
    /// A DNS name, which can start with `*.`.
    #[schemars(length(min = 1, max = 253))]
    pub host: String,
    /// A prefix of the request's path. The longest one that matches wins.
    #[schemars(length(min = 1, max = 1024))]
    pub path: String,
    /// Where requests go, as `host:port`.
    #[schemars(length(min = 1, max = 259))]
    pub backend: String,
}

/// What the operator made of the object.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Status {
    /// `Ready` on a RouterConfig, and `Accepted` on a Route.
    #[serde(default)]
    pub conditions: Conditions,
}

impl Route {
    /// The RouterConfig that the Route belongs to.
    pub fn router(&self) -> Key<RouterConfig> {
        Key::beside(self, &self.spec.router_config_name)
    }
}
