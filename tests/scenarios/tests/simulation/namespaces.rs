//! What hooks see while namespaces start and stop matching the selector, with virtual time and no faults.

use std::collections::BTreeSet;

use k8s_openapi::api::core::v1::{ConfigMap, Namespace, PersistentVolumeClaim};
use operator_core::{Hooks, prelude::*};
use operator_scenarios::{Shelf, Widget};
use operator_testing::{Cluster, Requests};

use crate::{
    calmly, label,
    shards::{Notes, count, page},
};

async fn start<C: Controller + Hooks>(cluster: &Cluster) -> operator_testing::Result<Notes> {
    for (namespace, is_served) in [("default", true), ("shop", true), ("blog", false)] {
        label(cluster, namespace, is_served).await?;
        let mut widget = Widget::with(namespace, if namespace == "shop" { "red" } else { "blue" });
        widget.metadata.namespace = Some(namespace.into());
        cluster.apply(&widget).await?;
    }
    let notes = Notes::default();
    let given = notes.clone();
    let operator = move || operator_core::inspection::offer(Operator::new("test"), given.clone());
    cluster.run(move || operator().controller::<C>().watch_namespace_selector("served=true")).await?;
    cluster.settle().await.map(|()| notes)
}

async fn relabel(cluster: &Cluster, namespace: &str, is_served: bool) -> operator_testing::Result {
    label(cluster, namespace, is_served).await?;
    cluster.settle().await
}

async fn pages(cluster: &Cluster) -> Vec<String> {
    let pages = kube::Api::<ConfigMap>::all(cluster.client()).list(&Default::default()).await.unwrap();
    pages.iter().map(|page| Key::of(page).to_string()).collect()
}

fn page_in(namespace: &str, name: &str) -> ConfigMap {
    let mut page = page(name);
    page.metadata.namespace = Some(namespace.into());
    page
}

/// Notes the Widgets that init sees.
#[derive(Controller)]
struct Census(Cache<Widget>, Owned<ConfigMap>, Given<Notes>);

#[hooks]
impl Census {
    #[on_init]
    async fn begin(&self, cx: &Cx) -> Result<BTreeSet<String>> {
        let names = Vec::from_iter(self.0.list(cx).all()?.iter().map(|widget| widget.name_any()));
        self.2.lock().push(names.join(" "));
        Ok(names.into_iter().collect())
    }

    #[reconcile]
    async fn keep(&self, cx: &Cx, widget: &Widget, names: &BTreeSet<String>) -> Result<()> {
        assert!(names.contains(&widget.name_any()), "the state is from before the namespace was served");
        Ok(self.1.apply(cx, widget, page("page")).await.map(drop)?)
    }
}

#[tokio::test]
async fn init_runs_again_with_each_new_set_of_namespaces() -> operator_testing::Result {
    calmly(2, async |cluster: &Cluster| {
        let notes = start::<Census>(cluster).await?;
        relabel(cluster, "blog", true).await?;
        relabel(cluster, "shop", false).await?;
        assert_eq!(*notes.lock(), ["default shop", "blog default shop", "blog default"]);
        assert_eq!(pages(cluster).await, ["blog/page", "default/page", "shop/page"]);
        Ok(())
    })
    .await
}

/// A Shelf has a ConfigMap beside each Widget, and a ConfigMap and a claim for it in `default`.
#[derive(Controller)]
#[controller(shares_cluster_objects)]
struct Copier(Cache<Widget>, Owned<ConfigMap>, Owned<PersistentVolumeClaim>);

#[hooks]
impl Copier {
    #[reconcile]
    async fn copy(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let names = Vec::from_iter(self.0.list(cx).all()?.iter().map(|widget| widget.name_any()));
        let pages = names.iter().flat_map(|name| [page_in(name, "copy"), page_in("default", name)]);
        self.1.apply_only(cx, shelf, pages).await?;
        let claim = |name: &String| PersistentVolumeClaim {
            metadata: page_in("default", name).metadata,
            ..Default::default()
        };
        Ok(self.2.apply_only(cx, shelf, names.iter().map(claim)).await.map(drop)?)
    }
}

#[tokio::test]
async fn a_read_across_namespaces_follows_the_selector_and_prunes_no_data_and_nothing_in_a_namespace_that_has_left()
-> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        cluster.apply(&Shelf::with("s", "")).await?;
        start::<Copier>(cluster).await?;
        relabel(cluster, "blog", true).await?;
        relabel(cluster, "shop", false).await?;
        assert_eq!(
            pages(cluster).await,
            ["blog/copy", "default/blog", "default/copy", "default/default", "shop/copy"]
        );
        assert_eq!(cluster.list::<PersistentVolumeClaim>().await?.len(), 3);
        Ok(())
    })
    .await
}

#[derive(Controller)]
struct Grouper(Cache<Namespace>, Owned<ConfigMap>, Given<Notes>);

#[hooks]
impl Grouper {
    #[reconcile_all(group_by = |widget: &Widget| widget.spec.value.clone(), debounce = "1ms")]
    async fn by_value(&self, _: &Cx, widgets: &Group<Widget, String>) -> Result<()> {
        self.2.lock().push(format!("{} {}", widgets.len(), widgets.key()));
        Ok(())
    }

