//! Reads and caches that cover only some of a kind's objects or fields.

use k8s_openapi::api::core::v1::{Namespace, Secret};
use kube::{
    api::{ObjectMeta, PartialObjectMeta},
    core::Expression,
};

use crate::support::*;

fn labelled(name: &str, namespace: &str, tier: &str) -> ConfigMap {
    let mut config_map = config_map(name, &[("body", "marker")]);
    config_map.labels_mut().insert("tier".into(), tier.into());
    config_map.metadata.namespace = Some(namespace.into());
    config_map
}

/// Looks up ConfigMaps by label or through an index. The Shelf's name chooses the method.
#[derive(Controller)]
struct Finder {
    configs: Cache<ConfigMap>,
    #[handle(by = |config| config.labels().get("tier").cloned())]
    by_tier: Index<ConfigMap, String>,
    journal: Given<Journal>,
}

#[hooks]
impl Finder {
    #[reconcile(concurrency = 1)]
    async fn find(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let web = Expression::Equal("tier".into(), "web".into());
        let found = match shelf.name_any().as_str() {
            "labels" => self.configs.select(cx, web),
            "local" => self.configs.select_in(cx, "default", web)?,
            "index" => self.by_tier.get(cx, &"web".into()),
            _ => self.by_tier.get(cx, &"marker".into()),
        };
        self.journal.note(format!("{} {}", shelf.name_any(), found.all()?.len()));
        Ok(())
    }
}

#[tokio::test]
async fn a_read_by_label_or_index_is_woken_only_by_objects_that_match_before_or_after() {
    let site = Site::new().await;
    site.apply_all(["labels", "local", "index", "marker"].map(|name| Shelf::with(name, ""))).await.unwrap();
    site.start::<Finder>().await;
    site.journal.has_many("", 4).await;
    let steps = [
        ("a", "default", "db"),
        ("a", "default", "web"),
        ("b", "kube-system", "web"),
        ("a", "default", "db"),
    ];
    for ((name, namespace, tier), count) in steps.into_iter().zip(1..) {
        site.put(labelled(name, namespace, tier)).await;
        site.put(labelled(&format!("marker-{count}"), "default", "marker")).await;
        site.journal.has(&format!("marker {count}")).await;
    }
    assert_eq!(site.journal.entries("labels"), ["labels 0", "labels 1", "labels 2", "labels 1"]);
    assert_eq!(site.journal.entries("index"), ["index 0", "index 1", "index 2", "index 1"]);
    assert_eq!(site.journal.entries("local"), ["local 0", "local 1", "local 0"]);
    assert_eq!(site.count(Requests::verb(Verb::List).to("configmaps")), 1);
}

/// A ConfigMap type that decodes only the metadata.
#[derive(kube::Resource, serde::Deserialize)]
#[resource(inherit = ConfigMap)]
struct Slim {
    metadata: ObjectMeta,
}

#[derive(Controller)]
struct Narrow {
    #[handle(labels = "tier in (web, cdn)", namespaces = ["default", "kube-system"])]
    web: Cache<ConfigMap>,
    #[handle(labels = "tier in (cdn,web)", namespaces = ["default", "kube-system"])]
    slim: Cache<Slim>,
    #[handle(fields = "metadata.name=b", own_namespace)]
    named: Cache<ConfigMap>,
    secrets: Cache<PartialObjectMeta<Secret>>,
    journal: Given<Journal>,
}

#[hooks]
impl Narrow {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        let outside = self.web.get(cx, Key::new("kube-public", "a")).map(drop).map_err(|error| error.kind());
        self.journal.note(format!("web {:?} {outside:?}", self.web.list(cx)));
        self.journal.note(format!("slim {:?}", self.slim.list(cx)));
        self.journal.note(format!("named {:?}", self.named.list(cx)));
        self.journal.note(format!("live {:?}", self.web.list_live(cx).await?));
        self.journal.note(format!("secrets {:?}", self.secrets.list(cx)));
        Ok(())
    }

    #[reconcile(labels = "tier in (web,cdn)", own_namespace)]
    async fn run(&self, _: &Cx, config: &ConfigMap) -> Result<()> {
        self.journal.note(format!("reconcile {}", Key::of(config)));
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, config: &Gone<ConfigMap>) -> Result<()> {
        self.journal.note(format!("gone {}", config.key()));
        Ok(())
    }
}

