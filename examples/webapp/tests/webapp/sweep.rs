//! Repeats a scenario in which a WebApp's port is removed, injecting each fault at each write in turn.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Service};
use operator_testing::{Cluster, Result, State, Sweep};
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

#[tokio::test]
async fn no_fault_makes_it_ready_before_its_children_are() -> Result {
    let scenario = async |cluster: &Cluster| {
        for port in [Some(8080), None] {
            cluster.apply(&app("shop", 0, port)).await?;
            cluster.settle().await?;
            assert_eq!(ready(&cluster.get("shop").await?).map(|ready| &*ready.reason), Some("Available"));
        }
        Ok(())
    };
    let coverage =
        Sweep::new(webapp::operator).run(ready_means_that_the_children_are_as_specified, scenario).await?;
    assert_eq!(coverage.missed(), [""; 0]);
    Ok(())
}
