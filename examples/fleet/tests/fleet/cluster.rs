//! The binary, on real control planes.

use fleet::api::Broadcast;
use k8s_openapi::api::core::v1::{ConfigMap, Event};
use operator_testing::{Binary, Cluster, MemberCluster, Requests, Result, Verb, until};

use crate::{broadcast, is_ready, standings};

async fn wait_for_text(member: &MemberCluster, name: &str, text: &str) -> Result {
    let has_text = |copy: &ConfigMap| copy.data.as_ref().is_some_and(|data| data["text"] == text);
    member.wait_for(name, has_text).await.map(drop)
}

fn lists(member: &MemberCluster) -> usize {
    let streamed = Requests::watches().of::<ConfigMap>().with_parameter("sendInitialEvents");
    member.count(streamed) + member.count(Requests::verb(Verb::List).of::<ConfigMap>())
}

#[tokio::test]
async fn three_members_of_which_one_is_frozen_one_restarts_and_one_gets_a_new_token() -> Result {
    let cluster = Cluster::start(Binary::new(env!("CARGO_BIN_EXE_fleet"))).await?;
    let frozen = cluster.add_member("frozen").await?;
    let restarted = cluster.add_member("restarted").await?;
    let renewed = cluster.add_member("renewed").await?;
    renewed.set_labels([("region", "eu")]).await?;
    cluster
        .apply_all([
            broadcast("motd", "one", None),
            broadcast("old", "one", None),
            broadcast("eu", "one", Some("eu")),
        ])
        .await?;
    cluster.settle().await?;
    assert!(is_ready(&cluster.get("motd").await?));
    assert_eq!(standings(&cluster.get("eu").await?), [("renewed", None)]);
    assert!(renewed.has::<ConfigMap>("eu").await? && !frozen.has::<ConfigMap>("eu").await?);

    let lists_before = lists(&renewed);
    frozen.freeze_servers()?;
    restarted.restart_servers().await?;
    renewed.replace_token().await?;
    cluster.apply(&broadcast("motd", "two", None)).await?;
    cluster.delete::<Broadcast>("old").await?;
    for member in [&restarted, &renewed] {
        wait_for_text(member, "motd", "two").await?;
        member.wait_until_gone::<ConfigMap>("old").await?;
    }
    let is_reported = |motd: &Broadcast| matches!(standings(motd)[..], [("frozen", Some(why)), (_, None), (_, None)] if why.contains("does not answer"));
    assert!(!is_ready(&cluster.wait_for("motd", is_reported).await?));
    assert!(
        is_ready(&cluster.get("eu").await?),
        "a Broadcast that is not for the frozen member is not affected"
    );
    assert_eq!(lists(&renewed), lists_before, "a new token costs no list");

    // The next leader has never heard from the frozen member, and still waits for it.
    cluster.fail_over().await?;
    cluster.apply(&broadcast("motd", "three", None)).await?;
    wait_for_text(&renewed, "motd", "three").await?;
    cluster.settle().await?;
    assert!(cluster.has::<Broadcast>("old").await?);

    frozen.thaw_servers()?;
    cluster.wait_until_gone::<Broadcast>("old").await?;
    assert!(!frozen.has::<ConfigMap>("old").await?);
    wait_for_text(&frozen, "motd", "three").await?;
    cluster.wait_for("motd", is_ready).await?;

    restarted.give_up().await?;
    cluster.wait_for("motd", |motd| standings(motd).len() == 2).await?;
    cluster.delete::<Broadcast>("motd").await?;
    cluster.wait_until_gone::<Broadcast>("motd").await?;
    assert!(restarted.has::<ConfigMap>("motd").await? && !renewed.has::<ConfigMap>("motd").await?);
    until("Events tell of the member that is given up", async || {
        let events = cluster.list::<Event>().await.unwrap();
        let given_up = events.iter().filter(|event| event.reason.as_deref() == Some("MemberGivenUp"));
        let mut objects = Vec::from_iter(given_up.filter_map(|event| event.involved_object.name.as_deref()));
        objects.sort_unstable();
        objects == ["motd", "restarted"]
    })
    .await;
    Ok(())
}
