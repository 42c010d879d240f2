//! RBAC for an operator that has only its own roles, and the reviews with which it asks for its rights.

use k8s_openapi::api::rbac::v1::PolicyRule;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    Exchange,
    refusal::{Outcome, Stop},
    request::{ApiRequest, User},
};
use crate::naming::{Address, text_at};

const RBAC: &str = "rbac.authorization.k8s.io";

/// The verb, the group, the resource with its subresource, the namespace and the name of a request.
type Attributes<'a> = [&'a str; 5];

impl User {
    fn rules_in<'a>(&'a self, namespace: &'a str) -> impl Iterator<Item = &'a PolicyRule> {
        let roles = self
            .roles
            .iter()
            .flatten()
            .filter(move |role| role.namespace.as_deref().is_none_or(|own| own == namespace));
        roles.flat_map(|role| &role.rules)
    }

    fn may(&self, [verb, group, resource, namespace, name]: Attributes) -> bool {
        let has = |list: &[String], wanted: &str| list.iter().any(|item| item == wanted || item == "*");
        let grants = |rule: &PolicyRule| {
            has(&rule.verbs, verb)
                && has(rule.api_groups.as_deref().unwrap_or_default(), group)
                && has(rule.resources.as_deref().unwrap_or_default(), resource)
                && rule
                    .resource_names
                    .as_ref()
                    .is_none_or(|names| names.is_empty() || names.iter().any(|own| own == name))
        };
        self.roles.is_none() || self.rules_in(namespace).any(grants)
    }

    /// Whether the user has every right that `rule` grants.
    fn holds(&self, rule: &PolicyRule, namespace: &str) -> bool {
        let names =
            rule.resource_names.clone().filter(|names| !names.is_empty()).unwrap_or(vec![String::new()]);
        let may_use = |group: &String, resource: &String| {
            let may =
                |verb: &String| names.iter().all(|name| self.may([verb, group, resource, namespace, name]));
            rule.verbs.iter().all(may)
        };
        rule.non_resource_urls.iter().flatten().next().is_none()
            && rule
                .api_groups
                .iter()
                .flatten()
                .all(|group| rule.resources.iter().flatten().all(|resource| may_use(group, resource)))
    }
}

impl Exchange<'_> {
    pub(super) fn authorize(&self, verb: &str) -> Outcome<()> {
        let ApiRequest { info, user, .. } = self.request;
        let resource =
            info.subresource.as_ref().map_or(info.plural.clone(), |name| format!("{}/{name}", info.plural));
        // A list or a watch of one name counts as a request for that name.
        let mut terms = self.request.parameter("fieldSelector").split(',');
        let name = info
            .name
            .as_deref()
            .or_else(|| terms.find_map(|term| term.strip_prefix("metadata.name=")))
            .unwrap_or_default();
        let (group, namespace) = (&self.resource.group, info.namespace.as_deref());
        if user.may([verb, group, &resource, namespace.unwrap_or_default(), name]) {
            return Ok(());
        }
        let scope =
            namespace.map_or("at the cluster scope".into(), |name| format!("in the namespace {name:?}"));
        let cause = format!(
            "User {:?} cannot {verb} resource {resource:?} in API group {group:?} {scope}",
            user.name
        );
        Err(self.resource.forbidden(name, &cause))
    }

    /// Refuses a role or a binding that grants a right which its writer lacks.
    pub(super) fn prevent_escalation(&self, new: &Value, old: Option<&Value>) -> Outcome<()> {
        let (user, resource) = (&self.request.user, self.resource);
        let namespace = self.request.info.namespace.as_deref().unwrap_or_default();
        let grants_the_same =
            old.is_some_and(|old| ["rules", "roleRef", "subjects"].iter().all(|part| old[part] == new[part]));
        if resource.group != RBAC || user.roles.is_none() || grants_the_same {
            return Ok(());
        }
        let (verb, plural, name) = match new["roleRef"]["kind"].as_str() {
            Some("Role") => ("bind", "roles", text_at(new, "/roleRef/name")),
            Some(_) => ("bind", "clusterroles", text_at(new, "/roleRef/name")),
            None => ("escalate", &*resource.plural, text_at(new, "/metadata/name")),
        };
        if user.may([verb, RBAC, plural, namespace, name]) {
            return Ok(());
        }
        let address = Address {
            group: RBAC.into(),
            plural: plural.into(),
            namespace: (plural == "roles").then(|| namespace.into()),
            name: name.into(),
        };
        let role = if verb == "bind" {
            self.state.store.objects().get(&address).map(|role| &**role)
        } else {
            Some(new)
        };
        let role =
            role.ok_or_else(|| Stop::NotModelled(format!("a binding to the missing role {name:?}")))?;
        let rules = Vec::<PolicyRule>::deserialize(&role["rules"]).unwrap_or_default();
        if rules.iter().all(|rule| user.holds(rule, namespace)) {
            return Ok(());
        }
        let cause =
            format!("user {:?} is attempting to grant RBAC permissions not currently held", user.name);
        Err(resource.forbidden(text_at(new, "/metadata/name"), &cause))
    }
}

/// Answers a request to the groups `authentication.k8s.io` and `authorization.k8s.io`.
pub(super) fn review(request: &ApiRequest) -> Outcome<Value> {
    let (mut review, user) = (request.body()?, &request.user);
    let status = match &*request.info.plural {
        "selfsubjectaccessreviews" => {
            let [verb, group, resource, subresource, namespace, name] =
                ["verb", "group", "resource", "subresource", "namespace", "name"]
                    .map(|name| review["spec"]["resourceAttributes"][name].as_str().unwrap_or_default());
            let resource = format!("{resource}/{subresource}");
            json!({"allowed": user.may([verb, group, resource.trim_end_matches('/'), namespace, name])})
        }
        "selfsubjectrulesreviews" => {
            let all =
                user.roles.is_none().then(|| json!({"verbs": ["*"], "apiGroups": ["*"], "resources": ["*"]}));
            let rules = user.rules_in(text_at(&review, "/spec/namespace")).map(|rule| json!(rule)).chain(all);
            json!({"resourceRules": Value::from_iter(rules), "nonResourceRules": [], "incomplete": false})
        }
        "selfsubjectreviews" => json!({"userInfo": {"username": user.name}}),
        _ => return Err(Stop::NotModelled("a review of another user's token or rights".into())),
    };
    review
        .as_object_mut()
        .ok_or_else(|| Stop::bad_request("the body is no review"))?
        .insert("status".into(), status);
    Ok(review)
}
