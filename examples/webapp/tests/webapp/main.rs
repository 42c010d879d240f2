//! Tests the `webapp` operator with no cluster, on a real cluster, and under faults.

mod cluster;
mod faults;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;

use k8s_openapi::apimachinery::pkg::apis::meta::v1::Condition;
use webapp::api::{WebApp, WebAppSpec};

fn app(name: &str, replicas: i32, port: Option<i32>) -> WebApp {
    WebApp::new(name, WebAppSpec { image: "example.com/app:1".into(), replicas, port })
}

/// Returns the WebApp's `Ready` condition, if the condition describes the current generation.
fn ready(app: &WebApp) -> Option<&Condition> {
    app.status
        .as_ref()?
        .conditions
        .get("Ready")
        .filter(|ready| ready.observed_generation == app.metadata.generation)
}
