//! A resource as kubectl and RBAC name it, with no version.

use std::{fmt, str::FromStr};

use super::{
    kind::{KindInfo, is_built_in_group},
    names,
};

/// The built-in resources that have no namespace.
const CLUSTER_SCOPED: &str = "apiservices certificatesigningrequests clusterrolebindings clusterroles \
    clustertrustbundles csidrivers csinodes customresourcedefinitions deviceclasses flowschemas ingressclasses \
    ipaddresses mutatingadmissionpolicies mutatingadmissionpolicybindings mutatingwebhookconfigurations namespaces nodes \
    persistentvolumes priorityclasses prioritylevelconfigurations resourceslices runtimeclasses servicecidrs \
    storageclasses validatingadmissionpolicies validatingadmissionpolicybindings validatingwebhookconfigurations \
    volumeattachments volumeattributesclasses";

/// Such as `deployments.apps` or `secrets`. The plural `*` stands for every resource of the group.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct ResourceName {
    pub(crate) plural: String,
    pub(crate) group: String,
}

impl ResourceName {
    pub(crate) fn of(kind: &KindInfo) -> Self {
        Self { plural: kind.plural.clone(), group: kind.group.clone() }
    }

    pub(crate) fn resource(&self) -> (&str, &str) {
        (&self.group, &self.plural)
    }

    pub(crate) fn includes(&self, (group, plural): (&str, &str)) -> bool {
        self.group == group && (self.plural == "*" || self.plural == plural)
    }

    /// The scope of a custom resource is not known until there is a cluster.
    pub(crate) fn may_be_cluster_scoped(&self) -> bool {
        self.plural == "*"
            || !is_built_in_group(&self.group)
            || CLUSTER_SCOPED.split(' ').any(|listed| listed == self.plural)
    }
}

impl FromStr for ResourceName {
    type Err = ();

    fn from_str(text: &str) -> Result<Self, ()> {
        let (plural, group) = text.split_once('.').unwrap_or((text, ""));
        let is_valid = match plural {
            "*" => names::is_subdomain(group),
            _ => names::is_label(plural) && (text == plural || names::is_subdomain(group)),
        };
        is_valid.then(|| Self { plural: plural.into(), group: group.into() }).ok_or(())
    }
}

impl fmt::Display for ResourceName {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.group.as_str() {
            "" => f.write_str(&self.plural),
            group => write!(f, "{}.{group}", self.plural),
        }
    }
}
