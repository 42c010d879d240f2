//! Builds the objects that run a Database.

use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Secret, Service},
};
use operator_core::prelude::*;
use serde_json::{Value, from_value, json};

use crate::{api::Database, config};

/// The annotation that says which version a StatefulSet runs. Its image may have been rewritten by a webhook.
pub(crate) const VERSION: &str = "database.example.com/version";

/// The annotation that says from which generation of its Database a StatefulSet was last applied.
pub(crate) const GENERATION: &str = "database.example.com/generation";

const PORT: u16 = 5432;

impl Database {
    /// Only the first one that is created is ever stored.
    pub(crate) fn new_password(&self) -> Result<Secret> {
        let mut bytes = [0; 24];
        getrandom::getrandom(&mut bytes)
            .map_err(|error| error.to_string())
            .in_context("making a password")?;
        Ok(from_value(
            json!({"metadata": self.child_metadata(), "stringData": {"password": hex::encode(bytes)}}),
        )?)
    }

    pub(crate) fn config_map(&self) -> Result<ConfigMap> {
        let data = json!({"postgresql.conf": config::render(&self.spec.config)?});
        Ok(from_value(json!({"metadata": self.child_metadata(), "data": data}))?)
    }

    /// The Service is headless, because the servers do not share their data. Each is reached as `NAME-0.NAME` and so
    /// on.
    pub(crate) fn service(&self) -> Result<Service> {
        let ports = json!([{"name": "postgres", "port": PORT}]);
        let spec = json!({"clusterIP": "None", "selector": self.child_labels(), "ports": ports});
        Ok(from_value(json!({"metadata": self.child_metadata(), "spec": spec}))?)
    }

    pub(crate) fn stateful_set(&self) -> Result<StatefulSet> {
        let container = json!({
            "name": "postgres",
            "image": format!("postgres:{}", self.spec.version),
            "args": ["-c", "config_file=/etc/postgresql/postgresql.conf"],
            "env": [self.password_as("POSTGRES_PASSWORD"), {"name": "PGDATA", "value": "/data/pgdata"}],
            "ports": [{"name": "postgres", "containerPort": PORT}],
            "readinessProbe": {"exec": {"command": ["pg_isready", "--host=127.0.0.1", "--username=postgres"]}},
            "volumeMounts": [{"name": "data", "mountPath": "/data"}, {"name": "config", "mountPath": "/etc/postgresql"}],
        });
        let volumes = json!([{"name": "config", "configMap": {"name": self.name_any()}}]);
        let mut metadata = self.child_metadata();
        metadata["annotations"] = json!({VERSION: self.spec.version, GENERATION: self.metadata.generation.unwrap_or(0).to_string()});
        let spec = json!({
            "serviceName": self.name_any(),
            "replicas": self.spec.replicas,
            "selector": {"matchLabels": self.child_labels()},
            "template": {"metadata": {"labels": self.child_labels()}, "spec": {"containers": [container], "volumes": volumes}},
            "volumeClaimTemplates": [{"metadata": {"name": "data"}, "spec": self.claim_spec()}],
        });
        Ok(from_value(json!({"metadata": metadata, "spec": spec}))?)
    }

    pub(crate) fn claim_spec(&self) -> Value {
        json!({"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": self.spec.storage}}})
    }

    /// An environment variable with the password.
    pub(crate) fn password_as(&self, variable: &str) -> Value {
        json!({"name": variable, "valueFrom": {"secretKeyRef": {"name": self.name_any(), "key": "password"}}})
    }

    fn child_labels(&self) -> Value {
        json!({"database.example.com/name": self.name_any()})
    }

    fn child_metadata(&self) -> Value {
        json!({"name": self.name_any(), "labels": self.child_labels()})
    }
}
