//! What counts as a user's edit, and what as a paced restart.

use crate::support::*;

/// Makes a Deployment for each ConfigMap that has the key `steps`. A ConfigMap has no generation. The Shelf `release`
/// stands in for the operator's own code: its value is a merge patch for every Deployment.
#[derive(Controller)]
struct Deployer(#[handle(recreate)] Owned<Deployment>, Cache<Deployment>, Cache<Shelf>);

#[hooks]
impl Deployer {
    /// Takes the Deployment through the images in `steps`, and waits at each but the last until it is ready.
    #[reconcile]
    async fn deploy(&self, cx: &Cx, owner: &ConfigMap) -> Result<()> {
        let Some(steps) = owner.data.as_ref().and_then(|data| data.get("steps")) else { return Ok(()) };
        let (steps, current) =
            (Vec::from_iter(steps.split(',')), self.1.get(cx, Key::beside(owner, owner.name_any()))?);
        let done = current.and_then(|it| steps.iter().position(|step| *step == image_of(&it)));
        let release =
            self.2.get(cx, Key::cluster("release"))?.map_or("{}".into(), |shelf| shelf.spec.value.clone());
        for (position, image) in steps.iter().enumerate().skip(done.unwrap_or(0)) {
            let template =
                json!({"metadata": {"annotations": {"restart": owner.annotations().get("restart")}}});
            let own = json!({"metadata": {"name": owner.name_any()}, "spec": {"template": template}});
            let wanted = with(with(deployment(json!({"image": image})), own), release.parse()?);
            let wanted: Deployment = serde_json::from_value(wanted)?;
            match position + 1 < steps.len() {
                true => self.0.apply(cx, owner, wanted).await?.ready(cx)?,
                false => drop(self.0.apply_only(cx, owner, [wanted]).await?),
            }
        }
        Ok(())
    }
}

fn image_of(deployment: &Deployment) -> String {
    json!(deployment)["spec"]["template"]["spec"]["containers"][0]["image"].as_str().unwrap().into()
}

fn operator(version: &str) -> Operator {
    Operator::new("test").controller::<Deployer>().max_concurrent_restarts(1).version(version)
}

fn hostname(name: &str) -> Value {
    json!({"spec": {"template": {"spec": {"hostname": name}}}})
}

impl Site {
    async fn edit_owner(&self, name: &str, steps: &str, annotations: Value) {
        let metadata = json!({"name": name, "annotations": annotations});
        self.put(object::<ConfigMap>(json!({"metadata": metadata, "data": {"steps": steps}}))).await;
        self.settle().await.unwrap();
    }

    async fn release(&self, patch: Value) {
        self.put(Shelf::with("release", &patch.to_string())).await;
        self.settle().await.unwrap();
    }

    async fn finish_restart(&self, name: &str) {
        self.make_ready::<Deployment>(name).await.unwrap();
        self.settle().await.unwrap();
    }

    /// The names of the Deployments that have the hostname `new`.
    async fn upgraded(&self) -> Vec<String> {
        let mut all = self.list::<Deployment>().await.unwrap();
        all.retain(|it| json!(it)["spec"]["template"]["spec"]["hostname"] == "new");
        all.iter().map(|it| it.name_any()).collect()
    }

    /// Starts the operator on three owners whose Deployments are ready.
    async fn with_three_owners() -> (Self, Replica) {
        let site = Self::new().await;
        let replica = site.run(operator("1")).await;
        for name in ["a", "b", "c"] {
            site.edit_owner(name, "app:1", json!({})).await;
            site.finish_restart(name).await;
        }
        (site, replica)
    }
}

#[tokio::test]
async fn no_step_of_an_edit_is_held_back_even_across_a_failover() {
    let (site, replica) = Site::with_three_owners().await;
    site.release(hostname("new")).await;
    let stuck = site.upgraded().await;
    let held = Vec::from_iter(["a", "b", "c"].into_iter().filter(|name| stuck != [*name]));
    assert_eq!(held.len(), 2);

    site.edit_owner(held[0], "app:2,app:3", json!({})).await;
    replica.stop().await.unwrap();
    let _successor = site.run(operator("1")).await;
    site.finish_restart(held[0]).await;
    let edited = site.get::<Deployment>(held[0]).await.unwrap();
    assert_eq!((image_of(&edited), edited.labels().len()), ("app:3".into(), 0));

    site.edit_owner(held[1], "app:1", json!({"restart": "now"})).await;
    assert_eq!(site.upgraded().await, ["a", "b", "c"]);

    // Both edits are over, so the next release reaches only the Deployment that is still restarting.
    site.release(hostname("newer")).await;
    assert_eq!(site.upgraded().await, held);
}

#[tokio::test]
async fn an_upgrade_is_paced_even_for_owners_whose_edits_never_finish() {
    let (site, replica) = Site::with_three_owners().await;
    for name in ["a", "b", "c"] {
        site.edit_owner(name, "app:2,app:3", json!({})).await;
    }
    replica.stop().await.unwrap();
    site.put(Shelf::with("release", &hostname("new").to_string())).await;
    let _upgraded = site.run(operator("2")).await;
    site.settle().await.unwrap();
    assert_eq!(site.upgraded().await.len(), 1);
}

#[tokio::test]
async fn a_refused_restart_holds_up_no_other_and_a_recreation_waits_for_its_turn() {
    let (site, _replica) = Site::with_three_owners().await;
    site.put(Shelf::with("release", &hostname("Not A Name").to_string())).await;
    for name in ["a", "b", "c"] {
        until(&format!("the restart of {name} is refused"), async || {
            site.lines_with("Not A Name")
                .iter()
                .any(|line| line.contains(&format!("Deployment default/{name}")))
        })
        .await;
    }

    let labels = json!({"release": "2"});
    let immutable =
        json!({"spec": {"selector": {"matchLabels": labels}, "template": {"metadata": {"labels": labels}}}});
    site.put(Shelf::with("release", &with(hostname("new"), immutable).to_string())).await;
    let mut done = Vec::new();
    while done.len() < 3 {
        until("the next one is made again", async || site.upgraded().await.len() > done.len()).await;
        site.settle().await.unwrap();
        let restarting = Vec::from_iter(site.upgraded().await.into_iter().filter(|it| !done.contains(it)));
        assert_eq!((restarting.len(), site.list::<Deployment>().await.unwrap().len()), (1, 3));
        site.make_ready::<Deployment>(&restarting[0]).await.unwrap();
        done.extend(restarting);
    }
}
