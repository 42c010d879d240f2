//! Types from other projects' CRDs, and cluster-scoped kinds.

use operator_testing::{Cluster, manifests};
use serde_json::{Value, json};

use crate::support::*;

fn crd(kind: &str, scope: &str, properties: Value) -> Value {
    let (plural, schema) =
        (format!("{}s", kind.to_lowercase()), json!({"type": "object", "properties": properties}));
    let version = |name: &str, is_stored: bool| json!({"name": name, "served": true, "storage": is_stored, "subresources": {"status": {}}, "schema": {"openAPIV3Schema": schema}});
    json!({
        "apiVersion": "apiextensions.k8s.io/v1", "kind": "CustomResourceDefinition", "metadata": {"name": format!("{plural}.net.example.org")},
        "spec": {
            "group": "net.example.org", "scope": scope, "names": {"kind": kind, "plural": plural},
            "versions": [version("v1beta1", false), version("v1", true)],
        },
    })
}

fn object(properties: Value) -> Value {
    json!({"type": "object", "properties": properties})
}

/// A kind with names and descriptions that would break Rust or Markdown, and with each form that a schema can take.
fn route() -> Value {
    let (text, time) = (json!({"type": "string"}), json!({"type": "string", "format": "date-time"}));
    let open = |mut schema: Value| {
        schema["x-kubernetes-preserve-unknown-fields"] = json!(true);
        schema
    };
    let parent = object(json!({"name": text}));
    let mut spec = object(json!({
        "host": {"type": "string", "pattern": "^[a-z]+\\.com$", "description": "The host to serve."},
        "weight": {"type": "integer", "format": "int32", "default": 1},
        "mode": {
            "type": "string", "enum": ["fast", "FAST", "", "*", "1.2", "Self", "Unlisted", "\")] A } fn injected() {"],
            "description": "As in [this] or <that>:\n\n\tpanic!()\n\n```\npanic!()\n```\n*/ [[ kind ]] \u{202e}\rhttps://example.org",
        },
        "type": text, "self": text, "$": text, "a\"b\\": text, "3d": text, "größe": text, "tlsKey": text, "tls_key": text,
        "fooBar": object(json!({"a": text})),
        "foo": object(json!({"bar": object(json!({"b": {"type": "integer"}}))})),
        "spec": object(json!({"c": {"type": "number"}})),
        "parent": parent,
        "port": {"x-kubernetes-int-or-string": true},
        "memory": {"x-kubernetes-int-or-string": true, "pattern": "^[0-9]+(Mi)?$"},
        "grid": {"type": "array", "items": {"type": "array", "items": {"type": "boolean", "nullable": true}}},
        "byZone": {"type": "object", "additionalProperties": {"type": "array", "items": object(json!({"d": text}))}},
        "any": open(json!({})),
        "values": open(object(json!({"known": text}))),
    }));
    spec["properties"]["backup"] = json!({"type": "string", "nullable": true});
    spec["required"] = json!(["backup", "host", "weight"]);
    let mut condition = object(
        json!({"type": text, "status": text, "reason": text, "message": text, "lastTransitionTime": time}),
    );
    condition["required"] = json!(["type", "status"]);
    let conditions = json!({"type": "array", "items": condition, "x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": ["type"]});
    let mut route = crd(
        "TLSRoute",
        "Namespaced",
        json!({"spec": spec, "status": object(json!({"conditions": conditions, "parent": parent}))}),
    );
    route["spec"]["versions"][1]["schema"]["openAPIV3Schema"]["x-kubernetes-preserve-unknown-fields"] =
        json!(true);
    route
}

/// A cluster-scoped kind with no spec.
fn class() -> Value {
    crd("RouteClass", "Cluster", json!({"driver": {"type": "string"}}))
}

const CONTROLLER: &str = r#"
use operator_core::prelude::*;

use crate::api::{self, tls_route::*};

#[derive(Controller)]
pub struct TLSRouteController {
    classes: Cache<api::RouteClass>,
    writer: Writer<api::RouteClass>,
    copies: Owned<TLSRoute>,
    status: StatusWriter<TLSRoute>,
}

