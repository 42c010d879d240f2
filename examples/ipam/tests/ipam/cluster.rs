//! The `ipam` binary, against a real API server.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    process::Command,
    time::Duration,
};

use ipam::api::{Claim, Pool};
use kube::{
    CustomResourceExt, ResourceExt,
    api::{Patch, PatchParams},
};
use operator_testing::{Binary, Cluster, Fault, Requests, Result, Signal, Verb, programs::Program, until};
use serde_json::json;

use crate::{claim, host, pool, reason};

const IPAM: &str = env!("CARGO_BIN_EXE_ipam");

fn ipam() -> Binary {
    Binary::new(IPAM)
}

/// Waits until the operator has settled, and returns the Claim's `Ready` reason and its address.
async fn settled(cluster: &Cluster, name: &str) -> Result<(String, Option<Ipv4Addr>)> {
    cluster.settle().await?;
    let claim = cluster.get(name).await?;
    Ok((reason(&claim).to_owned(), claim.address()))
}

async fn ask(cluster: &Cluster, name: &str, pool: &str) -> Result<(String, Option<Ipv4Addr>)> {
    cluster.apply(&claim(name, pool)).await?;
    settled(cluster, name).await
}

fn assigned(last: u8) -> (String, Option<Ipv4Addr>) {
    ("Assigned".into(), host(last))
}

fn refused(reason: &str) -> (String, Option<Ipv4Addr>) {
    (reason.into(), None)
}

async fn addresses(cluster: &Cluster) -> Result<BTreeMap<String, Ipv4Addr>> {
    Ok(cluster
        .list::<Claim>()
        .await?
        .iter()
        .filter_map(|claim| Some((claim.name_any(), claim.address()?)))
        .collect())
}

fn claim_writes() -> Requests {
    Requests::writes().of::<Claim>()
}

#[tokio::test]
async fn a_waiting_claim_is_served_as_soon_as_it_can_be() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    assert_eq!(ask(&cluster, "a", "office").await?, refused("PoolNotFound"));
    assert!(!cluster.get::<Claim>("a").await?.status.unwrap().conditions.is_true("Ready"));

    cluster.apply(&pool("office", "192.0.2.0/30")).await?;
    assert_eq!(settled(&cluster, "a").await?, assigned(1));
    assert_eq!(ask(&cluster, "b", "office").await?, assigned(2));
    for name in ["c", "d", "e"] {
        assert_eq!(ask(&cluster, name, "office").await?, refused("PoolFull"));
    }

    cluster.delete::<Claim>("c").await?;
    cluster.delete::<Claim>("a").await?;
    assert_eq!(settled(&cluster, "d").await?, assigned(1));
    cluster.apply(&pool("office", "192.0.2.0/29")).await?;
    assert_eq!(settled(&cluster, "e").await?, assigned(3));
    Ok(())
}

#[tokio::test]
async fn an_address_never_moves_and_overlapping_pools_do_not_repeat_it() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    cluster
        .apply_all([
            pool("wide", "192.0.2.0/29"),
            pool("narrow", "192.0.2.1/32"),
            pool("other", "198.51.100.0/24"),
        ])
        .await?;
    assert_eq!(ask(&cluster, "a", "wide").await?, assigned(1));
    assert_eq!(ask(&cluster, "b", "narrow").await?, refused("PoolFull"));
    assert_eq!(ask(&cluster, "a", "other").await?, ("OutsidePool".into(), host(1)));

    let wipe = Patch::Merge(json!({"status": null}));
    cluster.api::<Claim>().patch_status("a", &PatchParams::default(), &wipe).await?;
    assert_eq!(settled(&cluster, "a").await?, ("OutsidePool".into(), host(1)));

    cluster.delete::<Claim>("a").await?;
    assert_eq!(settled(&cluster, "b").await?, assigned(1));
    Ok(())
}

#[tokio::test]
async fn a_deleted_pool_stays_until_its_last_claim_goes_and_gives_out_no_more() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    cluster.apply(&pool("office", "192.0.2.0/24")).await?;
    cluster.apply_all([claim("a", "office"), claim("b", "office")]).await?;
    cluster.settle().await?;

    cluster.delete::<Pool>("office").await?;
    cluster.delete::<Claim>("a").await?;
    cluster.settle().await?;
    assert_eq!(ask(&cluster, "late", "office").await?, refused("PoolDeleting"));
    assert_eq!(cluster.get::<Pool>("office").await?.finalizers(), ["ipam.example.com/in-use"]);

    cluster.delete::<Claim>("b").await?;
    assert_eq!(settled(&cluster, "late").await?, refused("PoolNotFound"));
    assert!(!cluster.has::<Pool>("office").await?);
    Ok(())
}

