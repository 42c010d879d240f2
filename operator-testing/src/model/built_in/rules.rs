//! How the API server treats each built-in kind, where its documents do not say. Of the validation of built-in kinds,
//! the model has only the checks below and those of the metadata.

use k8s_openapi::apimachinery::pkg::apis::meta::v1::LabelSelector;
use kube::core::{Selector, SelectorExt};
use serde::Deserialize;
use serde_json::{Value, json};

use crate::model::{metadata::NameRule, refusal::FieldError, resources::Resource};

const HAVE_GENERATIONS: &str = "CronJob CustomResourceDefinition DaemonSet Deployment DeviceClass EndpointSlice \
    FlowSchema Ingress IngressClass Job MutatingWebhookConfiguration NetworkPolicy Pod PodDisruptionBudget PodTemplate \
    PriorityClass PriorityLevelConfiguration ReplicaSet ReplicationController ResourceSlice StatefulSet \
    ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration";

/// An update of these kinds must have a `resourceVersion`, as that of a custom kind must.
const NEED_A_VERSION: &str = "APIService CSIDriver CSINode CSIStorageCapacity CustomResourceDefinition Lease \
    MutatingWebhookConfiguration PodDisruptionBudget RuntimeClass ValidatingAdmissionPolicy \
    ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration VolumeAttachment";

/// An update of a missing object of these kinds creates the object.
const CREATE_ON_UPDATE: &str =
    "ClusterRole ClusterRoleBinding Endpoints Event Lease LimitRange Role RoleBinding RuntimeClass Service";

/// The reply to a deletion is the object for these kinds, and a `Status` for the others.
const RETURN_THE_DELETED: &str = "CSIDriver CSINode DeviceClass Namespace PersistentVolume PersistentVolumeClaim Pod \
    PodTemplate ResourceClaim ResourceClaimTemplate ResourceQuota ResourceSlice Service ServiceAccount StorageClass \
    VolumeAttachment VolumeAttributesClass";

/// The data of a ConfigMap or a Secret may have this many bytes.
const LARGEST_DATA: usize = 1 << 20;

impl Resource {
    /// The kind if it is built in, and otherwise an empty text.
    pub(in crate::model) fn built_in_kind(&self) -> &str {
        if self.crd.is_none() { &self.kind } else { "" }
    }

    fn is_among(&self, kinds: &str) -> bool {
        kinds.split(' ').any(|kind| kind == self.built_in_kind())
    }

    pub(in crate::model) fn has_generation(&self) -> bool {
        self.crd.is_some() || self.is_among(HAVE_GENERATIONS)
    }

    pub(in crate::model) fn needs_version_to_update(&self) -> bool {
        self.crd.is_some() || self.is_among(NEED_A_VERSION)
    }

    pub(in crate::model) fn creates_on_update(&self) -> bool {
        self.is_among(CREATE_ON_UPDATE)
    }

    pub(in crate::model) fn returns_the_deleted(&self) -> bool {
        self.is_among(RETURN_THE_DELETED)
    }

    /// Whether a deletion that names no propagation policy leaves the object's dependents behind.
    pub(in crate::model) fn orphans_by_default(&self) -> bool {
        self.is_among("Job ReplicationController")
    }

    pub(in crate::model) fn name_rule(&self) -> NameRule {
        match self.built_in_kind() {
            "Namespace" | "StatefulSet" => NameRule::Label,
            "Service" => NameRule::LabelFromALetter,
            "Job" => NameRule::Subdomain(63),
            "CronJob" => NameRule::Subdomain(52),
            "APIService" | "CertificateSigningRequest" | "Event" | "IPAddress" | "PodDisruptionBudget" => {
                NameRule::PathSegment
            }
            _ if self.group == "rbac.authorization.k8s.io" => NameRule::PathSegment,
            _ => NameRule::Subdomain(253),
        }
    }

