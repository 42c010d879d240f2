//! The discovery documents of a harness, which list the built-in kinds and the kinds of the CRDs in its table.

use std::collections::{BTreeMap, BTreeSet};

use kube::api::{ApiResource, GroupVersionKind};
use operator_core::inspection::KindName;
use serde_json::{Value, json};

use super::table::Table;
use crate::naming::{group_of, is_crd, text_at};

/// For each API version, its namespaced kinds and its cluster-scoped kinds.
const BUILT_IN: [(&str, &str, &str); 18] = [
    (
        "v1",
        "ConfigMap Endpoints Event LimitRange PersistentVolumeClaim Pod PodTemplate ReplicationController \
         ResourceQuota Secret Service ServiceAccount",
        "Namespace Node PersistentVolume",
    ),
    (
        "admissionregistration.k8s.io/v1",
        "",
        "MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding \
         ValidatingWebhookConfiguration",
    ),
    ("apiextensions.k8s.io/v1", "", "CustomResourceDefinition"),
    ("apiregistration.k8s.io/v1", "", "APIService"),
    ("apps/v1", "ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet", ""),
    ("autoscaling/v2", "HorizontalPodAutoscaler", ""),
    ("batch/v1", "CronJob Job", ""),
    ("certificates.k8s.io/v1", "", "CertificateSigningRequest"),
    ("coordination.k8s.io/v1", "Lease", ""),
    ("discovery.k8s.io/v1", "EndpointSlice", ""),
    ("flowcontrol.apiserver.k8s.io/v1", "", "FlowSchema PriorityLevelConfiguration"),
    ("networking.k8s.io/v1", "Ingress NetworkPolicy", "IPAddress IngressClass ServiceCIDR"),
    ("node.k8s.io/v1", "", "RuntimeClass"),
    ("policy/v1", "PodDisruptionBudget", ""),
    ("rbac.authorization.k8s.io/v1", "Role RoleBinding", "ClusterRole ClusterRoleBinding"),
    ("resource.k8s.io/v1", "ResourceClaim ResourceClaimTemplate", "DeviceClass ResourceSlice"),
    ("scheduling.k8s.io/v1", "", "PriorityClass"),
    ("storage.k8s.io/v1", "CSIStorageCapacity", "CSIDriver CSINode StorageClass VolumeAttachment"),
];

pub(super) fn built_in() -> impl Iterator<Item = KindName> {
    let scopes = BUILT_IN
        .into_iter()
        .flat_map(|(version, inside, outside)| [(version, inside, true), (version, outside, false)]);
    scopes.flat_map(|(api_version, kinds, is_namespaced)| {
        kinds.split_whitespace().map(move |kind| KindName {
            api_version: api_version.into(),
            kind: kind.into(),
            plural: ApiResource::from_gvk(&GroupVersionKind::gvk("", "", kind)).plural,
            is_namespaced,
            is_custom: false,
            is_awaited: false,
        })
    })
}

/// The kind of `crd`, at each of its versions that is served.
pub(super) fn defined_by(crd: &Value) -> impl Iterator<Item = KindName> {
    let versions = crd["spec"]["versions"].as_array().into_iter().flatten();
    versions.filter(|version| version["served"] == true).map(|version| KindName {
        api_version: format!("{}/{}", text_at(crd, "/spec/group"), text_at(version, "/name")),
        kind: text_at(crd, "/spec/names/kind").into(),
        plural: text_at(crd, "/spec/names/plural").into(),
        is_namespaced: crd["spec"]["scope"] == "Namespaced",
        is_custom: true,
        is_awaited: false,
    })
}

/// The answer to a request for `path`, which is `/apis` or the path of an API version.
pub(super) fn document(table: &Table, path: &str) -> Value {
    let crds = table.objects().map(|(_, object)| object).filter(|object| is_crd(object));
    let kinds = built_in().chain(crds.flat_map(defined_by));
    match path.strip_prefix("/apis/").or(path.strip_prefix("/api/")) {
        Some(api_version) => {
            let resources = kinds.filter(|kind| kind.api_version == api_version).map(|kind| {
                json!({"name": kind.plural, "singularName": "", "kind": kind.kind, "namespaced": kind.is_namespaced, "verbs": []})
            });
            json!({"groupVersion": api_version, "resources": Value::from_iter(resources)})
        }
        None => {
            let mut groups = BTreeMap::<String, BTreeSet<String>>::new();
            for KindName { api_version, .. } in kinds.filter(|kind| kind.api_version.contains('/')) {
                groups.entry(group_of(&api_version).into()).or_default().insert(api_version);
            }
            let groups = groups.into_iter().map(|(name, versions)| {
                let versions = versions
                    .iter()
                    .map(|full| json!({"groupVersion": full, "version": full.rsplit('/').next()}));
                json!({"name": name, "versions": Value::from_iter(versions)})
            });
            json!({"groups": Value::from_iter(groups)})
        }
    }
}
