//! What stays behind, or could be deleted by mistake, when a hook no longer sees an object.

use crate::support::*;

/// Groups Widgets by the first Shelf that they list. Keeps a ConfigMap for each member, owned by the group's Shelf.
#[derive(Controller)]
struct Racking(Cache<Shelf>, Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Racking {
    #[reconcile_all(group_by = |widget| widget.spec.shelves.first().cloned(), debounce = "0s")]
    async fn run(&self, cx: &Cx, widgets: &Group<Widget, String>) -> Result<()> {
        if let Some(owner) = self.0.get(cx, widgets.key())? {
            self.1
                .apply_only(
                    cx,
                    &owner,
                    Vec::from_iter(widgets.iter().map(|widget| config_map(&widget.name_any(), &[]))),
                )
                .await?;
        }
        self.2.note(format!("{} has {}", widgets.key(), widgets.len()));
        Ok(())
    }
}

#[tokio::test]
async fn a_group_that_empties_while_no_replica_leads_runs_once_even_after_a_crash() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "")).await;
    let operator = site.run(site.operator::<Racking>()).await;
    site.put(Widget::with("a", "").on(&["top"])).await;
    site.wait_for("a", |_: &ConfigMap| true).await.unwrap();
    operator.crash().await;
    site.delete("a").await;
    let operator = site.start::<Racking>().await;
    site.wait_until_gone::<ConfigMap>("a").await.unwrap();
    site.settle().await.unwrap();
    site.restart::<Racking>(operator).await;
    assert_eq!(site.journal.times("top has 0").len(), 1);
}

#[tokio::test]
async fn a_group_prunes_nothing_while_an_object_that_never_decoded_may_be_a_member() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "")).await;
    for name in ["broken", "gone", "sound"] {
        site.put(Widget::with(name, "").on(&["top"])).await;
    }
    let operator = site.start::<Racking>().await;
    site.settle().await.unwrap();
    site.patch("broken", json!({"spec": {"size": 1u64 << 40}})).await;
    site.restart::<Racking>(operator).await;
    site.delete("gone").await;
    site.journal.has("top has 1").await;
    site.settle().await.unwrap();
    assert_eq!(site.count(Requests::verb(Verb::Delete)), 0);
    site.logged("is not pruned, because a Widget that does not decode").await;

    site.patch("broken", json!({"spec": {"size": 1}})).await;
    site.wait_until_gone::<ConfigMap>("gone").await.unwrap();
    assert_eq!(site.count(Requests::verb(Verb::Delete)), 1);
}

#[derive(Controller)]
#[controller(name = "picky")]
struct Picky(Owned<ConfigMap>);

#[hooks]
impl Picky {
    #[reconcile(labels = "!skip")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.0.apply(cx, widget, config_map(&widget.name_any(), &[])).await.map(drop)?)
    }
}

#[tokio::test]
async fn the_children_of_an_owner_that_leaves_the_selector_stay_and_are_reported_also_after_a_restart() {
    let site = Site::new().await;
    for name in ["live", "down", "deleted"] {
        site.widget(name, "").await;
    }
    let (operator, skip) = (site.start::<Picky>().await, json!({"metadata": {"labels": {"skip": "yes"}}}));
    site.settle().await.unwrap();
    site.delete("deleted").await;
    site.patch("live", skip.clone()).await;
    assert!(site.event("Deselected").await.message.unwrap().contains("as they are: ConfigMap default/live"));
    operator.stop().await.unwrap();
    site.patch("down", skip).await;
    site.start::<Picky>().await;
    site.settle().await.unwrap();
    let reports = ["live", "down", "deleted"]
        .map(|name| site.lines_with(&format!("no longer selects Widget default/{name}")).len());
    assert_eq!((reports, site.count(Requests::verb(Verb::Delete))), ([2, 1, 0], 0));
}

#[tokio::test]
async fn the_field_manager_of_a_controller_that_was_renamed_is_reported() {
    let site = Site::new().await;
    site.widget("a", "[]").await;
    let operator = site.start::<Picky>().await;
    site.settle().await.unwrap();
    let operator = site.restart::<Picky>(operator).await;
    assert_eq!(site.lines_with("no controller has that name"), [""; 0]);
    site.restart::<Maker<ConfigMap>>(operator).await;
    let report = site.event("UnknownManager").await.message.unwrap();
    assert!(
        report.contains("test/picky has applied ConfigMap default/a") && report.contains(r#"name = "picky""#),
        "{report}"
    );
}