#[tokio::test]
async fn a_narrowed_cache_holds_only_what_it_selects_and_equal_selectors_share_a_watch() {
    let site = Site::new().await;
    for (name, namespace, tier) in [
        ("a", "default", "web"),
        ("b", "default", "db"),
        ("b", "kube-system", "cdn"),
        ("a", "kube-public", "web"),
    ] {
        site.put(labelled(name, namespace, tier)).await;
    }
    site.put(json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "stringData": {"key": "marker"}})).await;
    site.start::<Narrow>().await;
    site.journal.has("reconcile").await;
    site.put(labelled("a", "default", "db")).await;
    site.journal.has("gone").await;
    let both = r#"["default/a", "kube-system/b"]"#;
    let expected = [
        &format!("web {both} Err(NotWatched)"),
        &format!("slim {both}"),
        r#"named ["default/b"]"#,
        &format!("live {both}"),
        r#"secrets ["default/key"]"#,
        "reconcile default/a",
        "gone default/a",
    ];
    assert_eq!(site.journal.entries(""), expected);
    let lists = site.requests(Requests::verb(Verb::List).to("configmaps"));
    assert_eq!(lists.len(), 3 + 2, "three watches, and the live list");
    assert!(lists.iter().all(|list| list.namespace().is_some()));
    assert!(
        site.requests(Requests::all().to("secrets"))
            .iter()
            .all(|request| request.accept().contains("as=PartialObjectMetadata"))
    );
}

#[derive(Controller)]
struct Mistaken {
    #[handle(labels = "tier web")]
    _labels: Cache<Widget>,
    #[handle(namespaces = ["default"])]
    _scope: Cache<Shelf>,
    _index: Index<Widget, String>,
    _raw: Raw<Widget>,
    _no_kinds: OwnedSet,
    #[handle(kinds = ["Deployment"], groups = ["apps/v1"])]
    _misspelt: OwnedSet,
    #[handle(retain, recreate, escalate)]
    _options: Owned<ConfigMap>,
}

#[hooks]
impl Mistaken {
    #[reconcile(labels = "tier", ready_condition = "Ready", error_condition = "Ready")]
    async fn run(&self, _: &Cx, _: &Widget) -> Result<()> {
        Ok(())
    }

    #[finalize("test.example.com/stuck")]
    async fn finalize(&self, _: &Cx, _: &Widget) -> Result<Cleanup> {
        Ok(Cleanup::Done)
    }
}

#[tokio::test]
async fn every_wrong_declaration_is_refused_before_any_request() {
    let nowhere = kube::Config::new(
        format!("http://127.0.0.1:{}", operator_testing::free_port().unwrap()).parse().unwrap(),
    );
    let operator = Operator::new("test").controller::<Mistaken>();
    let error = operator.run(nowhere, std::future::pending()).await.unwrap_err().to_string();
    let expected = [
        "is not a label selector",
        "cluster-scoped",
        "with no key",
        "with no verb",
        "states no kinds",
        "\"Deployment\". Write a kind as its lower-case plural",
        "\"apps/v1\". Name each group in full, with no version",
        "both `retain` and `recreate`",
        "writes no roles or bindings",
        "both `ready_condition` and `error_condition`",
        "keep the finalizer for good",
    ];
    assert!(
        error.lines().count() == expected.len()
            && error.lines().zip(expected).all(|(line, text)| line.contains(text)),
        "{error}"
    );
}

#[derive(Controller)]
struct Landlord(Given<Journal>);

#[hooks]
impl Landlord {
    #[reconcile]
    async fn each(&self, _: &Cx, namespace: &Namespace) -> Result<()> {
        self.0.note(namespace.name_any());
        Ok(())
    }

    #[reconcile_all(group_by = |widget| widget.namespace().map(Key::cluster))]
    async fn group(&self, _: &Cx, widgets: &Group<Widget, Key<Namespace>>) -> Result<()> {
        self.0.note(widgets.key().name());
        Ok(())
    }
}

#[tokio::test]
async fn no_hook_runs_for_a_namespace_that_is_not_watched() {
    let site = Site::with_kinds(local().second_pass(false)).await;
    site.run(site.operator::<Landlord>().watch_namespace("default")).await;
    site.settle().await.unwrap();
    site.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "elsewhere"}})).await;
    site.settle().await.unwrap();
    assert_eq!(site.journal.entries(""), ["default"; 2]);
}
