//! What `plan` leaves undone, and what `migrate` keeps.

use std::process::Command;

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use kube::CustomResourceExt;

use crate::support::*;

async fn run(site: &Site, subcommand: &str) -> (Option<i32>, String) {
    let mut command = Command::new(SUBJECT);
    command.env("UNPLANNABLE", "1").arg(subcommand).arg("--kubeconfig").arg(site.kubeconfig());
    let output = tokio::task::spawn_blocking(move || command.output()).await.unwrap().unwrap();
    (output.status.code(), String::from_utf8([output.stdout, output.stderr].concat()).unwrap())
}

#[tokio::test]
async fn a_plan_lists_what_it_cannot_plan_and_does_none_of_it() {
    let site = Site::new().await;
    let file = site.folder().join("outside");
    site.widget("a", "raw").await;
    site.widget("b", file.to_str().unwrap()).await;

    let (code, text) = run(&site, "plan").await;
    let expected = [
        "`subject` is not plannable",
        "does not run the task `abort`",
        "write a file",
        "delete Widget default/a through `Raw`",
    ];
    assert!(code == Some(4) && expected.iter().all(|part| text.contains(part)), "{text}");
    assert!(!file.exists());
    let widgets = site.list::<Widget>().await.unwrap();
    assert!(widgets.len() == 2 && widgets.iter().all(|widget| widget.seen().is_none()));
}

#[tokio::test]
async fn a_migration_keeps_every_field_of_an_object_that_does_not_decode() {
    let mut crd = json!(Widget::crd());
    let versions = &mut crd["spec"]["versions"];
    versions[0]["schema"]["openAPIV3Schema"]["properties"]["spec"]["properties"]["newer"] =
        json!({"type": "string"});
    let mut old = with(versions[0].clone(), json!({"name": "v1beta1"}));
    *versions = json!([with(versions[0].clone(), json!({"storage": false})), old]);
    let site = Site::on(local().object(&crd)).await;
    let spec = json!({"value": "a", "shelves": [], "size": 1u64 << 40, "newer": "kept"});
    site.put(with(
        object::<Widget>(json!({"spec": spec})),
        json!({"apiVersion": "test.example.com/v1beta1"}),
    ))
    .await;
    assert!(site.widgets.get("a").await.is_err());

    (crd["spec"]["versions"][0]["storage"], old["storage"]) = (json!(true), json!(false));
    crd["spec"]["versions"][1] = old;
    site.put(&crd).await;
    let (code, text) = run(&site, "migrate").await;
    assert_eq!(code, Some(0), "{text}");

    let stored = site.stored::<Widget>().await;
    assert_eq!(stored["spec"], spec);
    assert_eq!(stored["metadata"]["managedFields"][0]["apiVersion"], "test.example.com/v1");
    assert_eq!(
        json!(site.get::<Crd>(Widget::crd_name()).await.unwrap().status)["storedVersions"],
        json!(["v1"])
    );
}
