//! The kinds that a harness knows, and the CRDs that it generates for the custom kinds.

use kube::api::{ApiResource, GroupVersionKind};
use operator_core::inspection::{Description, KindName};
use serde_json::{Value, json};

use super::discovery;
use crate::naming::group_of;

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
        self.0.extend(discovery::defined_by(crd));
    }

    /// Looks a kind up. If the kind is unknown, it counts as namespaced, and its plural is kube's guess.
    pub(super) fn find(&self, api_version: &str, kind: &str) -> KindName {
        let known = self.0.iter().cloned().chain(discovery::built_in());
        let mut same_kind =
            known.filter(|known| group_of(&known.api_version) == group_of(api_version) && known.kind == kind);
        let guess = || KindName {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural,
            is_namespaced: true,
            is_custom: false,
            is_awaited: false,
        };
        same_kind.next().map_or_else(guess, |known| KindName { api_version: api_version.into(), ..known })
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
