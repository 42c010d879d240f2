//! The operator deletes or resets nothing that the hook did not ask it to.

use k8s_openapi::api::{batch::v1::Job, core::v1::PersistentVolumeClaim as Claim};
use kube::api::{DeleteParams, PostParams};

use crate::support::*;

fn claim(name: &str) -> Claim {
    serde_json::from_value(json!({"metadata": {"name": name}, "spec": claim_spec("1Gi")})).unwrap()
}

fn secret(name: &str) -> Secret {
    serde_json::from_value(json!({"metadata": {"name": name}})).unwrap()
}

/// Takes the steps that the Widget's value lists, such as `data:a scratch: fail`.
#[derive(Controller)]
struct Stepper {
    data: Owned<Claim>,
    scratch: Owned<Claim>,
    secrets: Owned<Secret>,
    status: StatusWriter<Widget>,
    journal: Given<Journal>,
}

#[hooks]
impl Stepper {
    #[reconcile(backoff = "1h")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        for step in widget.spec.value.split(' ') {
            let (verb, names) = step.split_once(':').unwrap_or((step, ""));
            let names = Vec::from_iter(names.split_terminator(','));
            match verb {
                "data" => drop(self.data.apply(cx, widget, claim(names[0])).await?),
                "extra" => drop(self.scratch.apply(cx, widget, claim(names[0])).await?),
                "scratch" => drop(
                    self.scratch.apply_only(cx, widget, Vec::from_iter(names.into_iter().map(claim))).await?,
                ),
                "secret" => drop(self.secrets.apply(cx, widget, secret(names[0])).await?),
                "secrets" => drop(
                    self.secrets
                        .apply_only(cx, widget, Vec::from_iter(names.into_iter().map(secret)))
                        .await?,
                ),
                "look" => drop(self.journal.note(format!(
                    "sees {}",
                    self.secrets.get(cx, Key::beside(widget, names[0]))?.is_some()
                ))),
                "status" => self.status.set(cx, widget, WidgetStatus::seen(names[0])).await?,
                "fail" => return Err("on purpose".into()),
                _ => break,
            }
        }
        Ok(())
    }
}

/// Returns the names of the objects that have no deletion timestamp. A deleted PersistentVolumeClaim still exists here,
/// because no controller removes its finalizer.
async fn living<K: operator_core::Kind>(site: &Site) -> String {
    let objects = site
        .list::<K>()
        .await
        .unwrap()
        .into_iter()
        .filter(|object| object.meta().deletion_timestamp.is_none());
    Vec::from_iter(objects.map(|object| object.name_any())).join(" ")
}

async fn take_steps(site: &Site, steps: &str) {
    site.widget("a", steps).await;
    site.settle().await.unwrap();
}

#[tokio::test]
async fn pruning_spares_what_the_run_applied_through_any_field_and_in_any_order() {
    let site = Site::new().await;
    let mut operator = site.start::<Stepper>().await;
    for steps in
        ["data:db extra:more scratch:", "scratch: data:db extra:more", "scratch:tmp extra:more data:db"]
    {
        take_steps(&site, steps).await;
        operator = site.restart::<Stepper>(operator).await;
    }
    assert_eq!(site.count(Requests::verb(Verb::Delete)), 0);
    take_steps(&site, "data:db scratch: extra:more").await;
    assert_eq!(living::<Claim>(&site).await, "db more");
}

#[tokio::test]
async fn a_field_never_prunes_another_fields_child_even_if_the_hook_returns_before_it() {
    let site = Site::new().await;
    let operator = site.start::<Stepper>().await;
    take_steps(&site, "scratch:tmp data:db").await;
    operator.stop().await.unwrap();
    site.start::<Stepper>().await;
    take_steps(&site, "scratch: return data:db").await;
    assert_eq!(living::<Claim>(&site).await, "db");
}

#[tokio::test]
async fn a_claim_that_is_applied_after_its_fields_pruning_survives_a_run_that_returns_between_the_two() {
    let site = Site::new().await;
    let operator = site.start::<Stepper>().await;
    take_steps(&site, "scratch:tmp extra:db").await;
    operator.stop().await.unwrap();
    site.start::<Stepper>().await;
    take_steps(&site, "scratch: return extra:db").await;
    assert_eq!(living::<Claim>(&site).await, "db");
}

