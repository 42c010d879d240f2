//! The `ipam` binary, against a real API server.

#[path = "../src/api.rs"]
mod api;

use std::{
    collections::{BTreeMap, BTreeSet},
    net::Ipv4Addr,
    process::Command,
};

use api::{Claim, ClaimSpec, Pool, PoolSpec};
use kube::{
    Api, ResourceExt,
    api::{Patch, PatchParams},
};
use operator_testing::{ControlPlane, Fault, Process, Proxy, Requests, Signal, Verb, eventually, until};
use serde_json::json;

const IPAM: &str = env!("CARGO_BIN_EXE_ipam");
/// A lease that a successor need not wait long for, after a kill.
const SHORT_LEASE: [&str; 3] = [
    "--leader-elect-lease-duration=4s",
    "--leader-elect-renew-deadline=3s",
    "--leader-elect-retry-period=500ms",
];

struct Site {
    cluster: ControlPlane,
    proxy: Proxy,
    claims: Api<Claim>,
    pools: Api<Pool>,
}

impl Site {
    async fn new() -> Self {
        let cluster = ControlPlane::builder().crds_of(IPAM).start().await.unwrap();
        let (claims, pools) = (Api::default_namespaced(cluster.client()), Api::all(cluster.client()));
        Self { proxy: cluster.proxy().await.unwrap(), cluster, claims, pools }
    }

    fn start(&self, flags: &[&str]) -> Process {
        self.start_behind(&self.proxy, flags)
    }

    fn start_behind(&self, proxy: &Proxy, flags: &[&str]) -> Process {
        let mut command = Command::new(IPAM);
        command.args(flags).env("KUBECONFIG", proxy.kubeconfig());
        self.cluster.spawn(command).unwrap()
    }

    async fn pool(&self, name: &str, cidr: &str) {
        self.cluster.apply(&Pool::new(name, PoolSpec { cidr: cidr.into() })).await.unwrap();
    }

    /// Creates the Claim, and returns it once its `Ready` has that reason.
    async fn claim(&self, name: &str, pool: &str, reason: &str) -> Claim {
        self.cluster.apply(&claim(name, pool)).await.unwrap();
        self.shows(name, reason).await
    }

    async fn shows(&self, name: &str, reason: &str) -> Claim {
        let has_reason = |claim: &Claim| {
            claim.status.iter().flat_map(|s| s.conditions.get("Ready")).any(|c| c.reason == reason)
        };
        eventually(&format!("{name} shows {reason}"), async || {
            self.claims.get(name).await.ok().filter(has_reason)
        })
        .await
    }

    async fn addresses(&self) -> BTreeMap<String, Ipv4Addr> {
        let claims = self.claims.list(&Default::default()).await.unwrap();
        claims.iter().filter_map(|claim| Some((claim.name_any(), claim.address()?))).collect()
    }

    async fn delete(&self, name: &str) {
        self.claims.delete(name, &Default::default()).await.unwrap();
    }

    fn claim_writes(&self) -> usize {
        self.proxy.count(Requests::writes().to("claims"))
    }
}

fn claim(name: &str, pool: &str) -> Claim {
    Claim::new(name, ClaimSpec { pool: pool.into() })
}

fn host(last: u8) -> Option<Ipv4Addr> {
    Some(Ipv4Addr::new(192, 0, 2, last))
}

#[tokio::test]
async fn a_waiting_claim_is_served_as_soon_as_it_can_be() {
    let site = Site::new().await;
    let _ipam = site.start(&[]);
    let waiting = site.claim("a", "office", "PoolNotFound").await;
    assert!(!waiting.status.unwrap().conditions.is_true("Ready"));

    site.pool("office", "192.0.2.0/30").await;
    assert_eq!(site.shows("a", "Assigned").await.address(), host(1));
    assert_eq!(site.claim("b", "office", "Assigned").await.address(), host(2));
    for name in ["c", "d", "e"] {
        site.claim(name, "office", "PoolFull").await;
    }

    site.delete("c").await;
    site.delete("a").await;
    assert_eq!(site.shows("d", "Assigned").await.address(), host(1));
    site.pool("office", "192.0.2.0/29").await;
    assert_eq!(site.shows("e", "Assigned").await.address(), host(3));
}

#[tokio::test]
async fn an_address_never_moves_and_overlapping_pools_do_not_repeat_it() {
    let site = Site::new().await;
    let _ipam = site.start(&[]);
    for (name, cidr) in [("wide", "192.0.2.0/29"), ("narrow", "192.0.2.1/32"), ("other", "198.51.100.0/24")] {
        site.pool(name, cidr).await;
    }
    site.claim("a", "wide", "Assigned").await;
    site.claim("b", "narrow", "PoolFull").await;
    assert_eq!(site.claim("a", "other", "OutsidePool").await.address(), host(1));

    let wipe = Patch::Merge(json!({"status": null}));
    site.claims.patch_status("a", &PatchParams::default(), &wipe).await.unwrap();
    assert_eq!(site.shows("a", "OutsidePool").await.address(), host(1));

    site.delete("a").await;
    assert_eq!(site.shows("b", "Assigned").await.address(), host(1));
}

