//! The testing crate reads any manifest file that kubectl accepts, and gives it the same meaning.

use std::process::Command;

use operator_testing::{manifests, programs::Program};
use serde_json::{Value, json};

use crate::kinds::*;

#[tokio::test]
async fn each_file_has_the_objects_that_kubectl_finds_in_it() -> Outcome {
    let cluster = Cluster::builder().local().start().await?;
    let page =
        |name: &str| format!("apiVersion: v1\nkind: ConfigMap\nmetadata:\n  {name}\ndata:\n  text: hello\n");
    let files = [
        String::from_iter((0..1100).map(|number| format!("---\n{}", page(&format!("name: a{number}"))))),
        format!("\u{feff}{}---\n\u{feff}{}", page("name: a"), page("name: b")),
        "apiVersion: v1\nkind: ConfigMapList\nitems:\n- metadata: {name: a}\n- {apiVersion: v1, kind: ConfigMap, metadata: {name: b}}\n".into(),
        page("generateName: a-"),
    ];
    let essence = |object: &Value| {
        json!([
            object["apiVersion"],
            object["kind"],
            object["metadata"]["name"],
            object["metadata"]["generateName"],
            object["data"]
        ])
    };
    for text in &files {
        let file = cluster.folder().join("sample.yaml");
        std::fs::write(&file, text).unwrap();
        let mut kubectl = Command::new(Program::KUBECTL.find().await?);
        kubectl
            .args(["create", "--dry-run=client", "--validate=false", "--output=json", "--cache-dir=", "-f"])
            .arg(&file);
        let kubectl = cluster.spawn(kubectl)?;
        assert!(kubectl.exited().await.success(), "{}", kubectl.log());
        let [theirs, ours] = [manifests::parse(&kubectl.log(), "kubectl")?, manifests::read(&file)?];
        assert_eq!(Vec::from_iter(ours.iter().map(essence)), Vec::from_iter(theirs.iter().map(essence)));
    }
    let unnamed = manifests::parse(&files[3], "a sample")?.remove(0);
    assert_ne!(
        cluster.apply(&unnamed).await?["metadata"]["name"],
        cluster.apply(&unnamed).await?["metadata"]["name"]
    );
    Ok(())
}
