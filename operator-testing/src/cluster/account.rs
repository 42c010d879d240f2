//! The ServiceAccount that a replica runs as.

use std::collections::BTreeSet;

use k8s_openapi::api::{
    authorization::v1::SelfSubjectAccessReview,
    core::v1::{Namespace, ServiceAccount},
    rbac::v1::PolicyRule,
};
use kube::Api;
use operator_core::inspection::Role;
use serde_json::{Value, json};

use super::Cluster;
use crate::{
    error::{Context, Error, Result},
    naming::text_at,
    sandbox::random_hex,
    wait::poll,
};

const RBAC: &str = "rbac.authorization.k8s.io";
const TOKEN_SECONDS: u32 = 7 * 24 * 3600;

/// Returns a role that allows every verb on every resource.
pub(super) fn all_rights() -> Vec<Role> {
    let any = || Some(vec!["*".to_owned()]);
    let rule =
        PolicyRule { api_groups: any(), resources: any(), verbs: vec!["*".into()], ..Default::default() };
    vec![Role { namespace: None, rules: vec![rule] }]
}

impl Cluster {
    /// Returns the token of a ServiceAccount that has exactly these roles. Waits until the API server honours the
    /// roles.
    pub(super) async fn token_for(&self, roles: &[Role]) -> Result<String> {
        let (mut accounts, key) = (self.accounts.lock().await, json!(roles).to_string());
        if let Some(token) = accounts.get(&key) {
            return Ok(token.clone());
        }
        // The name is random, so that it clashes with nothing on an existing cluster, and is not in any cache of a
        // reused control plane.
        let name = format!("operator-test-{}", random_hex::<4>()?);
        self.apply(&json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}))
            .await?;
        self.create_namespaces(roles.iter().filter_map(|role| role.namespace.as_deref())).await?;
        self.apply_all(roles.iter().flat_map(|role| self.role_and_binding(&name, role))).await?;

        let request = json!({"spec": {"expirationSeconds": TOKEN_SECONDS}});
        let reply: Value = self
            .api::<ServiceAccount>()
            .create_subresource("token", &name, &Default::default(), &request)
            .await
            .cannot("get a token")?;
        let token = text_at(&reply, "/status/token").to_owned();
        self.await_roles(&token, roles).await?;
        accounts.insert(key, token.clone());
        Ok(token)
    }

    /// Creates the namespaces that do not exist yet, and leaves the others unchanged.
    pub(super) async fn create_namespaces(&self, names: impl Iterator<Item = &str>) -> Result {
        for name in BTreeSet::from_iter(names.filter(|name| *name != self.namespace())) {
            if !self.has::<Namespace>(name).await? {
                self.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}))
                    .await?;
            }
        }
        Ok(())
    }

    fn role_and_binding(&self, name: &str, Role { namespace, rules }: &Role) -> [Value; 2] {
        let kind = if namespace.is_some() { "Role" } else { "ClusterRole" };
        let (api_version, metadata) = (format!("{RBAC}/v1"), json!({"name": name, "namespace": namespace}));
        let binding = json!({
            "apiVersion": api_version, "kind": format!("{kind}Binding"), "metadata": metadata,
            "roleRef": {"apiGroup": RBAC, "kind": kind, "name": name},
            "subjects": [{"kind": "ServiceAccount", "name": name, "namespace": self.namespace()}],
        });
        [json!({"apiVersion": api_version, "kind": kind, "metadata": metadata, "rules": rules}), binding]
    }

    /// Waits until the API server's authorizer, which learns of roles through a watch, has seen `roles`. Checking one
    /// rule of each role is enough to show that.
    async fn await_roles(&self, token: &str, roles: &[Role]) -> Result {
        let reviews = Api::<SelfSubjectAccessReview>::all(
            self.endpoint()?.access.with_token(Some(token)).plain_client().await?,
        );
        let first = |list: &Option<Vec<String>>| list.iter().flatten().next().cloned().unwrap_or_default();
        for (namespace, rule) in roles.iter().filter_map(|role| Some((&role.namespace, role.rules.first()?)))
        {
            let resource = first(&rule.resources);
            let (resource, subresource) = resource.split_once('/').unwrap_or((&resource, ""));
            let attributes = json!({
                "namespace": namespace, "group": first(&rule.api_groups), "resource": resource,
                "subresource": subresource, "name": first(&rule.resource_names), "verb": rule.verbs.first(),
            });
            let review = serde_json::from_value(json!({"spec": {"resourceAttributes": attributes}}))
                .cannot("ask for a right")?;
            let is_allowed = async || {
                reviews.create(&Default::default(), &review).await.ok()?.status?.allowed.then_some(())
            };
            poll(crate::wait::PATIENCE, is_allowed).await.ok_or_else(|| {
                Error("the cluster does not honour the operator's ServiceAccount. It must take tokens, and use RBAC".into())
            })?;
        }
        Ok(())
    }
}
