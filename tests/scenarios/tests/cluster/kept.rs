//! Children that are made once, retained or adopted, and children that can have no owner reference.

use std::time::Duration;

use k8s_openapi::api::rbac::v1::ClusterRole;
use kube::api::{DeleteParams, PropagationPolicy};
use operator_core::election::{Lock, Timings};

use crate::support::*;

const FINALIZER: &str = "test.operator-core/keeper";

/// Makes the Secret that a Widget's value names, with a new password in each run, and prunes all others.
macro_rules! keeper {
    ($name:ident, $($options:tt)*) => {
        #[derive(Controller)]
        #[controller(name = "keeper")]
        struct $name(#[handle($($options)*)] Owned<Secret>, Given<Journal>);

        #[hooks]
        impl $name {
            #[reconcile]
            async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
                keep(&self.0, &self.1, cx, widget).await
            }
        }
    };
}

keeper!(Plain,);
keeper!(Retaining, retain, cross_namespace);
keeper!(Adopting, adopt);
keeper!(Crossing, cross_namespace);

/// The value is `once NAME`, `apply NAME` or empty. The name can have a namespace.
async fn keep(secrets: &Owned<Secret>, journal: &Journal, cx: &Cx, widget: &Widget) -> Result<()> {
    let (method, key) = widget.spec.value.split_once(' ').unwrap_or_default();
    let (namespace, name) =
        key.split_once('/').map_or((None, key), |(namespace, name)| (Some(namespace), name));
    let password = if method == "once" { fastrand::u64(..).to_string() } else { "fixed".into() };
    let secret =
        json!({"metadata": {"name": name, "namespace": namespace}, "stringData": {"password": password}});
    let secret: Secret = serde_json::from_value(secret)?;
    let result = match method {
        "once" => secrets.create_once(cx, widget, secret).await.map(|stored| vec![stored]),
        _ => secrets.apply_only(cx, widget, (method == "apply").then_some(secret)).await,
    };
    match &result {
        Ok(stored) => {
            stored.iter().for_each(|stored| _ = journal.note(format!("got {}", json!(stored.data))))
        }
        Err(error) => drop(journal.note(format!("error {}: {error}", Key::of(widget)))),
    }
    result.map(drop).permanent()
}

impl Site {
    async fn collecting() -> Self {
        let site = Self::with_kinds(local().garbage_collection(true)).await;
        site.put(object::<Namespace>(json!({"metadata": {"name": "other"}}))).await;
        site
    }

    async fn settled_with(&self, name: &str, value: &str) {
        self.widget(name, value).await;
        self.settle().await.unwrap();
    }

    async fn settled_without(&self, name: &str) {
        self.delete(name).await;
        self.wait_until_gone::<Widget>(name).await.unwrap();
        self.settle().await.unwrap();
    }
}

