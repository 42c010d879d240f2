//! The kinds that a harness knows, and the CRDs that it generates for the custom kinds.

use kube::api::{ApiResource, GroupVersionKind};
use operator_core::inspection::{Description, KindName};
use serde_json::{Value, json};

use crate::naming::{group_of, text_at};

/// The built-in kinds that have no namespace.
const CLUSTER_SCOPED: &str = "APIService CSIDriver CSINode CertificateSigningRequest ClusterRole ClusterRoleBinding \
    CustomResourceDefinition DeviceClass FlowSchema IPAddress IngressClass MutatingWebhookConfiguration Namespace Node \
    PersistentVolume PriorityClass PriorityLevelConfiguration ResourceSlice RuntimeClass ServiceCIDR StorageClass \
    ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration VolumeAttachment";

pub(super) struct Kinds(Vec<KindName>);

impl Kinds {
    /// Returns the operator's kinds, and the CRDs that a harness starts with: the operator's own CRDs, and the CRDs
    /// that the operator waits for.
    pub(super) fn of(operator: &Description) -> (Self, Vec<Value>) {
        let mut crds = Vec::from_iter(operator.kinds.iter().filter(|kind| kind.is_awaited).map(crd_of));
        crds.extend(operator.crds.iter().cloned());
        (Self(operator.kinds.clone()), crds)
    }

    pub(super) fn learn(&mut self, crd: &Value) {
        for version in crd["spec"]["versions"].as_array().into_iter().flatten() {
            self.0.push(KindName {
                api_version: format!("{}/{}", text_at(crd, "/spec/group"), text_at(version, "/name")),
                kind: text_at(crd, "/spec/names/kind").into(),
                plural: text_at(crd, "/spec/names/plural").into(),
                is_namespaced: crd["spec"]["scope"] == "Namespaced",
                is_custom: true,
                is_awaited: false,
            });
        }
    }

    /// Looks a kind up. If the operator does not declare the kind, the plural is kube's guess.
    pub(super) fn find(&self, api_version: &str, kind: &str) -> KindName {
        let known = self.0.iter().find(|known| known.api_version == api_version && known.kind == kind);
        known.cloned().unwrap_or_else(|| KindName {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural,
            is_namespaced: !CLUSTER_SCOPED.split(' ').any(|listed| listed == kind),
            is_custom: false,
            is_awaited: false,
        })
    }
}

pub(super) fn crd_of(KindName { api_version, kind, plural, is_namespaced, .. }: &KindName) -> Value {
    let (group, version) = (group_of(api_version), api_version.rsplit('/').next());
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}")},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": if *is_namespaced { "Namespaced" } else { "Cluster" },
            "versions": [{"name": version, "served": true, "storage": true}],
        },
    })
}

/// The status of a CRD whose kind is being served.
pub(super) fn established() -> Value {
    json!({"conditions": [{"type": "Established", "status": "True"}]})
}
