//! The webhooks, through a real API server.

use k8s_openapi::api::core::v1::Secret;
use kube::{CustomResourceExt, ResourceExt, api::Patch};
use operator_testing::{Binary, Cluster, Fault, Requests, Result};
use password::api::{v1::Password, v1alpha1};
use serde_json::json;

use crate::password;

fn old(name: &str, secret: Option<&str>, seconds: u32) -> v1alpha1::Password {
    v1alpha1::Password::new(
        name,
        v1alpha1::PasswordSpec { secret: secret.map(str::to_owned), seconds: Some(seconds) },
    )
}

#[tokio::test]
async fn the_webhooks_default_refuse_and_convert() -> Result {
    let cluster = Cluster::builder().local().operator(password::operator).start().await?;
    assert_eq!(
        cluster.apply(&old("first", None, 600)).await?["spec"],
        json!({"secret": "first", "seconds": 600})
    );
    let refusal = cluster.apply(&password("second", Some("first"), 600)).await.unwrap_err().to_string();
    assert!(
        refusal.contains("spec.secretName: the Password first has the Secret first already"),
        "{refusal}"
    );
    cluster.settle().await?;
    let stored = cluster.get::<Password>("first").await?;
    assert!(stored.status.unwrap().conditions.is_true("Ready") && cluster.has::<Secret>("first").await?);

    // When a field manager applies at another API version, the API server sends partial objects to the conversion
    // webhook.
    cluster
        .api::<v1alpha1::Password>()
        .patch("first", &Default::default(), &Patch::Merge(json!({"metadata": {"labels": {"a": "b"}}})))
        .await?;
    cluster.apply(&password("first", None, 900)).await?;
    let moved = cluster.get::<v1alpha1::Password>("first").await?;
    assert_eq!((json!(moved.spec), &*moved.labels()["a"]), (json!({"secret": "first", "seconds": 900}), "b"));
    assert!(moved.status.unwrap().conditions.is_true("Ready"));

    let mut unnamed = password("", None, 600);
    (unnamed.metadata.name, unnamed.metadata.generate_name) = (None, Some("db-".into()));
    let name = cluster.api::<Password>().create(&Default::default(), &unnamed).await?.name_any();
    cluster.wait_for::<Secret>(&name, |_| true).await?;

    let _deaf = cluster.inject(Requests::watches().of::<Password>(), Fault::Stall);
    cluster.apply(&password("third", Some("shared"), 600)).await?;
    let refusal = cluster.apply(&password("fourth", Some("shared"), 600)).await.unwrap_err().to_string();
    assert!(refusal.contains("the Password third"), "{refusal}");
    Ok(())
}

#[tokio::test]
async fn a_cold_start_lists_objects_that_are_stored_in_the_old_version() -> Result {
    let cluster = Cluster::builder()
        .local()
        .object(&v1alpha1::Password::crd())
        .object(&old("kept", Some("login"), 600))
        .start()
        .await?;
    let binary = env!("CARGO_BIN_EXE_password");
    let crds = std::process::Command::new(binary).arg("crds").output()?.stdout;
    cluster.apply_all(operator_testing::manifests::parse(&String::from_utf8_lossy(&crds), "crds")?).await?;

    cluster.run(Binary::new(binary)).await?;
    cluster.wait_for::<Secret>("login", |_| true).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Password>("kept").await?.spec.rotation.unwrap().every_seconds, 600);
    Ok(())
}
