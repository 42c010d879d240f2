//! `generate`, with the real kustomize, Helm and API server.

use std::fs;

use k8s_openapi::{
    api::apps::v1::Deployment,
    apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition,
};
use operator_testing::{Cluster, manifests, programs::Program};
use serde_json::{Value, json};

use crate::support::*;

/// Normalizes manifests for comparison: sorts the objects, drops what kustomize and Helm omit or add, and writes `1.0`
/// as `1`.
fn comparable(yaml: &str) -> Vec<String> {
    let mut objects = manifests::parse(yaml, "the output").unwrap();
    objects.retain(|object| object["kind"] != "Namespace");
    for metadata in objects.iter_mut().filter_map(|object| object["metadata"].as_object_mut()) {
        metadata.retain(|_, value| *value != json!({"helm.sh/resource-policy": "keep"}));
    }
    let mut texts =
        Vec::from_iter(objects.iter().map(|object| format!("{object:#}").replace(".0,\n", ",\n")));
    texts.sort();
    texts
}

#[tokio::test]
async fn kustomize_and_helm_give_what_manifests_prints_and_the_server_takes_it() {
    let cluster = Cluster::builder().local().start().await.unwrap();
    for name in ["router", "inventory"] {
        let (output, binary) = (cluster.folder().join(name), build(checkout(), name).await);
        succeeds(cli(checkout(), &["generate", "--package", name, "--output", output.to_str().unwrap()]))
            .await;
        let image = format!("{name}:{}", env!("CARGO_PKG_VERSION"));
        let printed = async |flags: &[&str]| {
            comparable(
                &succeeds(command(&binary, checkout(), &[&["manifests", "--image", &image], flags].concat()))
                    .await,
            )
        };
        let kustomized = succeeds(
            tool(Program::KUBECTL, &cluster, &["kustomize", &format!("{name}/config/default")]).await,
        )
        .await;
        assert_eq!(comparable(&kustomized), printed(&[]).await);
        apply(&cluster, &kustomized, &[]).await;
        let samples = succeeds(
            tool(Program::KUBECTL, &cluster, &["kustomize", &format!("{name}/config/samples")]).await,
        )
        .await;
        assert!(comparable(&samples).len() >= 3);

        // Render the chart for the namespace `no`, which YAML would read as a boolean if it were not quoted.
        let chart = format!("{name}/charts/{name}");
        succeeds(tool(HELM, &cluster, &["lint", "--strict", &chart]).await).await;
        let templated =
            succeeds(tool(HELM, &cluster, &["template", &chart, "--namespace", "no"]).await).await;
        assert_eq!(comparable(&templated), printed(&["--namespace", "no"]).await);
        cluster
            .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "no"}}))
            .await
            .unwrap();
        apply(&cluster, &templated, &[]).await;
    }
}

#[tokio::test]
async fn a_release_takes_every_value_keeps_text_as_text_and_leaves_its_crds() {
    let project = Project::new("charted-shop", &["--kind", "Backup"]).await;
    let doc = "Such as {{ .Release.Name }} or {{{ fail }}}.";
    project.edit("src/api/backup.rs", "The text to publish.", doc);
    let settings = "image = \"registry.example.com:5000/shop\"\nflags = [\"--watch-namespace=default\", \"--log-format\", \"json\"]";
    project.edit(
        "Cargo.toml",
        "[package.metadata.operator]",
        &format!("[package.metadata.operator]\n{settings}"),
    );
    succeeds(project.cli(&["generate"])).await;

    let cluster = Cluster::builder().local().start().await.unwrap();
    let pod = json!({
        "affinity": {"podAntiAffinity": {}}, "imagePullSecrets": [{"name": "pull"}], "nodeSelector": {"disk": "ssd", "kubernetes.io/os": "linux"},
        "priorityClassName": "high", "tolerations": [{"operator": "Exists"}], "volumes": [{"name": "scratch", "emptyDir": {}}],
    });
    let mut values = json!({
        "image": {"tag": "7", "pullPolicy": "Never"}, "replicaCount": 3, "extraArgs": ["--log-level=debug"],
        "extraEnv": [{"name": "A", "value": "on"}], "resources": {"limits": {"memory": "1Gi"}}, "podAnnotations": {"a": "b"},
        "volumeMounts": [{"name": "scratch", "mountPath": "/tmp"}], "serviceAccount": {"annotations": {"c": "d"}},
    });
    values.as_object_mut().unwrap().extend(pod.as_object().unwrap().clone());
    project.write("values.json", &values.to_string());
    let [chart, values] =
        ["charts/charted-shop", "values.json"].map(|path| project.folder.join(path).display().to_string());
    fails(
        tool(HELM, &cluster, &["template", &chart, "--set-json", "image.tag=1.10"]).await,
        &["put quotes around"],
    )
    .await;
    let install =
        ["install", "shop", &chart, "--values", &values, "--namespace", "shop", "--create-namespace"];
    succeeds(tool(HELM, &cluster, &install).await).await;

    let spec = &json!(cluster.get::<Deployment>("shop/charted-shop").await.unwrap())["spec"];
    let container = &spec["template"]["spec"]["containers"][0];
    pod.as_object()
        .unwrap()
        .iter()
        .for_each(|(field, value)| assert_eq!(spec["template"]["spec"][field], *value));
    let found = [
        &spec["replicas"],
        &spec["template"]["metadata"]["annotations"]["a"],
        &container["image"],
        &container["imagePullPolicy"],
        &container["args"][0],
        &container["args"][1],
        &container["args"][5],
        &container["env"][2]["value"],
        &container["resources"]["limits"]["memory"],
        &container["volumeMounts"][0]["name"],
    ];
    let expected = json!([
        3,
        "b",
        "registry.example.com:5000/shop:7",
        "Never",
        "--watch-namespace=default",
        "--log-format=json",
        "--log-level=debug",
        "on",
        "1Gi",
        "scratch",
    ]);
    assert_eq!(Value::from_iter(found.map(Value::clone)), expected);

    succeeds(tool(HELM, &cluster, &["uninstall", "shop", "--namespace", "shop"]).await).await;
    let crd = cluster.get::<CustomResourceDefinition>("backups.shop.example.com").await.unwrap();
    assert!(json!(crd).to_string().contains(doc) && crd.metadata.deletion_timestamp.is_none());
}

