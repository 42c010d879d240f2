//! `plan`, `check` and `migrate`, against a real API server.

use std::process::Command;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::{CustomResourceExt, ResourceExt};
use operator_testing::{Binary, Cluster, Result, manifests, until};
use password::api::{v1::Password, v1alpha1};
use serde_json::{Value, json};

use crate::{
    password,
    plan_check::{a_run_does_what_the_plan_says, plan},
};

const PROGRAM: &str = env!("CARGO_BIN_EXE_password");

/// Returns whether the subcommand has succeeded, and all that it printed.
async fn run(cluster: &Cluster, arguments: &[&str]) -> (bool, String) {
    let mut command = Command::new(PROGRAM);
    command.args(arguments).arg("--kubeconfig").arg(cluster.kubeconfig());
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.success(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

fn own_crd() -> Value {
    let printed = Command::new(PROGRAM).arg("crds").output().unwrap().stdout;
    manifests::parse(&String::from_utf8(printed).unwrap(), "crds").unwrap().remove(0)
}

/// The binary's CRD with only its stored version.
fn crd_with_only_v1() -> Value {
    let mut crd = own_crd();
    crd["spec"]["versions"].as_array_mut().unwrap().truncate(1);
    crd["spec"]["conversion"] = json!({"strategy": "None"});
    crd
}

fn object(version: &str, name: &str, spec: Value) -> Value {
    let api_version = format!("password.example.com/{version}");
    json!({"apiVersion": api_version, "kind": "Password", "metadata": {"name": name}, "spec": spec})
}

#[tokio::test]
async fn a_run_does_what_was_planned() -> Result {
    let cluster = Cluster::builder().local().object(&own_crd()).start().await?;
    cluster.apply(&password("login", Some("login"), 600)).await?;
    let planned = a_run_does_what_the_plan_says(&cluster, PROGRAM).await?;
    assert_eq!(planned, (3, vec!["change Password login".into(), "create Secret login".into()]));
    Ok(())
}

#[tokio::test]
async fn a_version_is_added_stored_migrated_and_removed_and_an_apply_still_works() -> Result {
    let cluster = Cluster::builder().local().object(&v1alpha1::Password::crd()).start().await?;
    let names = Vec::from_iter((0..12).map(|number| format!("p{number}")));
    cluster
        .apply_all(names.iter().map(|name| object("v1alpha1", name, json!({"secret": name, "seconds": 600}))))
        .await?;
    cluster.apply(&own_crd()).await?;
    let stored = async || {
        cluster.get::<Crd>(Password::crd_name()).await.unwrap().status.unwrap().stored_versions.unwrap()
    };

    let (is_ok, text) = run(&cluster, &["migrate"]).await;
    assert!(!is_ok && text.contains("the operator must be running"), "{text}");
    assert_eq!(stored().await, ["v1alpha1", "v1"]);

    let replica = cluster.run(Binary::new(PROGRAM)).await?;
    cluster.settle().await?;
    // The first migration is stopped once it has begun, and an object is edited before the second.
    let mut slow = Command::new(PROGRAM);
    slow.args(["migrate", "--rate=2"]);
    let slow = cluster.spawn(slow)?;
    let is_migrated = |object: &Password| {
        object
            .managed_fields()
            .iter()
            .all(|entry| entry.api_version.as_deref() == Some("password.example.com/v1"))
    };
    cluster.wait_for("p0", is_migrated).await?;
    drop(slow);
    cluster.apply(&object("v1alpha1", "p0", json!({"secret": "p0", "seconds": 900}))).await?;
    let (is_ok, text) = run(&cluster, &["migrate", "--rate=500"]).await;
    assert!(is_ok && text.contains("every object is stored and managed in v1"), "{text}");
    assert_eq!(stored().await, ["v1"]);

    cluster.remove_webhooks().await?;
    replica.stop().await?;
    cluster.apply(&crd_with_only_v1()).await?;
    until("v1alpha1 is gone", async || cluster.list::<v1alpha1::Password>().await.is_err()).await;
    for object in cluster.list::<Password>().await? {
        let seconds = if object.name_any() == "p0" { 900 } else { 600 };
        assert_eq!(
            json!(object.spec),
            json!({"secretName": object.name_any(), "rotation": {"everySeconds": seconds}})
        );
        assert!(is_migrated(&object) && object.status.unwrap().conditions.is_true("Ready"));
    }
    // The manager still owns the renamed fields, so leaving one out removes it.
    let applied = cluster.apply(&object("v1", "p1", json!({"rotation": {"everySeconds": 60}}))).await?;
    assert_eq!(applied["spec"], json!({"rotation": {"everySeconds": 60}}));
    Ok(())
}

#[tokio::test]
async fn check_counts_what_its_crd_would_hurt_and_an_older_crd_is_reported() -> Result {
    let mut other = crd_with_only_v1();
    let spec =
        &mut other["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"];
    spec["legacy"] = json!({"type": "string"});
    spec["rotation"]["properties"]["everySeconds"]["minimum"] = json!(-5);
    spec.as_object_mut().unwrap().remove("secretName");
    let cluster = Cluster::builder().local().object(&other).start().await?;
    for (name, spec) in [
        ("fine", json!({})),
        ("legacy", json!({"legacy": "kept"})),
        ("negative", json!({"rotation": {"everySeconds": -1}})),
        ("zero", json!({"rotation": {"everySeconds": 0}})),
    ] {
        cluster.apply(&object("v1", name, spec)).await?;
    }

    let (is_ok, text) = run(&cluster, &["check"]).await;
    let expected = [
        "- spec.legacy in v1 is removed",
        "- spec.rotation.everySeconds in v1 changes its minimum from -5",
        "- 2 stored objects would be refused in v1: default/negative (spec.rotation.everySeconds), default/zero",
        "- 1 stored object would lose a field in v1: default/legacy (spec.legacy)\n",
        "- 1 stored object would no longer decode in v1: default/negative\n",
        "runs):\n- spec.secretName in v1\n",
    ];
    assert!(!is_ok && expected.iter().all(|line| text.contains(line)), "{text}");

    let lack = "the installed CRD passwords.password.example.com lacks spec.secretName in v1";
    let (code, text) = plan(&cluster, PROGRAM, "text").await;
    let expected = [lack, "default/negative", "default/zero: waiting for its timer"];
    assert!(code == Some(4) && expected.iter().all(|part| text.contains(part)), "{text}");
    let mut operator = Command::new(PROGRAM);
    operator.args(["--webhook-bind-address=127.0.0.1:0", "--leader-elect=false"]);
    let operator = cluster.spawn(operator)?;
    until("the operator warns", async || operator.log().contains(lack)).await;
    drop(operator);

    cluster.delete::<Password>("negative").await?;
    cluster.apply(&own_crd()).await?;
    assert!(!run(&cluster, &["check"]).await.1.contains("unsafe"));
    Ok(())
}