#[tokio::test]
async fn a_run_that_fails_prunes_only_what_its_field_listed_before_and_no_data() {
    let site = Site::new().await;
    let operator = site.start::<Stepper>().await;
    take_steps(&site, "scratch:tmp secrets:copy,revoked secret:password").await;
    operator.stop().await.unwrap();
    site.widget("a", "scratch: secrets:copy fail secret:password").await;
    site.start::<Stepper>().await;
    site.wait_until_gone::<Secret>("revoked").await.unwrap();
    until("the run is over", async || !site.problems().await.is_empty()).await;
    assert_eq!([living::<Secret>(&site).await, living::<Claim>(&site).await], ["copy password", "tmp"]);
}

#[tokio::test]
async fn a_status_is_stored_after_the_deletions_that_it_reports_and_spares_what_the_hook_applies_later() {
    let site = Site::new().await;
    let operator = site.start::<Stepper>().await;
    take_steps(&site, "secrets:old,moved").await;
    take_steps(&site, "secret:password secret:moved secrets:old").await;
    operator.stop().await.unwrap();
    site.widget("a", "secrets: status:done secret:password secret:moved").await;
    let before = site.count(Requests::writes());
    site.start::<Stepper>().await;
    site.settle().await.unwrap();
    let writes = Vec::from_iter(site.requests(Requests::writes())[before..].iter().map(ToString::to_string));
    assert_eq!(writes, ["delete secrets default/old", "patch widgets/status default/a"]);
}

#[tokio::test]
async fn a_second_list_of_one_field_survives_a_status_or_a_failure_between_the_two() {
    let site = Site::new().await;
    site.start::<Stepper>().await;
    take_steps(&site, "secrets:a status:half secrets:b").await;
    site.widget("a", "secrets:a fail secrets:b").await;
    until("the run is over", async || !site.problems().await.is_empty()).await;
    assert_eq!(site.count(Requests::verb(Verb::Delete)), 0);
}

#[tokio::test]
async fn a_hook_that_looks_for_a_child_which_it_has_given_up_runs_again_when_that_is_gone() {
    let site = Site::new().await;
    site.start::<Stepper>().await;
    take_steps(&site, "secrets:old").await;
    site.widget("a", "secrets: look:old").await;
    site.journal.has("sees false").await;
    assert_eq!(site.journal.entries("sees"), ["sees true", "sees false"]);
}

fn pod(image: &str, hostname: &str) -> Value {
    let containers = json!([{"name": "main", "image": image}]);
    object::<Pod>(
        json!({"spec": {"containers": containers, "hostname": hostname, "nodeSelector": {"os": "linux"}}}),
    )
}

/// Starts a cluster whose admission plugin adds to each new Pod's `nodeSelector`, a field that cannot change
/// afterwards.
async fn site_with_a_node_pool() -> Site {
    let site = Site::with_kinds(local().apiserver_flag("--enable-admission-plugins=PodNodeSelector")).await;
    let annotations = json!({"scheduler.alpha.kubernetes.io/node-selector": "pool=blue"});
    site.put(object::<Namespace>(json!({"metadata": {"name": "default", "annotations": annotations}}))).await;
    until("admission has seen the pool", async || {
        let probe = with(pod("main:1", "a"), json!({"metadata": {"name": "probe"}}));
        let dry_run = PostParams { dry_run: true, ..Default::default() };
        let probe =
            site.api::<Pod>().create(&dry_run, &serde_json::from_value(probe).unwrap()).await.unwrap();
        json!(probe)["spec"]["nodeSelector"]["pool"] == "blue"
    })
    .await;
    site
}

