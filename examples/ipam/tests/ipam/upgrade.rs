//! `plan`, against a real API server.

use ipam::api::Claim;
use operator_testing::{Binary, Cluster, Result};

use crate::{claim, plan_check::a_run_does_what_the_plan_says, pool};

const PROGRAM: &str = env!("CARGO_BIN_EXE_ipam");

#[tokio::test]
async fn a_run_does_what_was_planned_with_finalizers_and_with_state() -> Result {
    let cluster = Cluster::builder().local().crds_of(Binary::new(PROGRAM)).start().await?;
    cluster.apply(&pool("office", "10.0.0.0/29")).await?;
    cluster.apply(&claim("laptop", "office")).await?;
    let (code, changes) = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert_eq!((code, changes), (3, vec!["change Claim laptop".into(), "change Pool office".into()]));

    cluster.delete::<Claim>("laptop").await?;
    cluster.delete::<ipam::api::Pool>("office").await?;
    let (code, changes) = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert!(code == 3 && changes.contains(&"delete Pool office".into()), "{changes:?}");
    Ok(())
}
