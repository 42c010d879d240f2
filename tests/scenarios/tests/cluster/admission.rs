//! `#[validate]` and `#[mutate]`, through the API server.

use std::collections::BTreeMap;

use k8s_openapi::api::core::v1::Pod;
use kube::api::{DeleteParams, ObjectMeta, Patch, PostParams};
use operator_core::Operation;
use operator_testing::programs::Program;
use serde::{Deserialize, Serialize};

use crate::support::*;

#[derive(Controller)]
struct Gate {
    shelves: Cache<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Gate {
    #[reconcile]
    async fn idle(&self, _: &Cx, _: &Shelf) -> Result<()> {
        Ok(())
    }

    #[mutate]
    async fn shout(&self, _: &AdmissionCx, widget: &mut Widget) -> Result<()> {
        widget.spec.value = widget.spec.value.replace('!', "LOUD");
        Ok(())
    }

    #[validate(operations = [create, update, delete], timeout = "30s")]
    async fn judge(&self, cx: &AdmissionCx, widget: &Widget, old: Option<&Widget>) -> Result<()> {
        let (user, old) = (cx.user().username.as_deref().unwrap_or_default(), old.map(|old| &old.spec.value));
        self.journal.note(format!(
            "{:?} {} from {old:?} by {user}, dry: {}",
            cx.operation(),
            widget.spec.value,
            cx.is_dry_run()
        ));
        for (position, shelf) in widget.spec.shelves.iter().enumerate() {
            if self.shelves.get(cx, shelf)?.is_none() && self.shelves.get_live(cx, shelf).await?.is_none() {
                cx.deny(format!("spec.shelves[{position}]"), format!("there is no Shelf {shelf}"));
            }
        }
        match widget.spec.value.as_str() {
            "precious" if cx.operation() == Operation::Delete => cx.deny("", "it is precious"),
            "odd" => cx.warn("that is\nan odd value"),
            "panic" => panic!("out of glue"),
            "error" => return Err("the ledger is away".into()),
            _ => {}
        }
        Ok(())
    }

    #[validate(labels = "strict", subresources = ["status"])]
    async fn hush(&self, cx: &AdmissionCx, _: &Widget) -> Result<()> {
        cx.subresource().into_iter().for_each(|name| cx.deny("", format!("its {name} is frozen")));
        Ok(())
    }

    #[validate(labels = "hang=open", timeout = "1s", fail_open)]
    async fn hang(&self, _: &AdmissionCx, _: &Widget) -> Result<()> {
        std::future::pending().await
    }

    #[validate(labels = "hang=closed", timeout = "1s")]
    async fn block(&self, _: &AdmissionCx, _: &Widget) -> Result<()> {
        std::thread::sleep(std::time::Duration::from_secs(3600));
        Ok(())
    }
}

async fn refusal(site: &Site, object: impl Serialize) -> String {
    site.apply(&object).await.unwrap_err().to_string()
}

fn labelled(name: &str, label: &str, value: &str) -> Widget {
    let mut widget = Widget::with(name, "plain");
    widget.labels_mut().insert(label.into(), value.into());
    widget
}

async fn kubectl(site: &Site, widget: Widget) -> String {
    let file = site.folder().join("widget.json");
    std::fs::write(&file, json!(widget).to_string()).unwrap();
    let mut command = std::process::Command::new(Program::KUBECTL.find().await.unwrap());
    command.args(["create", "--validate=false", "--filename"]).arg(file).env("HOME", site.folder());
    let kubectl = site.spawn(command).unwrap();
    kubectl.exited().await;
    kubectl.log()
}

/// Another holder has the Lease, so the operator's only replica never leads.
#[tokio::test]
async fn a_standby_is_told_all_about_a_write_and_allows_warns_or_denies() {
    let site = Site::new().await;
    let spec = json!({"holderIdentity": "another", "leaseDurationSeconds": 3600});
    site.put(json!({"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "metadata": {"name": "test"}, "spec": spec})).await;
    let standby = site.run(serving(site.operator::<Gate>().warm_standby(false))).await;

    site.widgets
        .create(&PostParams { dry_run: true, field_manager: None }, &Widget::with("a", "first"))
        .await
        .unwrap();
    site.widget("a", "first!").await;
    site.widget("a", "second").await;
    site.delete("a").await;
    assert_eq!(
        site.journal.entries(""),
        [
            "Create first from None by admin, dry: true",
            "Create firstLOUD from None by admin, dry: false",
            r#"Update second from Some("firstLOUD") by admin, dry: false"#,
            "Delete second from None by admin, dry: false",
        ]
    );

    site.put(Shelf::with("top", "")).await;
    let said = kubectl(&site, Widget::with("b", "odd").on(&["low", "top", "side"])).await;
    for line in [
        "Warning: that is an odd value",
        "* spec.shelves[0]: there is no Shelf low",
        "* spec.shelves[2]: there is no Shelf side",
    ] {
        assert!(said.contains(line) && !said.contains("shelves[1]"), "{said}");
    }
    site.widget("c", "precious").await;
    let kept = site.widgets.delete("c", &DeleteParams::default()).await.unwrap_err().to_string();
    assert!(kept.contains(r#""judge.gate.test" denied the request: it is precious"#), "{kept}");

    site.put(labelled("d", "strict", "")).await;
    let status = Patch::Merge(json!({"status": {"seen": "x"}}));
    site.widgets.patch_status("c", &Default::default(), &status).await.unwrap();
    assert!(
        site.widgets
            .patch_status("d", &Default::default(), &status)
            .await
            .unwrap_err()
            .to_string()
            .contains("its status is frozen")
    );

    let answered = r#"controller_runtime_webhook_requests_total{code="200",webhook="/validate-test-example-com-v1-widget/gate/judge"}"#;
    assert_eq!(series(&standby, answered).await, Some(site.journal.entries("").len() as f64));
    assert!(series(&standby, r#"controller_runtime_webhook_latency_seconds_count{webhook="/mutate-test-example-com-v1-widget"}"#).await > Some(0.0));
    assert!(!standby.leads().await);
}

#[tokio::test]
async fn a_hook_that_panics_fails_or_hangs_costs_only_its_own_request() {
    let site = Site::new().await;
    let operator = site.run(serving(site.operator::<Gate>())).await;
    let panicked = refusal(&site, Widget::with("a", "panic")).await;
    assert!(
        panicked.contains("denied the request: the hook panicked") && !panicked.contains("glue"),
        "{panicked}"
    );
    operator.logged("out of glue").await;
    assert_eq!(series(&operator, "controller_runtime_webhook_panics_total").await, Some(1.0));
    assert!(refusal(&site, Widget::with("a", "error")).await.contains("the ledger is away"));

    site.put(labelled("b", "hang", "open")).await;
    for _ in 0..3 {
        assert!(
            refusal(&site, labelled("c", "hang", "closed"))
                .await
                .contains(r#"failed calling webhook "block.gate.test""#)
        );
    }
    assert_eq!(site.put(Widget::with("a", "fine!")).await["spec"]["value"], "fineLOUD");

    // A finalizer can still be removed from an object that has since come to break a validation rule.
    let mut doomed = Widget::with("d", "plain").on(&["top"]);
    doomed.finalizers_mut().push("example.com/hold".into());
    site.put(Shelf::with("top", "")).await;
    site.put(doomed).await;
    site.delete("d").await;
    site.shelves.delete("top", &Default::default()).await.unwrap();
    site.settle().await.unwrap();
    let relabel = Patch::Merge(json!({"metadata": {"finalizers": null, "labels": {"a": "b"}}}));
    assert!(site.widgets.patch("d", &Default::default(), &relabel).await.is_err());
    site.patch("d", json!({"metadata": {"finalizers": null}})).await;
}

#[tokio::test]
async fn a_hook_waits_for_its_caches_and_an_object_that_does_not_decode_can_be_corrected() {
    let site = Site::new().await;
    let sized = |name: &str, size: u64| json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "metadata": {"name": name}, "spec": {"value": "v", "size": size}});
    site.put(sized("stored", 1 << 40)).await;
    let unlisted = site.inject(Requests::all().of::<Shelf>(), Fault::Stall);
    let operator = site.run(serving(site.operator::<Gate>())).await;

    let in_flight =
        r#"controller_runtime_webhook_requests_in_flight{webhook="/mutate-test-example-com-v1-widget"}"#;
    tokio::join!(site.put(sized("stored", 1)), async {
        until("the request waits", async || series(&operator, in_flight).await == Some(1.0)).await;
        assert_eq!(site.journal.entries(""), [""; 0]);
        drop(unlisted);
    });
    assert_eq!(site.journal.entries(""), [r#"Update v from Some("v") by admin, dry: false"#]);
    assert!(refusal(&site, sized("new", 1 << 40)).await.contains("spec.size: expected u32"));
}

/// A Pod type that omits most fields, and fills in a default `nodeSelector` when the request has none.
#[derive(Clone, Debug, Serialize, Deserialize, kube::Resource)]
#[resource(inherit = Pod)]
struct SlimPod {
    metadata: ObjectMeta,
    spec: SlimSpec,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct SlimSpec {
    containers: Vec<SlimContainer>,
    #[serde(default = "SlimSpec::usual_selector")]
    node_selector: BTreeMap<String, String>,
}

impl SlimSpec {
    fn usual_selector() -> BTreeMap<String, String> {
        [("filled".into(), "in".into())].into()
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct SlimContainer {
    name: String,
    image: String,
}

#[derive(Controller)]
struct Injector;

#[hooks]
impl Injector {
    #[mutate(operations = [create])]
    async fn inject(&self, _: &AdmissionCx, pod: &mut SlimPod) -> Result<()> {
        pod.spec.containers.iter_mut().for_each(|container| container.image.insert_str(0, "mirror/"));
        pod.spec.containers.insert(0, SlimContainer { name: "proxy".into(), image: "proxy".into() });
        Ok(())
    }
}

#[tokio::test]
async fn a_patch_touches_nothing_else_and_the_operators_own_pods_start_while_it_is_down() {
    let site = Site::new().await;
    site.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "shop"}})).await;
    let pod = |namespace: &str, labels: serde_json::Value| {
        let containers = json!([{"name": "app", "image": "app", "args": ["a"]}, {"name": "log", "image": "log", "tty": true, "stdin": true}]);
        let metadata = json!({"generateName": "pod-", "namespace": namespace, "labels": labels});
        let pod = serde_json::from_value(
            json!({"metadata": metadata, "spec": {"containers": containers, "hostname": "h"}}),
        )
        .unwrap();
        let pods = Api::<Pod>::namespaced(site.client(), namespace);
        async move { pods.create(&PostParams::default(), &pod).await.map(|pod| pod.spec.unwrap()) }
    };
    let mut expected = pod("shop", json!({})).await.unwrap();
    let operator = site.start::<Injector>().await;

    let mut mutated = pod("shop", json!({})).await.unwrap();
    assert_eq!(mutated.containers.remove(0).name, "proxy");
    expected
        .containers
        .iter_mut()
        .flat_map(|container| &mut container.image)
        .for_each(|image| image.insert_str(0, "mirror/"));
    assert_eq!(mutated, expected);
    site.settle().await.unwrap();
    assert_eq!(site.count(Requests::all().to("leases")), 0);

    operator.stop().await.unwrap();
    let own = json!({"app.kubernetes.io/name": "test", "control-plane": "controller-manager"});
    assert_eq!(pod("default", own.clone()).await.unwrap().containers.len(), 2);
    pod("kube-system", json!({})).await.unwrap();
    for (namespace, labels) in
        [("shop", own), ("default", json!({"app.kubernetes.io/name": "test"})), ("default", json!(null))]
    {
        let refusal = pod(namespace, labels).await.unwrap_err().to_string();
        assert!(refusal.contains("failed calling webhook"), "{refusal}");
    }
}

#[tokio::test]
async fn a_later_version_can_drop_a_webhook_and_a_wrong_declaration_is_named() {
    #[derive(Controller)]
    #[controller(name = "gate")]
    struct Smaller;

    #[hooks]
    impl Smaller {
        #[validate]
        async fn judge(&self, _: &AdmissionCx, _: &Widget) -> Result<()> {
            Ok(())
        }
    }

    #[derive(Controller)]
    struct Wrong;

    #[hooks]
    impl Wrong {
        #[mutate(operations = [delete])]
        async fn doomed(&self, _: &AdmissionCx, _: &mut Widget) -> Result<()> {
            Ok(())
        }

        #[validate(timeout = "31s")]
        async fn slow(&self, _: &AdmissionCx, _: &Widget) -> Result<()> {
            Ok(())
        }
    }

    let site = Site::new().await;
    site.start::<Gate>().await.stop().await.unwrap();
    site.start::<Smaller>().await;
    assert_eq!(site.put(labelled("a", "hang", "closed")).await["metadata"]["name"], "a");

    let mistakes = Cluster::run(&site, site.operator::<Wrong>()).await.unwrap_err().to_string();
    assert!(
        mistakes.contains("`doomed` with the operation `delete`")
            && mistakes.contains("`slow` with a `timeout`"),
        "{mistakes}"
    );
}

#[derive(Controller)]
struct Stricter;

#[hooks]
impl Stricter {
    #[mutate]
    async fn default_the_size(&self, _: &AdmissionCx, widget: &mut Widget) -> Result<()> {
        widget.spec.size.get_or_insert(1);
        Ok(())
    }

    #[validate]
    async fn judge(&self, cx: &AdmissionCx, widget: &Widget, old: Option<&Widget>) -> Result<()> {
        if old.is_some_and(|old| old.spec.shelves != widget.spec.shelves) {
            cx.deny("spec.shelves", "they cannot change");
        }
        if widget.name_any() == "guarded" && cx.user().username.as_deref() != Some("owner") {
            cx.deny("", "only its owner may write it");
        }
        if widget.finalizers().iter().any(|name| name.ends_with("/banned")) {
            cx.deny("metadata.finalizers", "that one is banned");
        }
        if widget.spec.value.is_empty() { Err("it needs a value".into()) } else { Ok(()) }
    }

    #[validate]
    async fn node(&self, _: &AdmissionCx, _: &k8s_openapi::api::core::v1::Node) -> Result<()> {
        Ok(())
    }
}

async fn patch_widget(site: &Site, name: &str, patch: Value) -> Result<(), String> {
    let patched = site.untyped::<Widget>().patch(name, &Default::default(), &Patch::Merge(patch)).await;
    patched.map(drop).map_err(|error| error.to_string())
}

#[tokio::test]
async fn an_update_of_finalizers_or_owners_is_denied_only_for_what_it_breaks_itself() {
    let site = Site::new().await;
    site.widget("empty", "").await;
    site.widget("guarded", "1").await;
    site.put(with(json!(Widget::with("huge", "1")), json!({"spec": {"size": 1u64 << 40}}))).await;
    site.start::<Stricter>().await;
    let owner = json!({"apiVersion": "v1", "kind": "Namespace", "name": "default", "uid": "1"});
    for name in ["empty", "huge"] {
        for metadata in [
            json!({"finalizers": ["example.com/a"]}),
            json!({"ownerReferences": [owner]}),
            json!({"finalizers": null}),
        ] {
            patch_widget(&site, name, json!({"metadata": metadata})).await.unwrap();
        }
    }
    patch_widget(&site, "guarded", json!({"metadata": {"finalizers": ["example.com/a"]}})).await.unwrap();
    let stripped = patch_widget(&site, "guarded", json!({"metadata": {"finalizers": null}})).await;
    assert!(stripped.unwrap_err().contains("only its owner"));
    let banned =
        patch_widget(&site, "empty", json!({"metadata": {"finalizers": ["example.com/banned"]}})).await;
    assert!(banned.unwrap_err().contains("that one is banned"));
    let more = json!({"metadata": {"finalizers": ["example.com/a"], "labels": {"a": "b"}}});
    assert!(patch_widget(&site, "empty", more).await.unwrap_err().contains("it needs a value"));
}

#[tokio::test]
async fn a_rule_on_what_may_change_holds_for_a_stored_object_that_does_not_decode() {
    let site = Site::new().await;
    site.put(with(json!(Widget::with("a", "1").on(&["top"])), json!({"spec": {"size": 1u64 << 40}}))).await;
    site.start::<Stricter>().await;
    let moved = patch_widget(&site, "a", json!({"spec": {"size": 1, "shelves": ["bottom"]}})).await;
    assert!(moved.unwrap_err().contains("they cannot change"));
    patch_widget(&site, "a", json!({"spec": {"size": 1, "value": "2"}})).await.unwrap();
}

#[tokio::test]
async fn a_node_can_join_while_no_replica_answers() {
    let site = Site::new().await;
    site.start::<Stricter>().await.stop().await.unwrap();
    site.put(object::<k8s_openapi::api::core::v1::Node>(json!({}))).await;
    assert!(refusal(&site, Widget::with("a", "1")).await.contains("failed calling webhook"));
}
