//! `plan`, against a real API server.

use operator_testing::{Binary, Cluster, Result};

use crate::{plan_check::a_run_does_what_the_plan_says, route, router};

const PROGRAM: &str = env!("CARGO_BIN_EXE_router");

#[tokio::test]
async fn a_run_does_what_was_planned() -> Result {
    let cluster = Cluster::builder().local().crds_of(Binary::new(PROGRAM)).start().await?;
    cluster.apply(&router("edge", 8080)).await?;
    cluster.apply(&route("shop", "shop.example.com", "/", "shop:80")).await?;
    let (code, changes) = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert!(code == 3 && changes.len() == 3 && changes.contains(&"change Route shop".into()), "{changes:?}");
    Ok(())
}
