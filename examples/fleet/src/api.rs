//! The Broadcast kind.

use std::collections::BTreeMap;

use k8s_openapi::{api::core::v1::ConfigMap, apimachinery::pkg::apis::meta::v1::LabelSelector};
use kube::{CustomResource, core::Selector};
use operator_core::{PerMember, prelude::*};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// Data that member clusters get a copy of, as a ConfigMap with the same name and namespace.
#[derive(CustomResource, Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[kube(group = "fleet.example.com", version = "v1", kind = "Broadcast", namespaced)]
#[kube(status = "BroadcastStatus", doc = "Data that member clusters get a copy of.")]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].status"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct BroadcastSpec {
    /// The data of each copy.
    #[serde(default)]
    pub data: BTreeMap<String, String>,
    /// Chooses the members by the labels of their Secrets. With no selector, every member gets a copy.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub cluster_selector: Option<ClusterSelector>,
}

/// A label selector. A member must meet all of its parts.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(default, rename_all = "camelCase")]
pub struct ClusterSelector {
    /// Labels that a member must have.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub match_labels: BTreeMap<String, String>,
    /// Requirements on its labels.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub match_expressions: Vec<Requirement>,
}

/// A requirement on one label.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct Requirement {
    /// The label's key.
    pub key: String,
    /// `In`, `NotIn`, `Exists` or `DoesNotExist`.
    #[schemars(regex(pattern = "^(In|NotIn|Exists|DoesNotExist)$"))]
    pub operator: String,
    /// The values for `In` and `NotIn`.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub values: Vec<String>,
}

/// How a Broadcast stands.
#[derive(Clone, Debug, Default, Deserialize, Serialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct BroadcastStatus {
    /// The members that the selector chooses.
    #[serde(default)]
    pub members: Vec<MemberStatus>,
    /// `Ready` is true when each of those members has a current copy, and no other member has one.
    #[serde(default, skip_serializing_if = "Conditions::is_empty")]
    pub conditions: Conditions,
    /// The generation that the status is about.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub observed_generation: Option<i64>,
}

/// How the copy in one member stands.
#[derive(Clone, Debug, Deserialize, Serialize, JsonSchema)]
pub struct MemberStatus {
    /// The name of the member's Secret.
    pub name: String,
    /// Whether the member has a current copy.
    pub ready: bool,
    /// Why it has none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub message: Option<String>,
}

impl Broadcast {
    pub(crate) fn selector(&self) -> Result<Selector> {
        let selector = self.spec.cluster_selector.clone().unwrap_or_default();
        let selector: LabelSelector = serde_json::from_value(serde_json::to_value(selector)?)?;
        Selector::try_from(selector).in_context("spec.clusterSelector").permanent()
    }

    pub(crate) fn copy(&self) -> ConfigMap {
        let mut copy = ConfigMap { data: Some(self.spec.data.clone()), ..ConfigMap::default() };
        copy.metadata.name.clone_from(&self.metadata.name);
        copy
    }
}

impl BroadcastStatus {
    pub(crate) fn of<T>(copies: &PerMember<T>) -> Self {
        let members = copies.iter().map(|(member, copy)| MemberStatus {
            name: member.name().into(),
            ready: copy.is_ok(),
            message: copy.err().map(ToString::to_string),
        });
        Self { members: members.collect(), ..Self::default() }
    }
}
