//! From the request that installs a CRD to the first reconcile of an object that is created right after.

use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition;
use kube::{Api, CustomResourceExt};
use operator_testing::{Cluster, until};

use crate::{
    figures::{table, time_to_reconcile},
    subject::{FIRST_RECONCILE, Route, Standby},
};

const TARGET: Duration = Duration::from_secs(2);

pub async fn measure(rounds: u16) -> Result<()> {
    let cluster = Cluster::builder().dedicated().start().await?;
    let crds = Api::<CustomResourceDefinition>::all(cluster.client());
    let mut cases = ["First install", "Reinstall at once"].map(|case| (case.to_owned(), Vec::new()));
    for _ in 0..rounds {
        let operator = cluster.run(Standby::Warm.binary()?.args(["--leader-elect=false"])).await?;
        operator.logged("waiting for routes").await;
        for ((_, times), installs) in cases.iter_mut().zip(1..) {
            let requested = UNIX_EPOCH.elapsed()?;
            cluster.apply(&Route::crd()).await?;
            until("a Route can be made", async || cluster.apply(&Route::numbered(0)).await.is_ok()).await;
            until("it is reconciled", async || operator.log().matches(FIRST_RECONCILE).count() == installs)
                .await;
            times.push(time_to_reconcile(&operator, requested)?);
            crds.delete(Route::crd_name(), &Default::default()).await?;
            until("the CRD is gone", async || matches!(crds.get_opt(Route::crd_name()).await, Ok(None)))
                .await;
        }
        operator.stop().await?;
    }
    table(&format!("A CRD's install to the first reconcile, {rounds} rounds"), TARGET, cases);
    Ok(())
}