#[hooks]
impl TLSRouteController {
    #[reconcile]
    async fn accept(&self, cx: &Cx, route: &TLSRoute) -> Result<()> {
        if self.classes.get(cx, Key::cluster("plain"))?.is_none() {
            let mut class = api::RouteClass { driver: Some("plain".into()), ..Default::default() };
            class.metadata.name = Some("plain".into());
            self.writer.apply(cx, class).await?;
        }
        if route.name_any() != "copy" {
            self.copies.apply(cx, route, TLSRoute::new("copy", route.spec.clone())).await?;
        }
        let conditions = Conditions::new().with("Accepted", true, "Valid", "");
        let status = TLSRouteStatus { conditions, parent: route.spec.parent.clone() };
        Ok(self.status.set(cx, route, status).await?)
    }
}
"#;

const TESTS: &str = r#"
use operator_testing::{Cluster, Harness, Result};
use routed_shop::{api::tls_route::*, operator};
use serde_json::{Value, json};

fn route(spec: &Value) -> Value {
    json!({"apiVersion": "net.example.org/v1", "kind": "TLSRoute", "metadata": {"name": "a"}, "spec": spec})
}

#[tokio::test]
async fn every_field_survives_every_handle() -> Result {
    let spec: Value = include_str!("spec.json").parse().unwrap();
    let cluster = Cluster::start(operator).await?;
    cluster.apply(&route(&spec)).await?;
    cluster.settle().await?;
    let copy = cluster.get::<TLSRoute>("copy").await?;
    assert_eq!(json!(copy.spec), spec);
    assert!(copy.status.unwrap().conditions.is_true("Accepted"));
    Ok(())
}

#[test]
fn the_harness_has_the_crd_and_a_newer_object_decodes() -> Result {
    let mut newer = route(&json!({"host": "a.com", "backup": null, "mode": "newer", "added": 1}));
    assert!(Harness::new(operator)?.apply(&newer).is_err());
    newer["status"] = json!({"conditions": [{"type": "Ready", "status": "True"}]});
    newer["extra"] = json!("kept");
    let newer: TLSRoute = serde_json::from_value(newer).unwrap();
    assert_eq!(json!(newer)["extra"], "kept");
    assert_eq!(json!(newer.spec).get("backup"), Some(&Value::Null));
    assert_eq!(newer.spec.mode, Some(TLSRouteMode::Unlisted("newer".into())));
    assert!(newer.status.unwrap().conditions.is_true("Ready"));
    Ok(())
}
"#;

#[tokio::test]
async fn the_types_pass_the_projects_checks_work_with_the_handles_and_follow_a_newer_crd() {
    let project = Project::new("routed-shop", &["--kind", "Backup", "--cluster-scoped"]).await;
    let yaml = |object: Value| format!("---\n{}", serde_saphyr::to_string(&object).unwrap());
    let namespace = json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "net"}});
    project.write(
        "bundle.yaml",
        &format!("\u{feff}{}", [namespace, route(), class()].map(yaml).concat()).replace('\n', "\r\n"),
    );
    let cli = async |line: &str| succeeds(project.cli(&Vec::from_iter(line.split(' ')))).await;
    cli("add controller --external --crd bundle.yaml --kind TlsRoute").await;
    cli("add types --crd bundle.yaml --kind RouteClass").await;
    cli("add controller --kind RouteClass").await;
    cli("add controller --kind Zone --cluster-scoped --aggregate --init").await;
    assert_has(
        &project.read("src/api/tls_route.rs"),
        &["/// The host to serve.\n pub host: String,", "pub weight: Option<i32>,"],
    );
    assert_has(&project.read("samples/tls_route.yaml"), &["host: example.com"]);

    let spec = json!({
        "host": "a.com", "weight": 2, "mode": "\")] A } fn injected() {", "type": "a", "self": "b", "$": "c", "a\"b\\": "d", "3d": "e",
        "größe": "f", "tlsKey": "g", "tls_key": "h", "fooBar": {"a": "i"}, "foo": {"bar": {"b": 1}}, "spec": {"c": 0.5},
        "parent": {"name": "j"}, "port": "http", "memory": 1u64 << 40, "grid": [[true, null]], "byZone": {"k": [{"d": "l"}]},
        "backup": null, "any": [1, {"m": "n"}], "values": {"known": "o", "other": {"p": 1}},
    });
    project.write("src/controllers/tls_route.rs", CONTROLLER);
    project.write("tests/tls_route.rs", TESTS);
    project.write("tests/spec.json", &spec.to_string());
    succeeds(command(
        "rustfmt",
        &project.folder,
        &["--edition=2024", "src/controllers/tls_route.rs", "tests/tls_route.rs"],
    ))
    .await;
    let passed = project.check().await;
    assert!(passed.len() == 10 && passed.contains(&"every_field_survives_every_handle".into()), "{passed:?}");
    assert_has(&cli("dev --once").await, &["copy", "plain", "message of first-backup: Hello"]);

    let printed = succeeds(command(
        build(&project.folder, "routed-shop").await,
        &project.folder,
        &["manifests", "--image=a"],
    ))
    .await;
    let mut crds = manifests::parse(&printed, "manifests").unwrap();
    crds.retain(|object| object["kind"] == "CustomResourceDefinition");
    let scopes =
        Vec::from_iter(crds.iter().map(|crd| [&crd["spec"]["names"]["kind"], &crd["spec"]["scope"]]));
    assert_eq!(json!(scopes), json!([["Backup", "Cluster"], ["Zone", "Cluster"]]));

    assert_has(&cli("update types --crd bundle.yaml").await, &["the types are current"]);
    let newer =
        crd("RouteClass", "Cluster", json!({"driver": {"type": "string"}, "tier": {"type": "integer"}}));
    let cluster = Cluster::builder().local().object(&newer).start().await.unwrap();
    let said =
        cli(&format!("update types --from-cluster --kubeconfig {}", cluster.kubeconfig().display())).await;
    assert_has(
        &said,
        &["changed src/api/route_class.rs\n changed external-crds/routeclasss.net.example.org.yaml\n"],
    );
    assert_has(&project.read("src/api/route_class.rs"), &["pub tier: Option<i64>"]);
    assert_has(&cli("update types").await, &["the types are current"]);
    std::fs::remove_dir_all(project.folder.join("external-crds")).unwrap();
    fails(project.cli(&["update", "types"]), &["has no copy of the CRD"]).await;
    assert_has(&cli("update types --crd bundle.yaml").await, &["created external-crds/tlsroutes"]);
}

