//! Tests that run against an existing cluster. A second `Cluster` plays the part of the existing cluster.

use std::process::Command;

use k8s_openapi::{
    api::{core::v1::Namespace, rbac::v1::ClusterRole},
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};

use crate::kinds::*;

const VISITOR: &str = "OPERATOR_TESTING_VISITOR";

#[derive(Controller)]
struct Clinging;

#[hooks]
impl Clinging {
    #[finalize("test.example.com/never")]
    async fn cling(&self, _: &Cx, _: &Order) -> Result<Cleanup> {
        Ok(Cleanup::Pending)
    }
}

/// Acts as one test on the existing cluster. Fails if it finds an Order that another such test left behind.
async fn visit(setup: ClusterBuilder) -> operator_testing::Result<String> {
    let cluster = setup.operator(|| operator::<Clerk>().controller::<Clinging>()).start().await?;
    cluster.apply(&order("a", "apple")).await?;
    let mut elsewhere = page("visitors", "");
    elsewhere.metadata.namespace = Some("default".into());
    kube::Api::namespaced(cluster.client(), "default").create(&Default::default(), &elsewhere).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("a").await?.finalizers().len(), 1);
    assert_eq!(kube::Api::<Order>::all(cluster.client()).list(&Default::default()).await?.items.len(), 1);
    assert!(
        cluster.has::<ConfigMap>("default/residents").await? && cluster.list::<ConfigMap>().await?.len() == 1
    );
    assert_has(cluster.restart_servers().await, &["existing cluster cannot be restarted"]);
    Ok(cluster.namespace().to_owned())
}

#[tokio::test]
async fn visitors_take_turns_and_remove_what_they_created_and_nothing_else() -> Outcome {
    if std::env::var_os(VISITOR).is_some() {
        return visit(Cluster::builder()).await.map(drop);
    }
    let host = Cluster::builder().dedicated().object(&page("residents", "")).start().await?;
    let roles = host.list::<ClusterRole>().await?.len();
    let mut other = Command::new(std::env::current_exe().unwrap());
    other.args(["--exact", "existing::visitors_take_turns_and_remove_what_they_created_and_nothing_else"]);
    other.env(VISITOR, "1").env("USE_EXISTING_CLUSTER", "true");
    let other = host.spawn(other)?;
    let setup = || Cluster::builder().existing(host.kubeconfig());
    let (one, two) = tokio::try_join!(visit(setup()), visit(setup()))?;
    assert!(other.exited().await.success() && other.log().contains("1 passed"), "{}", other.log());

    assert!(one != two && !host.has::<ConfigMap>(&format!("{one}/a")).await?);
    let namespaces = host.list::<Namespace>().await?;
    let visitors = Vec::from_iter(
        namespaces.iter().filter(|namespace| namespace.name_any().starts_with("operator-test")),
    );
    assert!(
        visitors.len() == 3
            && visitors.iter().all(|namespace| namespace.metadata.deletion_timestamp.is_some())
    );
    assert_eq!(host.list::<CustomResourceDefinition>().await?.len(), 0);
    assert_eq!(host.list::<ClusterRole>().await?.len(), roles);
    assert_eq!(
        Vec::from_iter(host.list::<ConfigMap>().await?.iter().map(|page| page.name_any())),
        ["residents"]
    );
    Ok(())
}

#[tokio::test]
async fn an_existing_cluster_that_cannot_be_used_says_why() {
    let (folder, port) = (tempfile::tempdir().unwrap(), operator_testing::free_port().unwrap());
    let file = folder.path().join("kubeconfig");
    let start = async |kubeconfig: serde_json::Value| {
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        Cluster::builder().existing(&file).start().await
    };
    assert_has(start(json!({})).await, &["no current context"]);
    let clusters = json!([{"name": "gone", "cluster": {"server": format!("http://127.0.0.1:{port}")}}]);
    let contexts = json!([{"name": "gone", "context": {"cluster": "gone"}}]);
    let unreachable = json!({"current-context": "gone", "clusters": clusters, "contexts": contexts});
    assert_has(start(unreachable).await, &["cannot reach the existing cluster at http://127.0.0.1"]);
    assert_has(Cluster::builder().existing(&file).kubernetes("1.33").start().await, &["cannot be combined"]);
}

#[tokio::test]
async fn a_crd_of_an_existing_cluster_is_not_replaced_by_one_that_would_drop_its_fields() -> Outcome {
    let mut newer = serde_json::json!(<Order as kube::CustomResourceExt>::crd());
    newer["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["giftWrap"] =
        serde_json::json!({"type": "boolean"});
    let host = Cluster::builder().local().object(&newer).start().await?;
    for setup in
        [Cluster::builder().existing(host.kubeconfig()), Cluster::builder().as_found(host.kubeconfig(), None)]
    {
        assert_has(setup.crd::<Order>().start().await.map(drop), &["is left as it is", "v1 .spec.giftWrap"]);
    }
    let installed =
        host.get::<CustomResourceDefinition>(<Order as kube::CustomResourceExt>::crd_name()).await?;
    assert!(serde_json::json!(installed).to_string().contains("giftWrap"));
    Ok(())
}
