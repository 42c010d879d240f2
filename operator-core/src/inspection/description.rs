//! What an operator needs from a cluster.

#![allow(missing_docs, reason = "the names are those of Kubernetes")]

use std::time::Duration;

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::{
    election::LockType,
    install::Rights,
    member::{MemberSource, source::SecretLayout},
    operator::Operator,
    types::Need,
};

/// The version of the protocol between `cargo operator` and an operator's binary, which may be of different releases.
/// Raise it with each change that an older release of either would misread.
pub const PROTOCOL: u32 = 1;

/// The protocol and version of a binary. Every release must keep this format.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Release {
    pub protocol: u32,
    /// The version of `operator-core`.
    pub version: String,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Description {
    pub release: Release,
    pub name: String,
    /// The operator's own namespace.
    pub namespace: String,
    pub crds: Vec<Value>,
    /// The kinds that the operator reads or writes.
    pub kinds: Vec<KindName>,
    pub roles: Vec<Role>,
    pub lock: Option<LockName>,
    /// `None` if the operator serves no webhooks.
    pub webhooks: Option<WebhookSetup>,
    /// `None` if the operator uses no member clusters.
    #[serde(default)]
    pub members: Option<MemberNeeds>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MemberNeeds {
    /// The roles that the operator needs in each member.
    pub roles: Vec<Role>,
    /// Those of the operator's CRDs whose kinds it uses in the members.
    pub crds: Vec<Value>,
    /// A namespace in which the operator looks for the members' Secrets. `None` for a source of the user's own.
    pub namespace: Option<String>,
    /// Whether the Secrets are those of Cluster API.
    pub is_cluster_api: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WebhookSetup {
    pub configurations: Vec<Value>,
    /// If `None`, the configurations and the CRDs refer to the Service, which has the operator's name.
    pub url: Option<String>,
    pub cert_dir: Option<std::path::PathBuf>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct KindName {
    pub api_version: String,
    pub kind: String,
    pub plural: String,
    pub is_namespaced: bool,
    /// Whether the kind is defined by a CRD.
    pub is_custom: bool,
    /// Whether a controller waits for that CRD.
    pub is_awaited: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Role {
    /// `None` for the whole cluster.
    pub namespace: Option<String>,
    pub rules: Vec<PolicyRule>,
}

/// A Lease in the operator's own namespace, and perhaps a ConfigMap of the same name.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LockName {
    pub name: String,
    pub has_config_map: bool,
    #[serde(default)]
    pub lease_duration: Duration,
    #[serde(default)]
    pub renew_deadline: Duration,
}

/// Describes `operator`. `default_namespace` is the kubeconfig's namespace. The error lists the mistakes in the
/// operator's declarations.
pub fn describe(operator: &Operator, default_namespace: &str) -> Result<Description, String> {
    operator.check()?;
    let own = operator.namespace_or(default_namespace);
    let webhooks = &operator.declarations.webhooks;
    let roles = |rights: Rights| {
        let rules = rights.rules().into_iter();
        Vec::from_iter(
            rules.map(|(scope, rules)| Role { namespace: scope.as_deref().map(str::to_owned), rules }),
        )
    };
    let (usual, needs) = (MemberSource::default(), &operator.declarations.member_needs);
    let source = operator.member_source.as_ref().unwrap_or(&usual);
    let is_used_in_members = |crd: &Value| {
        needs.iter().filter_map(Need::kind).any(|kind| crd["metadata"]["name"] == kind.to_string())
    };
    Ok(Description {
        release: Release { protocol: PROTOCOL, version: env!("CARGO_PKG_VERSION").into() },
        name: operator.name.clone(),
        namespace: own.into(),
        crds: operator.installed_crds(own),
        webhooks: (!webhooks.is_empty() && operator.webhooks.address.is_enabled()).then(|| WebhookSetup {
            configurations: webhooks.configurations(&operator.endpoint(own)),
            url: operator.webhooks.url.clone(),
            cert_dir: operator.webhooks.cert_dir.clone(),
        }),
        kinds: Vec::from_iter(operator.kinds().into_iter().map(|kind| KindName {
            api_version: kind.api_version.clone(),
            kind: kind.kind.to_string(),
            plural: kind.plural.clone(),
            is_namespaced: kind.namespaced,
            is_custom: !kind.is_built_in(),
            is_awaited: !kind.is_built_in() && operator.caches(kind, true),
        })),
        roles: roles(operator.rights(own)),
        members: operator.uses_members().then(|| MemberNeeds {
            roles: roles(operator.member_rights(own)),
            crds: operator.installed_crds(own).into_iter().filter(is_used_in_members).collect(),
            namespace: source
                .stream
                .is_none()
                .then(|| source.namespaces.first().map_or(own, String::as_str).into()),
            is_cluster_api: source.layout == SecretLayout::ClusterApi,
        }),
        lock: operator.contested_lock().map(|lock| LockName {
            name: lock.name.clone(),
            has_config_map: lock.lock_type == LockType::ConfigMapsLeases,
            lease_duration: lock.timings.lease_duration(),
            renew_deadline: lock.timings.renew_deadline(),
        }),
    })
}
