//! The custom resource, in its two versions.

pub mod v1;
pub mod v1alpha1;

use operator_core::Conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// The pattern of a valid Secret name.
const NAME: &str = r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*$";

/// How a Password is doing.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct PasswordStatus {
    /// `Ready` says whether the Secret has a password, and since when.
    #[serde(default)]
    pub conditions: Conditions,
}
