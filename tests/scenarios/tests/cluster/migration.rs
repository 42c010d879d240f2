//! G7: taking turns with the real kube-scheduler, on each step from a ConfigMap lock to a Lease.

use std::process::Command;

use operator_testing::programs::Program;

use crate::support::*;

/// The last release with all three kinds of lock.
const SCHEDULER: Program = Program::new("kube-scheduler", "kubernetes-server=1.34");
const OLD_SCHEDULER: Program = Program::new("kube-scheduler", "kubernetes-server=1.23.6").pinned();
const ACQUIRED: &str = "successfully acquired lease";

/// A scheduler does not campaign until the server has every kind that it knows.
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

/// Each side leads for longer than a lease while the other waits, and then takes over from it.
async fn take_turns(site: &Site, theirs: &str, ours: &str) {
    let scheduler = start_scheduler(site, theirs).await;
    scheduler.logged(ACQUIRED).await;
    let subject = site.run(subject().args(SHORT_LEASE).args(["--leader-elect-resource-lock", ours])).await;
    subject.logged("standing by").await;
    // It reads on each of the rival's renewals, and at most once in between.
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
