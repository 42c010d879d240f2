//! Repeats a scenario in which a WebApp's port is removed under faults: in a sweep, and in a simulation.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use operator_testing::{Cluster, Result, Simulation, State, Sweep};
use webapp::api::WebApp;

use crate::{app, ready};

fn ready_means_that_the_children_are_as_specified(state: &State) {
    let Some(app) =
        state.get::<WebApp>("shop").filter(|app| ready(app).is_some_and(|ready| ready.status == "True"))
    else {
        return;
    };
    assert!(state.get::<Deployment>("shop").is_some(), "it is ready with no Deployment");
    assert_eq!(
        state.get::<Service>("shop").is_some(),
        app.spec.port.is_some(),
        "the Service does not follow the port"
    );
}

async fn scenario(cluster: &Cluster) -> Result {
    for port in [Some(8080), None] {
        cluster.apply(&app("shop", 0, port)).await?;
        cluster.settle().await?;
        assert_eq!(ready(&cluster.get("shop").await?).map(|ready| &*ready.reason), Some("Available"));
    }
    Ok(())
}

#[tokio::test]
async fn no_fault_makes_it_ready_before_its_children_are() -> Result {
    let coverage =
        Sweep::new(webapp::operator).run(ready_means_that_the_children_are_as_specified, scenario).await?;
    assert_eq!(coverage.missed(), [""; 0]);
    Ok(())
}

#[tokio::test]
async fn no_simulation_makes_it_ready_before_its_children_are() -> Result {
    Simulation::new(webapp::operator)
        .sample(40, 0)
        .run(ready_means_that_the_children_are_as_specified, scenario)
        .await
        .map(drop)
}
