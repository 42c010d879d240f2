//! `Operator::main`: flags, logs, signals and subcommands.

use std::process::Command;

use operator_testing::{free_port, manifests};
use serde_json::Value;

use crate::support::*;

/// Runs `subject` and returns its exit code and all its output. The environment is cleared, so that `subject` can find
/// only a cluster that the caller names.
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
fn an_operator_with_no_webhooks_leaves_their_variables_to_others() {
    let (code, said) = outcome(&["describe"], &[("WEBHOOK_URL", "http://chat.example.com/hook")]);
    assert_eq!(code, Some(0), "{said}");
}

#[test]
fn manifests_want_each_required_flag_that_no_variable_could_give() {
    let manifests =
        |own: &[&str]| outcome(&[&["manifests", "--image=a", "--"], own].concat(), &[("ZONED", "")]);
    let (code, said) = manifests(&["--zone-token=a"]);
    assert!(code == Some(2) && said.contains("cannot start without --zone."), "{said}");
    let (code, said) = manifests(&["--zone", "north"]);
    assert!(code == Some(0) && said.contains("give them the variable ZONE_TOKEN"), "{said}");
    let (code, said) = manifests(&["--zone=north", "--zone-token=a"]);
    assert!(code == Some(0) && !said.contains("warning"), "{said}");
}

#[test]
fn with_no_kubeconfig_or_no_server_it_says_so_plainly() {
    let (code, said) = outcome(&[], &[]);
    assert!(code == Some(1) && said.contains("there is no cluster to connect to"), "{said}");
    let (_, said) = outcome(&["--log-format=json"], &[]);
    assert_eq!(serde_json::from_str::<Value>(&said).unwrap()["level"], "ERROR");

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
            site.requests(Requests::all())
                .iter()
                .all(|request| request.user_agent().starts_with("subject ("))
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
    assert!(lines.iter().any(|line| line["message"] == "working on a" && line["key"] == "default/a"));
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

fn deployed(flags: &[&str], variables: &[(&str, &str)]) -> Vec<Value> {
    let (code, yaml) = outcome(&[&["manifests", "--image", "a:1"], flags].concat(), variables);
    assert_eq!(code, Some(0), "{yaml}");
    manifests::parse(&yaml, "the output").unwrap()
}

#[test]
fn the_deployment_gets_the_flags_that_the_roles_were_made_for() {
    let variables = [("WATCH_NAMESPACE", "a,b"), ("RUST_LOG", "trace"), ("METRICS_BIND_ADDRESS", ":1")];
    let flags = [
        "--namespace=own",
        "--leader-elect-resource-name=lock",
        "--context=x",
        "--",
        "--scribble",
        "$(HOME)",
    ];
    let objects = deployed(&flags, &variables);
    let titles = objects.iter().filter(|object| object["kind"] != "CustomResourceDefinition").map(|object| {
        let text = |pointer| object.pointer(pointer).and_then(Value::as_str).unwrap_or_default();
        format!("{} {}/{}", text("/kind"), text("/metadata/namespace"), text("/metadata/name"))
    });
    let expected = [
        "ServiceAccount own/subject",
        "ClusterRole /own:subject",
        "Role a/own:subject",
        "Role b/own:subject",
        "Role own/subject",
        "Deployment own/subject",
        "PodDisruptionBudget own/subject",
    ];
    assert_eq!(Vec::from_iter(titles.filter(|title| !title.contains("Binding"))), expected);
    let spec = &objects[objects.len() - 2]["spec"];
    let arguments = "--watch-namespace=a --watch-namespace=b --leader-elect-resource-name=lock --metrics-bind-address=:8080 \
        --health-probe-bind-address=:8081 --status-bind-address=127.0.0.1:8082 --scribble $$(HOME)";
    assert_eq!(spec["template"]["spec"]["containers"][0]["args"], Value::from_iter(arguments.split(' ')));
    assert_eq!(spec["replicas"], 2);
}

#[test]
fn with_no_election_there_is_never_a_second_replica() {
    let objects = deployed(&["--leader-elect=false"], &[]);
    let spec = &objects.last().unwrap()["spec"];
    assert_eq!(json!([spec["replicas"], spec["strategy"]]), json!([1, {"type": "Recreate"}]));
    assert!(!json!(objects).to_string().contains("leases"));
}

#[test]
fn manifests_that_would_not_work_are_refused() {
    let cases: [(&[&str], &str); 5] = [
        (&[], "--image"),
        (&["--image", "a", "--metrics-bind-address=:8081"], "both be on port 8081"),
        (&["--image", "a b"], "Write an image as in"),
        (&["--image", "a", "--", "--scrible=x"], "no flag --scrible"),
        (&["--image", "a", "--", "--watch-namespace", "x"], "put --watch-namespace before"),
    ];
    for (flags, reason) in cases {
        let (code, said) = outcome(&[&["manifests"], flags].concat(), &[]);
        assert!(code == Some(2) && said.contains(reason), "{flags:?} gave: {said}");
    }
}

#[test]
fn describe_says_what_each_controller_reads_and_writes() {
    let describe = |format| outcome(&["describe", "--format", format], &[]).1;
    let lines = [
        "controller subject\n  hooks   on_init\n          reconcile Widget\n",
        "  writes  Widget: patch status\n",
    ];
    assert!(lines.iter().all(|line| describe("text").contains(line)), "{}", describe("text"));
    let outline: Value = serde_json::from_str(&describe("json")).unwrap();
    let (reads, writes) = (&outline["controllers"][0]["reads"], &outline["controllers"][0]["writes"]);
    assert_eq!(
        reads[0],
        json!({"kind": "Widget", "resource": "widgets.test.example.com", "verbs": ["get", "list", "watch"]})
    );
    assert_eq!(
        writes[1],
        json!({"kind": "ConfigMap", "resource": "configmaps", "verbs": ["create", "patch", "delete"]})
    );
    let graph = "flowchart LR\n  c0[[\"subject\"]]\n  k0([\"Widget\"])\n  k0 ==>|\"reconcile\"| c0\n";
    assert!(describe("mermaid").starts_with(graph), "{}", describe("mermaid"));
}
