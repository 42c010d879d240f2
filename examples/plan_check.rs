//! Shared by the examples' tests: runs `plan` and then the operator, and compares the two.

use std::{collections::BTreeMap, process::Command};

use kube::{
    Api,
    api::{ApiResource, DynamicObject, GroupVersionKind},
};
use operator_testing::{Binary, Cluster, Requests, Result};
use serde_json::{Value, json};

/// The ends of the paths whose values the server, the clock or chance chooses anew in each run.
const VOLATILE: [&str; 7] =
    ["Time", "controller-uid", "clusterIP", "clusterIPs", "config-digest", "message", "made-at"];

/// Returns the exit code of `plan` and what it printed.
pub async fn plan(cluster: &Cluster, program: &str, format: &str) -> (Option<i32>, String) {
    let mut command = Command::new(program);
    command.args([
        "plan",
        "--timeout=2m",
        "--format",
        format,
        "--namespace",
        cluster.namespace(),
        "--kubeconfig",
    ]);
    command.arg(cluster.kubeconfig());
    // The test's proxy runs on this thread, and a member or a webhook may need it.
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    assert!(!output.stdout.is_empty(), "{}", String::from_utf8_lossy(&output.stderr));
    (output.status.code(), String::from_utf8(output.stdout).unwrap())
}

/// Checks that `plan` changes nothing, and that a real run then does what it said and no more. No replica may be
/// running. Returns the exit code, and a line such as `create Service shop` for each change.
pub async fn a_run_does_what_the_plan_says(cluster: &Cluster, program: &str) -> Result<(i32, Vec<String>)> {
    let (code, text) = plan(cluster, program, "json").await;
    let report: Value = text.parse().unwrap();
    let changes = report["changes"].as_array().unwrap();
    let mut before = Vec::new();
    for change in changes {
        let values = values_of(cluster, change).await?;
        assert_eq!(values.is_none(), change["action"] == "create", "the plan has stored {change}");
        compare(change, "old", &values.clone().unwrap_or_default());
        before.push(values.unwrap_or_default());
    }

    let writes_before = cluster.requests(Requests::writes()).len();
    let replica = cluster.run(Binary::new(program)).await?;
    cluster.settle().await?;
    for (change, before) in changes.iter().zip(before) {
        let after = values_of(cluster, change).await?;
        assert_eq!(after.is_none(), change["action"] == "delete", "the run has not done {change}");
        let Some(after) = after else { continue };
        compare(change, "new", &after);
        let differing =
            before.keys().chain(after.keys()).filter(|path| before.get(*path) != after.get(*path));
        for path in differing.filter(|path| path.starts_with("spec") || path.starts_with("data")) {
            let is_named = |field: &Value| path.starts_with(field["path"].as_str().unwrap());
            assert!(change["fields"].as_array().unwrap().iter().any(is_named), "{path} is not in {change}");
        }
    }
    for write in &cluster.requests(Requests::writes())[writes_before..] {
        let is_planned = |name| changes.iter().any(|change| change["name"] == name);
        assert!(
            write.resource() == "events" || write.name().is_none_or(is_planned),
            "not in the plan: {write}"
        );
    }

    let (second_code, second) = plan(cluster, program, "json").await;
    assert_eq!(second.parse::<Value>().unwrap()["changes"], json!([]), "beside the leader");
    assert_eq!(second_code, Some(if code == Some(4) { 4 } else { 0 }), "{second}");
    replica.stop().await?;

    let line = |change: &Value| {
        let [action, kind, name] = ["action", "kind", "name"].map(|name| change[name].as_str().unwrap());
        format!("{} {kind} {name}", if change["restart"] == true { "restart" } else { action })
    };
    Ok((code.unwrap(), changes.iter().map(line).collect()))
}

fn compare(change: &Value, side: &str, values: &BTreeMap<String, Value>) {
    for field in change["fields"].as_array().unwrap() {
        let (path, said) = (field["path"].as_str().unwrap(), field.get(side));
        if VOLATILE.iter().any(|end| path.ends_with(end)) || said == Some(&json!("(hidden)")) {
            assert_eq!(values.contains_key(path), said.is_some(), "the {side} {path} of {change}");
        } else {
            assert_eq!(values.get(path), said, "the {side} {path} of {change}");
        }
    }
}

async fn values_of(cluster: &Cluster, change: &Value) -> Result<Option<BTreeMap<String, Value>>> {
    let text = |name: &str| change[name].as_str().unwrap();
    let member = cluster.members().into_iter().find(|member| change["cluster"] == member.name());
    let client = member.map_or(cluster.client(), |member| member.client());
    let (group, version) = text("apiVersion").split_once('/').unwrap_or(("", text("apiVersion")));
    let resource = ApiResource::from_gvk(&GroupVersionKind::gvk(group, version, text("kind")));
    let api: Api<DynamicObject> = match change["namespace"].as_str() {
        Some(namespace) => Api::namespaced_with(client, namespace, &resource),
        None => Api::all_with(client, &resource),
    };
    Ok(api
        .get_opt(text("name"))
        .await?
        .map(|object| operator_core::inspection::values_by_path(&json!(object))))
}
