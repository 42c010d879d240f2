//! Runs the hook step by step in a `Harness`, with no cluster.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use kube::CustomResourceExt;
use operator_testing::{Harness, Result};
use serde_json::json;
use webapp::api::{ServiceMonitor, WebApp};

use crate::{app, ready};

#[test]
fn there_is_a_service_only_while_there_is_a_port() -> Result {
    let mut harness = Harness::new(webapp::operator)?;
    harness.apply(&app("shop", 1, Some(8080)))?;
    let writes = [
        "apply Deployment default/shop",
        "apply Service default/shop",
        "set the status of WebApp default/shop",
    ];
    assert_eq!(harness.reconcile::<WebApp>("shop")?.writes(), writes);

    harness.apply(&app("shop", 1, None))?;
    assert!(harness.reconcile::<WebApp>("shop")?.writes().contains(&"delete Service default/shop"));
    assert!(!harness.has::<Service>("shop") && harness.has::<Deployment>("shop"));
    Ok(())
}

#[test]
fn it_is_ready_once_its_deployment_is_and_gets_a_monitor_once_there_can_be_one() -> Result {
    let mut harness = Harness::new(webapp::operator)?;
    harness.apply(&app("shop", 2, Some(8080)))?;
    assert_eq!(ready(&harness.settle()?.written()[0]).unwrap().reason, "Unavailable");

    let status = json!({"observedGeneration": 1, "updatedReplicas": 2, "availableReplicas": 2});
    harness.apply(&json!({"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "shop"}, "status": status}))?;
    assert_eq!(ready(&harness.settle()?.written()[0]).unwrap().reason, "Available");

    harness.apply(&ServiceMonitor::crd())?;
    assert_eq!(harness.settle()?.writes(), ["apply ServiceMonitor default/shop"]);
    Ok(())
}
