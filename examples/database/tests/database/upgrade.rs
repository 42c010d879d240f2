//! `plan` and paced restarts, against a real API server.

use database::api::Database;
use k8s_openapi::api::{apps::v1::StatefulSet, core::v1::Secret};
use kube::{ResourceExt, api::Patch};
use operator_testing::{Binary, Cluster, Result};
use serde_json::json;

use crate::{
    orders,
    plan_check::{a_run_does_what_the_plan_says, plan},
    ready,
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_database");

#[tokio::test]
async fn a_plan_hides_the_password_and_stops_at_the_backup() -> Result {
    let cluster = Cluster::builder().local().crds_of(Binary::new(PROGRAM)).start().await?;
    cluster.apply(&orders("16.3", &[])).await?;
    let text = plan(&cluster, PROGRAM, "text").await.1;
    assert!(text.contains("+ data.password: \"(hidden)\""), "{text}");
    assert_eq!(a_run_does_what_the_plan_says(&cluster, PROGRAM).await?.1.len(), 5);

    cluster.make_ready::<StatefulSet>("orders").await?;
    cluster.apply(&orders("16.4", &[])).await?;
    let text = plan(&cluster, PROGRAM, "text").await.1;
    assert!(text.contains("? not planned: postgres, Database default/orders: waiting for Job"), "{text}");
    let (code, changes) = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert!(code == 4 && changes.iter().all(|change| !change.contains("StatefulSet")), "{changes:?}");
    Ok(())
}

fn named(name: &str, config: &[(&str, &str)]) -> Database {
    Database::new(name, orders("16.3", config).spec)
}

#[tokio::test]
async fn databases_that_nobody_has_edited_restart_one_at_a_time() -> Result {
    let cluster = Cluster::builder().local().operator(Binary::new(PROGRAM)).start().await?;
    let restarted = async || {
        let sets = cluster.list::<StatefulSet>().await.unwrap();
        Vec::from_iter(sets.iter().filter(|set| set.metadata.generation > Some(1)).map(|set| set.name_any()))
    };
    cluster.apply_all(["a", "b", "c", "d"].map(|name| named(name, &[]))).await?;
    cluster.settle().await?;
    for name in ["a", "b", "c", "d"] {
        cluster.make_ready::<StatefulSet>(name).await?;
        let password = Patch::Merge(json!({"stringData": {"password": "new"}}));
        cluster.api::<Secret>().patch(name, &Default::default(), &password).await?;
        cluster.settle().await?;
    }
    cluster.fail_over().await?;
    cluster.settle().await?;
    assert_eq!(restarted().await, ["a"]);
    assert_eq!(
        ready(&cluster.get("b").await?).unwrap().message,
        "waiting for the turn of StatefulSet default/b to restart, which comes after StatefulSet default/a: its \
         controller has not seen its latest change"
    );

    cluster.apply(&named("d", &[("work_mem", "8MB")])).await?;
    cluster.settle().await?;
    assert_eq!(restarted().await, ["a", "d"], "an edit is not held back");

    cluster.make_ready::<StatefulSet>("a").await?;
    cluster.settle().await?;
    let three = restarted().await;
    assert_eq!(three.len(), 3);
    cluster.delete::<Database>(&three[1]).await?;
    cluster.delete::<StatefulSet>(&three[1]).await?;
    let last = if three[1] == "b" { "c" } else { "b" };
    cluster.wait_for::<StatefulSet>(last, |set| set.metadata.generation > Some(1)).await.map(drop)
}
