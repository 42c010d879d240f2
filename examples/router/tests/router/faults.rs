//! Repeats a scenario in which two Routes compete for one host under faults: in a sweep, and in a simulation.

use k8s_openapi::api::core::v1::ConfigMap;
use operator_testing::{Cluster, ClusterBuilder, Result, Simulation, State, Sweep};
use router::api::Route;

use crate::{file_in, reason, route, router};

/// Asserts that the nginx file serves every Route whose status says `Accepted`, and that the file is well formed.
fn the_file_is_whole(state: &State) {
    let file = state.get::<ConfigMap>("edge-nginx").map(file_in).unwrap_or_default();
    for route in state.list::<Route>() {
        let (reason, is_served) = (reason(&route.status), file.contains(&route.spec.backend));
        assert!(reason != "Accepted" || is_served, "{} is accepted and not served", route.spec.backend);
    }
    assert!(
        file.matches("server_name shop.example.com;").count() <= 1
            && file.matches('{').count() == file.matches('}').count()
    );
}

fn setup() -> ClusterBuilder {
    let older = route("z-older", "shop.example.com", "/", "192.0.2.1:80");
    Cluster::builder().operator(router::operator).object(&router("edge", 8080)).object(&older)
}

async fn scenario(cluster: &Cluster) -> Result {
    cluster.settle().await?;
    cluster.apply(&route("a-newer", "shop.example.com", "/", "192.0.2.2:80")).await?;
    cluster.settle().await?;
    assert_eq!(reason(&cluster.get::<Route>("a-newer").await?.status), "Conflict");
    cluster.delete::<Route>("z-older").await?;
    cluster.settle().await?;
    assert_eq!(reason(&cluster.get::<Route>("a-newer").await?.status), "Accepted");
    assert!(!file_in(cluster.get("edge-nginx").await?).contains("192.0.2.1"));
    Ok(())
}

#[tokio::test]
async fn no_fault_publishes_half_a_file_or_gives_a_host_to_the_wrong_route() -> Result {
    assert_eq!(Sweep::on(setup()).run(the_file_is_whole, scenario).await?.missed(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn no_simulation_publishes_half_a_file_or_gives_a_host_to_the_wrong_route() -> Result {
    Simulation::on(setup()).sample(40, 0).run(the_file_is_whole, scenario).await.map(drop)
}
