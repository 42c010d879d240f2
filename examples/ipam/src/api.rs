//! The custom resources.

use std::net::Ipv4Addr;

use kube::CustomResource;
use operator_core::Conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

const CIDR: &str =
    r"^((25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)\.){3}(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)/(3[0-2]|[12]?\d)$";

/// A range of IPv4 addresses to hand out.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "ipam.example.com",
    version = "v1",
    kind = "Pool",
    doc = "A range of IPv4 addresses to hand out."
)]
#[kube(printcolumn(name = "CIDR", type_ = "string", json_path = ".spec.cidr"))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct PoolSpec {
    /// The range, such as 192.0.2.0/24.
    #[schemars(pattern(CIDR))]
    pub cidr: String,
}

/// A request for one address of a Pool.
#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "ipam.example.com", version = "v1", kind = "Claim", namespaced, status = "ClaimStatus")]
#[kube(doc = "A request for one address of a Pool.")]
#[kube(printcolumn(name = "Pool", type_ = "string", json_path = ".spec.pool"))]
#[kube(printcolumn(name = "Address", type_ = "string", json_path = ".status.address"))]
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
pub struct ClaimSpec {
    /// The name of the Pool.
    #[schemars(length(min = 1, max = 253))]
    pub pool: String,
}

/// What a Claim has been given.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct ClaimStatus {
    /// The Claim's address, which never changes.
    pub address: Option<Ipv4Addr>,
    /// `Ready` says whether the Claim has an address of its Pool, and if not why.
    #[serde(default)]
    pub conditions: Conditions,
}

impl Claim {
    /// The address in the Claim's status.
    pub fn address(&self) -> Option<Ipv4Addr> {
        self.status.as_ref()?.address
    }
}
