//! Repeats a scenario in which objects of the counted kinds are created under faults: in a sweep, and in a simulation.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_testing::{Cluster, ClusterBuilder, Result, Simulation, State, Sweep};

use crate::fruit::*;

/// The scenario deletes nothing, so a count that falls or disappears must come from a watch that had not caught up.
fn no_number_falls(state: &State) {
    let numbers = |state: &State| {
        state.get::<ConfigMap>("inventory").and_then(|inventory| inventory.data).unwrap_or_default()
    };
    for (kind, before) in numbers(&state.before()) {
        assert!(numbers(state).get(&kind) >= Some(&before), "the number of {kind} has fallen from {before}");
    }
}

fn setup() -> ClusterBuilder {
    Cluster::builder()
        .local()
        .object(&crd("apple", "v1"))
        .object(&crd("pear", "v1"))
        .operator(inventory::operator)
}

async fn scenario(cluster: &Cluster) -> Result {
    for (kind, counts) in [("apple", [1, 0]), ("pear", [1, 1])] {
        cluster.settle().await?;
        cluster.apply(&object(kind, "v1", "a")).await?;
        cluster.settle().await?;
        assert!(has_counts(&cluster.get("inventory").await?, &[("apple", counts[0]), ("pear", counts[1])]));
    }
    Ok(())
}

#[tokio::test]
async fn no_fault_publishes_a_count_from_a_watch_that_has_not_caught_up() -> Result {
    assert!(!Sweep::on(setup()).run(no_number_falls, scenario).await?.cases().is_empty());
    Ok(())
}

#[tokio::test]
async fn no_simulation_publishes_a_count_from_a_watch_that_has_not_caught_up() -> Result {
    Simulation::on(setup()).sample(40, 0).run(no_number_falls, scenario).await.map(drop)
}
