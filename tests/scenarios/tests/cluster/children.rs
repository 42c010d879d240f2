//! Applying and pruning children. The operator never overwrites or deletes an object that is not its own child.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Secret};

use crate::support::*;

fn pages(names: &str) -> Vec<ConfigMap> {
    names.split_whitespace().map(|name| config_map(name, &[("by", "parent")])).collect()
}

async fn names(site: &Site) -> Vec<String> {
    site.configs.list(&Default::default()).await.unwrap().iter().map(|config| config.name_any()).collect()
}

/// Gives each Shelf, which is cluster-scoped, the child ConfigMaps that the Shelf's value names.
#[derive(Controller)]
struct Parent(Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Parent {
    #[reconcile(backoff = "1h")]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let result = self.0.apply_only(cx, shelf, pages(&shelf.spec.value)).await;
        self.1.note(format!(
            "parent {:?}: {:?}",
            shelf.spec.value,
            result.map(|all| all.len()).map_err(|error| error.to_string())
        ));
        Ok(())
    }
}

/// A second controller, which gives each Shelf one more child.
#[derive(Controller)]
struct Aunt(Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Aunt {
    #[reconcile]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        self.0.apply(cx, shelf, config_map("aunts", &[("by", "aunt")])).await?;
        self.1.note("aunt");
        Ok(())
    }
}

