//! The flags, variables, subcommands, routes and metrics of release 0.1. A later release may have more.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Result, ensure};
use operator_testing::{Binary, Cluster, free_port, until};

use crate::book;

const PROGRAM: &str = env!("CARGO_BIN_EXE_v0_1");

/// Each flag, its variable, and a value.
const SETTINGS: [(&str, &str, &str); 22] = [
    ("kubeconfig", "KUBECONFIG", "config.yaml"),
    ("context", "KUBE_CONTEXT", "staging"),
    ("namespace", "POD_NAMESPACE", "tools"),
    ("watch-namespace", "WATCH_NAMESPACE", "sales,stock"),
    ("kube-api-qps", "KUBE_API_QPS", "20"),
    ("kube-api-burst", "KUBE_API_BURST", "40"),
    ("leader-elect", "LEADER_ELECT", "false"),
    ("leader-elect-resource-lock", "LEADER_ELECT_RESOURCE_LOCK", "leases"),
    ("leader-elect-resource-name", "LEADER_ELECT_RESOURCE_NAME", "thawed"),
    ("leader-elect-identity", "LEADER_ELECT_IDENTITY", "first"),
    ("leader-elect-lease-duration", "LEADER_ELECT_LEASE_DURATION", "1m30s"),
    ("leader-elect-renew-deadline", "LEADER_ELECT_RENEW_DEADLINE", "12s"),
    ("leader-elect-retry-period", "LEADER_ELECT_RETRY_PERIOD", "500ms"),
    ("health-probe-bind-address", "HEALTH_PROBE_BIND_ADDRESS", ":8081"),
    ("metrics-bind-address", "METRICS_BIND_ADDRESS", "0"),
    ("status-bind-address", "STATUS_BIND_ADDRESS", "127.0.0.1:8082"),
    ("webhook-bind-address", "WEBHOOK_BIND_ADDRESS", ":9444"),
    ("webhook-url", "WEBHOOK_URL", "https://192.0.2.1:9443"),
    ("webhook-cert-dir", "WEBHOOK_CERT_DIR", "/certs"),
    ("webhook-cert-lifetime", "WEBHOOK_CERT_LIFETIME", "720h"),
    ("log-format", "LOG_FORMAT", "json"),
    ("log-level", "RUST_LOG", "debug"),
];

/// The exit code, and all that it prints.
fn output_of(arguments: &str) -> Result<(Option<i32>, String)> {
    let output = Command::new(PROGRAM).env_clear().args(arguments.split(' ')).output()?;
    Ok((output.status.code(), String::from_utf8([output.stdout, output.stderr].concat())?))
}

#[test]
fn each_flag_variable_and_subcommand_is_taken() -> Result<()> {
    let (_, help) = output_of("--help")?;
    for (flag, variable, value) in SETTINGS {
        ensure!(help.contains(&format!("[env: {variable}")), "{variable} is not in\n{help}");
        let (code, said) = output_of(&format!("describe --{flag}={value}"))?;
        // The program refuses that one, once it has understood it.
        ensure!(code == Some(0) || said.contains("spans namespaces"), "--{flag}: {said}");
    }
    for (arguments, code, text) in [
        ("crds --namespace tools", 0, "books.frozen.example.com"),
        ("rbac", 0, "kind: ServiceAccount"),
        ("manifests --image frozen:1 -- --colour=blue", 0, "--colour=blue"),
        ("manifests --image frozen:1", 0, "/mutate-frozen-example-com-v1-book"),
        ("manifests --image frozen:1", 0, "/validate-frozen-example-com-v1-book"),
        ("crds", 0, "/convert"),
        ("describe --format text", 0, "binder"),
        ("describe --format json", 0, "\"binder\""),
        ("describe --format mermaid", 0, "flowchart"),
        ("check --service-account frozen --kubeconfig absent.yaml", 1, "absent.yaml"),
        ("--no-such-flag", 2, "--no-such-flag"),
    ] {
        let (exited, said) = output_of(arguments)?;
        ensure!(exited == Some(code) && said.contains(text), "{arguments} exited with {exited:?}:\n{said}");
    }
    Ok(())
}

#[tokio::test]
async fn each_route_and_metric_is_served() -> Result<()> {
    let [probes, metrics, status] = [free_port()?, free_port()?, free_port()?];
    let servers = [("health-probe", probes), ("metrics", metrics), ("status", status)];
    let flags = servers.map(|(server, port)| format!("--{server}-bind-address=127.0.0.1:{port}"));
    let cluster = Cluster::start(Binary::new(PROGRAM).args(flags)).await?;
    cluster.apply(&book("novel", 2)).await?;
    cluster.settle().await?;

    let checks = ["role", "caches", "rights", "first-pass", "webhooks"].map(|name| format!("/readyz/{name}"));
    let of_probes = ["/healthz", "/healthz/hooks", "/healthz/supervisor", "/readyz?verbose&exclude=rights"];
    let of_status = [
        "/",
        "/status.json",
        "/keys.json?search=novel",
        "/runs.json?controller=binder&queue=0&namespace=default&name=novel",
    ];
    let routes = checks.iter().map(String::as_str).chain(of_probes).map(|path| (probes, path));
    for (port, path) in routes.chain(of_status.map(|path| (status, path))) {
        until(&format!("{path} is served"), async || get(port, path).await.is_ok()).await;
    }

    let page = get(metrics, "/metrics").await?;
    let served = BTreeSet::from_iter(page.lines().filter_map(name_and_labels));
    let promised = include_str!("metrics.txt").lines();
    let promised = promised.filter(|series| cfg!(target_os = "linux") || !series.starts_with("process_"));
    let missing = Vec::from_iter(promised.filter(|series| !served.contains(*series)));
    ensure!(missing.is_empty(), "{missing:?} are not among {served:#?}");
    Ok(())
}

/// A line of `/metrics` as `metrics.txt` has it: its name and then those of its labels, with no values.
fn name_and_labels(line: &str) -> Option<String> {
    let (name, rest) = line.split_once(['{', ' ']).filter(|(name, _)| *name != "#")?;
    let labels = rest.split('"').step_by(2).filter_map(|label| label.trim_matches(',').strip_suffix('='));
    Some(Vec::from_iter([name].into_iter().chain(labels)).join(" "))
}

/// It fails unless the reply is a success.
async fn get(port: u16, path: &str) -> Result<String> {
    let request = ureq::Agent::config_builder().proxy(None).build().new_agent();
    let request = request.get(format!("http://127.0.0.1:{port}{path}"));
    Ok(tokio::task::spawn_blocking(|| request.call()?.body_mut().read_to_string()).await??)
}
