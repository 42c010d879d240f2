//! The older version, which is still served, and its conversions.

use kube::CustomResource;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{NAME, PasswordStatus, v1};

/// A random password in a Secret.
#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(
    group = "password.example.com",
    version = "v1alpha1",
    kind = "Password",
    namespaced,
    status = "PasswordStatus"
)]
#[kube(doc = "A random password in a Secret.")]
#[kube(printcolumn(name = "Secret", type_ = "string", json_path = ".spec.secret"))]
#[kube(printcolumn(name = "Seconds", type_ = "integer", json_path = ".spec.seconds"))]
#[kube(printcolumn(
    name = "Ready",
    type_ = "string",
    json_path = r#".status.conditions[?(@.type=="Ready")].status"#
))]
#[kube(printcolumn(name = "Age", type_ = "date", json_path = ".metadata.creationTimestamp"))]
pub struct PasswordSpec {
    /// The Secret to keep it in. The default is the Password's own name.
    #[schemars(length(max = 253), regex(pattern = NAME))]
    pub secret: Option<String>,
    /// How long each password lasts. The default is for ever.
    #[schemars(range(min = 1))]
    pub seconds: Option<u32>,
}

impl From<Password> for v1::Password {
    fn from(Password { metadata, spec, status }: Password) -> Self {
        let rotation = spec.seconds.map(|every_seconds| v1::Rotation { every_seconds });
        Self { metadata, spec: v1::PasswordSpec { secret_name: spec.secret, rotation }, status }
    }
}

impl From<v1::Password> for Password {
    fn from(v1::Password { metadata, spec, status }: v1::Password) -> Self {
        let seconds = spec.rotation.map(|rotation| rotation.every_seconds);
        Self { metadata, spec: PasswordSpec { secret: spec.secret_name, seconds }, status }
    }
}
