//! Showing a running operator to those outside it. Nothing here changes what it does.
//!
//! One thread is the [`server`] of the [`metrics`], the [`probes`] and the [`status`] page. The [`audit`] asks
//! for missing rights. [`caches`], [`obstacles`] and [`process`] gather what more than one of them shows.

pub(crate) mod address;
pub(crate) mod audit;
mod caches;
pub(crate) mod metrics;
pub(crate) mod obstacles;
pub(crate) mod probes;
mod process;
pub(crate) mod review;
mod server;
mod status;

use std::{sync::Arc, time::Duration};

use prometheus_client::registry::Registry;
use tokio::runtime::Handle;

use self::{
    address::BindAddress,
    metrics::MetricsSource,
    probes::{Check, Probes},
    server::{Door, Server},
};
use crate::{
    cache::catalog::Caches, controller::blueprint::Blueprint, install::outline::Outline,
    runtime::activity::Activity, supervision::Supervision, telemetry::Telemetry,
};

/// What a user has chosen.
#[derive(Default)]
pub(crate) struct Settings {
    pub(crate) metrics: BindAddress,
    pub(crate) probes: BindAddress,
    pub(crate) status: BindAddress,
    pub(crate) checks: Vec<Check>,
    pub(crate) more_metrics: Vec<MetricsSource>,
}

/// All that can be seen of a process.
pub(crate) struct Scene {
    pub(crate) outline: Outline,
    pub(crate) blueprints: Vec<Arc<Blueprint>>,
    pub(crate) activity: Arc<Activity>,
    pub(crate) caches: Arc<Caches>,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) grace_period: Duration,
}

/// Serves until the result is dropped. It must be called on the runtime of the supervisor.
pub(crate) fn serve(
    settings: Settings,
    scene: Scene,
    registry: Registry,
    supervision: Supervision,
) -> Result<Option<Server>, String> {
    let Settings { metrics, probes, status, checks, more_metrics } = settings;
    let scene = Arc::new(scene);
    let doors = [
        Door::open(
            &metrics,
            "--metrics-bind-address",
            metrics::pages(scene.clone(), registry, more_metrics),
        )?,
        Door::open(
            &probes,
            "--health-probe-bind-address",
            Probes::pages(scene.clone(), checks, Handle::current()),
        )?,
        Door::open(&status, "--status-bind-address", status::pages(scene, status.host()))?,
    ];
    Server::start(doors.into_iter().flatten().collect(), &supervision)
}