#[tokio::test]
async fn the_only_address_stays_with_its_holder_through_one_kill_after_another() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    cluster.apply(&pool("single", "192.0.2.7/32")).await?;
    assert_eq!(ask(&cluster, "z-holder", "single").await?, assigned(7));
    for round in 0..3 {
        // Stall the leader's watches, so that the waiting Claim is left to the successor. By its name, that Claim comes
        // first when the successor reconciles every Claim.
        let _deaf = cluster.inject(Requests::watches().by(&cluster.leader().await?), Fault::Stall);
        let waiter = format!("a-waiter-{round}");
        cluster.apply(&claim(&waiter, "single")).await?;
        cluster.fail_over().await?;
        assert_eq!(settled(&cluster, &waiter).await?, refused("PoolFull"));
        assert_eq!(settled(&cluster, "z-holder").await?, assigned(7));
    }
    Ok(())
}

#[tokio::test]
async fn two_thousand_claims_cost_one_write_each_and_a_restart_costs_none() -> Result {
    let cluster = Cluster::builder().crds_of(ipam()).patience(Duration::from_mins(10)).start().await?;
    cluster.apply(&pool("large", "198.18.0.0/20")).await?;
    cluster.apply_all((0..2000).map(|number| claim(&format!("claim-{number:04}"), "large"))).await?;
    for _ in ["start", "restart"] {
        let ipam = cluster.run(ipam()).await?;
        cluster.settle().await?;
        assert_eq!(cluster.count(Requests::writes()), 2000 + 1, "the Claims, and one finalizer");
        ipam.stop().await?;
    }
    assert_eq!(addresses(&cluster).await?.values().collect::<BTreeSet<_>>().len(), 2000);
    Ok(())
}

#[tokio::test]
async fn with_late_watches_two_hundred_claims_cost_two_hundred_writes_and_none_waits_for_its_event() -> Result
{
    let cluster = Cluster::start(ipam()).await?;
    cluster.apply(&pool("large", "198.18.0.0/20")).await?;
    cluster.settle().await?;
    let watches = || Requests::watches().of::<Claim>();
    let late = cluster.inject(watches(), Fault::DelayReply(Duration::from_millis(1500)));
    let claims =
        |range: std::ops::Range<u32>| range.map(|number| claim(&format!("claim-{number:03}"), "large"));
    cluster.apply_all(claims(0..200)).await?;
    cluster.settle().await?;
    assert_eq!((addresses(&cluster).await?.len(), cluster.count(claim_writes())), (200, 200));
    cluster.leader().await?.stop().await?;
    drop(late);

    let _never = cluster.inject(watches().with_parameter("resourceVersion"), Fault::Stall);
    cluster.apply_all(claims(200..220)).await?;
    cluster.run(ipam()).await?;
    let mut wait = Command::new(Program::KUBECTL.find().await?);
    wait.args(["wait", "--for=condition=Ready", "claim/claim-219", "--timeout=2m", "--cache-dir"])
        .arg(cluster.folder());
    assert!(cluster.spawn(wait)?.exited().await.success());
    assert_eq!(cluster.count(claim_writes()), 220);
    Ok(())
}

#[tokio::test]
async fn a_404_from_something_other_than_the_api_server_frees_no_address() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    cluster.apply(&pool("single", "192.0.2.7/32")).await?;
    ask(&cluster, "a", "single").await?;
    ask(&cluster, "b", "single").await?;
    let lies = [Verb::Patch, Verb::Get]
        .map(|verb| cluster.inject_once(Requests::verb(verb).of::<Claim>(), Fault::Refuse(404)));
    assert_eq!(ask(&cluster, "a", "missing").await?, assigned(7));
    assert!(lies.iter().all(|lie| lie.has_struck()));
    assert_eq!(settled(&cluster, "b").await?, refused("PoolFull"));
    Ok(())
}

#[tokio::test]
async fn a_write_whose_reply_is_lost_is_not_sent_again() -> Result {
    let cluster = Cluster::start(ipam()).await?;
    cluster.apply(&pool("office", "192.0.2.0/30")).await?;
    cluster.settle().await?;
    let lost = cluster.inject_once(claim_writes(), Fault::LoseReply);
    assert_eq!(ask(&cluster, "a", "office").await?, assigned(1));
    assert!(lost.has_struck() && cluster.count(claim_writes()) == 1);
    Ok(())
}

