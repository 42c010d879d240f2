//! The control plane is private, and leaves nothing behind.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use k8s_openapi::api::core::v1::ConfigMap;
use kube::{Api, Client};
use operator_testing::{ControlPlane, Signal, until};
use serde_json::json;

const VICTIM: &str = "OPERATOR_TESTING_VICTIM";

/// The command lines of the running processes that name `folder`.
fn processes_using(folder: &Path) -> Vec<String> {
    let listing = Command::new("ps").args(["axww", "-o", "args="]).output().expect("this test needs `ps`");
    let folder = folder.to_string_lossy();
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .filter(|line| line.contains(&*folder))
        .map(str::to_owned)
        .collect()
}

#[tokio::test]
async fn it_lets_nobody_else_in_and_is_gone_once_dropped() {
    let cluster = ControlPlane::start().await.unwrap();
    let folder = cluster.folder().to_owned();
    for file in folder.read_dir().unwrap().map(|entry| entry.unwrap().path()).chain([folder.clone()]) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?} is not private");
    }
    let proxy = cluster.proxy().await.unwrap();
    for mut config in [cluster.config(), proxy.config()] {
        assert_eq!(config.cluster_url.host(), Some("127.0.0.1"));
        config.auth_info = Default::default();
        let refusal =
            Api::<ConfigMap>::all(Client::try_from(config).unwrap()).list(&Default::default()).await;
        assert!(matches!(refusal, Err(kube::Error::Api(status)) if status.code == 403));
    }
    assert!(processes_using(&folder).iter().any(|line| line.contains("kube-apiserver")));

    drop(cluster);
    assert!(!folder.exists());
    assert_eq!(processes_using(&folder), [""; 0]);
}

#[tokio::test]
async fn nothing_is_left_when_the_test_process_is_killed() {
    let cluster =
        ControlPlane::builder().garbage_collection(std::env::var_os(VICTIM).is_some()).start().await.unwrap();
    if std::env::var_os(VICTIM).is_some() {
        println!("\nfolder={}=", cluster.folder().display());
        return std::future::pending().await;
    }
    let mut victim = Command::new(std::env::current_exe().unwrap());
    victim
        .args(["--exact", "nothing_is_left_when_the_test_process_is_killed", "--nocapture"])
        .env(VICTIM, "1");
    let victim = cluster.spawn(victim).unwrap();
    victim.logged("=\n").await;
    let folder = PathBuf::from(victim.log().split('=').nth(1).unwrap());
    assert!(processes_using(&folder).len() >= 3);

    victim.signal(Signal::Kill);
    until("the folder and the processes are gone", async || {
        !folder.exists() && processes_using(&folder).is_empty()
    })
    .await;
}

#[tokio::test]
async fn with_garbage_collection_a_child_goes_with_its_owner() {
    let cluster = ControlPlane::builder().garbage_collection(true).start().await.unwrap();
    let config_map = |metadata| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata});
    let owner = cluster.apply(&config_map(json!({"name": "owner"}))).await.unwrap();
    let reference =
        json!({"apiVersion": "v1", "kind": "ConfigMap", "name": "owner", "uid": owner["metadata"]["uid"]});
    cluster.apply(&config_map(json!({"name": "child", "ownerReferences": [reference]}))).await.unwrap();

    let api = Api::<ConfigMap>::default_namespaced(cluster.client());
    api.delete("owner", &Default::default()).await.unwrap();
    until("the child is collected", async || api.get_opt("child").await.unwrap().is_none()).await;
}