#[tokio::test]
async fn a_deleted_pool_stays_until_its_last_claim_goes_and_gives_out_no_more() {
    let site = Site::new().await;
    let _ipam = site.start(&[]);
    site.pool("office", "192.0.2.0/24").await;
    site.claim("a", "office", "Assigned").await;
    site.claim("b", "office", "Assigned").await;

    site.pools.delete("office", &Default::default()).await.unwrap();
    // Pools and Claims have separate watches, so the first Claim may still be served.
    eventually("a Claim is turned away", async || {
        site.cluster.apply(&claim("late", "office")).await.unwrap();
        let late =
            eventually("it has a status", async || site.claims.get("late").await.unwrap().status).await;
        if late.address.is_some() {
            site.delete("late").await;
        }
        late.address.is_none().then_some(())
    })
    .await;
    site.delete("a").await;
    site.claim("later", "office", "PoolDeleting").await;
    assert_eq!(site.pools.get("office").await.unwrap().finalizers(), ["ipam.example.com/in-use"]);

    site.delete("b").await;
    site.shows("late", "PoolNotFound").await;
    assert!(site.pools.get_opt("office").await.unwrap().is_none());
}

#[tokio::test]
async fn the_only_address_stays_with_its_holder_through_one_kill_after_another() {
    let site = Site::new().await;
    site.pool("single", "192.0.2.7/32").await;
    let mut ipam = site.start(&SHORT_LEASE);
    site.claim("z-holder", "single", "Assigned").await;
    for round in 0..3 {
        ipam.signal(Signal::Kill);
        ipam.exited().await;
        let waiter = format!("a-waiter-{round}");
        site.cluster.apply(&claim(&waiter, "single")).await.unwrap();
        ipam = site.start(&SHORT_LEASE);
        site.shows(&waiter, "PoolFull").await;
        assert_eq!(site.addresses().await, [("z-holder".to_owned(), host(7).unwrap())].into());
    }
}

#[tokio::test]
async fn two_thousand_claims_cost_one_write_each_and_a_restart_costs_none() {
    let site = Site::new().await;
    site.pool("large", "198.18.0.0/20").await;
    site.cluster
        .apply_all((0..2000).map(|number| claim(&format!("claim-{number:04}"), "large")))
        .await
        .unwrap();
    let ipam = site.start(&[]);
    for progress in (250..=2000).step_by(250) {
        until(&format!("{progress} Claims are written"), async || site.claim_writes() >= progress).await;
    }
    let addresses = eventually("all have addresses", async || {
        Some(site.addresses().await).filter(|all| all.len() == 2000)
    })
    .await;
    assert_eq!(addresses.values().collect::<BTreeSet<_>>().len(), 2000);
    ipam.signal(Signal::Terminate);
    assert!(ipam.exited().await.success());
    assert_eq!(site.claim_writes(), 2000);

    // The first pass goes in the order of names, so it ends with this one.
    site.cluster.apply(&claim("last", "large")).await.unwrap();
    let _ipam = site.start(&[]);
    site.shows("last", "Assigned").await;
    assert_eq!(
        site.proxy.count(Requests::writes().except("leases")),
        2001 + 1,
        "the Claims, and one finalizer"
    );
}

#[tokio::test]
async fn with_late_watches_two_hundred_claims_cost_two_hundred_writes_and_none_waits_for_its_event() {
    let site = Site::new().await;
    site.pool("large", "198.18.0.0/20").await;
    let watches = || Requests::verb(Verb::Watch).to("claims");
    let late = site.proxy.inject(watches(), Fault::DelayReply(std::time::Duration::from_millis(1500)));
    let ipam = site.start(&[]);
    ipam.logged("init is done").await;
    let claims =
        |range: std::ops::Range<u32>| range.map(|number| claim(&format!("claim-{number:03}"), "large"));
    site.cluster.apply_all(claims(0..200)).await.unwrap();
    until("all have addresses", async || site.addresses().await.len() == 200).await;
    site.claim("last", "large", "Assigned").await;
    assert_eq!(site.claim_writes(), 200 + 1);
    ipam.signal(Signal::Terminate);
    ipam.exited().await;
    drop(late);

    let _never = site.proxy.inject(watches().with("resourceVersion"), Fault::Stall);
    site.cluster.apply_all(claims(200..220)).await.unwrap();
    let _ipam = site.start(&[]);
    let mut wait = Command::new(operator_testing::programs::Program::KUBECTL.find().await.unwrap());
    wait.args(["wait", "--for=condition=Ready", "claim/claim-219", "--timeout=2m", "--cache-dir"])
        .arg(site.cluster.folder());
    assert!(site.cluster.spawn(wait).unwrap().exited().await.success());
    assert_eq!(site.claim_writes(), 201 + 20);
}

