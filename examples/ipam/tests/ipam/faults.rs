//! Repeats the life cycle of a Pool under faults: in a sweep, and in a simulation.

use std::collections::HashSet;

use ipam::api::{Claim, Pool};
use kube::ResourceExt;
use operator_testing::{Cluster, Result, Simulation, State, Sweep};

use crate::{claim, host, pool, reason};

fn addresses_are_unique_and_fixed_and_have_their_pool(state: &State) {
    let mut shown = HashSet::new();
    for claim in state.list::<Claim>() {
        let before = state.before().get::<Claim>(&claim.name_any()).and_then(|claim| claim.address());
        assert!(before.is_none() || before == claim.address(), "{before:?} has moved");
        if let Some(address) = claim.address() {
            assert!(shown.insert(address), "{address} shows twice");
            assert!(state.get::<Pool>(&claim.spec.pool).is_some(), "the Pool of {address} is gone");
        }
    }
}

async fn scenario(cluster: &Cluster) -> Result {
    cluster.apply(&pool("office", "192.0.2.0/30")).await?;
    cluster.settle().await?;
    for name in ["c", "b", "a"] {
        cluster.apply(&claim(name, "office")).await?;
        cluster.settle().await?;
    }
    assert_eq!(reason(&cluster.get("a").await?), "PoolFull");
    cluster.delete::<Claim>("c").await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Claim>("a").await?.address(), host(1));

    cluster.delete::<Pool>("office").await?;
    for name in ["a", "b"] {
        cluster.settle().await?;
        cluster.delete::<Claim>(name).await?;
    }
    cluster.wait_until_gone::<Pool>("office").await
}

#[tokio::test]
async fn no_fault_repeats_moves_or_leaks_an_address() -> Result {
    let coverage =
        Sweep::new(ipam::operator).run(addresses_are_unique_and_fixed_and_have_their_pool, scenario).await?;
    assert_eq!(coverage.missed(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn no_simulation_repeats_moves_or_leaks_an_address() -> Result {
    Simulation::new(ipam::operator)
        .sample(40, 0)
        .run(addresses_are_unique_and_fixed_and_have_their_pool, scenario)
        .await
        .map(drop)
}
