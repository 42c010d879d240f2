//! The flags of every operator binary.

use std::{collections::BTreeSet, num::NonZeroU32, path::PathBuf, time::Duration};

use clap::{
    Args, ValueEnum,
    builder::{BoolishValueParser, PossibleValuesParser, TypedValueParser},
};

use super::logging;
use crate::{
    election::{LockType, Timings},
    observe::{ObserveSettings, address::BindAddress},
    operator::{Operator, RATE_RULE, is_rate},
    types::names,
};

pub(super) const OBSERVING: &str = "Probes, metrics and status";

#[derive(Clone, Copy, ValueEnum)]
pub(super) enum LogFormat {
    Text,
    Json,
}

#[derive(Args)]
pub(super) struct StandardFlags {
    /// The kubeconfig to use [default: as kubectl, then the in-cluster config] [env: KUBECONFIG]
    #[arg(long, value_name = "FILE", help_heading = "Cluster")]
    pub(super) kubeconfig: Option<PathBuf>,

    /// The context of the kubeconfig to use
    #[arg(long, env = "KUBE_CONTEXT", value_name = "NAME", help_heading = "Cluster")]
    pub(super) context: Option<String>,

    /// The operator's own namespace, where its lock lives [default: the pod's, else the context's; for `rbac`,
    /// `manifests` and `uninstall`, NAME-system]
    #[arg(long, env = "POD_NAMESPACE", value_name = "NAME", value_parser = namespace_or_empty, help_heading = "Cluster")]
    namespace: Option<String>,

    /// Watch only this namespace. Repeat it, or use commas, for several [default: all]
    #[arg(long, env = "WATCH_NAMESPACE", value_name = "NAME", value_delimiter = ',')]
    #[arg(value_parser = namespace_or_empty, help_heading = "Cluster")]
    watch_namespace: Vec<String>,

    /// The most requests to send in a second, apart from the election's. 0 is no limit [default: 0]
    #[arg(long, env = "KUBE_API_QPS", value_name = "NUMBER", value_parser = rate, help_heading = "Cluster")]
    kube_api_qps: Option<f64>,

    /// How many requests may go at once under --kube-api-qps [default: 30]
    #[arg(long, env = "KUBE_API_BURST", value_name = "NUMBER", help_heading = "Cluster")]
    kube_api_burst: Option<NonZeroU32>,

    /// Whether to hold an election. Without one, only one replica may ever run [default: true]
    #[arg(long, env = "LEADER_ELECT", value_name = "BOOL", num_args = 0..=1, default_missing_value = "true")]
    #[arg(value_parser = BoolishValueParser::new(), hide_possible_values = true, help_heading = "Leader election")]
    leader_elect: Option<bool>,

    /// The objects that hold the lock [default: leases]
    #[arg(long, env = "LEADER_ELECT_RESOURCE_LOCK", value_name = "TYPE", value_parser = lock_type())]
    #[arg(help_heading = "Leader election")]
    leader_elect_resource_lock: Option<LockType>,

    /// The name of the lock [default: the operator's name]
    #[arg(long, env = "LEADER_ELECT_RESOURCE_NAME", value_name = "NAME", value_parser = lock_name)]
    #[arg(help_heading = "Leader election")]
    leader_elect_resource_name: Option<String>,

    /// What this replica is called. A random suffix is added [default: the pod's or the host's name]
    #[arg(long, env = "LEADER_ELECT_IDENTITY", value_name = "NAME", help_heading = "Leader election")]
    leader_elect_identity: Option<String>,

    /// How long the lock must stand unchanged before another replica takes it [default: 15s]
    #[arg(long, env = "LEADER_ELECT_LEASE_DURATION", value_name = "DURATION", value_parser = duration)]
    #[arg(help_heading = "Leader election")]
    leader_elect_lease_duration: Option<Duration>,

    /// How long the leader may fail to renew before it stops [default: 10s]
    #[arg(long, env = "LEADER_ELECT_RENEW_DEADLINE", value_name = "DURATION", value_parser = duration)]
    #[arg(help_heading = "Leader election")]
    leader_elect_renew_deadline: Option<Duration>,

    /// How often the lock is renewed [default: 2s]
    #[arg(long, env = "LEADER_ELECT_RETRY_PERIOD", value_name = "DURATION", value_parser = duration)]
    #[arg(help_heading = "Leader election")]
    leader_elect_retry_period: Option<Duration>,

    /// Where to serve /healthz and /readyz, such as `:8081` or `127.0.0.1:8081`. `0` is nowhere [default: nowhere]
    #[arg(long, env = "HEALTH_PROBE_BIND_ADDRESS", value_name = "ADDRESS", help_heading = OBSERVING)]
    health_probe_bind_address: Option<BindAddress>,

    /// Where to serve /metrics, such as `:8080` [default: nowhere]
    #[arg(long, env = "METRICS_BIND_ADDRESS", value_name = "ADDRESS", help_heading = OBSERVING)]
    metrics_bind_address: Option<BindAddress>,

    /// Where to serve the status page, such as `127.0.0.1:8082`. It asks for no password [default: nowhere]
    #[arg(long, env = "STATUS_BIND_ADDRESS", value_name = "ADDRESS", help_heading = OBSERVING)]
    status_bind_address: Option<BindAddress>,

    /// Where to serve the webhooks, if there are any. `0` is nowhere [default: :9443]
    #[arg(long, env = "WEBHOOK_BIND_ADDRESS", value_name = "ADDRESS", help_heading = "Webhooks")]
    webhook_bind_address: Option<BindAddress>,

