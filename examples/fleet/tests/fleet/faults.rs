//! The operator in simulation, where faults hit its replicas, its own cluster and its members.

use fleet::api::Broadcast;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::ResourceExt;
use operator_testing::{Cluster, Result, Simulation, State};

use crate::{broadcast, is_ready, standings};

fn no_copy_outlives_its_broadcast(state: &State) {
    for member in ["east", "west"] {
        for copy in state.member(member).list::<ConfigMap>() {
            assert!(state.get::<Broadcast>(&copy.name_any()).is_some(), "{member} has a stray copy");
        }
    }
}

#[tokio::test]
async fn simulation_leaves_no_copy_in_a_member_that_was_not_given_up() -> Result {
    let scenario = async |cluster: &Cluster| {
        let (east, west) = (cluster.add_member("east").await?, cluster.add_member("west").await?);
        let sold = cluster.add_member("sold").await?;
        east.set_labels([("region", "eu")]).await?;
        cluster.apply_all([broadcast("motd", "one", None), broadcast("moves", "one", None)]).await?;
        cluster.settle().await?;

        west.replace_token().await?;
        cluster.apply(&broadcast("moves", "two", Some("eu"))).await?;
        cluster.apply(&broadcast("brief", "one", None)).await?;
        cluster.wait_for::<Broadcast>("brief", |brief| !brief.finalizers().is_empty()).await?;
        sold.give_up().await?;
        cluster.delete::<Broadcast>("brief").await?;
        cluster.delete::<Broadcast>("motd").await?;
        cluster.end_faults().await?;

        let [moves] = &cluster.list::<Broadcast>().await?[..] else {
            panic!("a deleted Broadcast is still there")
        };
        assert!(is_ready(moves));
        assert_eq!(standings(moves), [("east", None)]);
        assert_eq!(east.get::<ConfigMap>("moves").await?.data.unwrap()["text"], "two");
        assert!(west.list::<ConfigMap>().await?.is_empty());
        Ok(())
    };
    Simulation::new(fleet::operator)
        .sample(15, 0)
        .run(no_copy_outlives_its_broadcast, scenario)
        .await
        .map(drop)
}
