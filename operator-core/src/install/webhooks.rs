//! The objects that route the API server to an operator's webhooks: the Service, the two webhook configurations, and
//! each CRD's `conversion`.
//!
//! None of them has a `caBundle`, so applying them again keeps the `caBundle` that is in the cluster.

use std::{collections::BTreeSet, time::Duration};

use k8s_openapi::apimachinery::pkg::apis::meta::v1::{LabelSelector, LabelSelectorRequirement};
use serde_json::{Value, json};

use super::InstallTarget;
use crate::types::{Operation, Selectors, View};

pub(crate) const CONVERSION_PATH: &str = "/convert";
/// Excluded from webhooks on built-in kinds by default, because the operator's pod needs what runs there, such as the
/// network plugin, in order to start.
const SYSTEM_NAMESPACES: [&str; 2] = ["kube-node-lease", "kube-system"];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum AdmissionPhase {
    Mutate,
    Validate,
}

impl AdmissionPhase {
    pub(crate) const ALL: [Self; 2] = [Self::Mutate, Self::Validate];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Mutate => "mutate",
            Self::Validate => "validate",
        }
    }

    fn configuration_kind(self) -> &'static str {
        match self {
            Self::Mutate => "MutatingWebhookConfiguration",
            Self::Validate => "ValidatingWebhookConfiguration",
        }
    }
}

/// Which writes one webhook sees.
pub(crate) struct AdmissionRule {
    pub(crate) phase: AdmissionPhase,
    pub(crate) controller: &'static str,
    /// A DNS label.
    pub(crate) hook: String,
    pub(crate) view: View,
    pub(crate) operations: BTreeSet<Operation>,
    pub(crate) subresources: Vec<String>,
    pub(crate) timeout: Duration,
    pub(crate) fails_open: bool,
}

/// How the webhooks of one installation are reached, and what its objects are called.
#[derive(Clone, Debug)]
pub(crate) struct WebhookEndpoint {
    pub(crate) operator: String,
    pub(crate) namespace: String,
    /// The watched namespaces. An empty set means all.
    pub(crate) watched: BTreeSet<String>,
    pub(crate) namespace_selector: Option<Selectors>,
    pub(crate) lock: String,
    /// Whether each replica has a Lease of its own.
    pub(crate) is_sharded: bool,
    /// The webhooks' external URL. If `None`, they are reached through the Service.
    pub(crate) url: Option<String>,
    /// Whether the certificate is mounted from files, and not issued by the operator.
    pub(crate) has_mounted_files: bool,
    /// The names of the CRDs that have a conversion webhook.
    pub(crate) converted: Vec<String>,
}

impl WebhookEndpoint {
    pub(crate) fn secret_name(&self) -> String {
        format!("{}-webhook-cert", self.operator)
    }

    pub(crate) fn service_host(&self) -> String {
        format!("{}.{}.svc", self.operator, self.namespace)
    }

    /// If only some namespaces are watched, the name includes the operator's namespace, so that installations can
    /// coexist.
    pub(crate) fn configuration_name(&self) -> String {
        if self.watched.is_empty() && self.namespace_selector.is_none() {
            self.operator.clone()
        } else {
            format!("{}.{}", self.operator, self.namespace)
        }
    }

    pub(crate) fn service(&self) -> Value {
        let mut service = self.target().own_object("v1", "Service");
        // The Service's EndpointSlices inherit these labels, which exempt them from the operator's webhooks.
        service["metadata"]["labels"] = self.target().pod_labels();
        let port = json!({"name": "https", "port": 443, "protocol": "TCP", "targetPort": "webhooks"});
        service["spec"] = json!({"selector": self.target().pod_labels(), "ports": [port]});
        service
    }

    /// Returns one webhook configuration for each phase that has a webhook. `rules` pairs each rule with its URL path.
    pub(crate) fn configurations(&self, rules: &[(String, &AdmissionRule)]) -> Vec<Value> {
        let configuration = |phase: AdmissionPhase| {
            let of_phase = rules.iter().filter(|(_, rule)| rule.phase == phase);
            let webhooks = Vec::from_iter(of_phase.map(|(path, rule)| self.webhook(path, rule)));
            let (kind, name) = (phase.configuration_kind(), self.configuration_name());
            let mut object = self.target().object("admissionregistration.k8s.io/v1", kind, &name, None);
            self.ask_for_bundle(&mut object);
            (!webhooks.is_empty()).then(|| {
                object["webhooks"] = webhooks.into();
                object
            })
        };
        AdmissionPhase::ALL.into_iter().filter_map(configuration).collect()
    }

    pub(crate) fn add_conversion(&self, crd: &mut Value) {
        let webhook =
            json!({"clientConfig": self.client_config(CONVERSION_PATH), "conversionReviewVersions": ["v1"]});
        crd["spec"]["conversion"] = json!({"strategy": "Webhook", "webhook": webhook});
        self.ask_for_bundle(crd);
    }

