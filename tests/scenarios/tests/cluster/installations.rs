//! Installing, uninstalling, and running a second copy beside one that is deployed.

use std::process::Command;

use k8s_openapi::{
    api::rbac::v1::{ClusterRole, Role},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd,
};
use operator_testing::manifests;

use crate::support::*;

/// Returns a command that runs `subject` as an operator with children, a finalizer and a webhook.
fn keeper(arguments: &[&str]) -> Command {
    let mut keeper = Command::new(SUBJECT);
    keeper.env("KEEPER", "1").args(arguments);
    keeper
}

fn printed(arguments: &[&str]) -> Vec<Value> {
    let output = keeper(&[&["manifests", "--image=none"], arguments].concat()).output().unwrap();
    manifests::parse(str::from_utf8(&output.stdout).unwrap(), "the manifests").unwrap()
}

async fn uninstall(site: &Site, arguments: &[&str]) -> (bool, String) {
    let process = site.spawn(keeper(&[&["uninstall"], arguments].concat())).unwrap();
    (process.exited().await.success(), process.log())
}

#[test]
fn only_a_namespace_that_is_the_operators_own_is_among_its_manifests() {
    let has_namespace = |arguments| printed(arguments).iter().any(|object| object["kind"] == "Namespace");
    assert_eq!(
        [&[][..], &["--namespace=subject-system"], &["--namespace=tools"]].map(has_namespace),
        [true, true, false]
    );
}

/// Installs the operator, and waits until the Widget `a` has its finalizer and a child. The test cluster runs no Pods,
/// so the operator runs as a local process.
async fn installed() -> (Site, Process, Vec<Value>) {
    let site = Site::with_kinds(local().garbage_collection(true)).await;
    site.widget("a", "1").await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "tools"}}))).await;
    let objects = printed(&["--namespace=tools", "--watch-namespace=default"]);
    for object in &objects {
        site.put(object).await;
    }
    let operator = site.spawn(keeper(&["--namespace=tools", "--webhook-bind-address=127.0.0.1:0"])).unwrap();
    site.wait_for("a", |_: &ConfigMap| true).await.unwrap();
    site.wait_for("tools/subject-webhook-cert", |_: &Secret| true).await.unwrap();
    (site, operator, objects)
}

#[tokio::test]
async fn uninstall_removes_the_operator_and_leaves_its_objects_and_says_which_have_its_finalizer() {
    let (site, operator, objects) = installed().await;
    operator.signal(Signal::Terminate);
    operator.exited().await;
    for (arguments, reason) in [
        (&[][..], "Pass --namespace tools"),
        (&["--namespace=tools", "--purge", "--yes"], "never be finalized"),
    ] {
        let (has_worked, said) = uninstall(&site, arguments).await;
        assert!(!has_worked && said.contains(reason) && !said.contains("deleted"), "{said}");
    }
    let labels = json!({"app.kubernetes.io/name": "subject"});
    let metadata = json!({"name": "subject", "namespace": "kube-public", "labels": labels});
    site.put(object::<Service>(
        json!({"metadata": metadata, "spec": {"selector": labels, "ports": [{"port": 80}]}}),
    ))
    .await;
    let (has_worked, said) = uninstall(&site, &["--namespace=tools"]).await;
    assert!(has_worked && said.contains("- Widget default/a: example.com/keep"), "{said}");
    for object in objects.iter().filter(|object| object["kind"] != "CustomResourceDefinition") {
        assert!(said.contains(&format!("deleted {} ", object["kind"].as_str().unwrap())), "{object}\n{said}");
    }
    let gone = [
        site.has::<Deployment>("tools/subject").await,
        site.has::<ClusterRole>("tools:subject").await,
        site.has::<Role>("default/tools:subject").await,
        site.has::<Secret>("tools/subject-webhook-cert").await,
        site.has::<Lease>("tools/subject").await,
    ];
    assert_eq!(gone.map(Result::unwrap), [false; 5]);
    assert!(site.get::<Namespace>("tools").await.unwrap().metadata.deletion_timestamp.is_none());
    assert!(site.has::<Widget>("a").await.unwrap() && site.has::<ConfigMap>("a").await.unwrap());
    assert!(uninstall(&site, &["--namespace=kube-public"]).await.0);
    assert!(site.has::<Service>("kube-public/subject").await.unwrap(), "an application of the same name");
}

#[tokio::test]
async fn a_purge_asks_first_and_has_the_objects_finalized_and_their_children_collected_before_the_crds_go() {
    let (site, operator, _) = installed().await;
    let (has_worked, said) = uninstall(&site, &["--namespace=tools", "--purge"]).await;
    assert!(!has_worked && said.contains("deletes 1 custom objects") && said.contains("--yes"), "{said}");
    assert!(site.has::<Deployment>("tools/subject").await.unwrap());

    let (has_worked, said) = uninstall(&site, &["--namespace=tools", "--purge", "--yes"]).await;
    assert!(has_worked && said.contains("Lease tools/subject stays, because a replica holds it"), "{said}");
    operator.logged("finalized a").await;
    let left = [
        site.has::<ConfigMap>("a").await,
        site.has::<Crd>("widgets.test.example.com").await,
        site.has::<Namespace>("tools").await,
    ];
    assert_eq!(left.map(Result::unwrap), [false, false, true]);
}

#[tokio::test]
async fn a_copy_on_a_laptop_leads_only_while_no_deployed_copy_does() {
    let site = Site::new().await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "deployed"}}))).await;
    let laptop = site.spawn_subject(site.kubeconfig(), &[]);
    laptop.logged("took the lock default/subject").await;
    let deployed = site.spawn_subject(site.kubeconfig(), &["--namespace=deployed"]);
    assert_eq!(laptop.exited().await.code(), Some(1));
    assert!(
        laptop.log().contains("leads in the namespace deployed") && site.holder("subject").await.is_empty()
    );

    let laptop = site.spawn_subject(site.kubeconfig(), &[]);
    assert_eq!(laptop.exited().await.code(), Some(1));
    assert!(laptop.log().contains("pass --namespace deployed") && !laptop.log().contains("took the lock"));
    deployed.signal(Signal::Terminate);
    deployed.exited().await;
    site.spawn_subject(site.kubeconfig(), &[]).logged("took the lock deployed/subject").await;
}

#[derive(Controller)]
struct Stocker;

#[hooks]
impl Stocker {
    #[reconcile]
    async fn run(&self, _: &Cx, _: &Shelf) -> Result<()> {
        Ok(())
    }
}

#[derive(Controller)]
struct Nosy {
    _watches: Watches,
}

#[hooks]
impl Nosy {}

#[tokio::test]
async fn an_operator_is_refused_if_split_deployments_would_share_a_key_or_if_its_role_would_read_everything_unasked()
 {
    let site = Site::new().await;
    let refusal = async |operator: Operator| Cluster::run(&site, operator).await.unwrap_err().to_string();
    let split = refusal(site.operator::<Stocker>().watch_namespace("default")).await;
    assert!(
        split.contains("shelves.test.example.com") && split.contains("shares_cluster_objects"),
        "{split}"
    );
    assert!(refusal(site.operator::<Nosy>()).await.contains("#[handle(groups = "));
}