#[tokio::test]
async fn these_and_no_others_prunes_what_was_dropped_even_during_downtime_and_only_our_own() {
    let site = Site::new().await;
    let uid = site.put(Shelf::with("top", "a b c")).await["metadata"]["uid"].clone();
    let mut by_hand = json!(config_map("by-hand", &[]));
    by_hand["metadata"]["ownerReferences"] = json!([{"apiVersion": "test.example.com/v1", "kind": "Shelf", "name": "top", "uid": uid, "controller": true}]);
    site.put(by_hand).await;
    let operator = site.run(site.operator::<Parent>().controller::<Aunt>()).await;
    site.journal.has("aunt").await;
    site.journal.has(r#"parent "a b c": Ok(3)"#).await;
    site.put(Shelf::with("top", "a c")).await;
    site.journal.has(r#"parent "a c": Ok(2)"#).await;
    site.settle().await.unwrap();
    assert_eq!(names(&site).await, ["a", "aunts", "by-hand", "c"]);
    operator.stop().await.unwrap();

    site.put(Shelf::with("top", "")).await;
    site.start::<Parent>().await;
    site.journal.has(r#"parent "": Ok(0)"#).await;
    site.settle().await.unwrap();
    assert_eq!(names(&site).await, ["aunts", "by-hand"]);
}

#[tokio::test]
async fn a_name_that_is_not_ours_is_an_error_that_names_it_even_if_the_cache_has_not_seen_it() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "old")).await;
    let _deaf = site.inject(resumed_watches_of("configmaps"), Fault::Stall);
    site.run(site.operator::<Parent>().controller::<Aunt>()).await;
    site.journal.has("aunt").await;
    site.journal.has(r#"parent "old": Ok(1)"#).await;
    site.put(config_map("theirs", &[("by", "them")])).await;
    let cases = [
        ("low", "old", "ConfigMap default/old: it belongs to Shelf top"),
        ("top", "old aunts", "ConfigMap default/aunts: the controller test/aunt applies it"),
        ("top", "old theirs new", "ConfigMap default/theirs: it exists, and Shelf top does not own it"),
    ];
    for (shelf, value, error) in cases {
        site.put(Shelf::with(shelf, value)).await;
        site.journal.has(&format!(r#"parent {value:?}: Err("cannot write {error}"#)).await;
    }
    assert_eq!(names(&site).await, ["aunts", "new", "old", "theirs"]);
    for (name, by) in [("theirs", "them"), ("aunts", "aunt")] {
        assert_eq!(site.configs.get(name).await.unwrap().data.unwrap()["by"], by);
    }
}

#[tokio::test]
async fn a_child_that_is_deleted_before_the_watch_shows_it_is_made_again() {
    let site = Site::new().await;
    site.start::<Parent>().await;
    for (name, misses_the_events) in [("a", false), ("b", true)] {
        site.logged("init is done").await;
        let deaf = site.inject(resumed_watches_of("configmaps"), Fault::Stall);
        site.put(Shelf::with(name, name)).await;
        site.journal.has(&format!("parent {name:?}")).await;
        site.configs.delete(name, &Default::default()).await.unwrap();
        if misses_the_events {
            site.expire_watches(Requests::all());
        }
        drop(deaf);
        until("it is there again", async || site.configs.get(name).await.is_ok()).await;
    }
}

#[derive(Controller)]
struct Overreaching(Owned<Shelf>, Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Overreaching {
    #[reconcile(labels = "!ignored")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let mut far = config_map("far", &[]);
        far.metadata.namespace = Some("kube-system".into());
        let errors = [
            self.0.apply(cx, widget, Shelf::with("top", "")).await.err(),
            self.1.apply(cx, widget, far).await.err(),
        ];
        errors.iter().flatten().for_each(|error| _ = self.2.note(error.to_string()));
        Ok(())
    }
}

#[tokio::test]
async fn a_child_that_could_be_left_behind_or_strays_into_another_namespace_is_refused() {
    let site = Site::new().await;
    site.widget("a", "").await;
    site.start::<Overreaching>().await;
    site.journal
        .has("Shelf top can have no owner reference: cannot put a finalizer on Widget default/a: only")
        .await;
    site.journal.has("cannot write ConfigMap kube-system/far: it is not in its owner's namespace").await;
    assert_eq!(site.count(Requests::writes()), 0);
}

/// Has two watches on ConfigMaps: one for all of them, and one for those with the label `ours`.
#[derive(Controller)]
struct TwoMinded {
    _all: Cache<ConfigMap>,
    #[handle(labels = "ours")]
    ours: Owned<ConfigMap>,
}

#[hooks]
impl TwoMinded {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let mut page = config_map("page", &[("by", "us")]);
        page.labels_mut().insert("ours".into(), String::new());
        self.ours.apply(cx, widget, page).await?;
        Ok(())
    }
}

#[tokio::test]
async fn drift_is_repaired_though_another_watch_of_the_kind_has_not_seen_it() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let _deaf =
        site.inject(resumed_watches_of("configmaps").without_parameter("labelSelector"), Fault::Stall);
    site.start::<TwoMinded>().await;
    let is_ours = async || site.configs.get("page").await.is_ok_and(|page| page.data.unwrap()["by"] == "us");
    until("it is made", is_ours).await;
    site.put(config_map("page", &[("by", "them")])).await;
    until("it is repaired", is_ours).await;
    site.configs.delete("page", &Default::default()).await.unwrap();
    until("it is made again", is_ours).await;
}

#[tokio::test]
async fn a_name_that_is_taken_holds_back_no_other_child_but_a_new_one_that_is_invalid_keeps_the_old() {
    let site = Site::with_kinds(local().second_pass(false)).await;
    site.put(config_map("theirs", &[])).await;
    site.start::<Parent>().await;
    for (value, outcome, left) in [
        ("a b c", "Ok(3)", "a b c theirs"),
        ("theirs b c d", r#"Err("cannot write ConfigMap default/theirs: it exists"#, "b c d theirs"),
        (
            "c c x x d e",
            r#"Err("cannot write ConfigMap default/c: two children have that name"#,
            "c d e theirs",
        ),
        ("Invalid f", r#"Err("cannot apply ConfigMap default/Invalid"#, "c d e f theirs"),
    ] {
        site.put(Shelf::with("top", value)).await;
        site.journal.has(&format!("parent {value:?}: {outcome}")).await;
        site.settle().await.unwrap();
        assert_eq!(names(&site).await.join(" "), left);
    }
}

/// Keeps a Secret whose type is the first word of the Widget's value, and whose keys are the remaining words.
#[derive(Controller)]
struct Locksmith {
    #[handle(recreate, own_namespace)]
    secrets: Owned<Secret>,
    journal: Given<Journal>,
}

#[hooks]
impl Locksmith {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let mut words = widget.spec.value.split(' ').map(str::to_owned);
        let mut secret = Secret { type_: words.next(), ..Secret::default() };
        secret.string_data = Some(words.map(|key| (key, "hunter2".into())).collect());
        secret.metadata.name = Some("key".into());
        let result = self.secrets.apply_only(cx, widget, [secret]).await;
        self.journal.note(format!(
            "{}: {:?}",
            widget.spec.value,
            result.err().map(|error| error.to_string())
        ));
        Ok(())
    }
}

/// Sets the Widget's value. Returns the resulting Secret's type and keys, in the same format as that value, and the
/// Secret's UID.
async fn forge(site: &Site, value: &str) -> (String, Option<String>) {
    site.widget("a", value).await;
    site.settle().await.unwrap();
    let secret = site.get::<Secret>("key").await.unwrap();
    let words = secret.type_.into_iter().chain(secret.data.unwrap_or_default().into_keys());
    (Vec::from_iter(words).join(" "), secret.metadata.uid)
}

#[tokio::test]
async fn a_key_that_is_dropped_from_string_data_goes_from_the_secret() {
    let site = Site::new().await;
    site.start::<Locksmith>().await;
    let (_, uid) = forge(&site, "Opaque a b").await;
    assert_eq!(forge(&site, "Opaque b").await, ("Opaque b".into(), uid));
    assert_eq!(site.get::<Secret>("key").await.unwrap().data.unwrap()["b"].0, b"hunter2");
}

#[tokio::test]
async fn by_one_option_a_child_that_cannot_change_is_made_again_but_only_if_the_new_one_is_valid() {
    let site = Site::with_kinds(local().second_pass(false)).await;
    site.start::<Locksmith>().await;
    let first = forge(&site, "Opaque a").await;
    assert_eq!(forge(&site, "kubernetes.io/tls a").await, first);
    assert!(site.journal.entries("kubernetes.io/tls")[0].contains("at `type`, which is immutable"));

    let (words, uid) = forge(&site, "example.com/key a").await;
    assert!(words == "example.com/key a" && uid != first.1, "{words}");
}

/// Keeps a Deployment with an environment variable for each word of the Widget's value.
#[derive(Controller)]
struct Deployer(#[handle(recreate)] Owned<Deployment>, Given<Journal>);

#[hooks]
impl Deployer {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let env = Vec::from_iter(widget.spec.value.split(' ').map(|name| json!({"name": name})));
        let labels = json!({"app": "a"});
        let pod = json!({"metadata": {"labels": labels}, "spec": {"containers": [{"name": "a", "image": "a:1", "env": env}]}});
        let child = json!({"metadata": {"name": "a"}, "spec": {"selector": {"matchLabels": labels}, "template": pod}});
        let result = self.0.apply_only(cx, widget, [serde_json::from_value(child)?]).await;
        self.1.note(format!("{}: {}", widget.spec.value, result.is_ok()));
        Ok(())
    }
}

#[tokio::test]
async fn a_child_is_not_made_again_for_a_mistake_that_a_create_would_take_and_no_apply() {
    let site = Site::new().await;
    site.start::<Deployer>().await;
    for (value, outcome) in [("A", "A: true"), ("A A", "A A: false")] {
        site.widget("a", value).await;
        site.journal.has(outcome).await;
        assert!(site.has::<Deployment>("a").await.unwrap());
    }
}
