//! `plan`, on real control planes.

use operator_testing::{Binary, Cluster, Result};

use crate::{broadcast, plan_check::a_run_does_what_the_plan_says};

const PROGRAM: &str = env!("CARGO_BIN_EXE_fleet");

#[tokio::test]
async fn a_run_does_in_a_member_what_was_planned() -> Result {
    let cluster = Cluster::start(Binary::new(PROGRAM)).await?;
    cluster.add_member("east").await?;
    cluster.leader().await?.stop().await?;
    cluster.apply(&broadcast("motd", "one", None)).await?;
    let planned = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert_eq!(planned, (3, vec!["change Broadcast motd".into(), "create ConfigMap motd".into()]));
    Ok(())
}
