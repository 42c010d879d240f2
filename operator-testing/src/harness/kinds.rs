//! The CRDs that a harness makes up for custom kinds whose real CRD it does not have.

use kube::api::{ApiResource, GroupVersionKind};
use operator_core::inspection::{Description, KindName};
use serde_json::{Value, json};

use crate::{
    error::Result,
    external_crds,
    model::Model,
    naming::{self, group_of},
};

/// The annotation of a CRD that the harness has made up.
const MADE_UP: &str = "operator-testing/made-up";

/// The CRDs that a harness starts with: the operator's own, the package's external ones, and one for each other kind
/// that a controller waits for.
pub(super) fn first_crds(operator: &Description) -> Result<Vec<Value>> {
    let mut real = operator.crds.clone();
    external_crds::add_to(&mut real)?;
    let awaited = operator.kinds.iter().filter(|kind| kind.is_awaited);
    let made_up = awaited.map(|kind| crd_for(operator, &kind.api_version, &kind.kind));
    let is_real = |crd: &Value| real.iter().any(|real| real["metadata"]["name"] == crd["metadata"]["name"]);
    Ok([Vec::from_iter(made_up.filter(|crd| !is_real(crd))), real].concat())
}

/// The CRD to apply so that `model` serves the kind in `api_version`, or `None` if the kind's real CRD lacks that
/// version.
pub(super) fn crd_serving(
    operator: &Description,
    model: &Model,
    api_version: &str,
    kind: &str,
) -> Option<Value> {
    let is_its_crd = |crd: &&std::sync::Arc<Value>| {
        naming::is_crd(crd)
            && crd["spec"]["group"] == group_of(api_version)
            && crd["spec"]["names"]["kind"] == kind
    };
    let mut crd = crd_for(operator, api_version, kind);
    let Some(installed) = model.store().objects().values().find(is_its_crd).cloned() else {
        return Some(crd);
    };
    installed["metadata"]["annotations"].get(MADE_UP)?;
    let mut versions = installed["spec"]["versions"].as_array()?.clone();
    let mut added = versions.first()?.clone();
    (added["name"], added["storage"]) = (json!(api_version.rsplit('/').next()), json!(false));
    versions.push(added);
    crd["spec"]["versions"] = versions.into();
    Some(crd)
}

/// A CRD that accepts any field, and has the status subresource. A kind that the operator does not declare is
/// namespaced, and its plural is kube's guess.
fn crd_for(operator: &Description, api_version: &str, kind: &str) -> Value {
    let group = group_of(api_version);
    let declared = Vec::from_iter(
        operator.kinds.iter().filter(|known| group_of(&known.api_version) == group && known.kind == kind),
    );
    let (plural, is_namespaced) = match declared.first() {
        Some(KindName { plural, is_namespaced, .. }) => (plural.clone(), *is_namespaced),
        None => (ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural, true),
    };
    let mut versions = Vec::from_iter(declared.iter().map(|known| &*known.api_version).chain([api_version]));
    versions.sort_unstable();
    versions.dedup();
    let versions = versions.iter().enumerate().map(|(position, version)| {
        json!({
            "name": version.rsplit('/').next(), "served": true, "storage": position == 0,
            "schema": {"openAPIV3Schema": open_schema()}, "subresources": {"status": {}},
        })
    });
    json!({
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": format!("{plural}.{group}"), "annotations": {MADE_UP: ""}},
        "spec": {
            "group": group,
            "names": {"kind": kind, "plural": plural},
            "scope": if is_namespaced { "Namespaced" } else { "Cluster" },
            "versions": Value::from_iter(versions),
        },
    })
}

/// Gives a schema that accepts any field to each version of `crd` that has none. kube derives such a CRD for a type
/// that only mirrors another project's kind.
pub(super) fn add_missing_schemas(crd: &mut Value) {
    let versions = crd.pointer_mut("/spec/versions").and_then(Value::as_array_mut).into_iter().flatten();
    for version in
        versions.filter(|version| version.is_object() && !version["schema"]["openAPIV3Schema"].is_object())
    {
        version["schema"] = json!({"openAPIV3Schema": open_schema()});
    }
}

/// As in most real CRDs, the conditions merge by their type.
fn open_schema() -> Value {
    let open = |properties| json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true, "properties": properties});
    let conditions = json!({
        "type": "array", "nullable": true, "items": open(json!({"type": {"type": "string"}})),
        "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"],
    });
    open(json!({"status": open(json!({"conditions": conditions}))}))
}
