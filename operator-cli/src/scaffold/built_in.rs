//! The built-in kinds of Kubernetes that can be watched.

use k8s_openapi::Resource;

pub(crate) struct BuiltIn {
    pub(crate) name: &'static str,
    pub(crate) plural: &'static str,
    pub(crate) api_version: &'static str,
    module: &'static str,
}

impl BuiltIn {
    pub(crate) fn named(name: &str) -> Option<&'static Self> {
        KINDS.iter().find(|kind| kind.name == name)
    }

    /// Whether the kind is in `group`. As in kubebuilder, a group can be given by its first word, and `core` names the
    /// core group.
    pub(crate) fn is_in(&self, group: &str) -> bool {
        let own = self.api_version.split_once('/').map_or("core", |(own, _)| own);
        own == group || own.split('.').next() == Some(group)
    }

    pub(crate) fn rust_path(&self) -> String {
        format!("k8s_openapi::{}::{}", self.module.replace(' ', ""), self.name)
    }

    const fn of<K: Resource>(module: &'static str) -> Self {
        Self { name: K::KIND, plural: K::URL_PATH_SEGMENT, api_version: K::API_VERSION, module }
    }
}

macro_rules! kinds {
    (@one [$($module:tt)*] $kind:ident) => { BuiltIn::of::<k8s_openapi::$($module)*::$kind>(stringify!($($module)*)) };
    ($($module:tt { $($kind:ident)* })*) => { &[$($(kinds!(@one $module $kind),)*)*] };
}

pub(crate) const KINDS: &[BuiltIn] = kinds! {
    [api::admissionregistration::v1] {
        MutatingWebhookConfiguration ValidatingAdmissionPolicy ValidatingAdmissionPolicyBinding ValidatingWebhookConfiguration
    }
    [api::apps::v1] { ControllerRevision DaemonSet Deployment ReplicaSet StatefulSet }
    [api::autoscaling::v2] { HorizontalPodAutoscaler }
    [api::batch::v1] { CronJob Job }
    [api::certificates::v1] { CertificateSigningRequest }
    [api::coordination::v1] { Lease }
    [api::core::v1] {
        ConfigMap Endpoints Event LimitRange Namespace Node PersistentVolume PersistentVolumeClaim Pod PodTemplate
        ReplicationController ResourceQuota Secret Service ServiceAccount
    }
    [api::discovery::v1] { EndpointSlice }
    [api::flowcontrol::v1] { FlowSchema PriorityLevelConfiguration }
    [api::networking::v1] { IPAddress Ingress IngressClass NetworkPolicy ServiceCIDR }
    [api::node::v1] { RuntimeClass }
    [api::policy::v1] { PodDisruptionBudget }
    [api::rbac::v1] { ClusterRole ClusterRoleBinding Role RoleBinding }
    [api::resource::v1] { DeviceClass ResourceClaim ResourceClaimTemplate ResourceSlice }
    [api::scheduling::v1] { PriorityClass }
    [api::storage::v1] { CSIDriver CSINode CSIStorageCapacity StorageClass VolumeAttachment VolumeAttributesClass }
    [apiextensions_apiserver::pkg::apis::apiextensions::v1] { CustomResourceDefinition }
    [kube_aggregator::pkg::apis::apiregistration::v1] { APIService }
};
