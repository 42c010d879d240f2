//! Injects the faults, in shuffled rounds: each type of fault occurs once before any type occurs again.

use std::{
    collections::BTreeMap,
    fmt,
    time::{Duration, Instant},
};

use anyhow::{Result, bail};
use fastrand::Rng;
use futures::future::try_join_all;
use operator_testing::{Cluster, Requests, Signal};
use tokio::time::sleep;

use crate::{fleet::Fleet, log, progress};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Fault {
    Kill,
    Stop,
    Freeze,
    Cut,
    ExpireWatches,
    RestartServers,
    CloseLog,
    FillLog,
    DenyWrites,
}

const DECK: [Fault; 9] = [
    Fault::Kill,
    Fault::Stop,
    Fault::Freeze,
    Fault::Cut,
    Fault::ExpireWatches,
    Fault::RestartServers,
    Fault::CloseLog,
    Fault::FillLog,
    Fault::DenyWrites,
];

/// How often each type of fault was injected. Each injection affects every example.
#[derive(Default)]
pub struct Struck(BTreeMap<Fault, usize>);

pub async fn strike(
    cluster: &Cluster,
    fleets: &mut [Fleet],
    duration: Duration,
    mut rng: Rng,
) -> Result<Struck> {
    let (began, mut struck, mut deck) = (Instant::now(), Struck::default(), Vec::new());
    while began.elapsed() < duration || struck.0.len() < DECK.len() {
        let Some(fault) = deck.pop() else {
            deck.extend(DECK);
            rng.shuffle(&mut deck);
            continue;
        };
        println!("{:5} s: {fault:?}", began.elapsed().as_secs());
        match fault {
            Fault::RestartServers => cluster.restart_servers().await?,
            Fault::ExpireWatches => cluster.expire_watches(Requests::watches()),
            Fault::CloseLog => break_logs(cluster, fleets, log::CLOSED).await?,
            Fault::FillLog => break_logs(cluster, fleets, log::FULL).await?,
            Fault::DenyWrites => {
                let denial = cluster.inject(Requests::writes(), operator_testing::Fault::Refuse(403));
                sleep(Duration::from_millis(rng.u64(500..8000))).await;
                drop(denial);
                progress::check(cluster).await?;
            }
            _ => drop(
                try_join_all(fleets.iter_mut().map(|fleet| hit(cluster, fleet, fault, rng.fork()))).await?,
            ),
        }
        *struck.0.entry(fault).or_default() += 1;
        // This pause is often too short for the operators to recover before the next fault.
        sleep(Duration::from_millis(rng.u64(500..7000))).await;
        for replica in fleets.iter().flat_map(|fleet| &fleet.replicas) {
            if let Some(status) = replica.status() {
                bail!("{replica} has ended by itself ({status}). Its log:\n{}", replica.log());
            }
        }
    }
    Ok(struck)
}

/// Closes or fills the log of every replica, and checks that the operators still work. All replicas are affected, so
/// that a standby cannot hide a leader that has stopped working.
async fn break_logs(cluster: &Cluster, fleets: &[Fleet], state: &str) -> Result<()> {
    let set = |state| {
        let replicas = fleets.iter().flat_map(|fleet| &fleet.replicas);
        try_join_all(replicas.map(move |replica| log::set(cluster.folder(), replica.id(), state)))
    };
    set(state).await?;
    // The workloads keep changing objects during this pause, and each change makes the operator log a line.
    sleep(Duration::from_secs(3)).await;
    progress::check(cluster).await?;
    set(log::OPEN).await?;
    Ok(())
}

/// Injects `fault` into one replica, which is chosen to be the leader four times in five and at random otherwise. The
/// first replica is never killed or stopped, so the second takes those faults in its place.
async fn hit(cluster: &Cluster, fleet: &mut Fleet, fault: Fault, mut rng: Rng) -> Result<()> {
    let (wants_leader, any, length) =
        (rng.usize(..5) > 0, rng.usize(..3), Duration::from_millis(rng.u64(500..8000)));
    let place = fleet.leader().await.filter(|_| wants_leader).unwrap_or(any);
    let (victim, mortal) = (&fleet.replicas[place], place.max(1));
    match fault {
        Fault::Kill => fleet.replicas[mortal].crash().await,
        Fault::Stop => fleet.replicas[mortal].stop().await?,
        Fault::Freeze => {
            victim.signal(Signal::Freeze);
            sleep(length).await;
            victim.signal(Signal::Thaw);
        }
        _ => {
            let _cut = victim.cut_off();
            sleep(length).await;
        }
    }
    if matches!(fault, Fault::Kill | Fault::Stop) { fleet.replace(cluster, mortal).await } else { Ok(()) }
}

impl fmt::Display for Struck {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = Vec::from_iter(self.0.iter().map(|(fault, count)| format!("{fault:?} {count}")));
        write!(f, "faults: {}", counts.join(", "))
    }
}
