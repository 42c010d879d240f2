//! The orders in which a set's objects are applied and deleted.

use crate::types::kind::{CRDS, NAMESPACES, is_built_in_group};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::write) enum ApplyStage {
    /// Namespaces and CRDs. The next stage begins once they are ready.
    Definitions,
    /// What Pods and bindings refer to, such as ServiceAccounts, roles and ConfigMaps.
    Settings,
    Bindings,
    Workloads,
    Custom,
    /// What makes the API server call the workloads or refuse writes. It would block the other stages until the
    /// workloads are up.
    Admission,
}

impl ApplyStage {
    pub(in crate::write) fn of(resource: (&str, &str)) -> Self {
        match resource {
            NAMESPACES | CRDS => Self::Definitions,
            ("rbac.authorization.k8s.io", "rolebindings" | "clusterrolebindings") => Self::Bindings,
            ("", "pods" | "replicationcontrollers") | ("apps" | "batch" | "autoscaling", _) => {
                Self::Workloads
            }
            ("admissionregistration.k8s.io" | "apiregistration.k8s.io", _) => Self::Admission,
            (group, _) if is_built_in_group(group) => Self::Settings,
            _ => Self::Custom,
        }
    }
}

/// The reverse of [`ApplyStage`], except that CRDs go before the workloads. Deleting a CRD deletes its objects, whose
/// finalizers and conversion may need those workloads.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::write) enum DeletionStage {
    Admission,
    Custom,
    Crds,
    Workloads,
    Bindings,
    Settings,
    Namespaces,
}

impl DeletionStage {
    pub(in crate::write) fn of(resource: (&str, &str)) -> Self {
        match ApplyStage::of(resource) {
            ApplyStage::Admission => Self::Admission,
            ApplyStage::Custom => Self::Custom,
            ApplyStage::Definitions if resource == CRDS => Self::Crds,
            ApplyStage::Workloads => Self::Workloads,
            ApplyStage::Bindings => Self::Bindings,
            ApplyStage::Settings => Self::Settings,
            ApplyStage::Definitions => Self::Namespaces,
        }
    }

    /// Whether the later stages begin only when the objects of this stage are gone.
    pub(in crate::write) fn is_awaited(self) -> bool {
        matches!(self, Self::Custom | Self::Crds)
    }
}
