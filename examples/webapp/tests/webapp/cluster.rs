//! The `webapp` binary, against a real API server and garbage collector.

use std::process::Command;

use k8s_openapi::{
    api::{apps::v1::Deployment, core::v1::Service},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use kube::{
    CustomResourceExt, ResourceExt,
    api::{Patch, PatchParams},
};
use operator_testing::{Binary, Cluster, Requests, Result, programs::Program};
use serde_json::json;
use webapp::api::{ServiceMonitor, WebApp};

use crate::{app, ready};

fn webapp() -> Binary {
    Binary::new(env!("CARGO_BIN_EXE_webapp"))
}

/// Applies `app`, and returns its `Ready` condition once the operator has settled.
async fn deploy(cluster: &Cluster, app: WebApp) -> Result<Condition> {
    cluster.apply(&app).await?;
    cluster.settle().await?;
    Ok(ready(&cluster.get(&app.name_any()).await?).unwrap().clone())
}

#[tokio::test]
async fn kubectl_can_wait_until_it_is_ready_and_its_children_go_when_it_does() -> Result {
    let cluster = Cluster::builder().local().operator(webapp()).garbage_collection(true).start().await?;
    assert_eq!(deploy(&cluster, app("shop", 2, Some(8080))).await?.reason, "Unavailable");
    assert_eq!(cluster.get::<Service>("shop").await?.spec.unwrap().ports.unwrap()[0].port, 8080);

    let mut wait = Command::new(Program::KUBECTL.find().await?);
    wait.args(["wait", "--for=condition=Ready", "webapp/shop", "--timeout=2m", "--cache-dir"])
        .arg(cluster.folder());
    let wait = cluster.spawn(wait)?;
    let status = json!({"observedGeneration": 1, "replicas": 2, "updatedReplicas": 2, "readyReplicas": 2, "availableReplicas": 2});
    cluster
        .api::<Deployment>()
        .patch_status("shop", &PatchParams::default(), &Patch::Merge(json!({"status": status})))
        .await?;
    assert!(wait.exited().await.success());
    assert_eq!(deploy(&cluster, app("shop", 2, Some(9090))).await?.reason, "RollingOut");

    cluster.delete::<WebApp>("shop").await?;
    cluster.settle().await?;
    assert!(!cluster.has::<Deployment>("shop").await? && !cluster.has::<Service>("shop").await?);
    Ok(())
}

#[tokio::test]
async fn drift_is_repaired_others_fields_stay_and_a_restart_sends_only_what_changed_meanwhile() -> Result {
    let cluster = Cluster::builder().local().operator(webapp()).start().await?;
    deploy(&cluster, app("shop", 2, Some(8080))).await?;
    assert_eq!(deploy(&cluster, app("steady", 0, Some(8080))).await?.reason, "Available");
    let sidecar = json!({"containers": [{"name": "sidecar", "image": "example.com/sidecar:1"}]});
    let drift = Patch::Strategic(json!({"spec": {"replicas": 9, "template": {"spec": sidecar}}}));
    cluster.api::<Deployment>().patch("shop", &PatchParams::default(), &drift).await?;
    cluster.settle().await?;
    let spec = async || cluster.get::<Deployment>("shop").await.unwrap().spec.unwrap();
    assert_eq!(spec().await.replicas, Some(2));
    cluster.leader().await?.stop().await?;

    cluster.apply(&app("shop", 2, None)).await?;
    let successor = cluster.run(webapp()).await?;
    cluster.settle().await?;
    let writes =
        Vec::from_iter(cluster.requests(Requests::writes().by(&successor)).iter().map(ToString::to_string));
    assert_eq!(
        writes,
        [
            "patch deployments default/shop",
            "delete services default/shop",
            "patch webapps/status default/shop"
        ]
    );
    let containers = spec().await.template.spec.unwrap().containers;
    assert!(containers.len() == 2 && containers.iter().all(|container| container.ports.is_none()));
    Ok(())
}

#[tokio::test]
async fn someone_elses_service_is_neither_overwritten_nor_pruned_and_the_error_shows() -> Result {
    let cluster = Cluster::start(webapp()).await?;
    let theirs = json!({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "shop"}, "spec": {"ports": [{"port": 1}]}});
    let version = cluster.apply(&theirs).await?["metadata"]["resourceVersion"].clone();
    assert_eq!(deploy(&cluster, app("shop", 0, None)).await?.reason, "Available");
    cluster.apply(&app("shop", 0, Some(8080))).await?;
    let failed = cluster
        .wait_for("shop", |app| ready(app).is_some_and(|ready| ready.reason == "ReconcileFailed"))
        .await?;
    let complaint = ready(&failed).unwrap();
    assert!(complaint.status == "False" && complaint.message.contains("/shop: it exists"), "{complaint:?}");
    assert_eq!(json!(cluster.get::<Service>("shop").await?.resource_version()), version);

    cluster.delete::<Service>("shop").await?;
    assert_eq!(deploy(&cluster, app("shop", 0, Some(8080))).await?.reason, "Available");
    Ok(())
}

#[tokio::test]
async fn it_runs_without_the_service_monitor_crd_and_owns_one_once_that_is_installed() -> Result {
    let cluster = Cluster::builder().local().operator(webapp()).start().await?;
    assert_eq!(deploy(&cluster, app("shop", 0, Some(8080))).await?.reason, "Available");
    assert_eq!(cluster.count(Requests::all().of::<ServiceMonitor>()), 0);

    let mut crd = json!(ServiceMonitor::crd());
    crd["spec"]["versions"][0]["schema"] =
        json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    cluster.apply(&crd).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<ServiceMonitor>("shop").await?.owner_references()[0].kind, "WebApp");
    assert_eq!(cluster.leader().await?.log().matches("init is done").count(), 1);
    Ok(())
}