#[tokio::test]
async fn a_child_is_made_once_though_the_first_create_lands_late_and_is_never_pruned() {
    let site = Site::new().await;
    let _deaf = site.inject(resumed_watches_of("secrets"), Fault::Stall);
    let stalled = site.inject_once(Requests::writes().of::<Secret>(), Fault::Stall);
    let _operator = site.start::<Plain>().await;
    site.widget("a", "once a").await;
    stalled.struck().await;
    // An earlier leader's create lands first, and no watch tells of it.
    let mut earlier: Value =
        serde_json::from_str(site.requests(Requests::writes().of::<Secret>())[0].body()).unwrap();
    earlier["data"] = json!({"password": "Zmlyc3Q="});
    site.put(earlier).await;
    drop(stalled);
    site.journal.has("got").await;
    drop(_deaf);
    site.settled_with("a", "").await;
    assert!(site.journal.entries("").iter().all(|entry| entry == r#"got {"password":"Zmlyc3Q="}"#));
    assert_eq!(site.stored::<Secret>().await["data"]["password"], "Zmlyc3Q=");
}

#[tokio::test]
async fn a_retained_child_is_not_pruned_outlives_its_owner_and_returns_only_to_its_name() {
    let site = Site::collecting().await;
    let _operator = site.start::<Retaining>().await;
    for value in ["once a", "apply other/a"] {
        let key = value.split_once(' ').unwrap().1;
        site.settled_with("a", value).await;
        let first = site.get::<Secret>(key).await.unwrap();
        site.settled_with("a", "").await;
        site.settled_without("a").await;

        site.settled_with("b", value).await;
        site.put(with(json!(Widget::with("a", "apply a")), json!({"metadata": {"namespace": "other"}})))
            .await;
        site.settled_with("a", value).await;
        site.journal.has("error default/b").await;
        assert_eq!(site.journal.entries("error default/a"), [""; 0]);
        assert_eq!(site.get::<Secret>(key).await.unwrap().data, first.data);
        site.api::<Widget>().delete("b", &Default::default()).await.unwrap();
        Cluster::delete::<Widget>(&site, "other/a").await.unwrap();
        site.settle().await.unwrap();
        Cluster::delete::<Secret>(&site, "other/a").await.unwrap();
        site.settled_without("a").await;
    }
    assert!(
        site.journal
            .entries("error other/a")
            .pop()
            .unwrap()
            .contains("made for \"Widget.test.example.com/default/a\"")
    );
}

#[tokio::test]
async fn children_that_exist_lose_their_reference_once_their_field_retains_them() {
    let site = Site::collecting().await;
    let operator = site.start::<Plain>().await;
    site.settled_with("a", "once a").await;
    site.settled_with("b", "apply b").await;
    let before = site.list::<Secret>().await.unwrap();
    let operator = site.restart::<Retaining>(operator).await;
    site.settled_without("a").await;
    site.settled_without("b").await;
    let data =
        |secrets: Vec<Secret>| Vec::from_iter(secrets.into_iter().map(|secret| (secret.uid(), secret.data)));
    assert_eq!(data(site.list().await.unwrap()), data(before));

    let _operator = site.restart::<Plain>(operator).await;
    site.settled_with("a", "once a").await;
    site.settled_with("b", "apply b").await;
    site.settled_without("a").await;
    site.settled_without("b").await;
    assert_eq!(site.list::<Secret>().await.unwrap(), []);
}

#[tokio::test]
async fn an_object_that_we_did_not_make_is_taken_only_with_adopt_and_never_from_another_owner() {
    let site = Site::new().await;
    let operator = site.start::<Plain>().await;
    for name in ["a", "b"] {
        site.put(object::<Secret>(json!({"metadata": {"name": name}, "stringData": {"password": "theirs"}})))
            .await;
    }
    site.settled_with("a", "once a").await;
    site.settled_with("b", "apply b").await;
    assert!(
        site.journal.entries("").iter().all(|entry| entry.contains("take it over with `#[handle(adopt)]`"))
    );
    assert_eq!(site.writes_of::<Secret>(), 0);

    let _operator = site.restart::<Adopting>(operator).await;
    site.settled_with("c", "apply b").await;
    site.journal.has("error default/c: cannot write Secret default/b: it belongs to Widget b").await;
    let state =
        |secret: Secret| (secret.owner_references()[0].name.clone(), json!(secret.data)["password"].clone());
    let states = Vec::from_iter(site.list().await.unwrap().into_iter().map(state));
    assert_eq!(states, [("a".into(), json!("dGhlaXJz")), ("b".into(), json!("Zml4ZWQ="))]);
}

#[tokio::test]
async fn a_child_in_another_namespace_is_pruned_and_goes_with_an_owner_that_no_longer_decodes() {
    let site = Site::collecting().await;
    let operator = site.start::<Crossing>().await;
    site.settled_with("a", "apply other/first").await;
    let writes = Vec::from_iter(site.requests(Requests::writes()).iter().map(ToString::to_string));
    assert_eq!(writes, ["patch widgets default/a", "patch secrets other/first"]);
    assert_eq!(site.get::<Widget>("a").await.unwrap().finalizers(), [FINALIZER]);
    site.settled_with("a", "once other/once").await;
    site.settled_with("a", "apply other/second").await;
    let names =
        async || Vec::from_iter(site.list::<Secret>().await.unwrap().iter().map(|secret| secret.name_any()));
    assert_eq!(names().await, ["once", "second"]);

    operator.stop().await.unwrap();
    site.patch("a", json!({"spec": {"size": 1u64 << 40}})).await;
    Cluster::delete::<Widget>(&site, "a").await.unwrap();
    let _operator = site.start::<Crossing>().await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
    assert_eq!(names().await, [""; 0]);
}

#[tokio::test]
async fn a_cluster_scoped_child_goes_with_its_namespaced_owner_unless_it_is_orphaned() {
    let site = Site::collecting().await;
    let _operator = site.start::<Maker<ClusterRole>>().await;
    let role = object::<ClusterRole>(json!({"metadata": {"name": "made"}}));
    site.make(&role).await;
    let first = site.get::<ClusterRole>("made").await.unwrap();
    let orphaning =
        DeleteParams { propagation_policy: Some(PropagationPolicy::Orphan), ..Default::default() };
    site.widgets.delete("a", &orphaning).await.unwrap();
    site.wait_until_gone::<Widget>("a").await.unwrap();

    site.make(&role).await;
    assert_eq!(site.get::<ClusterRole>("made").await.unwrap().uid(), first.uid());
    site.settled_without("a").await;
    assert!(!site.has::<ClusterRole>("made").await.unwrap());
}

#[tokio::test]
async fn an_owner_stays_until_a_create_of_unknown_outcome_can_no_longer_land() {
    let site = Site::new().await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "other"}}))).await;
    let timings =
        Timings::new(Duration::from_secs(6), Duration::from_secs(4), Duration::from_millis(500)).unwrap();
    let operator = site.operator::<Crossing>().lock(Lock::new("test").timings(timings));
    let refused = site.inject(Requests::writes().of::<Secret>(), Fault::Refuse(504));
    let _operator = site.run(operator).await;
    site.widget("a", "apply other/a").await;
    refused.struck().await;
    site.delete("a").await;
    site.journal.has("error").await;
    // The request that got the 504 lands after all.
    let request = site.requests(Requests::writes().of::<Secret>()).remove(0);
    let late =
        with(serde_json::from_str(request.body()).unwrap(), json!({"metadata": {"resourceVersion": null}}));
    let secrets = Api::<Secret>::namespaced(site.client(), "other");
    secrets.patch("a", &kube::api::PatchParams::apply("test/keeper"), &Patch::Apply(late)).await.unwrap();
    drop(refused);
    site.wait_until_gone::<Widget>("a").await.unwrap();
    assert!(!site.has::<Secret>("other/a").await.unwrap());
}

