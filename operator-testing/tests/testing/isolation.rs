//! A cluster is private, starts clean, and leaves nothing behind.

use std::{
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use k8s_openapi::api::core::v1::Namespace;
use kube::{Api, Client, CustomResourceExt};
use operator_testing::{Signal, until};

use crate::kinds::*;

const VICTIM: &str = "OPERATOR_TESTING_VICTIM";

/// The command lines of the running processes that have `text` in them.
fn processes_with(text: &str) -> Vec<String> {
    let listing = Command::new("ps").args(["axww", "-o", "args="]).output().expect("this test needs `ps`");
    String::from_utf8_lossy(&listing.stdout)
        .lines()
        .filter(|line| line.contains(text))
        .map(str::to_owned)
        .collect()
}

fn port_of(cluster: &Cluster) -> u16 {
    cluster.config().cluster_url.port_u16().unwrap()
}

/// The folder of the API server that listens on `port`.
fn servers_folder(port: u16) -> PathBuf {
    let command = processes_with(&format!("--secure-port={port} ")).pop().unwrap();
    Path::new(command.split(' ').find(|word| word.ends_with("tokens.csv")).unwrap()).parent().unwrap().into()
}

#[tokio::test]
async fn it_lets_nobody_else_in_and_a_dedicated_one_is_gone_once_dropped() -> Outcome {
    let cluster = Cluster::builder().dedicated().start().await?;
    let folders = [cluster.folder().to_owned(), servers_folder(port_of(&cluster))];
    let files =
        folders.iter().flat_map(|folder| folder.read_dir().unwrap()).map(|entry| entry.unwrap().path());
    for file in files.chain(folders.clone()) {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o077, 0, "{file:?} is not private");
    }
    for mut config in [cluster.config(), cluster.proxied_config().await?] {
        assert_eq!(config.cluster_url.host(), Some("127.0.0.1"));
        config.auth_info = Default::default();
        let refusal = Api::<ConfigMap>::all(Client::try_from(config)?).list(&Default::default()).await;
        assert!(matches!(refusal, Err(kube::Error::Api(status)) if status.code == 403));
    }

    drop(cluster);
    assert!(
        folders.iter().all(|folder| !folder.exists() && processes_with(folder.to_str().unwrap()).is_empty())
    );
    Ok(())
}

#[tokio::test]
async fn nothing_is_left_when_the_test_process_is_killed() -> Outcome {
    if std::env::var_os(VICTIM).is_some() {
        let cluster = Cluster::builder().garbage_collection(true).start().await?;
        println!("\nport={}=", port_of(&cluster));
        // Dropping the cluster keeps its control plane running for the next test.
        drop(cluster);
        return std::future::pending().await;
    }
    let mut victim = Command::new(std::env::current_exe().unwrap());
    let name = "isolation::nothing_is_left_when_the_test_process_is_killed";
    victim.args(["--exact", name, "--nocapture"]).env(VICTIM, "1");
    let cluster = cluster().start().await?;
    let victim = cluster.spawn(victim)?;
    victim.logged("=\n").await;
    let folder = servers_folder(victim.log().split('=').nth(1).unwrap().parse().unwrap());
    let processes = || processes_with(folder.to_str().unwrap());
    assert!(processes().len() >= 3);

    victim.signal(Signal::Kill);
    until("the folder and the processes are gone", async || !folder.exists() && processes().is_empty()).await;
    Ok(())
}

#[tokio::test]
async fn a_control_plane_serves_one_test_at_a_time_and_the_next_only_if_it_can_be_wiped() -> Outcome {
    // No other test uses this flag, so no other test can reuse these control planes.
    let setup = || cluster().apiserver_flag("--profiling=true");
    let first = setup().operator(operator::<Clerk>).start().await?;
    let mut stubborn = order("a", "apple");
    (stubborn.metadata.namespace, stubborn.metadata.finalizers) =
        (Some("shop".into()), Some(vec!["test.example.com/never".into()]));
    first.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})).await?;
    first.apply(&stubborn).await?;
    first.settle().await?;
    let (port, second) = (port_of(&first), setup().start().await?);
    assert!(port_of(&second) != port && !second.has::<Namespace>("shop").await?);

    drop(first);
    let third = setup().start().await?;
    assert_eq!(port_of(&third), port);
    assert!(!third.has::<Order>("shop/a").await? && !third.has::<ConfigMap>("shop/a").await?);
    assert!(!third.has::<Namespace>("shop").await? && third.count(Requests::all()) == 0);

    let mut crd = Order::crd();
    crd.spec.names.short_names = Some(vec!["ord".into()]);
    third.apply(&crd).await?;
    drop((third, second));
    assert_ne!(port_of(&setup().start().await?), port, "a changed CRD must not reach the next test");
    Ok(())
}

#[tokio::test]
async fn another_release_of_kubernetes_can_be_chosen() -> Outcome {
    assert_has(cluster().kubernetes("../latest").start().await, &["not a release", "1.33"]);
    let cluster =
        Cluster::builder().kubernetes("v1.23.6").operator(operator::<Clerk>).dedicated().start().await?;
    assert_eq!(cluster.client().apiserver_version().await?.minor.trim_end_matches('+'), "23");
    cluster.apply(&order("a", "apple")).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("apple"));
    Ok(())
}