#[tokio::test]
async fn a_claim_that_does_not_decode_keeps_its_address_until_it_is_deleted() -> Result {
    let mut crd = json!(Claim::crd());
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    let cluster = Cluster::builder().object(&crd).operator(ipam()).start().await?;
    cluster.apply(&pool("single", "192.0.2.7/32")).await?;
    assert_eq!(ask(&cluster, "a", "single").await?, assigned(7));
    let mut broken = json!(claim("a", ""));
    broken["spec"]["pool"] = json!(7);
    cluster.apply(&broken).await?;

    cluster.fail_over().await?;
    assert_eq!(ask(&cluster, "b", "single").await?, refused("PoolFull"));
    assert!(cluster.problems().await[0].contains("/a does not decode: at `spec.pool`, expected a string"));
    cluster.delete::<Claim>("a").await?;
    assert_eq!(settled(&cluster, "b").await?, assigned(7));
    Ok(())
}

#[tokio::test]
async fn a_leader_that_was_frozen_past_its_lease_gives_out_no_address() -> Result {
    let lease = [
        "--leader-elect-lease-duration=4s",
        "--leader-elect-renew-deadline=3s",
        "--leader-elect-retry-period=500ms",
    ];
    let cluster = Cluster::start(ipam().args(lease)).await?;
    cluster.apply(&pool("office", "192.0.2.0/24")).await?;
    cluster.run(ipam().args(lease)).await?;
    ask(&cluster, "first", "office").await?;

    let frozen = cluster.leader().await?;
    frozen.signal(Signal::Freeze);
    let writes = cluster.count(claim_writes().by(&frozen));
    // The frozen leader will find these Claims in its socket when it thaws. Create them in reverse, so that it sees
    // them in a different order than the one in which its successor first reconciles them.
    for name in ["d", "c", "b", "a"] {
        cluster.apply(&claim(name, "office")).await?;
    }
    cluster.settle().await?;
    let before = addresses(&cluster).await?;
    frozen.signal(Signal::Thaw);
    until("it stands by", async || !frozen.leads().await).await;
    cluster.settle().await?;
    assert_eq!((before.len(), cluster.count(claim_writes().by(&frozen))), (5, writes));
    assert_eq!(addresses(&cluster).await?, before);
    Ok(())
}

#[tokio::test]
async fn legacy_pools_are_created_before_anything_else_and_never_overwritten() -> Result {
    let cluster = Cluster::builder().crds_of(ipam()).start().await?;
    cluster.apply(&pool("guests", "192.0.2.0/24")).await?;
    cluster.apply(&claim("a", "lab")).await?;
    cluster
        .run(ipam().args(["--legacy-pools", concat!(env!("CARGO_MANIFEST_DIR"), "/legacy-pools.yaml")]))
        .await?;
    assert_eq!(settled(&cluster, "a").await?.1, Some(Ipv4Addr::new(198, 51, 100, 1)));
    assert_eq!(cluster.count(claim_writes()), 1, "the Claim must never have seen its Pool missing");
    assert_eq!(cluster.get::<Pool>("guests").await?.spec.cidr, "192.0.2.0/24");
    assert_eq!(cluster.count(Requests::verb(Verb::Create).of::<Pool>()), 1);
    Ok(())
}

#[test]
fn a_wrong_command_line_is_refused_with_the_reason() {
    let file = std::path::Path::new(env!("CARGO_TARGET_TMPDIR")).join("bad-legacy-pools.yaml");
    std::fs::write(&file, "pools: [{name: lab, cidr: 192.0.2.0}]").unwrap();
    let cases = [
        (["--legacy-pools", file.to_str().unwrap()], "Write an IPv4 range"),
        (["--legacy-pools", "missing.yaml"], "No such file"),
        (["--watch-namespace", "shop"], "spans namespaces"),
    ];
    for (flags, reason) in cases {
        let output = Command::new(IPAM).args(flags).env("KUBECONFIG", "missing").output().unwrap();
        let said = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && said.contains(flags[0]) && said.contains(reason), "{said}");
    }
}

#[tokio::test]
async fn a_status_that_is_restored_to_a_free_address_stays_and_frees_the_one_that_it_replaces() -> Result {
    let cluster = Cluster::start(Binary::new(IPAM)).await?;
    cluster.apply(&pool("small", "192.0.2.0/29")).await?;
    cluster.apply(&claim("restored", "small")).await?;
    cluster.settle().await?;
    let backup = Patch::Merge(json!({"status": {"address": "192.0.2.5"}}));
    cluster.api::<Claim>().patch_status("restored", &PatchParams::default(), &backup).await?;
    cluster.settle().await?;
    cluster.apply(&claim("next", "small")).await?;
    cluster.settle().await?;
    let address = async |name| cluster.get::<Claim>(name).await.unwrap().status.unwrap().address;
    assert_eq!([address("restored").await, address("next").await], [host(5), host(1)]);
    Ok(())
}