#[tokio::test]
async fn a_404_from_something_other_than_the_api_server_frees_no_address() {
    let site = Site::new().await;
    site.pool("single", "192.0.2.7/32").await;
    let _ipam = site.start(&[]);
    site.claim("a", "single", "Assigned").await;
    site.claim("b", "single", "PoolFull").await;
    let lies = [Verb::Patch, Verb::Get]
        .map(|verb| site.proxy.inject_once(Requests::verb(verb).to("claims"), Fault::Refuse(404)));
    site.claim("a", "missing", "Assigned").await;
    lies[1].struck().await;
    site.claim("c", "single", "PoolFull").await;
    assert_eq!(site.addresses().await.len(), 1);
}

#[tokio::test]
async fn a_lost_reply_neither_moves_nor_leaks_an_address() {
    let site = Site::new().await;
    site.pool("office", "192.0.2.0/30").await;
    let _ipam = site.start(&[]);
    let _lost = site.proxy.inject_once(Requests::writes().to("claims"), Fault::LoseReply);
    assert_eq!(site.claim("a", "office", "Assigned").await.address(), host(1));
    assert_eq!(site.claim("b", "office", "Assigned").await.address(), host(2));
    assert_eq!(site.claim_writes(), 2);
}

#[tokio::test]
async fn a_claim_that_does_not_decode_keeps_its_address_until_it_is_deleted() {
    let site = Site::new().await;
    let mut crd = json!(<Claim as kube::CustomResourceExt>::crd());
    crd["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"] =
        json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true});
    site.cluster.apply(&crd).await.unwrap();
    site.pool("single", "192.0.2.7/32").await;
    let ipam = site.start(&[]);
    site.claim("a", "single", "Assigned").await;
    let broken = json!({"apiVersion": "ipam.example.com/v1", "kind": "Claim", "metadata": {"name": "a"}, "spec": {"pool": 7}});
    until("the looser schema is in force", async || site.cluster.apply(&broken).await.is_ok()).await;
    ipam.signal(Signal::Terminate);
    ipam.exited().await;

    let ipam = site.start(&[]);
    ipam.logged("Claim default/a does not decode: at `spec.pool`, expected a string").await;
    site.claim("b", "single", "PoolFull").await;
    site.delete("a").await;
    assert_eq!(site.shows("b", "Assigned").await.address(), host(7));
}

#[tokio::test]
async fn a_leader_that_was_frozen_past_its_lease_gives_out_no_address() {
    let site = Site::new().await;
    site.pool("office", "192.0.2.0/24").await;
    let frozen = site.start(&SHORT_LEASE);
    site.claim("first", "office", "Assigned").await;
    let other_proxy = site.cluster.proxy().await.unwrap();
    let successor = site.start_behind(&other_proxy, &SHORT_LEASE);
    successor.logged("standing by").await;

    frozen.signal(Signal::Freeze);
    // The frozen leader will find these in its socket, in another order than its successor's first pass.
    for name in ["d", "c", "b", "a"] {
        site.cluster.apply(&claim(name, "office")).await.unwrap();
    }
    until("the successor has served them", async || site.addresses().await.len() == 5).await;
    let before = site.addresses().await;
    frozen.signal(Signal::Thaw);
    frozen.logged("standing by").await;
    assert_eq!(site.claim_writes(), 1);
    assert_eq!(site.addresses().await, before);
}

#[tokio::test]
async fn legacy_pools_are_created_before_anything_else_and_never_overwritten() {
    let site = Site::new().await;
    site.pool("guests", "192.0.2.0/24").await;
    site.cluster.apply(&claim("a", "lab")).await.unwrap();
    let _ipam = site.start(&["--legacy-pools", concat!(env!("CARGO_MANIFEST_DIR"), "/legacy-pools.yaml")]);
    assert_eq!(site.shows("a", "Assigned").await.address(), Some(Ipv4Addr::new(198, 51, 100, 1)));
    assert_eq!(site.claim_writes(), 1, "the Claim must never have seen its Pool missing");
    assert_eq!(site.pools.get("guests").await.unwrap().spec.cidr, "192.0.2.0/24");
    assert_eq!(site.proxy.count(Requests::verb(Verb::Create).to("pools")), 1);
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
