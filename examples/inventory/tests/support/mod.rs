//! CRDs to count, and the count.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use operator_testing::{ControlPlane, until};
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

pub async fn uninstall(cluster: &ControlPlane, name: &str) {
    use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
    let crds = Api::<CustomResourceDefinition>::all(cluster.client());
    crds.delete(&format!("{name}s.example.com"), &Default::default()).await.unwrap();
}

/// Waits until the inventory is exactly this.
pub async fn shows(cluster: &ControlPlane, counts: &[(&str, usize)]) {
    let expected: BTreeMap<_, _> =
        counts.iter().map(|(name, count)| (format!("{name}s.example.com"), count.to_string())).collect();
    let configs = Api::<ConfigMap>::default_namespaced(cluster.client());
    until(&format!("the inventory is {counts:?}"), async || {
        configs.get("inventory").await.is_ok_and(|inventory| inventory.data.unwrap_or_default() == expected)
    })
    .await;
}
