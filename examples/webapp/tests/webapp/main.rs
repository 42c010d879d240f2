//! `webapp` with no cluster, on a real one, and under every fault.

mod cluster;
mod harness;
mod sweep;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use webapp::api::{WebApp, WebAppSpec};

fn app(name: &str, replicas: i32, port: Option<i32>) -> WebApp {
    WebApp::new(name, WebAppSpec { image: "example.com/app:1".into(), replicas, port })
}

/// Its `Ready` condition, if that is about the WebApp as it is now.
fn ready(app: &WebApp) -> Option<&Condition> {
    app.status
        .as_ref()?
        .conditions
        .get("Ready")
        .filter(|ready| ready.observed_generation == app.metadata.generation)
}