#[tokio::test]
async fn a_child_that_a_user_marks_as_retained_stays_retained() {
    let site = Site::collecting().await;
    let _operator = site.start::<Plain>().await;
    site.settled_with("a", "apply a").await;
    site.edit::<Secret>(Patch::Merge(json!({"metadata": {"annotations": {"operator-core/retain": "true"}}})))
        .await;
    site.settle().await.unwrap();
    site.settled_with("a", "").await;
    site.settled_without("a").await;
    assert!(site.has::<Secret>("a").await.unwrap());
}

#[derive(Controller)]
#[controller(name = "keeper")]
struct Choosy(#[handle(cross_namespace)] Owned<Secret>, Given<Journal>);

#[hooks]
impl Choosy {
    #[reconcile(only_if = Self::is_ours, prune_deselected)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        keep(&self.0, &self.1, cx, widget).await
    }

    fn is_ours(&self, _: &Cx, widget: &Widget) -> Result<bool> {
        Ok(!widget.spec.value.is_empty())
    }
}

#[tokio::test]
async fn a_deselected_owner_keeps_a_child_that_was_made_once_until_it_is_deleted() {
    let site = Site::collecting().await;
    let _operator = site.start::<Choosy>().await;
    for value in ["once other/once", "apply other/applied", ""] {
        site.settled_with("a", value).await;
    }
    assert_eq!(Vec::from_iter(site.list::<Secret>().await.unwrap().iter().map(Secret::name_any)), ["once"]);
    site.settled_without("a").await;
    assert_eq!(site.list::<Secret>().await.unwrap(), []);
}
