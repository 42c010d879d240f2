//! The benchmark.
//!
//! [`stage`] starts a control plane and fills it with [`data`]. Each measured program, or [`subject`], runs against it
//! as a separate process. [`comparison`], [`operators`], [`scaling`], [`shards`], [`members`], [`children`],
//! [`reactions`], [`status_page`], [`upgrades`], [`simulation`] and
//! [`builds`] add their figures to one [`report`], which is also drawn as a [`chart`].

mod builds;
mod chart;
mod children;
mod comparison;
mod data;
mod example;
mod members;
mod operators;
mod reactions;
mod report;
mod scaling;
mod shards;
mod simulation;
mod stage;
mod status_page;
mod subject;
mod tap;
mod upgrades;

use std::{fs, path::PathBuf};

use anyhow::Result;
use clap::{Parser, ValueEnum};

use self::report::Report;

/// Measures this framework beside kube-rs, as it comes and tuned. It runs on Linux
#[derive(Parser)]
struct Settings {
    /// Measure only these [default: all]
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,

    /// How many times each case is measured. The builds, the children and the migration are measured once
    #[arg(long, default_value_t = 5, value_parser = clap::value_parser!(u16).range(1..))]
    rounds: u16,

    /// Divide every number of objects by this, to try the benchmark out
    #[arg(long, default_value_t = 1, value_parser = clap::value_parser!(u8).range(1..=20))]
    shrink: u8,

    /// The etcd to run. Streaming lists need 3.4.31 or 3.5.13 [default: the one that tests use]
    #[arg(long, value_name = "PROGRAM")]
    etcd: Option<PathBuf>,

    /// Measure the programs that lie beside this one, and do not build them first
    #[arg(long)]
    prebuilt: bool,

    /// Where `results.json` and `results.svg` go [default: `bench` in the target folder]
    #[arg(long, value_name = "FOLDER")]
    output: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// Sync, first pass, churn, latency when idle, and idleness
    Routes,
    Pods,
    /// Latency during a slow first pass
    Backlog,
    Groups,
    Relist,
    /// Writes after a restart
    Restart,
    Handover,
    /// Latency beside a namespace that keeps every worker busy
    Fairness,
    /// `router` gives 3,000 Routes their first statuses
    FirstStatuses,
    /// `webapp` starts over 5,000 WebApps that have their children
    WebApps,
    /// `router` renders 20,000 Routes, beside its first release
    Rendering,
    /// From 5,000 to 50,000 objects
    Scaling,
    /// Four replicas with shards, and a namespace selector
    Shards,
    /// Latency in one member cluster while another hangs
    HungMember,
    /// From 10 to 100 member clusters
    Members,
    /// Owners that wait, `plan` over them, and a set that has not changed
    Children,
    /// `migrate`, from 1,000 to 10,000 objects
    Migration,
    /// A CRD's install
    Reactions,
    /// The status page with 100,000 objects
    StatusPage,
    /// A simulation beside a sweep
    Simulation,
    /// Build times and binary sizes
    Builds,
}

impl Settings {
    fn wants(&self, part: Part) -> bool {
        self.only.is_empty() || self.only.contains(&part)
    }

    fn objects(&self, usual: usize) -> usize {
        usual / usize::from(self.shrink)
    }
}

#[tokio::main]
async fn main() -> Result<()> {
    let (settings, mut report) = (Settings::parse(), Report::default());
    if !settings.prebuilt {
        builds::build_the_subjects()?;
        if settings.wants(Part::Rendering) {
            builds::build_the_released_router()?;
        }
    }
    // Raise the limit on open files. With its defaults, kube-rs runs all writes concurrently, each on its own
    // connection.
    let files = rustix::process::getrlimit(rustix::process::Resource::Nofile);
    rustix::process::setrlimit(
        rustix::process::Resource::Nofile,
        rustix::process::Rlimit { current: files.maximum, ..files },
    )?;

    let measure = async {
        comparison::measure(&settings, &mut report).await?;
        if settings.wants(Part::Fairness) {
            comparison::measure_fairness(&settings, &mut report).await?;
        }
        if settings.wants(Part::FirstStatuses) {
            operators::measure_first_statuses(&settings, &mut report).await?;
        }
        if settings.wants(Part::WebApps) {
            operators::measure_restart(&settings, &mut report).await?;
        }
        if settings.wants(Part::Rendering) {
            operators::measure_rendering(&settings, &mut report).await?;
        }
        if settings.wants(Part::Scaling) {
            scaling::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::Shards) {
            shards::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::HungMember) {
            members::measure_latency(&settings, &mut report).await?;
        }
        if settings.wants(Part::Members) {
            members::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::Children) {
            children::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::Migration) {
            upgrades::measure_migration(&settings, &mut report).await?;
        }
        if settings.wants(Part::Reactions) {
            reactions::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::StatusPage) {
            status_page::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::Simulation) {
            simulation::measure(&settings, &mut report).await?;
        }
        if settings.wants(Part::Builds) { builds::measure(&mut report) } else { Ok(()) }
    };
    // Report the figures even after a failure, because the earlier measurements are still useful.
    let outcome = measure.await;
    println!("{report}");
    let folder = settings.output.map_or_else(|| subject::program("../bench"), Ok)?;
    fs::create_dir_all(&folder)?;
    fs::write(folder.join("results.json"), format!("{:#}\n", report.to_json()))?;
    fs::write(folder.join("results.svg"), chart::of(&report)?)?;
    eprintln!("results.json and results.svg are in {}", folder.canonicalize()?.display());
    outcome
}
