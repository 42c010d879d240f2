//! A control plane that has the CRDs of one example operator.

use anyhow::Result;
use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use operator_testing::{Binary, Cluster};
use serde_json::{Value, json};

use crate::{
    Settings, stage,
    subject::{Subject, program},
};

pub struct Example {
    name: &'static str,
    pub cluster: Cluster,
}

impl Example {
    pub async fn start(settings: &Settings, name: &'static str) -> Result<Self> {
        Ok(Self { name, cluster: stage::setup(settings).crds_of(Binary::new(program(name)?)).start().await? })
    }

    pub fn object(&self, kind: &str, name: &str, spec: Value) -> Value {
        json!({"apiVersion": format!("{}.example.com/v1", self.name), "kind": kind, "metadata": {"name": name}, "spec": spec})
    }

    pub fn api(&self, kind: &str) -> Api<DynamicObject> {
        let kind = GroupVersionKind::gvk(&format!("{}.example.com", self.name), "v1", kind);
        Api::default_namespaced_with(self.cluster.client(), &ApiResource::from_gvk(&kind))
    }

    /// Runs the example, applies each of `objects` in turn, and stops the example. Returns each object as it was once
    /// the example had reconciled it.
    pub async fn settled<const N: usize>(&self, mut objects: [Value; N]) -> Result<[Value; N]> {
        let replica = self.cluster.run(Binary::new(program(self.name)?)).await?;
        for object in &mut objects {
            self.cluster.apply(object).await?;
            self.cluster.settle().await?;
            *object = self.cluster.apply(object).await?;
        }
        replica.stop().await?;
        Ok(objects)
    }

    pub fn spawn(&self) -> Result<Subject> {
        Subject::example(&self.cluster, self.name, &[])
    }
}
