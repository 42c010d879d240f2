//! Helpers that build CRDs for the operator to count, and check the counts that the operator publishes.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use serde_json::{Value, json};

/// The CRD `<name>s.example.com`, which stores `v1` and serves `served`.
pub fn crd(name: &str, served: &str) -> Value {
    let schema = json!({"openAPIV3Schema": {"type": "object"}});
    let versions = ["v1", "v2"].map(|version| json!({"name": version, "served": version == served, "storage": version == "v1", "schema": schema}));
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{name}s.example.com")},
        "spec": {"group": "example.com", "scope": "Namespaced", "names": {"kind": name.to_uppercase(), "plural": format!("{name}s")}, "versions": versions},
    })
}

pub fn object(kind: &str, version: &str, name: &str) -> Value {
    json!({"apiVersion": format!("example.com/{version}"), "kind": kind.to_uppercase(), "metadata": {"name": name}})
}

/// Returns whether the inventory ConfigMap holds exactly these counts.
pub fn has_counts(inventory: &ConfigMap, counts: &[(&str, usize)]) -> bool {
    let expected = counts.iter().map(|(name, count)| (format!("{name}s.example.com"), count.to_string()));
    inventory.data.clone().unwrap_or_default() == BTreeMap::from_iter(expected)
}