    /// The status of a new object, or `None` if the status that was sent is kept.
    pub(in crate::model) fn first_status(&self) -> Option<Value> {
        match self.built_in_kind() {
            "Node" => None,
            "PersistentVolume" | "Pod" => Some(json!({"phase": "Pending"})),
            _ => self.has_status().then_some(Value::Null),
        }
    }

    /// The fields that a field selector can name, apart from the name and the namespace.
    pub(in crate::model) fn selectable_fields(&self) -> Vec<&str> {
        let fields = match self.built_in_kind() {
            "" => {
                return self.crd.iter().flat_map(|crd| &crd.selectable_fields).map(String::as_str).collect();
            }
            "Pod" => {
                "spec.nodeName spec.restartPolicy spec.schedulerName spec.serviceAccountName spec.hostNetwork \
                 status.phase status.podIP status.nominatedNodeName"
            }
            "Event" if !self.group.is_empty() => {
                "regarding.apiVersion regarding.fieldPath regarding.kind regarding.name regarding.namespace \
                 regarding.resourceVersion regarding.uid reason reportingController type"
            }
            "Event" => {
                "involvedObject.apiVersion involvedObject.fieldPath involvedObject.kind involvedObject.name \
                 involvedObject.namespace involvedObject.resourceVersion involvedObject.uid reason \
                 reportingComponent type"
            }
            "CertificateSigningRequest" => "spec.signerName",
            "Namespace" => "status.phase",
            "Node" => "spec.unschedulable",
            "ReplicaSet" | "ReplicationController" => "status.replicas",
            "ResourceSlice" => "spec.driver spec.nodeName",
            "Secret" => "type",
            "Service" => "spec.clusterIP spec.type",
            _ => "",
        };
        fields.split_whitespace().collect()
    }
}

/// Checks a write to the main resource. `old` is the stored object, if the write is an update.
pub(in crate::model) fn validate(resource: &Resource, new: &Value, old: Option<&Value>) -> Vec<FieldError> {
    let (kind, mut errors) = (resource.built_in_kind(), Vec::new());
    if matches!(kind, "ConfigMap" | "Secret") {
        check_data(kind, new, &mut errors);
    }
    if matches!(kind, "DaemonSet" | "Deployment" | "ReplicaSet" | "StatefulSet") {
        let labels = &new["spec"]["template"]["metadata"]["labels"];
        let selector = LabelSelector::deserialize(&new["spec"]["selector"]).ok();
        let is_missed = selector
            .and_then(|selector| Selector::try_from(selector).ok())
            .is_some_and(|selector| !selector.matches(&Deserialize::deserialize(labels).unwrap_or_default()));
        let rule = "`selector` does not match template `labels`";
        errors.extend(is_missed.then(|| FieldError::invalid("spec.template.metadata.labels", labels, rule)));
    }
    let at = |object: &Value, path: &str| path.split('.').fold(object, |value, name| &value[name]).clone();
    if matches!(&*resource.group, "apps" | "batch") {
        let path =
            if kind == "CronJob" { "spec.jobTemplate.spec.template.spec" } else { "spec.template.spec" };
        check_pod(&at(new, path), path, &mut errors);
    }
    let Some(old) = old else { return errors };
    let changed =
        |paths: &'static str| paths.split_whitespace().filter(|path| at(old, path) != at(new, path));
    let immutable = match kind {
        "DaemonSet" | "Deployment" | "ReplicaSet" => "spec.selector",
        // A suspended Job may still change where its Pods run.
        "Job" if old["spec"]["suspend"] == true => "spec.selector spec.template.spec.containers",
        "Job" => "spec.selector spec.template",
        "ClusterRoleBinding" | "RoleBinding" => "roleRef",
        "CustomResourceDefinition" => "spec.scope spec.names.kind",
        "Secret" => "type",
        _ => "",
    };
    errors.extend(changed(immutable).map(|path| {
        let field = if path.starts_with("spec.template.") { "spec.template" } else { path };
        FieldError::invalid(field, &at(new, field), "field is immutable")
    }));
    let (frozen, field, rule) = match kind {
        "ConfigMap" | "Secret" if old["immutable"] == true => {
            ("immutable data binaryData", None, "field is immutable when `immutable` is set")
        }
        "StatefulSet" => (
            "spec.selector spec.serviceName spec.podManagementPolicy spec.volumeClaimTemplates",
            Some("spec"),
            "updates to statefulset spec for fields other than 'replicas', 'ordinals', 'template', 'updateStrategy', \
             'revisionHistoryLimit', 'persistentVolumeClaimRetentionPolicy' and 'minReadySeconds' are forbidden",
        ),
        "PersistentVolumeClaim" => (
            "spec.accessModes spec.dataSource spec.selector spec.storageClassName spec.volumeMode spec.volumeName",
            Some("spec"),
            "spec is immutable after creation",
        ),
        _ => ("", None, ""),
    };
    // A claim with no class or volume may still get one.
    let is_first_value =
        |path: &&str| matches!(*path, "spec.storageClassName" | "spec.volumeName") && at(old, path).is_null();
    errors.extend(
        changed(frozen)
            .filter(|path| !is_first_value(path))
            .map(|path| FieldError::forbidden(field.unwrap_or(path), rule)),
    );
    errors.dedup();
    errors
}

