//! Checks that the leaders are still doing their work.

use anyhow::{Context, Result};
use ipam::api::{Claim, ClaimSpec};
use operator_testing::Cluster;
use router::api::{Route, RouteSpec};

const NAME: &str = "probe";

/// Creates a Claim and a Route, and waits until each has a status. Both name a parent that does not exist, so the
/// operators refuse them, and no address or config changes.
pub async fn check(cluster: &Cluster) -> Result<()> {
    let (host, path, backend) = ("probe.example.com".into(), "/".into(), "192.0.2.1:80".into());
    cluster.apply(&Claim::new(NAME, ClaimSpec { pool: "none".into() })).await?;
    cluster
        .apply(&Route::new(NAME, RouteSpec { router_config_name: "none".into(), host, path, backend }))
        .await?;
    cluster.wait_for(NAME, |claim: &Claim| claim.status.is_some()).await.context("ipam makes no progress")?;
    cluster
        .wait_for(NAME, |route: &Route| route.status.is_some())
        .await
        .context("router makes no progress")?;
    cluster.delete::<Claim>(NAME).await?;
    Ok(cluster.delete::<Route>(NAME).await?)
}
