//! The subcommands, as someone who adds a member by hand uses them.

use std::process::Command;

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::Api;
use operator_testing::{Cluster, Result, manifests, until};
use serde_json::{Value, json};

fn fleet(arguments: &[&str]) -> (bool, String) {
    let output = Command::new(env!("CARGO_BIN_EXE_fleet")).args(arguments).output().unwrap();
    (output.status.success(), String::from_utf8(output.stdout).unwrap())
}

#[tokio::test]
async fn check_tries_each_member_and_passes_with_the_roles_that_rbac_prints() -> Result {
    // One control plane serves as both, with an account of its own for the member.
    let cluster = Cluster::builder().local().crds_of(fleet::operator).start().await?;
    assert!(!fleet(&["rbac"]).1.contains("configmaps"), "the operator needs no ConfigMaps at home");
    let objects = manifests::parse(&fleet(&["rbac", "--member"]).1, "the output")?;
    let (roles, account): (Vec<_>, Vec<_>) = objects.iter().partition(|object| object["apiVersion"] != "v1");
    cluster.apply_all(account).await?;
    let accounts = Api::<ServiceAccount>::namespaced(cluster.client(), "fleet-system");
    let reply: Value = accounts
        .create_subresource("token", "fleet-member", &Default::default(), &json!({"spec": {}}))
        .await?;
    let mut kubeconfig: Value =
        serde_json::from_slice(&std::fs::read(cluster.kubeconfig()).unwrap()).unwrap();
    kubeconfig["users"][0]["user"] = json!({"token": reply["status"]["token"]});
    let secret = |name, text: String| {
        let metadata =
            json!({"name": name, "labels": {"sigs.k8s.io/multicluster-runtime-kubeconfig": "true"}});
        json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": text}})
    };
    cluster.apply_all([secret("east", kubeconfig.to_string()), secret("junk", "{".into())]).await?;

    let check = || {
        fleet(&["check", "--namespace=default", &format!("--kubeconfig={}", cluster.kubeconfig().display())])
    };
    let (is_ok, text) = check();
    assert!(
        !is_ok
            && text.contains("- east: it forbids")
            && text.contains("- junk: its kubeconfig does not parse"),
        "{text}"
    );
    cluster.apply_all(roles).await?;
    cluster.delete::<k8s_openapi::api::core::v1::Secret>("junk").await?;
    until("the check passes", async || matches!(check(), (true, text) if text.contains("- east: ok"))).await;
    Ok(())
}