#[tokio::test]
async fn a_file_that_does_not_serve_is_refused_with_the_reason_and_changes_nothing() {
    let project = Project::new("shop", &["--kind", "Backup"]).await;
    let edited = |pointer: &str, value: Value| {
        let mut crd = class();
        *crd.pointer_mut(pointer).unwrap() = value;
        crd.to_string()
    };
    let schema = "/spec/versions/1/schema/openAPIV3Schema";
    let cases: [(String, &[&str], &str); 10] = [
        (
            class().to_string(),
            &["--kind", "Gateway"],
            "has no Gateway. Choose one of its kinds:\n- RouteClass, in net.example.org",
        ),
        (format!("{}{}", class(), route()), &[], "has several kinds. Pass --kind"),
        (project.read("samples/backup.yaml"), &[], "has no CustomResourceDefinition"),
        ("a: [".into(), &[], "crd.yaml, line 1"),
        (edited(schema, Value::Null), &[], "has no schema for v1"),
        (
            edited(schema, json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})),
            &[],
            "has no schema for v1",
        ),
        (
            edited(schema, object(json!({"mode": {"type": "string", "enum": [true]}}))),
            &[],
            "the enum of `mode`",
        ),
        (class().to_string(), &["--api-version", "v2"], "one of: v1beta1, v1"),
        (edited("/spec/group", json!("../../a")), &[], "at /spec/group"),
        (edited("/spec/names/kind", json!("Backup")), &[], "src/api/backup.rs has a `Backup`"),
    ];
    for (text, flags, reason) in cases {
        project.write("crd.yaml", &text);
        let before = project.files();
        fails(
            project.cli(&[&["add", "controller", "--external", "--crd", "crd.yaml"], flags].concat()),
            &[reason],
        )
        .await;
        assert_eq!(project.files(), before);
    }
    fails(project.cli(&["update", "types"]), &["cargo operator add types"]).await;
    fails(project.cli(&["add", "controller", "--external", "--kind", "Gateway"]), &["Pass --crd FILE"]).await;
}

#[tokio::test]
async fn a_cluster_of_the_users_keeps_the_crd_that_it_has() {
    let installed =
        crd("RouteClass", "Cluster", json!({"driver": {"type": "string"}, "tier": {"type": "integer"}}));
    let theirs = Cluster::builder().local().object(&installed).start().await.unwrap();
    let visit = Cluster::builder().as_found(theirs.kubeconfig(), None).start().await.unwrap();
    visit.install_external_crds(&[class(), route()]).await.unwrap();
    let crds = json!(theirs.list::<k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition>().await.unwrap());
    assert_eq!(
        (crds[0]["spec"]["versions"].clone(), &crds[1]["spec"]["names"]["kind"]),
        (installed["spec"]["versions"].clone(), &json!("TLSRoute"))
    );
}
