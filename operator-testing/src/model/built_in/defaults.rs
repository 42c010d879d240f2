//! The defaults of built-in kinds that the model has: those of Deployments, StatefulSets, their Pods and claims,
//! Secrets, Namespaces and CRDs.

use operator_core::inspection::fold_string_data;
use serde_json::{Map, Value, json};

/// Sets the defaults of `fields`, which is a value of the definition with this name.
pub(in crate::model) fn set(definition: &str, fields: &mut Map<String, Value>) {
    let text = |name| fields.get(name).and_then(Value::as_str).unwrap_or_default();
    let defaults = match definition {
        "apps.v1.DeploymentSpec" => {
            json!({"replicas": 1, "revisionHistoryLimit": 10, "progressDeadlineSeconds": 600})
        }
        "apps.v1.DeploymentStrategy" if text("type") != "Recreate" => {
            json!({"type": "RollingUpdate", "rollingUpdate": {}})
        }
        "apps.v1.RollingUpdateDeployment" => json!({"maxSurge": "25%", "maxUnavailable": "25%"}),
        "apps.v1.StatefulSetSpec" => json!({
            "replicas": 1, "revisionHistoryLimit": 10, "podManagementPolicy": "OrderedReady",
            "persistentVolumeClaimRetentionPolicy": {},
        }),
        "apps.v1.StatefulSetPersistentVolumeClaimRetentionPolicy" => {
            json!({"whenDeleted": "Retain", "whenScaled": "Retain"})
        }
        "apps.v1.StatefulSetUpdateStrategy" if text("type").is_empty() => {
            json!({"type": "RollingUpdate", "rollingUpdate": {}})
        }
        "apps.v1.RollingUpdateStatefulSetStrategy" => json!({"partition": 0}),
        "core.v1.PodSpec" => json!({
            "dnsPolicy": "ClusterFirst", "restartPolicy": "Always", "schedulerName": "default-scheduler",
            "securityContext": {}, "terminationGracePeriodSeconds": 30,
        }),
        "core.v1.Container" => json!({
            "imagePullPolicy": if is_latest(text("image")) { "Always" } else { "IfNotPresent" },
            "terminationMessagePath": "/dev/termination-log", "terminationMessagePolicy": "File",
        }),
        "core.v1.Probe" => {
            json!({"timeoutSeconds": 1, "periodSeconds": 10, "successThreshold": 1, "failureThreshold": 3})
        }
        "core.v1.HTTPGetAction" => json!({"path": "/", "scheme": "HTTP"}),
        "core.v1.ObjectFieldSelector" => json!({"apiVersion": "v1"}),
        "core.v1.ConfigMapVolumeSource"
        | "core.v1.DownwardAPIVolumeSource"
        | "core.v1.ProjectedVolumeSource"
        | "core.v1.SecretVolumeSource" => json!({"defaultMode": 420}),
        "core.v1.PersistentVolumeClaim" => json!({"apiVersion": "v1", "kind": "PersistentVolumeClaim"}),
        "core.v1.PersistentVolumeClaimSpec" => json!({"volumeMode": "Filesystem"}),
        "core.v1.PersistentVolumeClaimStatus" => json!({"phase": "Pending"}),
        "rbac.v1.RoleRef" => json!({"apiGroup": "rbac.authorization.k8s.io"}),
        "core.v1.Secret" => {
            fold_string_data(fields);
            json!({"type": "Opaque"})
        }
        "core.v1.Namespace" => {
            if let Some(metadata) = fields.get_mut("metadata").filter(|metadata| metadata["name"].is_string())
                && (metadata["labels"].is_null() || metadata["labels"].is_object())
            {
                metadata["labels"]["kubernetes.io/metadata.name"] = metadata["name"].clone();
            }
            return;
        }
        "core.v1.NamespaceStatus" => json!({"phase": "Active"}),
        "apiextensions.v1.CustomResourceDefinitionSpec" => json!({"conversion": {"strategy": "None"}}),
        "apiextensions.v1.CustomResourceDefinitionNames" if !text("kind").is_empty() => {
            json!({"singular": text("kind").to_lowercase(), "listKind": format!("{}List", text("kind"))})
        }
        _ => return,
    };
    for (name, default) in defaults.as_object().into_iter().flatten() {
        if fields.get(name).is_none_or(|value| value.is_null() || value == "") {
            fields.insert(name.clone(), default.clone());
        }
    }
}

fn is_latest(image: &str) -> bool {
    let (name, has_digest) = image.split_once('@').map_or((image, false), |(name, _)| (name, true));
    match name.rsplit('/').next().and_then(|last| last.split_once(':')) {
        Some((_, tag)) => tag == "latest",
        None => !has_digest && !image.is_empty(),
    }
}