#[tokio::test]
async fn recreate_acts_only_when_the_hook_wants_what_cannot_be_changed_in_place() {
    let site = site_with_a_node_pool().await;
    let operator = site.start::<Remaker<Pod>>().await;
    site.make(&pod("main:1", "a")).await;
    let uid = site.stored::<Pod>().await["metadata"]["uid"].take();
    site.restart::<Remaker<Pod>>(operator).await;
    assert_eq!(site.writes_of::<Pod>(), 2);

    site.make(&pod("main:2", "a")).await;
    let stored = site.stored::<Pod>().await;
    assert_eq!(
        (&stored["metadata"]["uid"], &stored["spec"]["containers"][0]["image"]),
        (&uid, &json!("main:2"))
    );

    // A Pod's `activeDeadlineSeconds` can be lowered but never raised or removed, so the operator cannot undo the edit
    // below.
    site.make(&with(pod("main:2", "a"), json!({"spec": {"activeDeadlineSeconds": 900}}))).await;
    site.edit::<Pod>(Patch::Merge(json!({"spec": {"activeDeadlineSeconds": 600}}))).await;
    site.journal.has("error").await;
    assert!(site.journal.entries("error")[0].contains("the hook asks for the same as before"));
    assert_eq!(site.count(Requests::verb(Verb::Delete)), 0);

    site.make(&pod("main:2", "b")).await;
    assert_ne!(site.stored::<Pod>().await["metadata"]["uid"], uid);
}

#[tokio::test]
async fn a_child_with_no_fingerprint_is_recreated_for_the_hooks_change_and_not_for_admissions() {
    let site = site_with_a_node_pool().await;
    site.ask_for([pod("main:1", "a")]).await;
    let owner = site.get::<Widget>("a").await.unwrap().controller_owner_ref(&()).unwrap();
    let as_release_0_1_made_it = with(pod("main:1", "a"), json!({"metadata": {"ownerReferences": [owner]}}));
    for (hostname, deletions) in [("a", 0), ("b", 1)] {
        site.untyped::<Pod>()
            .patch("a", &by("test/maker"), &Patch::Apply(&as_release_0_1_made_it))
            .await
            .unwrap();
        site.ask_for([pod("main:1", hostname)]).await;
        let operator = site.start::<Remaker<Pod>>().await;
        site.settle().await.unwrap();
        operator.stop().await.unwrap();
        assert_eq!(site.count(Requests::verb(Verb::Delete)), deletions);
        Cluster::delete::<Pod>(&site, "a").await.unwrap();
    }
}

#[tokio::test]
async fn recreate_never_deletes_a_claim() {
    let site = Site::new().await;
    site.start::<Remaker<Claim>>().await;
    let of_class =
        |class| object::<Claim>(json!({"spec": with(claim_spec("1Gi"), json!({"storageClassName": class}))}));
    site.make(&of_class("slow")).await;
    let error = site.refusal_of(&of_class("fast")).await;
    assert!(error.contains("`spec.storageClassName`") && error.contains("holds data"), "{error}");
    assert_eq!(living::<Claim>(&site).await, "a");
}

#[tokio::test]
async fn a_stateful_set_that_is_made_again_keeps_its_pods_and_its_count_and_a_job_does_not_keep_its_pods() {
    let site = Site::with_kinds(local().garbage_collection(true)).await;
    let own_a_pod = async |owner| {
        let metadata = json!({"name": "a-0", "labels": {"app": "a"}, "ownerReferences": [owner]});
        site.put(with(pod("main:1", "a"), json!({"metadata": metadata}))).await;
    };
    let set = |size| {
        let claims = json!([{"metadata": {"name": "data"}, "spec": claim_spec(size)}]);
        object::<StatefulSet>(
            json!({"spec": with(workload(json!({})), json!({"volumeClaimTemplates": claims}))}),
        )
    };
    let operator = site.start::<Remaker<StatefulSet>>().await;
    site.make(&set("1Gi")).await;
    site.api::<StatefulSet>()
        .patch_scale("a", &by("autoscaler"), &Patch::Merge(json!({"spec": {"replicas": 4}})))
        .await
        .unwrap();
    let old = site.get::<StatefulSet>("a").await.unwrap();
    own_a_pod(old.controller_owner_ref(&())).await;
    site.ask_for([set("2Gi")]).await;
    let new = site.wait_for("a", |set: &StatefulSet| set.uid() != old.uid()).await.unwrap();
    assert!(site.get::<Pod>("a-0").await.unwrap().owner_references().is_empty());
    assert_eq!((new.spec.unwrap().replicas, site.journal.entries("error")), (Some(4), vec![]));
    operator.stop().await.unwrap();

    let job = |image| {
        object::<Job>(
            json!({"spec": {"template": with(pod(image, "a"), json!({"apiVersion": null, "kind": null, "spec": {"restartPolicy": "Never"}}))}}),
        )
    };
    site.ask_for([job("main:1")]).await;
    site.start::<Remaker<Job>>().await;
    own_a_pod(site.wait_for("a", |_: &Job| true).await.unwrap().controller_owner_ref(&())).await;
    site.ask_for([job("main:2")]).await;
    site.wait_until_gone::<Pod>("a-0").await.unwrap();
}

