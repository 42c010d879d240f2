//! The metrics, probes and status page of a running operator. Nothing here changes the operator's behaviour.
//!
//! The HTTP [`server`] serves the [`metrics`] (with those of the [`process`]), the [`probes`] and the [`status`] page,
//! each on its own [`address`]. [`caches`], [`members`] and [`problems`] gather data that several consumers show. The
//! [`audit`] looks for missing RBAC rights, using the access [`review`] APIs. `secure` puts the metrics behind TLS and
//! those APIs.

pub(crate) mod address;
pub(crate) mod audit;
mod caches;
pub(crate) mod members;
pub(crate) mod metrics;
pub(crate) mod probes;
pub(crate) mod problems;
mod process;
pub(crate) mod review;
#[cfg(feature = "secure-metrics")]
mod secure;
mod server;
mod status;

use std::{path::PathBuf, sync::Arc, time::Duration};

use prometheus_client::registry::Registry;
use tokio::runtime::Handle;

use self::{
    address::BindAddress,
    metrics::MetricsSource,
    probes::{Check, Probes},
    server::Endpoint,
};
use crate::{
    cache::{Caches, StoreId},
    controller::ControllerSpec,
    env::{Env, Thread},
    install::Summary,
    runtime::Health,
    telemetry::{Serving, Telemetry},
    term::restarts::RestartLimit,
};

/// The user's settings for the metrics, the probes and the status page.
#[derive(Default)]
pub(crate) struct ObserveSettings {
    pub(crate) metrics: BindAddress,
    pub(crate) metrics_secure: bool,
    pub(crate) metrics_cert_dir: Option<PathBuf>,
    pub(crate) probes: BindAddress,
    pub(crate) status: BindAddress,
    pub(crate) checks: Vec<Check>,
    pub(crate) more_metrics: Vec<MetricsSource>,
}

/// The state of the process that the metrics, the probes, the status page and the test tools read.
pub(crate) struct ProcessView {
    pub(crate) summary: Summary,
    pub(crate) version: String,
    pub(crate) specs: Vec<Arc<ControllerSpec>>,
    pub(crate) env: Env,
    pub(crate) health: Arc<Health>,
    /// Present if the process serves webhooks.
    pub(crate) webhooks: Option<Arc<Serving>>,
    pub(crate) caches: Arc<Caches>,
    pub(crate) telemetry: Arc<Telemetry>,
    /// The store of the members' Secrets, if there is one.
    pub(crate) member_secrets: Option<StoreId>,
    pub(crate) grace_period: Duration,
    pub(crate) restart_limit: Option<Arc<RestartLimit>>,
}

/// Serves until the result is dropped. Call this on the supervisor's runtime, which the liveness probe monitors.
pub(crate) fn serve(
    settings: ObserveSettings,
    view: Arc<ProcessView>,
    registry: Registry,
    #[cfg(feature = "secure-metrics")] connector: &crate::client::Connector,
) -> Result<Option<Thread>, String> {
    let ObserveSettings { metrics, probes, status, checks, more_metrics, .. } = settings;

    let metrics_pages = metrics::pages(view.clone(), registry, more_metrics);
    let open_metrics = |pages| Endpoint::open(&metrics, "--metrics-bind-address", pages);
    let metrics_endpoint = match settings.metrics_secure && metrics.is_enabled() {
        #[cfg(feature = "secure-metrics")]
        true => {
            let certificate =
                secure::MetricsCertificate::new(&view.env, &view.summary.name, settings.metrics_cert_dir)?;
            let mut endpoint = open_metrics(secure::guarded(metrics_pages, connector.unlimited_client()?))?;
            endpoint.iter_mut().for_each(|endpoint| endpoint.certificate = Some(certificate.clone()));
            endpoint
        }
        _ => open_metrics(metrics_pages)?,
    };
    let probe_pages = Probes::pages(view.clone(), checks, Handle::current());
    let endpoints = [
        metrics_endpoint,
        Endpoint::open(&probes, "--health-probe-bind-address", probe_pages)?,
        Endpoint::open(&status, "--status-bind-address", status::pages(view.clone(), status.host()))?,
    ];
    server::start(&view.env, endpoints.into_iter().flatten().collect())
}
