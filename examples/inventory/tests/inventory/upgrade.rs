//! `plan`, against a real API server.

use operator_testing::{Cluster, Result};

use crate::{
    fruit::{crd, object},
    plan_check::a_run_does_what_the_plan_says,
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_inventory");

#[tokio::test]
async fn a_run_does_what_was_planned_with_watches_that_hooks_open() -> Result {
    let cluster = Cluster::builder().local().object(&crd("apple", "v1")).start().await?;
    cluster.apply(&object("apple", "v1", "a")).await?;
    let planned = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert_eq!(planned, (3, vec!["create ConfigMap inventory".into()]));
    Ok(())
}