    #[reconcile_all(group_by = |widget: &Widget| widget.namespace().map(Key::cluster), debounce = "1ms")]
    async fn by_namespace(&self, _: &Cx, widgets: &Group<Widget, Key<Namespace>>) -> Result<()> {
        self.2.lock().push(format!("{} {}", widgets.len(), widgets.key()));
        Ok(())
    }

    #[reconcile_all(debounce = "1ms")]
    async fn all(&self, cx: &Cx, widgets: &Group<Widget>) -> Result<()> {
        let owner = self.0.get(cx, "default")?.ok_or("it is missing")?;
        let pages = widgets.iter().map(|widget| page_in("default", &widget.name_any()));
        Ok(self.1.apply_only(cx, &owner, pages).await.map(drop)?)
    }
}

#[tokio::test]
async fn no_group_is_emptied_and_no_groups_child_is_pruned_because_a_namespace_leaves()
-> operator_testing::Result {
    calmly(2, async |cluster: &Cluster| {
        let notes = start::<Grouper>(cluster).await?;
        relabel(cluster, "blog", true).await?;
        assert_eq!(count(&notes, "2 blue"), 1);
        relabel(cluster, "shop", false).await?;
        cluster.fail_over().await?;
        cluster.settle().await?;
        assert_eq!(
            (count(&notes, "0 "), cluster.count(Requests::verb(operator_testing::Verb::Delete))),
            (0, 0)
        );

        cluster.delete::<Widget>("shop/shop").await?;
        cluster.settle().await?;
        assert_eq!(pages(cluster).await, ["default/blog", "default/default"]);
        assert_eq!([count(&notes, "0 red"), count(&notes, "0 ")], [1, 1]);
        Ok(())
    })
    .await
}

/// Each Widget of the group has a ConfigMap beside the Widget `shop/shop`, which names the group.
#[derive(Controller)]
struct Gatherer(Cache<Widget>, Owned<ConfigMap>);

#[hooks]
impl Gatherer {
    #[reconcile_all(group_by = |_: &Widget| Key::new("shop", "shop"), debounce = "1ms")]
    async fn gather(&self, cx: &Cx, widgets: &Group<Widget, Key<Widget>>) -> Result<()> {
        let Ok(Some(owner)) = self.0.get(cx, widgets.key().clone()) else { return Ok(()) };
        let others = widgets.iter().filter(|widget| widget.name_any() != "shop");
        Ok(self.1.apply_only(cx, &owner, others.map(|widget| page(&widget.name_any()))).await.map(drop)?)
    }
}

#[tokio::test]
async fn a_group_writes_nothing_in_the_namespace_of_its_key_once_that_has_left() -> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        start::<Gatherer>(cluster).await?;
        relabel(cluster, "shop", false).await?;
        relabel(cluster, "blog", true).await?;
        assert_eq!(pages(cluster).await, ["shop/default"]);
        Ok(())
    })
    .await
}

#[derive(Controller)]
struct Lodger(#[handle(cross_namespace)] Owned<ConfigMap>);

#[hooks]
impl Lodger {
    fn is_blue(&self, _: &Cx, widget: &Widget) -> Result<bool> {
        Ok(widget.spec.value == "blue")
    }

    #[reconcile(only_if = Self::is_blue, prune_deselected)]
    async fn lodge(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.0.apply_only(cx, widget, [page("near"), page_in("shop", "far")]).await.map(drop)?)
    }
}

#[tokio::test]
async fn a_deselected_owner_keeps_its_child_in_a_namespace_that_has_left_until_it_is_deleted()
-> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        start::<Lodger>(cluster).await?;
        cluster.apply(&Widget::with("default", "red")).await?;
        cluster.settle().await?;
        assert_eq!(pages(cluster).await, [""; 0]);

        cluster.apply(&Widget::with("default", "blue")).await?;
        cluster.settle().await?;
        label(cluster, "shop", false).await?;
        cluster.apply(&Widget::with("default", "red")).await?;
        cluster.settle().await?;
        assert_eq!(pages(cluster).await, ["shop/far"]);
        cluster.delete::<Widget>("default").await?;
        cluster.settle().await?;
        assert_eq!(pages(cluster).await, [""; 0]);
        Ok(())
    })
    .await
}

#[derive(Controller)]
#[controller(shares_cluster_objects)]
struct Founder(#[handle(kinds = ["namespaces", "configmaps"])] OwnedSet);

#[hooks]
impl Founder {
    #[reconcile]
    async fn found(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let objects = "
apiVersion: v1
kind: ConfigMap
metadata: {name: page, namespace: new}
---
apiVersion: v1
kind: Namespace
metadata: {name: new, labels: {served: 'true'}}
";
        Ok(self.0.apply_only(cx, shelf, Manifests::new().yaml("the objects", objects)).await.map(drop)?)
    }
}

#[tokio::test]
async fn a_set_can_create_a_namespace_that_matches_and_then_fill_it() -> operator_testing::Result {
    calmly(1, async |cluster: &Cluster| {
        cluster.apply(&Shelf::with("s", "")).await?;
        start::<Founder>(cluster).await?;
        assert_eq!(pages(cluster).await, ["new/page"]);
        Ok(())
    })
    .await
}
