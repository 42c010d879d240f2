//! The `inventory` binary, against a real API server.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use operator_testing::{Binary, Cluster, Fault, Requests, Result, Verb, until};

use crate::fruit::*;

fn inventory() -> Binary {
    Binary::new(env!("CARGO_BIN_EXE_inventory"))
}

async fn shows(cluster: &Cluster, counts: &[(&str, usize)]) -> Result {
    cluster.wait_for("inventory", |inventory| has_counts(inventory, counts)).await.map(drop)
}

#[tokio::test]
async fn the_counts_follow_objects_and_crds_as_they_come_and_go() -> Result {
    let cluster = Cluster::builder().local().operator(inventory()).start().await?;
    shows(&cluster, &[]).await?;
    for step in
        [crd("apple", "v1"), crd("pear", "v1"), object("apple", "v1", "a"), object("apple", "v1", "b")]
    {
        cluster.apply(&step).await?;
    }
    shows(&cluster, &[("apple", 2), ("pear", 0)]).await?;

    cluster.apply(&crd("apple", "v2")).await?;
    until("v2 is served", async || cluster.apply(&object("apple", "v2", "c")).await.is_ok()).await;
    cluster.delete::<Crd>("pears.example.com").await?;
    shows(&cluster, &[("apple", 3)]).await?;
    assert_eq!(cluster.count(Requests::watches().of::<Crd>().with_parameter("fieldSelector")), 0);
    let log = cluster.leader().await?.log();
    assert!(!log.contains("WARN") && !log.contains("ERROR"));
    Ok(())
}

#[tokio::test]
async fn a_restart_sends_no_write_and_a_kind_that_cannot_be_listed_holds_up_no_other() -> Result {
    let cluster =
        Cluster::builder().local().object(&crd("apple", "v1")).object(&crd("pear", "v1")).start().await?;
    cluster.apply_all([object("apple", "v1", "a"), object("pear", "v1", "a")]).await?;
    let first = cluster.run(inventory()).await?;
    shows(&cluster, &[("apple", 1), ("pear", 1)]).await?;
    first.stop().await?;

    let denied = cluster.inject(Requests::all().to("pears"), Fault::Refuse(403));
    let second = cluster.run(inventory()).await?;
    until("it has tried the pears for a while", async || {
        cluster.count(Requests::verb(Verb::List).to("pears").by(&second)) >= 4
    })
    .await;
    assert_eq!(cluster.count(Requests::writes().by(&second)), 0);
    cluster.apply_all([object("apple", "v1", "b"), object("pear", "v1", "b")]).await?;
    shows(&cluster, &[("apple", 2), ("pear", 1)]).await?;
    drop(denied);
    shows(&cluster, &[("apple", 2), ("pear", 2)]).await
}