#[tokio::test]
async fn a_replica_count_that_the_hook_stops_setting_stays_wherever_the_kind_keeps_it() {
    let site = Site::with_gadgets().await;
    let operator = site.start::<Maker<Deployment>>().await;
    site.make(&with(deployment(json!({})), json!({"spec": {"replicas": 5}}))).await;
    site.make(&deployment(json!({"image": "main:2"}))).await;
    assert_eq!(site.stored::<Deployment>().await["spec"]["replicas"], 5);
    site.api::<Deployment>()
        .patch_scale("a", &by("autoscaler"), &Patch::Merge(json!({"spec": {"replicas": 7}})))
        .await
        .unwrap();
    site.make(&deployment(json!({"image": "main:3"}))).await;
    assert_eq!(site.stored::<Deployment>().await["spec"]["replicas"], 7);
    site.make(&with(deployment(json!({})), json!({"spec": {"replicas": 0}}))).await;
    site.make(&deployment(json!({}))).await;
    assert_eq!(
        site.stored::<Deployment>().await["spec"]["replicas"],
        1,
        "no autoscaler would raise a count of 0"
    );
    operator.stop().await.unwrap();

    site.ask_for([gadget(json!({"instances": 3, "mode": "fancy"}))]).await;
    site.start::<Maker<Gadget>>().await;
    site.settle().await.unwrap();
    site.make(&gadget(json!({}))).await;
    assert_eq!(site.stored::<Gadget>().await["spec"], json!({"instances": 3, "mode": "plain"}));
}

fn settings(value: &str) -> Value {
    object::<ConfigMap>(json!({"metadata": {"name": "settings"}, "data": {"value": value}}))
}

#[tokio::test]
async fn a_child_that_is_restored_with_its_owner_into_another_namespace_is_taken_back_with_its_data() {
    let site = Site::new().await;
    let operator = site.start::<Maker<ConfigMap>>().await;
    site.make(&settings("old")).await;
    let backup = site
        .configs
        .patch("settings", &by("user"), &Patch::Merge(json!({"data": {"theirs": "1"}})))
        .await
        .unwrap();
    operator.stop().await.unwrap();

    // Restore the child as Velero does: create it with no owner references, and patch `managedFields` back afterwards.
    site.put(object::<Namespace>(json!({"metadata": {"name": "copy"}}))).await;
    let elsewhere = json!({"metadata": {"namespace": "copy", "uid": null, "resourceVersion": null, "ownerReferences": null, "managedFields": null}});
    let copies = Api::<ConfigMap>::namespaced(site.client(), "copy");
    copies
        .create(&Default::default(), &serde_json::from_value(with(json!(backup), elsewhere.clone())).unwrap())
        .await
        .unwrap();
    let managers = json!({"metadata": {"managedFields": backup.managed_fields()}});
    copies.patch("settings", &Default::default(), &Patch::Merge(managers)).await.unwrap();
    let owner =
        site.put(with(json!(Widget::with("a", &json!([settings("new")]).to_string())), elsewhere)).await;

    site.start::<Maker<ConfigMap>>().await;
    site.settle().await.unwrap();
    let restored = json!(copies.get("settings").await.unwrap());
    assert_eq!(restored["data"], json!({"value": "new", "theirs": "1"}));
    assert_eq!(restored["metadata"]["ownerReferences"][0]["uid"], owner["metadata"]["uid"]);
}