    fn target(&self) -> InstallTarget<'_> {
        InstallTarget { operator: &self.operator, namespace: &self.namespace }
    }

    fn ask_for_bundle(&self, object: &mut Value) {
        if self.has_mounted_files {
            let certificate = format!("{}/{}", self.namespace, self.secret_name());
            object["metadata"]["annotations"]["cert-manager.io/inject-ca-from"] = json!(certificate);
        }
    }

    fn client_config(&self, path: &str) -> Value {
        match &self.url {
            Some(url) => json!({"url": format!("{url}{path}")}),
            None => {
                json!({"service": {"name": self.operator, "namespace": self.namespace, "path": path, "port": 443}})
            }
        }
    }

    fn webhook(&self, path: &str, rule: &AdmissionRule) -> Value {
        let source = &rule.view.source;
        let (kind, plural) = (&source.kind, &source.kind.plural);
        let resources = [plural.clone()]
            .into_iter()
            .chain(rule.subresources.iter().map(|name| format!("{plural}/{name}")));
        let mut webhook = json!({
            "name": format!("{}.{}.{}", rule.hook, rule.controller, self.operator),
            "admissionReviewVersions": ["v1"],
            "clientConfig": self.client_config(path),
            "failurePolicy": if rule.fails_open { "Ignore" } else { "Fail" },
            "matchPolicy": "Equivalent",
            "sideEffects": "None",
            "timeoutSeconds": rule.timeout.as_secs(),
            "rules": [{
                "apiGroups": [kind.group],
                "apiVersions": [kind.version()],
                "operations": rule.operations,
                "resources": Vec::from_iter(resources),
                "scope": if kind.namespaced { "Namespaced" } else { "Cluster" },
            }],
        });
        if !source.selectors.is_empty() {
            webhook["objectSelector"] = json!(LabelSelector::from(source.selectors.labels().clone()));
        }
        let selector = self.namespace_selector.as_ref().filter(|_| rule.view.follows_the_operator());
        let mut namespaces =
            selector.map(|selector| LabelSelector::from(selector.labels().clone())).unwrap_or_default();
        if let Some(by_name) = self.namespaces_of(&rule.view) {
            namespaces.match_expressions.get_or_insert_default().push(by_name);
        }
        if namespaces != LabelSelector::default() {
            webhook["namespaceSelector"] = json!(namespaces);
        }
        if let Some(is_own) = self.own_objects_among(&rule.view) {
            webhook["matchConditions"] =
                json!([{"name": "not-the-operators-own", "expression": format!("!({is_own})")}]);
        }
        webhook
    }

    fn namespaces_of(&self, view: &View) -> Option<LabelSelectorRequirement> {
        let (kind, scopes) = (&view.source.kind, view.scopes(&self.namespace, &self.watched));
        let (operator, names) = match Vec::from_iter(scopes.iter().filter_map(Option::as_deref)) {
            names if !names.is_empty() => ("In", names),
            _ if kind.namespaced && kind.is_built_in() => ("NotIn", SYSTEM_NAMESPACES.into()),
            _ => return None,
        };
        let values = Some(names.into_iter().map(str::to_owned).collect());
        Some(LabelSelectorRequirement {
            key: "kubernetes.io/metadata.name".into(),
            operator: operator.into(),
            values,
        })
    }

    /// Returns a CEL expression that matches the objects that must be written before a webhook can answer. Labels count
    /// only in the operator's namespace, since anyone can put them on an object elsewhere.
    fn own_objects_among(&self, view: &View) -> Option<String> {
        let is_named = |names: &[String]| format!("has(request.name) && request.name in {}", json!(names));
        let kind = Some(&view.source.kind).filter(|kind| kind.is_built_in())?;
        if !kind.namespaced {
            let is_converted = kind.plural == "customresourcedefinitions" && !self.converted.is_empty();
            return is_converted.then(|| is_named(&self.converted));
        }
        let names = BTreeSet::from([
            self.operator.clone(),
            self.lock.clone(),
            self.secret_name(),
            "kube-root-ca.crt".into(),
        ]);
        let labels = self.target().pod_labels();
        let has_labels = format!(
            "[object, oldObject].exists(o, o != null && has(o.metadata.labels) && \
             {labels}.all(k, k in o.metadata.labels && o.metadata.labels[k] == {labels}[k]))"
        );
        let is_of_a_member = match self.is_sharded && kind.plural == "leases" {
            true => format!(
                " || has(request.name) && request.name.startsWith({})",
                json!(format!("{}-", self.lock))
            ),
            false => String::new(),
        };
        Some(format!(
            "request.namespace == {} && ({} || {has_labels}{is_of_a_member})",
            json!(self.namespace),
            is_named(&Vec::from_iter(names))
        ))
    }
}