    /// How the API server reaches an operator outside the cluster, such as `https://192.0.2.1:9443` [default: through
    /// its Service]
    #[arg(long, env = "WEBHOOK_URL", value_name = "URL", value_parser = webhook_url, help_heading = "Webhooks")]
    webhook_url: Option<String>,

    /// Serve tls.crt and tls.key from this folder, and reload them [default: the operator makes its own]
    #[arg(long, env = "WEBHOOK_CERT_DIR", value_name = "FOLDER", help_heading = "Webhooks")]
    webhook_cert_dir: Option<PathBuf>,

    /// How long the certificates that the operator makes are valid. They are replaced at half of that [default: 8760h]
    #[arg(long, env = "WEBHOOK_CERT_LIFETIME", value_name = "DURATION", value_parser = lifetime, help_heading = "Webhooks")]
    webhook_cert_lifetime: Option<Duration>,

    /// How log lines look
    #[arg(long, env = "LOG_FORMAT", value_name = "FORMAT", default_value = "text", help_heading = "Logs")]
    pub(super) log_format: LogFormat,

    /// A level (error, warn, info, debug, trace), or a list such as `info,my_operator=debug`
    #[arg(long, env = "RUST_LOG", value_name = "LEVEL", default_value = "info", value_parser = logging::checked)]
    #[arg(help_heading = "Logs")]
    pub(super) log_level: String,

    /// For operator-testing: print a `Description`, given this default namespace, and exit
    #[arg(long, hide = true)]
    pub(super) describe_for_tests: Option<String>,

    /// For operator-testing: standard input is a socket, on which questions come
    #[arg(long, hide = true)]
    pub(super) answer_on_stdin: bool,
}

impl StandardFlags {
    /// Overrides the settings that `operator` was built with.
    pub(super) fn apply(&self, operator: &mut Operator) -> Result<(), String> {
        let lock = &mut operator.candidacy.lock;
        lock.timings = Timings::new(
            self.leader_elect_lease_duration.unwrap_or(lock.timings.lease_duration()),
            self.leader_elect_renew_deadline.unwrap_or(lock.timings.renew_deadline()),
            self.leader_elect_retry_period.unwrap_or(lock.timings.retry_period()),
        )
        .map_err(|error| {
            format!(
                "{error}. Change --leader-elect-lease-duration, --leader-elect-renew-deadline or \
                 --leader-elect-retry-period"
            )
        })?;
        lock.namespace = self.namespace.clone().filter(|name| !name.is_empty()).or(lock.namespace.take());
        lock.identity = self.leader_elect_identity.clone().or(lock.identity.take());
        lock.lock_type = self.leader_elect_resource_lock.unwrap_or(lock.lock_type);
        if let Some(name) = &self.leader_elect_resource_name {
            lock.name.clone_from(name);
        }
        let watched: BTreeSet<_> =
            self.watch_namespace.iter().filter(|name| !name.is_empty()).cloned().collect();
        if !watched.is_empty() {
            operator.watched = watched;
        }
        operator.leader_elect = self.leader_elect.unwrap_or(operator.leader_elect);
        let ObserveSettings { metrics, probes, status, .. } = &mut operator.observing;
        for (address, flag) in [
            (metrics, &self.metrics_bind_address),
            (probes, &self.health_probe_bind_address),
            (status, &self.status_bind_address),
        ] {
            flag.iter().for_each(|flag| address.clone_from(flag));
        }
        let webhooks = &mut operator.webhooks;
        self.webhook_bind_address.iter().for_each(|flag| webhooks.address.clone_from(flag));
        webhooks.url = self.webhook_url.clone().filter(|url| !url.is_empty()).or(webhooks.url.take());
        webhooks.cert_dir = self.webhook_cert_dir.clone().or(webhooks.cert_dir.take());
        webhooks.cert_lifetime = self.webhook_cert_lifetime.unwrap_or(webhooks.cert_lifetime);
        operator.kube_api_qps = self.kube_api_qps.unwrap_or(operator.kube_api_qps);
        operator.kube_api_burst = self.kube_api_burst.map_or(operator.kube_api_burst, NonZeroU32::get);
        Ok(())
    }
}

/// Manifests often set a variable to the empty string, to mean that it is not set.
fn namespace_or_empty(text: &str) -> Result<String, &'static str> {
    let name = text.trim();
    if name.is_empty() || names::is_label(name) { Ok(name.to_owned()) } else { Err(names::LABEL_RULE) }
}

fn webhook_url(text: &str) -> Result<String, &'static str> {
    if text.is_empty() { Ok(String::new()) } else { crate::webhook_server::checked_url(text) }
}

fn lifetime(text: &str) -> Result<Duration, &'static str> {
    crate::webhook_server::checked_lifetime(duration(text)?)
}

fn rate(text: &str) -> Result<f64, &'static str> {
    text.parse().ok().filter(|rate| is_rate(*rate)).ok_or(RATE_RULE)
}

fn lock_name(name: &str) -> Result<String, &'static str> {
    if names::is_subdomain(name) { Ok(name.to_owned()) } else { Err(names::SUBDOMAIN_RULE) }
}

fn lock_type() -> impl TypedValueParser<Value = LockType> {
    PossibleValuesParser::new(["leases", "configmapsleases"])
        .map(|name| if name == "leases" { LockType::Leases } else { LockType::ConfigMapsLeases })
}

/// Rejects `M`, which humantime reads as months although the user almost certainly means minutes.
pub(super) fn duration(text: &str) -> Result<Duration, &'static str> {
    let parsed = humantime::parse_duration(text).ok().filter(|_| !text.contains('M'));
    parsed.ok_or("Write a duration as in 500ms, 15s or 1m30s")
}
