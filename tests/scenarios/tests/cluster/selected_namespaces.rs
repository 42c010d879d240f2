//! `--watch-namespace-selector`, with real processes.

use crate::support::*;

fn selecting(selector: &str) -> Binary {
    let flags = [
        format!("--watch-namespace-selector={selector}"),
        format!("--leader-elect-resource-name={}", selector.replace('=', "-")),
    ];
    subject().env("DIVIDED", "").args(flags)
}

async fn label(site: &Site, namespace: &str, team: &str) {
    site.put(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace, "labels": {"team": team}}})).await;
}

async fn widget_in(site: &Site, namespace: &str, name: &str, value: &str) {
    let mut widget = Widget::with(name, value);
    widget.metadata.namespace = Some(namespace.into());
    site.put(widget).await;
}

async fn delete(site: &Site, name: &str) {
    (**site).delete::<Widget>(name).await.unwrap();
    site.wait_until_gone::<Widget>(name).await.unwrap();
}

async fn seen(site: &Site, name: &str) -> Option<String> {
    site.settle().await.unwrap();
    site.get::<Widget>(name).await.unwrap().seen().map(str::to_owned)
}

#[tokio::test]
async fn a_namespace_is_served_while_it_matches_and_its_objects_can_be_deleted_afterwards() {
    let site = Site::new().await;
    label(&site, "shop", "none").await;
    for name in ["a", "b", "c"] {
        widget_in(&site, "shop", name, "1").await;
    }
    let replica = site.run(selecting("team=web")).await;
    assert_eq!((seen(&site, "shop/a").await, site.count(Requests::writes())), (None, 0), "nothing matches");

    label(&site, "shop", "web").await;
    assert_eq!(seen(&site, "shop/a").await.as_deref(), Some("1"));
    label(&site, "shop", "none").await;
    site.settle().await.unwrap();
    let writes = site.count(Requests::writes());
    widget_in(&site, "shop", "a", "2").await;
    assert_eq!((seen(&site, "shop/a").await.as_deref(), site.count(Requests::writes())), (Some("1"), writes));
    assert!(site.has::<ConfigMap>("shop/a").await.unwrap() && site.lines_with("is gone").is_empty());

    delete(&site, "shop/b").await;
    replica.logged("finalized b, whose child exists: true").await;
    replica.stop().await.unwrap();
    let successor = site.run(selecting("team=web")).await;
    delete(&site, "shop/c").await;
    successor.logged("finalized c, whose child exists: true").await;

    label(&site, "shop", "web").await;
    assert_eq!(seen(&site, "shop/a").await.as_deref(), Some("2"));
}

#[tokio::test]
async fn a_deployment_finalizes_nothing_in_a_namespace_that_it_has_never_served() {
    let site = Site::new().await;
    label(&site, "blog", "news").await;
    widget_in(&site, "blog", "a", "1").await;
    let (_web, news) =
        (site.run(selecting("team=web").args(["--shards=2"])).await, site.run(selecting("team=news")).await);
    site.shows("blog/a", "1").await;
    news.stop().await.unwrap();
    (*site).delete::<Widget>("blog/a").await.unwrap();
    site.settle().await.unwrap();
    assert!(site.has::<Widget>("blog/a").await.unwrap() && site.lines_with("finalized").is_empty());
}

/// Allows each value once in a namespace.
#[derive(Controller)]
struct Unique(Cache<Widget>);

#[hooks]
impl Unique {
    #[validate]
    async fn check(&self, cx: &AdmissionCx, widget: &Widget) -> Result<()> {
        let others = self.0.list_in(cx, widget.namespace().unwrap_or_default())?.all()?;
        if others
            .iter()
            .any(|other| other.spec.value == widget.spec.value && other.name_any() != widget.name_any())
        {
            cx.deny("spec.value", "it is taken");
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_webhook_is_called_only_for_the_selected_namespaces_and_sees_their_objects() {
    let site = Site::new().await;
    label(&site, "shop", "none").await;
    site.run(Operator::new("test").controller::<Unique>().watch_namespace_selector("team=web")).await;
    for name in ["a", "b"] {
        widget_in(&site, "shop", name, "same").await;
    }
    label(&site, "shop", "web").await;
    let mut third = Widget::with("c", "same");
    third.metadata.namespace = Some("shop".into());
    let (widgets, dry_run) = (
        Api::namespaced(site.client(), "shop"),
        kube::api::PostParams { dry_run: true, field_manager: None },
    );
    // The API server reads the namespace's labels from a cache.
    let refusal =
        eventually("the webhook is called", async || widgets.create(&dry_run, &third).await.err()).await;
    assert!(refusal.to_string().contains("it is taken"), "{refusal}");
}
