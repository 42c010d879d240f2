//! The soak test, which runs the ipam, router and webapp examples for a long time under changes and faults.
//!
//! Each example has a [`fleet`] of replicas, which are further processes of this same program. While [`faults`] are
//! injected, [`addresses`], [`configs`] and [`apps`] keep changing objects, and [`observe`] checks every version of the
//! results. [`memory`] tracks one replica of each example. Some faults break a replica's [`log`], and the leaders must
//! then still make [`progress`].

mod addresses;
mod apps;
mod configs;
mod faults;
mod fleet;
mod log;
mod memory;
mod observe;
mod progress;

use std::{cell::Cell, env, process::ExitCode, time::Duration};

use anyhow::{Context, Result};
use clap::Parser;
use fastrand::Rng;
use futures::{FutureExt, future::try_join_all};
use operator_testing::Cluster;

use self::{addresses::Addresses, apps::Apps, configs::Configs, fleet::Fleet, memory::Memory};

/// Runs three replicas each of ipam, router and webapp under churn and faults, on a local control plane
#[derive(Parser)]
struct Settings {
    /// How long faults go on. Each sort strikes at least once
    #[arg(long, default_value = "30m", value_parser = humantime::parse_duration)]
    duration: Duration,
    /// Decides the order of the faults and of the changes, though not how they interleave [default: any]
    #[arg(long)]
    seed: Option<u64>,
}

/// The pause between two changes to the objects of one example.
const BETWEEN_CHANGES: Duration = Duration::from_millis(100);
const BETWEEN_SAMPLES: Duration = Duration::from_secs(2);

fn main() -> ExitCode {
    let role = env::var(fleet::ROLE).inspect(|_| log::obey());
    match role.as_deref() {
        Ok("ipam") => ipam::operator().main(),
        Ok("router") => router::operator().main(),
        Ok("webapp") => webapp::operator().main(),
        _ => soak(Settings::parse()).map_or_else(
            |error| {
                eprintln!("error: {error:#}");
                ExitCode::FAILURE
            },
            |()| ExitCode::SUCCESS,
        ),
    }
}

#[tokio::main]
async fn soak(Settings { duration, seed }: Settings) -> Result<()> {
    let seed = seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    println!("soaking for {} with --seed {seed}", humantime::format_duration(duration));
    let results = run(duration, Rng::with_seed(seed)).await.with_context(|| format!("with --seed {seed}"))?;
    println!("\n{}", results.join("\n"));
    Ok(())
}

/// Returns the results instead of printing them, so that they appear after the logs that the cluster prints when it is
/// dropped.
async fn run(duration: Duration, mut rng: Rng) -> Result<Vec<String>> {
    let cluster = Cluster::builder()
        .dedicated()
        .crds_of(ipam::operator)
        .crds_of(router::operator)
        .crds_of(webapp::operator)
        .start()
        .await?;
    addresses::prepare(&cluster).await?;
    configs::prepare(&cluster).await?;
    apps::prepare(&cluster).await?;
    let mut fleets = [
        Fleet::start(&cluster, "ipam").await?,
        Fleet::start(&cluster, "router").await?,
        Fleet::start(&cluster, "webapp").await?,
    ];
    cluster.settle().await?;

    let (mut addresses, mut configs, mut apps) = (Addresses::default(), Configs::default(), Apps::default());
    let mut memories = fleets.each_ref().map(Memory::of_the_elder);
    let endure = async {
        let (mut for_claims, mut for_routes, mut serial) = (rng.fork(), rng.fork(), 0);
        let (mut for_apps, mut tag) = (rng.fork(), 0);
        let is_over = Cell::new(false);
        let (struck, ..) = tokio::try_join!(
            faults::strike(&cluster, &mut fleets, duration, rng).inspect(|_| is_over.set(true)),
            repeat(BETWEEN_CHANGES, &is_over, async || addresses::change(&cluster, &mut for_claims).await),
            repeat(BETWEEN_CHANGES, &is_over, async || {
                serial += 1;
                configs::change(&cluster, &mut for_routes, serial).await
            }),
            repeat(BETWEEN_CHANGES * 2, &is_over, async || {
                tag += 1;
                apps::change(&cluster, &mut for_apps, tag).await
            }),
            repeat(BETWEEN_SAMPLES, &is_over, async || {
                try_join_all(memories.iter_mut().map(Memory::sample)).await.map(drop)
            }),
        )?;
        apps::select_namespace(&cluster, true).await?;
        cluster.settle().await?;
        apps::check_converged(&cluster).await?;
        addresses::check_converged(&cluster).await?;
        configs::check_converged(&cluster).await.map(|()| struck)
    };
    let struck = tokio::select! {
        struck = endure => struck?,
        Err(error) = observe::every_version(&cluster, &mut addresses) => return Err(error),
        Err(error) = observe::every_version(&cluster, &mut configs) => return Err(error),
        Err(error) = observe::every_version(&cluster, &mut apps) => return Err(error),
    };

    let findings = [format!("{struck}\n{addresses}\n{configs}\n{apps}\neverything converged")];
    let findings = findings.into_iter().chain(fleets.iter().map(Fleet::to_string)).map(Ok);
    findings.chain(memories.iter().map(|memory| memory.verdict(duration))).collect()
}

/// Repeats `step` until `is_over` is set. A step is never interrupted, because that could leave a write in flight.
async fn repeat(
    pause: Duration,
    is_over: &Cell<bool>,
    mut step: impl AsyncFnMut() -> Result<()>,
) -> Result<()> {
    while !is_over.get() {
        step().await?;
        tokio::time::sleep(pause).await;
    }
    Ok(())
}
