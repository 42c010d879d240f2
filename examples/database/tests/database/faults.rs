//! Repeats an install and an upgrade under faults: in a sweep, and in a simulation.

use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job, core::v1::Secret};
use kube::ResourceExt;
use operator_testing::{Cluster, Result, Simulation, State, Sweep};

use crate::{image, orders, ready};

fn the_password_stays_and_no_upgrade_starts_before_its_backup(state: &State) {
    let password = |state: &State| state.get::<Secret>("orders").map(|secret| secret.data);
    assert!(
        password(&state.before()).is_none_or(|before| password(state) == Some(before)),
        "the password changed"
    );

    let backups = state.list::<Job>();
    assert!(backups.len() <= 1, "there is a second backup");
    let is_backed_up =
        backups.iter().any(|job| job.status.as_ref().is_some_and(|status| status.completion_time.is_some()));
    let is_upgraded = state.get::<StatefulSet>("orders").is_some_and(|set| image(&set) == "postgres:16.4");
    assert!(is_backed_up || !is_upgraded, "the upgrade started before its backup was complete");
}

async fn scenario(cluster: &Cluster) -> Result {
    for version in ["16.3", "16.4"] {
        cluster.apply(&orders(version, &[])).await?;
        cluster.settle().await?;
    }
    cluster.make_ready::<Job>(&cluster.list::<Job>().await?[0].name_any()).await?;
    cluster.settle().await?;
    assert_eq!(image(&cluster.get("orders").await?), "postgres:16.4");
    cluster.make_ready::<StatefulSet>("orders").await?;
    cluster.settle().await?;
    assert_eq!(ready(&cluster.get("orders").await?).unwrap().status, "True");
    Ok(())
}

#[tokio::test]
async fn no_fault_changes_the_password_or_skips_the_backup() -> Result {
    // `OPERATOR_SWEEP_SAMPLE=all` runs every case.
    let sweep = Sweep::new(database::operator).sample(12, 1);
    let coverage = sweep.run(the_password_stays_and_no_upgrade_starts_before_its_backup, scenario).await?;
    assert_eq!(coverage.missed(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn no_simulation_changes_the_password_or_skips_the_backup() -> Result {
    Simulation::new(database::operator)
        .sample(30, 0)
        .run(the_password_stays_and_no_upgrade_starts_before_its_backup, scenario)
        .await
        .map(drop)
}
