//! Leader election is compatible with client-go's. The operator takes turns with the real kube-scheduler at each step
//! of a migration from a ConfigMap lock to a Lease.

use std::process::Command;

use operator_testing::programs::Program;

use crate::support::*;

const SCHEDULER: Program = Program::new("kube-scheduler", "kubernetes-server=1.34");
/// The scheduler of the last Kubernetes release that supports all three kinds of lock.
const OLD_SCHEDULER: Program = Program::new("kube-scheduler", "kubernetes-server=1.23.6").pinned();
const ACQUIRED: &str = "successfully acquired lease";

/// Starts a recent API server, because a scheduler joins the election only once every kind that it knows is served.
async fn site() -> Site {
    Site::with_kinds(recent()).await
}

async fn start_scheduler(site: &Site, lock_type: &str) -> Process {
    let is_old = lock_type != "leases";
    let mut command = Command::new(if is_old { OLD_SCHEDULER } else { SCHEDULER }.find().await.unwrap());
    command.arg("--kubeconfig").arg(site.kubeconfig()).args(SHORT_LEASE);
    command.args([
        "--secure-port=0",
        "--leader-elect-resource-name=subject",
        "--leader-elect-resource-namespace=default",
    ]);
    command
        .args(["--leader-elect-resource-lock", lock_type])
        .args(is_old.then_some("--feature-gates=CSIStorageCapacity=false"));
    let scheduler = site.spawn(command).unwrap();
    scheduler.logged("attempting to acquire leader lease").await;
    scheduler
}

/// The scheduler and the operator each lead for longer than a lease while the other waits and then takes over. `theirs`
/// and `ours` are their kinds of lock.
async fn take_turns(site: &Site, theirs: &str, ours: &str) {
    let scheduler = start_scheduler(site, theirs).await;
    scheduler.logged(ACQUIRED).await;
    let subject = site.run(subject().args(SHORT_LEASE).args(["--leader-elect-resource-lock", ours])).await;
    subject.logged("standing by").await;
    // The standby reads the lock on each of the scheduler's renewals and at most once in between, so this many reads
    // take longer than a lease.
    site.more(Requests::verb(Verb::Get).to("leases"), RENEWALS_IN_A_LEASE * 2).await;
    let lock_writes = [Verb::Create, Verb::Update].map(|verb| site.count(Requests::verb(verb).by(&subject)));
    assert_eq!(lock_writes, [0, 0]);
    scheduler.signal(Signal::Kill);
    subject.logged("init is done").await;

    let scheduler = start_scheduler(site, theirs).await;
    site.more(renewals(), RENEWALS_IN_A_LEASE).await;
    assert!(!scheduler.log().contains(ACQUIRED) && !subject.log().contains("lost the lock"));
    subject.signal(Signal::Terminate);
    scheduler.logged(ACQUIRED).await;
}

#[tokio::test]
async fn one_leads_at_a_time_on_the_step_from_configmaps_to_configmapsleases() {
    let site = site().await;
    take_turns(&site, "configmaps", "configmapsleases").await;
    take_turns(&site, "configmapsleases", "configmapsleases").await;
}

#[tokio::test]
async fn one_leads_at_a_time_on_the_step_from_configmapsleases_to_leases() {
    let site = site().await;
    take_turns(&site, "configmapsleases", "leases").await;
    take_turns(&site, "leases", "configmapsleases").await;
}

#[tokio::test]
async fn one_leads_at_a_time_on_leases() {
    take_turns(&site().await, "leases", "leases").await;
}