#[tokio::test]
async fn an_orphan_returns_only_to_an_owner_of_the_same_name_and_never_to_one_that_is_going() {
    let site = Site::with_kinds(local().garbage_collection(true)).await;
    site.start::<Maker<ConfigMap>>().await;
    site.make(&settings("1")).await;
    let first = site.configs.get("settings").await.unwrap();
    let mut replaced = first.clone();
    (replaced.metadata.owner_references, replaced.metadata.managed_fields) = (None, None);
    site.configs.replace("settings", &Default::default(), &replaced).await.unwrap();
    site.settle().await.unwrap();
    assert_eq!(site.configs.get("settings").await.unwrap().owner_references(), first.owner_references());

    // Stall the Widget watch, so that the operator sees the child lose its owner reference before it sees the owner's
    // deletion.
    let (deaf, runs) =
        (site.inject(resumed_watches_of("widgets"), Fault::Stall), site.journal.entries("run").len());
    site.widgets.delete("a", &DeleteParams::orphan()).await.unwrap();
    site.journal.has_many("run", runs + 1).await;
    drop(deaf);
    site.wait_until_gone::<Widget>("a").await.unwrap();
    site.settle().await.unwrap();
    assert!(site.configs.get("settings").await.unwrap().owner_references().is_empty());

    site.widget("b", &json!([settings("stolen")]).to_string()).await;
    site.journal.has("error").await;
    let error = &site.journal.entries("error")[0];
    assert!(error.contains(r#"it was made for "Widget/a""#) && !error.contains("delet"), "{error}");
    Cluster::delete::<Widget>(&site, "b").await.unwrap();
    site.make(&settings("2")).await;
    let last = site.configs.get("settings").await.unwrap();
    assert_eq!(
        (last.uid(), last.owner_references().len(), &*last.data.unwrap()["value"]),
        (first.uid(), 1, "2")
    );
}

/// Gives a Shelf one ConfigMap in each namespace that its value lists.
#[derive(Controller)]
struct Copier(Owned<ConfigMap>);

#[hooks]
impl Copier {
    #[reconcile]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let copies = shelf
            .spec
            .value
            .split(' ')
            .map(|namespace| json!({"metadata": {"name": "copy", "namespace": namespace}}));
        self.0.apply_only(cx, shelf, serde_json::from_value::<Vec<ConfigMap>>(copies.collect())?).await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_namespace_that_is_stuck_terminating_does_not_keep_copies_elsewhere_from_being_pruned() {
    let site = Site::new().await;
    site.close_namespace("stuck").await;
    site.put(Shelf::with("top", "default")).await;
    site.start::<Copier>().await;
    site.wait_for("copy", |_: &ConfigMap| true).await.unwrap();
    site.put(Shelf::with("top", "stuck")).await;
    site.wait_until_gone::<ConfigMap>("copy").await.unwrap();
}

#[tokio::test]
async fn settling_waits_until_the_pods_of_a_job_that_was_made_again_are_collected() {
    let site = Site::with_kinds(local().garbage_collection(true)).await;
    let job = |image| {
        let template = with(
            pod(image, "a"),
            json!({"apiVersion": null, "kind": null, "spec": {"restartPolicy": "Never"}}),
        );
        object::<Job>(json!({"spec": {"template": template}}))
    };
    site.start::<Remaker<Job>>().await;
    site.make(&job("main:1")).await;
    let owner = site.get::<Job>("a").await.unwrap().controller_owner_ref(&());
    // Create more Pods than the garbage collector's rate limit lets it delete in one second.
    let pods = (0..100).map(|number| {
        with(
            pod("main:1", "a"),
            json!({"metadata": {"name": format!("a-{number}"), "ownerReferences": [owner]}}),
        )
    });
    site.apply_all(pods).await.unwrap();
    site.make(&job("main:2")).await;
    assert_eq!(living::<Pod>(&site).await, "");
}
