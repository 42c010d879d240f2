//! The custom resources that the scenarios and their operator, `subject`, share.

#![allow(missing_docs, reason = "the fields mean only what each test makes of them")]

use kube::CustomResource;
use operator_core::Conditions;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Widget", namespaced, status = "WidgetStatus")]
pub struct WidgetSpec {
    pub value: String,
    #[serde(default)]
    pub shelves: Vec<String>,
    /// kube's own schema has no maximum, so with that the server takes numbers that do not decode.
    pub size: Option<u32>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct WidgetStatus {
    pub seen: Option<String>,
    pub other: Option<String>,
    #[serde(default)]
    pub conditions: Conditions,
}

#[derive(CustomResource, Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Shelf", plural = "shelves")]
pub struct ShelfSpec {
    pub value: String,
}

impl Widget {
    pub fn with(name: &str, value: &str) -> Self {
        Self::new(name, WidgetSpec { value: value.into(), ..WidgetSpec::default() })
    }

    #[must_use]
    pub fn on(mut self, shelves: &[&str]) -> Self {
        self.spec.shelves = shelves.iter().map(|&shelf| shelf.into()).collect();
        self
    }

    pub fn seen(&self) -> Option<&str> {
        self.status.as_ref()?.seen.as_deref()
    }
}

impl WidgetStatus {
    pub fn seen(seen: impl Into<String>) -> Self {
        Self { seen: Some(seen.into()), ..Self::default() }
    }
}

impl Shelf {
    pub fn with(name: &str, value: &str) -> Self {
        Self::new(name, ShelfSpec { value: value.into() })
    }
}