fn check_pod(pod: &Value, path: &str, errors: &mut Vec<FieldError>) {
    let items = |list: &str| pod[list].as_array().map_or(&[][..], Vec::as_slice);
    for list in ["volumes", "containers"] {
        for (index, item) in items(list).iter().enumerate() {
            let field = format!("{path}.{list}[{index}].name");
            if items(list)[..index].iter().any(|earlier| earlier["name"] == item["name"]) {
                errors.push(FieldError::new(
                    "FieldValueDuplicate",
                    &field,
                    format!("Duplicate value: {}", item["name"]),
                ));
            }
        }
    }
    let containers =
        |list| items(list).iter().enumerate().map(move |(index, container)| (list, index, container));
    for (list, index, container) in containers("containers").chain(containers("initContainers")) {
        let field = |name: &str| format!("{path}.{list}[{index}].{name}");
        if container["image"].as_str().is_none_or(str::is_empty) {
            errors.push(FieldError::required(&field("image")));
        }
        for name in ["livenessProbe", "readinessProbe", "startupProbe"] {
            let (probe, request) = (&container[name], &container[name]["httpGet"]);
            if probe.is_object()
                && ["exec", "grpc", "httpGet", "tcpSocket"].iter().all(|way| probe[way].is_null())
            {
                errors.push(FieldError::required(&field(name)));
            } else if request.is_object() && (request["port"].is_null() || request["port"] == 0) {
                let field = field(&format!("{name}.httpGet.port"));
                errors.push(FieldError::invalid(&field, &json!(0), "must be between 1 and 65535, inclusive"));
            }
        }
    }
}

fn check_data(kind: &str, object: &Value, errors: &mut Vec<FieldError>) {
    let mut size = 0;
    for map in ["data", "binaryData"] {
        for (key, value) in object[map].as_object().into_iter().flatten() {
            let is_sound = key.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte));
            if !is_sound || matches!(&**key, "" | ".") || key.starts_with("..") || key.len() > 253 {
                let rule = "a key must consist of letters, digits, '-', '_' and '.'";
                errors.push(FieldError::invalid(&format!("{map}[{key}]"), &json!(key), rule));
            }
            let text = value.as_str().unwrap_or_default();
            let is_base64 = kind == "Secret" || map == "binaryData";
            size += if is_base64 { text.trim_end_matches('=').len() * 3 / 4 } else { text.len() };
        }
    }
    let field = if kind == "Secret" { "data" } else { "[]" };
    errors.extend((size > LARGEST_DATA).then(|| FieldError::too_long(field, LARGEST_DATA)));
}
