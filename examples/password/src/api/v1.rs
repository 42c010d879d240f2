//! The version that is stored, and that the operator works with.

use k8s_openapi::api::core::v1::Secret;
use kube::CustomResource;
use operator_core::prelude::*;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NAME, PasswordStatus};

/// A random password in a Secret.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "password.example.com",
    version = "v1",
    kind = "Password",
    namespaced,
    status = "PasswordStatus"
)]
#[kube(doc = "A random password in a Secret.")]
#[kube(printcolumn(name = "Secret", type_ = "string", json_path = ".spec.secretName"))]
#[kube(printcolumn(name = "Seconds", type_ = "integer", json_path = ".spec.rotation.everySeconds"))]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].status"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
#[serde(rename_all = "camelCase")]
pub struct PasswordSpec {
    /// The Secret to keep it in. The default is the Password's own name.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub secret_name: Option<String>,
    /// When to replace it. The default is never.
    pub rotation: Option<Rotation>,
}

/// When a password is replaced.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
pub struct Rotation {
    /// How long each password lasts.
    #[schemars(range(min = 1))]
    pub every_seconds: u32,
}

impl Password {
    /// The key of the Secret that this Password asks for.
    pub fn secret(&self) -> Key<Secret> {
        Key::beside(self, self.spec.secret_name.clone().unwrap_or_else(|| self.name_any()))
    }
}
