//! Builds the child objects of a WebApp, and its status.

use std::collections::BTreeMap;

use k8s_openapi::{
    api::{
        apps::v1::{Deployment, DeploymentSpec},
        core::v1::{Container, ContainerPort, PodSpec, PodTemplateSpec, Service, ServicePort, ServiceSpec},
    },
    apimachinery::pkg::{apis::meta::v1::LabelSelector, util::intstr::IntOrString},
};
use kube::api::ObjectMeta;
use operator_core::prelude::*;

use crate::api::{Endpoint, ServiceMonitor, ServiceMonitorSpec, WebApp, WebAppStatus};

const PORT: &str = "http";

impl WebApp {
    /// The Deployment that runs the container.
    pub fn deployment(&self) -> Deployment {
        let port =
            |port| ContainerPort { name: Some(PORT.into()), container_port: port, ..Default::default() };
        let container = Container {
            name: "app".into(),
            image: Some(self.spec.image.clone()),
            ports: self.spec.port.map(|number| vec![port(number)]),
            ..Default::default()
        };
        let template = PodTemplateSpec {
            metadata: Some(ObjectMeta { labels: self.child_labels(), ..Default::default() }),
            spec: Some(PodSpec { containers: vec![container], ..Default::default() }),
        };
        let spec = DeploymentSpec {
            replicas: Some(self.spec.replicas),
            selector: self.selector(),
            template,
            ..Default::default()
        };
        Deployment { metadata: self.child_metadata(), spec: Some(spec), status: None }
    }

    /// The Service, if the WebApp has a port.
    pub fn service(&self) -> Option<Service> {
        let target_port = Some(IntOrString::String(PORT.into()));
        let port =
            ServicePort { name: Some(PORT.into()), port: self.spec.port?, target_port, ..Default::default() };
        let spec =
            ServiceSpec { selector: self.child_labels(), ports: Some(vec![port]), ..Default::default() };
        Some(Service { metadata: self.child_metadata(), spec: Some(spec), status: None })
    }

    pub(crate) fn monitor(&self) -> ServiceMonitor {
        let spec = ServiceMonitorSpec {
            selector: self.selector(),
            endpoints: vec![Endpoint { port: Some(PORT.into()) }],
        };
        ServiceMonitor { metadata: self.child_metadata(), spec }
    }

    /// The status that follows from the Deployment as it is stored.
    pub fn status_from(&self, deployment: &Deployment) -> WebAppStatus {
        let (status, wanted) = (deployment.status.clone().unwrap_or_default(), self.spec.replicas);
        let available = status.available_replicas.unwrap_or(0);
        let is_rolling_out = status.observed_generation.is_some_and(|observed| {
            Some(observed) < deployment.metadata.generation || status.updated_replicas.unwrap_or(0) < wanted
        });
        let reason = match (is_rolling_out, available >= wanted) {
            (true, _) => "RollingOut",
            (false, true) => "Available",
            (false, false) => "Unavailable",
        };
        let message = format!("{available} of {wanted} replicas are available.");
        WebAppStatus { conditions: Conditions::new().with("Ready", reason == "Available", reason, message) }
    }

    fn child_labels(&self) -> Option<BTreeMap<String, String>> {
        Some([("webapp.example.com/name".into(), self.name_any())].into())
    }

    fn selector(&self) -> LabelSelector {
        LabelSelector { match_labels: self.child_labels(), match_expressions: None }
    }

    fn child_metadata(&self) -> ObjectMeta {
        ObjectMeta { name: Some(self.name_any()), labels: self.child_labels(), ..Default::default() }
    }
}
