//! The limit on concurrent restarts, across shards and under faults.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::ConfigMap};
use kube::ResourceExt;
use operator_core::prelude::*;
use operator_scenarios::Widget;
use operator_testing::{Cluster, Simulation, State, until};
use serde_json::{from_value, json};

const WIDGETS: usize = 4;

/// The ConfigMap `release` stands in for the operator's own version: it changes the pods of owners that nobody edits.
#[derive(Controller)]
#[controller(sharded)]
struct Deployer(Owned<Deployment>, Cache<ConfigMap>);

#[hooks]
impl Deployer {
    #[reconcile(ready_condition = "Ready")]
    async fn deploy(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let image = if self.1.get(cx, Key::beside(widget, "release"))?.is_some() { "app:2" } else { "app:1" };
        let labels = json!({"app": widget.name_any()});
        let template = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "app", "image": image}]}});
        let spec = json!({"replicas": 1, "selector": {"matchLabels": labels}, "template": template});
        self.0
            .apply(cx, widget, from_value(json!({"metadata": {"name": widget.name_any()}, "spec": spec}))?)
            .await?;
        Ok(())
    }
}

fn is_upgraded(deployment: &Deployment) -> bool {
    json!(deployment)["spec"]["template"]["spec"]["containers"][0]["image"] == "app:2"
}

fn is_restarting(deployment: &Deployment) -> bool {
    let observed = deployment.status.as_ref().and_then(|status| status.observed_generation);
    is_upgraded(deployment) && observed != deployment.metadata.generation
}

fn at_most_one_restarts(state: &State) {
    assert!(
        state.list::<Deployment>().iter().filter(|it| is_restarting(it)).count() <= 1,
        "two restart at once"
    );
}

async fn upgrade(cluster: &Cluster) -> operator_testing::Result {
    let deployments = async || cluster.list::<Deployment>().await.unwrap();
    cluster.apply_all((0..WIDGETS).map(|number| Widget::with(&format!("w{number}"), ""))).await?;
    cluster.settle().await?;
    cluster.apply(&crate::shards::page("release")).await?;
    for _ in 0..WIDGETS {
        cluster.settle().await?;
        until("the next one restarts", async || deployments().await.iter().any(is_restarting)).await;
        for deployment in deployments().await.iter().filter(|it| is_restarting(it)) {
            cluster.make_ready::<Deployment>(&deployment.name_any()).await?;
        }
    }
    assert!(deployments().await.iter().all(is_upgraded));
    Ok(())
}

#[tokio::test]
async fn no_simulation_restarts_two_workloads_at_once() -> operator_testing::Result {
    let operator = || {
        Operator::new("test").crd::<Widget>().controller::<Deployer>().shards(4).max_concurrent_restarts(1)
    };
    // A waiting owner reads the Lease live. If a fault hits that read in a second pass, its condition rightly changes.
    let setup =
        Cluster::builder().operator(operator).second_pass(false).patience(std::time::Duration::from_mins(10));
    Simulation::on(setup).replicas(3).sample(8, 0).run(at_most_one_restarts, upgrade).await.map(drop)
}