#[tokio::test]
async fn check_names_what_is_stale_and_no_file_of_the_users_is_touched() {
    let project = Project::new("stale-shop", &["--kind", "Backup"]).await;
    project.edit(
        "src/main.rs",
        "ExitCode {",
        "ExitCode {\n    std::env::var(\"CARGO_TARGET_DIR\").unwrap();",
    );
    project.write("config/rbac/role.yaml", "# mine\n");
    fails(
        project.cli(&["generate"]),
        &["nothing was changed", "config/rbac/role.yaml was not written by this"],
    )
    .await;
    assert!(!project.folder.join("charts").exists());
    fs::remove_file(project.folder.join("config/rbac/role.yaml")).unwrap();
    fails(project.cli(&["generate", "--check"]), &["missing config/rbac/role.yaml"]).await;

    succeeds(project.cli(&["generate"])).await;
    project.write("config/default/kustomization.yaml", "# mine\n");
    project.write("config/manager/copy.yaml", &project.read("config/manager/manager.yaml"));
    project.write("config/rbac/role.yaml", &project.read("config/rbac/role.yaml").replace('\n', "\r\n"));
    let mut check = project.cli(&["generate", "--check"]);
    check.env("WATCH_NAMESPACE", "elsewhere");
    succeeds(check).await;

    project.edit(
        "src/controllers/backup.rs",
        "    status:",
        "    pub secrets: Cache<k8s_openapi::api::core::v1::Secret>,\n    status:",
    );
    fs::remove_file(project.folder.join("samples/backup.yaml")).unwrap();
    let before = project.files();
    let stale = [
        "differs config/rbac/role.yaml",
        "differs charts/stale-shop/templates/role.yaml",
        "left over config/samples/backup.yaml",
    ];
    fails(project.cli(&["generate", "--check"]), &stale).await;
    assert_eq!(project.files(), before);
    succeeds(project.cli(&["generate"])).await;
    succeeds(project.cli(&["generate", "--check"])).await;
    assert!(
        project.read("config/rbac/role.yaml").contains("- secrets\n")
            && project.folder.join("config/manager/copy.yaml").exists()
    );
    assert_eq!(project.read("config/default/kustomization.yaml"), "# mine\n");

    // The CRD that was written last has a field that the type now lacks.
    let crd = fs::read_dir(project.folder.join("config/crd/bases")).unwrap().next().unwrap().unwrap().path();
    fs::write(&crd, fs::read_to_string(&crd).unwrap().replace(" configMap:", " archive:")).unwrap();
    let before = project.files();
    fails(project.cli(&["generate"]), &["nothing was changed", "status.archive in v1", "--accept-unsafe"])
        .await;
    assert_eq!(project.files(), before);
    succeeds(project.cli(&["generate", "--accept-unsafe"])).await;
    succeeds(project.cli(&["generate", "--check"])).await;

    project.edit("Cargo.toml", "# image =", "imgae =");
    fails(project.cli(&["generate"]), &["[package.metadata.operator]", "unknown field `imgae`"]).await;
}
