//! A hook that chooses which objects it handles, as a controller must for a kind that several vendors share.

use crate::support::*;

/// Handles a Widget only if the Shelf that the Widget names has the value `us`, much as a GatewayClass assigns a
/// Gateway to a controller.
#[derive(Controller)]
struct Vendor(Cache<Shelf>, Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Vendor {
    fn is_ours(&self, cx: &Cx, widget: &Widget) -> Result<bool> {
        Ok(self.0.get(cx, &widget.spec.value)?.is_some_and(|class| class.spec.value == "us"))
    }

    #[reconcile(prune_deselected)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.1.apply(cx, widget, config_map(&widget.name_any(), &[])).await.map(drop)?)
    }

    #[finalize("example.com/vendor", only_if = Self::is_ours)]
    async fn clean_up(&self, cx: &Cx, widget: &Widget) -> Result<Cleanup> {
        if self.0.get(cx, "hold")?.is_some() {
            return Ok(Cleanup::Pending);
        }
        self.2.note(format!("finalized {}", widget.name_any()));
        Ok(Cleanup::Done)
    }
}

#[tokio::test]
async fn anothers_object_is_never_written_and_one_that_stops_being_ours_is_finalized_and_let_go() {
    let site = Site::new().await;
    for (name, vendor) in [("ours", "us"), ("theirs", "them")] {
        site.put(Shelf::with(name, vendor)).await;
        site.widget(name, name).await;
    }
    site.start::<Vendor>().await;
    let state = async |name| {
        site.settle().await.unwrap();
        (
            site.get::<Widget>(name).await.unwrap().finalizers().len(),
            site.has::<ConfigMap>(name).await.unwrap(),
        )
    };
    assert_eq!([state("ours").await, state("theirs").await], [(1, true), (0, false)]);
    site.put(Shelf::with("hold", "")).await;
    site.put(Shelf::with("ours", "them")).await;
    assert_eq!(state("ours").await, (1, true));
    Cluster::delete::<Shelf>(&site, "hold").await.unwrap();
    assert_eq!(state("ours").await, (0, false));
    site.put(Shelf::with("ours", "us")).await;
    assert_eq!(state("ours").await, (1, true));
    assert_eq!(
        (site.journal.entries("finalized"), site.count(Requests::writes().named("theirs"))),
        (vec!["finalized ours".into()], 0)
    );
}

#[derive(Controller)]
struct Tidy(Owned<ConfigMap>);

#[hooks]
impl Tidy {
    #[reconcile(labels = "!skip", prune_deselected)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.0.apply(cx, widget, config_map(&widget.name_any(), &[])).await.map(drop)?)
    }
}

#[tokio::test]
async fn prune_deselected_deletes_the_children_of_an_owner_that_left_the_selector_and_no_orphans() {
    let site = Site::new().await;
    for name in ["left", "deleted"] {
        site.widget(name, "").await;
    }
    let operator = site.start::<Tidy>().await;
    site.settle().await.unwrap();
    operator.stop().await.unwrap();
    site.patch("left", json!({"metadata": {"labels": {"skip": "yes"}}})).await;
    site.delete("deleted").await;
    site.start::<Tidy>().await;
    site.settle().await.unwrap();
    assert_eq!(
        [site.has::<ConfigMap>("left").await.unwrap(), site.has::<ConfigMap>("deleted").await.unwrap()],
        [false, true]
    );
}

#[derive(Controller)]
struct Modest(#[handle(groups = ["test.example.com"])] Watches, Given<Journal>);

#[hooks]
impl Modest {
    #[while_leading]
    async fn look(&self, cx: &Cx) -> Result<()> {
        let open = |resource| self.0.open(cx, operator_core::WatchSpec::namespaced(&resource));
        open(kube::api::ApiResource::erase::<Widget>(&()))?.synced().await?;
        self.1.note(open(kube::api::ApiResource::erase::<Secret>(&())).unwrap_err().to_string());
        Ok(())
    }
}

#[tokio::test]
async fn a_watches_field_reads_its_own_groups_and_its_role_has_no_other() {
    let site = Site::new().await;
    site.start::<Modest>().await;
    site.journal.has("cannot watch \"secrets\": its API group is not among").await;
    let roles = site.list::<k8s_openapi::api::rbac::v1::ClusterRole>().await.unwrap();
    let ours = roles.into_iter().filter(|role| role.name_any().contains("test"));
    let groups =
        Vec::from_iter(ours.flat_map(|role| role.rules.unwrap()).flat_map(|rule| rule.api_groups.unwrap()));
    assert_eq!(groups, ["apiextensions.k8s.io", "test.example.com"]);
}
