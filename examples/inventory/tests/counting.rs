//! The `inventory` binary, against a real API server.

mod support;

use std::process::Command;

use operator_testing::{ControlPlane, Fault, Process, Proxy, Requests, Signal, Verb, until};
use support::*;

fn start(cluster: &ControlPlane, proxy: &Proxy) -> Process {
    let mut command = Command::new(env!("CARGO_BIN_EXE_inventory"));
    command.env("KUBECONFIG", proxy.kubeconfig());
    cluster.spawn(command).unwrap()
}

#[tokio::test]
async fn the_counts_follow_objects_and_crds_as_they_come_and_go() {
    let cluster = ControlPlane::start().await.unwrap();
    let proxy = cluster.proxy().await.unwrap();
    let inventory = start(&cluster, &proxy);
    shows(&cluster, &[]).await;
    for step in
        [crd("apple", "v1"), crd("pear", "v1"), object("apple", "v1", "a"), object("apple", "v1", "b")]
    {
        cluster.apply(&step).await.unwrap();
    }
    shows(&cluster, &[("apple", 2), ("pear", 0)]).await;

    cluster.apply(&crd("apple", "v2")).await.unwrap();
    until("v2 is served", async || cluster.apply(&object("apple", "v2", "c")).await.is_ok()).await;
    uninstall(&cluster, "pear").await;
    shows(&cluster, &[("apple", 3)]).await;
    assert_eq!(
        proxy.count(Requests::verb(Verb::Watch).to("customresourcedefinitions").with("fieldSelector")),
        0
    );
    assert!(!inventory.log().contains("WARN") && !inventory.log().contains("ERROR"));
}

#[tokio::test]
async fn a_restart_sends_no_write_and_a_kind_that_cannot_be_listed_holds_up_no_other() {
    let cluster = ControlPlane::start().await.unwrap();
    let proxy = cluster.proxy().await.unwrap();
    for step in [crd("apple", "v1"), crd("pear", "v1"), object("apple", "v1", "a"), object("pear", "v1", "a")]
    {
        cluster.apply(&step).await.unwrap();
    }
    let first = start(&cluster, &proxy);
    shows(&cluster, &[("apple", 1), ("pear", 1)]).await;
    first.signal(Signal::Terminate);
    first.exited().await;

    let proxy = cluster.proxy().await.unwrap();
    let denied = proxy.inject(Requests::all().to("pears"), Fault::Refuse(403));
    let _second = start(&cluster, &proxy);
    until("it has tried the pears for a while", async || {
        proxy.count(Requests::verb(Verb::List).to("pears")) >= 4
    })
    .await;
    assert_eq!(proxy.count(Requests::writes().except("leases")), 0);
    cluster.apply_all([object("apple", "v1", "b"), object("pear", "v1", "b")]).await.unwrap();
    shows(&cluster, &[("apple", 2), ("pear", 1)]).await;
    drop(denied);
    shows(&cluster, &[("apple", 2), ("pear", 2)]).await;
}
