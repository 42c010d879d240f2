//! The `database` binary, against a real API server and garbage collector.

use std::process::Command;

use database::api::Database;
use k8s_openapi::api::{
    apps::v1::StatefulSet,
    core::v1::{ConfigMap, Secret, Service},
};
use kube::{ResourceExt, api::Patch};
use operator_testing::{Binary, Cluster, Requests, Result, programs::Program};
use serde_json::json;

use crate::{orders, ready};

async fn start() -> Result<Cluster> {
    let database = Binary::new(env!("CARGO_BIN_EXE_database"));
    let cluster = Cluster::builder().local().operator(database).garbage_collection(true).start().await?;
    cluster.apply(&orders("16.3", &[])).await?;
    cluster.settle().await?;
    Ok(cluster)
}

#[tokio::test]
async fn kubectl_can_wait_for_it_and_its_password_outlives_it() -> Result {
    let cluster = start().await?;
    assert_eq!(ready(&cluster.get("orders").await?).unwrap().reason, "Waiting");
    let mut wait = Command::new(Program::KUBECTL.find().await?);
    wait.args(["wait", "--for=condition=Ready", "database/orders", "--timeout=2m", "--cache-dir"])
        .arg(cluster.folder());
    let wait = cluster.spawn(wait)?;
    cluster.make_ready::<StatefulSet>("orders").await?;
    assert!(wait.exited().await.success());

    let secret = cluster.get::<Secret>("orders").await?;
    cluster.delete::<Database>("orders").await?;
    cluster.settle().await?;
    assert!(!cluster.has::<StatefulSet>("orders").await? && !cluster.has::<Service>("orders").await?);
    cluster.apply(&orders("16.3", &[])).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Secret>("orders").await?, secret);
    assert!(cluster.has::<StatefulSet>("orders").await?);
    assert!(!cluster.leader().await?.log().contains("ERROR"));
    Ok(())
}

#[tokio::test]
async fn a_change_of_config_rolls_the_pods_and_nothing_else_does() -> Result {
    let cluster = start().await?;
    let template = async || cluster.get::<StatefulSet>("orders").await.unwrap().spec.unwrap().template;
    let first = template().await;
    let label = Patch::Merge(json!({"metadata": {"labels": {"team": "shop"}}}));
    cluster.api::<Secret>().patch("orders", &Default::default(), &label).await?;
    cluster.delete::<ConfigMap>("orders").await?;
    let mut scaled = orders("16.3", &[]);
    scaled.spec.replicas = 3;
    cluster.apply(&scaled).await?;
    cluster.fail_over().await?;
    cluster.settle().await?;
    assert_eq!(template().await, first);

    cluster.apply(&orders("16.3", &[("work_mem", "8MB")])).await?;
    cluster.settle().await?;
    assert_ne!(template().await, first);
    Ok(())
}

#[tokio::test]
async fn while_it_is_paused_nothing_is_written() -> Result {
    let cluster = start().await?;
    let (writes, before) = (cluster.count(Requests::writes()), cluster.get::<Database>("orders").await?);
    let mut paused = orders("16.3", &[("work_mem", "8MB")]);
    paused.annotations_mut().insert("operator-core/paused".into(), "true".into());
    cluster.apply(&paused).await?;
    cluster.settle().await?;
    cluster.delete::<Service>("orders").await?;
    cluster.fail_over().await?;
    cluster.settle().await?;
    assert_eq!(cluster.count(Requests::writes()), writes);
    assert_eq!(json!(cluster.get::<Database>("orders").await?.status), json!(before.status));

    cluster.apply(&orders("16.3", &[("work_mem", "8MB")])).await?;
    cluster.settle().await?;
    assert!(cluster.has::<Service>("orders").await? && ready(&cluster.get("orders").await?).is_some());
    Ok(())
}
