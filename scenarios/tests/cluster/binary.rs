//! `Operator::main`: flags, logs, signals and subcommands.

use std::process::Command;

use operator_testing::{free_port, manifests};
use serde_json::Value;

use crate::support::*;

/// The exit code and all the output of a `subject` that finds no cluster but the one in `arguments`.
fn outcome(arguments: &[&str], variables: &[(&str, &str)]) -> (Option<i32>, String) {
    let mut command = Command::new(SUBJECT);
    command.args(arguments).env_clear().env("HOME", "/nonexistent").envs(variables.iter().copied());
    let output = command.output().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[test]
fn crds_are_printed_with_no_cluster_at_hand() {
    let (code, yaml) = outcome(&["crds"], &[]);
    let crds = manifests::parse(&yaml, "the output").unwrap();
    let names: Vec<_> = crds.iter().map(|crd| &crd["metadata"]["name"]).collect();
    assert_eq!(
        (code, json!(names)),
        (Some(0), json!(["widgets.test.example.com", "shelves.test.example.com"]))
    );
}

#[test]
fn with_no_kubeconfig_or_no_server_it_says_so_plainly() {
    let (code, said) = outcome(&[], &[]);
    assert!(code == Some(1) && said.starts_with("error: there is no cluster to connect to"), "{said}");

    let server = format!("http://127.0.0.1:{}", free_port().unwrap());
    let kubeconfig = json!({
        "clusters": [{"name": "down", "cluster": {"server": server}}],
        "contexts": [{"name": "down", "context": {"cluster": "down"}}],
        "current-context": "down",
    });
    let file = format!("{}/unreachable-kubeconfig", env!("CARGO_TARGET_TMPDIR"));
    std::fs::write(&file, kubeconfig.to_string()).unwrap();
    let (code, said) = outcome(&["--kubeconfig", &file], &[]);
    assert!(code == Some(1) && said.contains(&format!("cannot reach the API server at {server}")), "{said}");
    assert_eq!(said.lines().count(), 1, "{said}");
    let (code, said) = outcome(&["--context=up"], &[("KUBECONFIG", &file)]);
    assert!(
        code == Some(1) && said.contains("no context \"up\". Pass --context with one of: down"),
        "{said}"
    );
}

#[test]
fn a_wrong_value_is_refused_at_once_with_the_name_of_its_flag() {
    let wrong = [
        ("--leader-elect", "maybe"),
        ("--leader-elect-lease-duration", "15"),
        ("--leader-elect-lease-duration", "9s"),
        ("--leader-elect-renew-deadline", "2s"),
        ("--leader-elect-retry-period", "0s"),
        ("--leader-elect-resource-lock", "configmaps"),
        ("--leader-elect-resource-name", "My Lock"),
        ("--namespace", "a/b"),
        ("--watch-namespace", "Shop"),
        ("--health-probe-bind-address", "8081"),
        ("--kube-api-qps", "fast"),
        ("--kube-api-burst", "0"),
        ("--log-format", "xml"),
        ("--log-level", "loud"),
    ];
    for (flag, value) in wrong {
        let variable = if flag == "--log-level" {
            "RUST_LOG".into()
        } else {
            flag[2..].to_uppercase().replace('-', "_")
        };
        let variable =
            variable.replace("NAMESPACE", if flag == "--namespace" { "POD_NAMESPACE" } else { "NAMESPACE" });
        let joined = format!("{flag}={value}");
        for (code, said) in
            [outcome(&[flag, value], &[]), outcome(&[&joined], &[]), outcome(&[], &[(&variable, value)])]
        {
            assert!(code == Some(2) && said.contains(flag), "{joined} gave {code:?}: {said}");
        }
    }
}

#[tokio::test]
async fn it_leads_on_a_lease_logs_by_default_and_releases_on_either_signal() {
    let site = Site::new().await;
    for (signal, value) in [(Signal::Terminate, "1"), (Signal::Interrupt, "2")] {
        let subject = site.run(subject().env("POD_NAME", "pod-0")).await;
        site.widget("a", value).await;
        site.shows("a", value).await;
        assert!(site.holder("subject").await.starts_with("pod-0_"));
        subject.signal(signal);
        assert!(subject.exited().await.success());
        assert_eq!(site.holder("subject").await, "");
        assert!(subject.log().contains("INFO init is done"), "{}", subject.log());
        assert!(
            site.requests(Requests::all()).iter().all(|request| request.user_agent.starts_with("subject ("))
        );
    }
}

#[tokio::test]
async fn without_an_election_no_lease_is_touched_and_json_logs_are_json() {
    let site = Site::new().await;
    let subject = site.run(subject().args(["--leader-elect=false", "--log-format", "json"])).await;
    site.widget("a", "1").await;
    site.shows("a", "1").await;
    assert_eq!(site.count(Requests::all().to("leases")), 0);
    let lines: Vec<Value> = subject.log().lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(lines.iter().any(|line| line["message"] == "working on a" && line["span"]["key"] == "default/a"));
}

#[tokio::test]
async fn a_second_signal_exits_at_once_and_leaves_the_lock_to_expire() {
    let site = Site::new().await;
    site.widget("a", "block").await;
    let subject = site.run(subject().env("GRACE_SECONDS", "3600")).await;
    subject.logged("working on a").await;
    subject.signal(Signal::Terminate);
    subject.logged("shutting down").await;
    subject.signal(Signal::Terminate);
    assert_eq!(subject.exited().await.code(), Some(1));
    assert_ne!(site.holder("subject").await, "");
}
