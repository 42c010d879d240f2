//! What an operator needs in a cluster, as pure functions of its declarations. Nothing here reads a
//! clock, the environment or a cluster, so the output is the same on every run.
//!
//! The [`rights`] become [`roles`], which with the [`workload`], the [`webhooks`], the objects for the [`metrics`]
//! and the CRDs make an installation. [`schema`] and [`variants`] make a CRD's schema match its Rust type. The [`summary`] says what each controller does.
//! [`compatibility`] compares two releases of a CRD, and [`validation`] checks a stored object against the newer one.

pub(crate) mod compatibility;
mod metrics;
pub(crate) mod rights;
pub(crate) mod roles;
pub(crate) mod schema;
pub(crate) mod summary;
pub(crate) mod validation;
pub(crate) mod variants;
pub(crate) mod webhooks;
pub(crate) mod workload;

use serde_json::{Value, json};

pub(crate) use self::{
    rights::{Right, Rights},
    summary::{ControllerSummary, HookSummary, Summary},
    webhooks::{AdmissionPhase, AdmissionRule, CONVERSION_PATH, WebhookEndpoint},
    workload::Workload,
};

/// One installation of an operator.
#[derive(Clone, Copy)]
pub(crate) struct InstallTarget<'a> {
    pub(crate) operator: &'a str,
    pub(crate) namespace: &'a str,
}

impl InstallTarget<'_> {
    /// The namespace that an operator is installed in by default.
    pub(crate) fn usual_namespace(operator: &str) -> String {
        format!("{operator}-system")
    }

    /// Returns the Namespace object, but only for the default namespace. A namespace that the user chose may hold other
    /// things: applying the manifest would strip its labels, and deleting the manifest would delete its contents.
    pub(crate) fn own_namespace(self) -> Option<Value> {
        let mut namespace = self.object("v1", "Namespace", self.namespace, None);
        namespace["metadata"]["labels"]["pod-security.kubernetes.io/enforce"] = json!("restricted");
        (self.namespace == Self::usual_namespace(self.operator)).then_some(namespace)
    }

    /// Outside the operator's namespace, the name is prefixed with that namespace, so that it cannot collide with
    /// another installation's role or with a built-in role such as `admin`.
    pub(crate) fn role_name(self, namespace: Option<&str>) -> String {
        match namespace == Some(self.namespace) {
            true => self.operator.to_owned(),
            false => format!("{}:{}", self.namespace, self.operator),
        }
    }

    fn labels(self) -> Value {
        json!({"app.kubernetes.io/name": self.operator})
    }

    /// The name label alone is not enough: an operator called `redis` may well put the same label on the pods that it
    /// runs.
    fn pod_labels(self) -> Value {
        let mut labels = self.labels();
        labels["control-plane"] = json!("controller-manager");
        labels
    }

    /// An object with the operator's name, in its namespace.
    fn own_object(self, api_version: &str, kind: &str) -> Value {
        self.object(api_version, kind, self.operator, Some(self.namespace))
    }

    fn object(self, api_version: &str, kind: &str, name: &str, namespace: Option<&str>) -> Value {
        let mut metadata = json!({"name": name, "labels": self.labels()});
        if let Some(namespace) = namespace {
            metadata["namespace"] = json!(namespace);
        }
        json!({"apiVersion": api_version, "kind": kind, "metadata": metadata})
    }
}
