//! A status write keeps other writers' conditions and list entries, whatever list type the schema declares.

use k8s_openapi::{api::batch::v1::Job, apimachinery::pkg::apis::meta::v1::Condition};
use kube::CustomResource;
use operator_core::Kind;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::support::*;

const LONG_AGO: &str = "2020-01-01T00:00:00Z";

fn theirs(type_: &str) -> Value {
    json!({"type": type_, "status": "True", "reason": "Theirs", "message": "", "lastTransitionTime": LONG_AGO})
}

fn ours(types: &[&str]) -> Vec<Condition> {
    types.iter().fold(Conditions::new(), |all, type_| all.with(*type_, true, "Ours", "")).into()
}

fn types_in(conditions: &Value) -> Vec<&str> {
    conditions.as_array().into_iter().flatten().map(|condition| condition["type"].as_str().unwrap()).collect()
}

/// Sets the status that a Gadget's annotation `status` holds, or fails. The annotation `shares` says which entries of
/// `status.parents` belong to this controller.
#[derive(Controller)]
struct Reporter(StatusWriter<Gadget>, Given<Journal>);

#[hooks]
impl Reporter {
    #[reconcile(error_condition = "Ready")]
    async fn run(&self, cx: &Cx, gadget: &Gadget) -> Result<()> {
        let status = serde_json::from_str(gadget.annotations().get("status").map_or("{}", |status| status))?;
        let writer = match gadget.annotations().get("shares").cloned() {
            Some(us) => {
                self.0.sharing(&["parents"], move |parent: &Value| us == "all" || parent["controller"] == us)
            }
            None => self.0.clone(),
        };
        Ok(writer
            .set(cx, gadget, status)
            .await
            .inspect_err(|error| _ = self.1.note(format!("error: {error}")))?)
    }
}

async fn ask(site: &Site, annotations: Value) {
    site.edit::<Gadget>(Patch::Merge(json!({"metadata": {"annotations": annotations}}))).await;
}

/// Has the operator write `status`, and returns the status that is stored afterwards.
async fn report(site: &Site, status: Value) -> Value {
    ask(site, json!({"status": status.to_string()})).await;
    site.settle().await.unwrap();
    site.stored::<Gadget>().await["status"].take()
}

#[tokio::test]
async fn others_entries_in_an_atomic_list_are_never_dropped_and_stay_in_order_once_the_hook_says_which_are_its_own()
 {
    let site = Site::with_gadgets().await;
    let foreign = |name| json!({"name": name, "controller": "vendor", "kind": "Gateway", "conditions": [theirs("Accepted")]});
    let own = |name| json!({"name": name, "controller": "us", "conditions": ours(&["Accepted"])});
    let names = |status: Value| {
        String::from_iter(
            status["parents"].as_array().unwrap().iter().map(|parent| parent["name"].as_str().unwrap()),
        )
    };
    site.put(gadget(json!({}))).await;
    site.edit_status::<Gadget>("vendor", json!({"parents": [foreign("X")]})).await;
    ask(&site, json!({"status": json!({"parents": [own("a")]}).to_string()})).await;
    let operator = site.start::<Reporter>().await;
    site.journal.has("error").await;
    let error = &site.journal.entries("error")[0];
    assert!(
        error.contains("`status.parents` has entries") && error.contains(r#"sharing(&["parents"]"#),
        "{error}"
    );
    assert_eq!(names(site.stored::<Gadget>().await["status"].take()), "X");

    ask(&site, json!({"shares": "us"})).await;
    let mut status = report(&site, json!({"parents": [own("a")]})).await;
    status["parents"].as_array_mut().unwrap().push(foreign("Y"));
    site.edit_status::<Gadget>("vendor", status).await;
    let writes = site.writes_of::<Gadget>();
    site.restart::<Reporter>(operator).await;
    assert_eq!(site.writes_of::<Gadget>(), writes);
    assert_eq!(names(report(&site, json!({"parents": [own("b"), own("c")]})).await), "XbYc");
    assert_eq!(report(&site, json!({})).await["parents"], json!([foreign("X"), foreign("Y")]));

    // A write that does not declare the list as shared is refused, even though the operator wrote the list last.
    let errors = site.journal.entries("error").len();
    ask(&site, json!({"shares": null, "status": json!({"parents": [own("a")]}).to_string()})).await;
    site.journal.has_many("error", errors + 1).await;
    ask(&site, json!({"shares": "all"})).await;
    assert_eq!(names(report(&site, json!({"parents": [own("a")]})).await), "a");
}

#[tokio::test]
async fn a_copy_of_anothers_entry_that_lacks_a_field_is_refused() {
    let site = Site::with_gadgets().await;
    site.put(gadget(json!({}))).await;
    site.edit_status::<Gadget>("vendor", json!({"parents": [{"name": "X", "controller": "vendor"}]})).await;
    let before = site.stored::<Gadget>().await["status"]["parents"].take();
    ask(&site, json!({"status": json!({"parents": [{"name": "X"}, {"name": "a"}]}).to_string()})).await;
    site.start::<Reporter>().await;
    site.journal.has("error").await;
    assert_eq!(site.stored::<Gadget>().await["status"]["parents"], before);
    assert!(site.journal.entries("error")[0].contains("`status.parents` has entries"));
}

#[tokio::test]
async fn our_entries_in_a_shared_list_keep_the_places_and_the_conditions_that_others_give_them() {
    let site = Site::with_gadgets().await;
    site.put(with(gadget(json!({})), json!({"metadata": {"annotations": {"shares": "us"}}}))).await;
    site.start::<Reporter>().await;
    assert_eq!(report(&site, json!({"parents": []})).await, Value::Null);

    let parents = |types: &[&str]| json!({"parents": (["a", "b"].map(|name| json!({"name": name, "controller": "us", "conditions": ours(types)})))});
    let [mut a, b] = serde_json::from_value::<[Value; 2]>(
        report(&site, parents(&["Accepted", "Old", "us.io/Old"])).await["parents"].take(),
    )
    .unwrap();
    a["conditions"].as_array_mut().unwrap().insert(0, theirs("policy.io/Affected"));
    let (sorted, writes) = (json!([b, {"name": "X", "kind": "Gateway"}, a]), site.writes_of::<Gadget>());
    site.edit_status::<Gadget>("vendor", json!({"parents": sorted})).await;
    site.settle().await.unwrap();
    assert_eq!(
        (&site.stored::<Gadget>().await["status"]["parents"], site.writes_of::<Gadget>()),
        (&sorted, writes)
    );

    let after = report(&site, parents(&["Accepted"])).await["parents"].take();
    assert_eq!(
        [0, 2].map(|at| types_in(&after[at]["conditions"])),
        [vec!["Accepted"], vec!["policy.io/Affected", "Accepted"]]
    );
}

#[tokio::test]
async fn an_entry_goes_with_what_another_has_added_to_it_if_that_is_not_valid_alone() {
    let strict = gadget_crd(|schema| {
        schema["properties"]["status"]["properties"]["listeners"]["items"]["required"] =
            json!(["name", "routes"])
    });
    let site = Site::with_kinds(local().object(&strict)).await;
    site.put(gadget(json!({}))).await;
    site.start::<Reporter>().await;
    let listener = |name| json!({"name": name, "routes": 1});
    report(&site, json!({"listeners": [listener("a"), listener("b")]})).await;
    let probed = ["a", "b"].map(|name| json!({"name": name, "conditions": [theirs("Probed")]}));
    let addition = with(gadget(Value::Null), json!({"spec": null, "status": {"listeners": probed}}));
    site.untyped::<Gadget>().patch_status("a", &by("prober"), &Patch::Apply(addition)).await.unwrap();
    assert_eq!(
        report(&site, json!({"listeners": [listener("a")]})).await["listeners"],
        json!([with(probed[0].clone(), listener("a"))])
    );
}

#[tokio::test]
async fn a_list_of_our_own_can_change_beside_one_that_is_shared() {
    let with_notes = gadget_crd(|schema| {
        schema["properties"]["status"]["properties"]["notes"] =
            json!({"type": "array", "items": {"type": "string"}})
    });
    let site = Site::with_kinds(local().object(&with_notes)).await;
    site.put(with(gadget(json!({})), json!({"metadata": {"annotations": {"shares": "us"}}}))).await;
    site.edit_status::<Gadget>("vendor", json!({"parents": [{"name": "theirs"}]})).await;
    site.start::<Reporter>().await;
    for note in ["1", "2"] {
        let status =
            report(&site, json!({"parents": [{"name": note, "controller": "us"}], "notes": [note]})).await;
        assert_eq!((&status["notes"], &status["parents"][0]["name"]), (&json!([note]), &json!("theirs")));
    }
}

#[tokio::test]
async fn conditions_merge_by_type_in_an_atomic_list_and_with_no_schema() {
    let schemaless = |schema: &mut Value| {
        schema["properties"]["status"] =
            json!({"type": "object", "x-kubernetes-preserve-unknown-fields": true})
    };
    for crd in [gadget_crd(|_| {}), gadget_crd(schemaless)] {
        let site = Site::with_kinds(local().object(&crd)).await;
        site.put(gadget(json!({}))).await;
        let operator = site.start::<Reporter>().await;
        report(&site, json!({"conditions": ours(&["Old", "Synced"])})).await;
        let operator = site.restart::<Reporter>(operator).await;
        let mut conditions =
            report(&site, json!({"conditions": ours(&["Synced", "Stale"])})).await["conditions"].take();
        conditions.as_array_mut().unwrap().insert(0, theirs("Audited"));
        site.edit_status::<Gadget>("auditor", json!({"conditions": conditions})).await;
        assert_eq!(
            types_in(&report(&site, json!({"conditions": ours(&["Synced"])})).await["conditions"]),
            ["Audited", "Synced"]
        );

        ask(&site, json!({"status": "no JSON"})).await;
        let failed = site
            .wait_for("a", |gadget: &Gadget| {
                types_in(&json!(gadget)["status"]["conditions"]).contains(&"Ready")
            })
            .await;
        let mut conditions = json!(failed.unwrap())["status"]["conditions"].take();
        assert_eq!(types_in(&conditions), ["Audited", "Synced", "Ready"]);
        operator.stop().await.unwrap();
        conditions[0]["message"] = json!("again");
        site.edit_status::<Gadget>("auditor", json!({"conditions": conditions})).await;
        ask(&site, json!({"status": json!({"conditions": ours(&["Synced"])}).to_string()})).await;
        site.start::<Reporter>().await;
        site.settle().await.unwrap();
        assert_eq!(
            site.stored::<Gadget>().await["status"]["conditions"],
            json!([conditions[0], conditions[1]])
        );
    }
}

#[tokio::test]
async fn a_condition_in_an_atomic_list_is_removed_though_the_hook_never_saw_the_reply_that_added_it() {
    let site = Site::with_gadgets().await;
    site.put(gadget(json!({}))).await;
    site.edit_status::<Gadget>("auditor", json!({"conditions": [theirs("Audited")]})).await;
    site.start::<Reporter>().await;
    report(&site, json!({"conditions": ours(&["Synced"])})).await;

    // The reply is held back until the write has timed out. By then the hook wants the condition gone.
    let _held = site.inject_once(Requests::writes().of::<Gadget>(), Fault::StallReply);
    ask(&site, json!({"status": json!({"conditions": ours(&["Synced", "Stale"])}).to_string()})).await;
    let types = async || types_in(&site.stored::<Gadget>().await["status"]["conditions"]).join(" ");
    until("the condition is stored", async || types().await == "Audited Synced Stale").await;
    report(&site, json!({"conditions": ours(&["Synced"])})).await;
    assert_eq!(types().await, "Audited Synced");
}

#[tokio::test]
async fn conditions_are_stamped_wherever_they_stand_and_their_times_hold_still() {
    let site = Site::with_gadgets().await;
    site.put(gadget(json!({}))).await;
    let operator = site.start::<Reporter>().await;
    let status = |names: &[&str]| {
        let entries =
            Vec::from_iter(names.iter().map(|name| json!({"name": name, "conditions": ours(&["Ready"])})));
        json!({"listeners": entries, "parents": entries})
    };
    let first = report(&site, status(&["b"])).await;
    // Wait for two Lease renewals so that at least a second passes, because transition times are in whole seconds.
    site.more(renewals(), 2).await;
    let second = report(&site, status(&["a", "b"])).await;
    for list in ["listeners", "parents"] {
        let [old, new] = [&first[list][0], &second[list][0]].map(|entry| &entry["conditions"][0]);
        assert!(
            old["observedGeneration"] == 1 && old["lastTransitionTime"].as_str() > Some(LONG_AGO),
            "{old}"
        );
        assert!(
            second[list][1] == first[list][0] && new["lastTransitionTime"] != old["lastTransitionTime"],
            "{second}"
        );
    }
    site.restart::<Reporter>(operator).await;
    assert_eq!(site.writes_of::<Gadget>(), 2);

    let listeners =
        json!([{"name": "b", "conditions": [theirs("Probed"), first["listeners"][0]["conditions"][0]]}]);
    site.edit_status::<Gadget>("prober", json!({"listeners": listeners})).await;
    assert_eq!(report(&site, status(&["b"])).await["listeners"], listeners);
}

#[tokio::test]
async fn a_map_in_a_status_can_become_empty_and_a_field_that_a_patch_has_set_can_go() {
    let site = Site::with_gadgets().await;
    site.put(gadget(json!({}))).await;
    site.start::<Reporter>().await;
    for status in [
        json!({"tasks": {"a": "1"}}),
        json!({"tasks": {}, "note": "1"}),
        json!({"tasks": {"b": "1"}}),
        json!({"note": "2"}),
    ] {
        assert_eq!(report(&site, status.clone()).await, status);
    }
}

/// Fails while its object has the label `fail`.
#[derive(Controller)]
#[controller(name = "grumbler")]
struct Grumbler<K: Kind> {
    _objects: Cache<K>,
}

#[hooks]
impl<K: Kind> Grumbler<K> {
    #[reconcile(error_condition = "Reconciled")]
    async fn run(&self, _: &Cx, object: &K) -> Result<()> {
        object.labels().get("fail").map_or(Ok(()), |_| Err(Error::permanent("out of glue")))
    }
}

/// Makes the hook fail and then succeed. Returns the status while it shows the error, and after the error is withdrawn.
async fn show_and_withdraw<K: Kind>(site: &Site) -> [Value; 2] {
    let label = async |value: Value| {
        site.edit::<K>(Patch::Merge(json!({"metadata": {"labels": {"fail": value}}}))).await
    };
    label(json!("yes")).await;
    let operator = site.start::<Grumbler<K>>().await;
    site.settle().await.unwrap();
    let (shown, writes) = (site.stored::<K>().await["status"].take(), site.writes_of::<K>());
    let operator = site.restart::<Grumbler<K>>(operator).await;
    assert_eq!(site.writes_of::<K>(), writes);
    label(Value::Null).await;
    site.settle().await.unwrap();
    operator.stop().await.unwrap();
    [shown, site.stored::<K>().await["status"].take()]
}

#[tokio::test]
async fn an_error_shows_on_kinds_whose_conditions_have_no_observed_generation() {
    let older = gadget_crd(|schema| {
        schema["properties"]["status"]["properties"]["conditions"]["items"]["properties"]
            .as_object_mut()
            .unwrap()
            .remove("observedGeneration");
    });
    let site = Site::with_kinds(local().object(&older)).await;
    let template = with(workload(json!({}))["template"].take(), json!({"spec": {"restartPolicy": "Never"}}));
    site.apply_all([
        deployment(json!({})),
        object::<Job>(json!({"spec": {"template": template}})),
        gadget(json!({})),
    ])
    .await
    .unwrap();
    site.edit_status::<Deployment>("controller", json!({"conditions": [theirs("Available")]})).await;
    let statuses = [
        show_and_withdraw::<Deployment>(&site).await,
        show_and_withdraw::<Job>(&site).await,
        show_and_withdraw::<Gadget>(&site).await,
    ];
    for ([shown, withdrawn], others) in statuses.iter().zip([&["Available"][..], &[], &[]]) {
        assert_eq!(
            (types_in(&shown["conditions"]), &*types_in(&withdrawn["conditions"])),
            ([others, &["Reconciled"]].concat(), others)
        );
    }
}

#[tokio::test]
async fn a_status_with_a_pruned_generation_and_a_required_null_is_written_once() {
    let crd = gadget_crd(|schema| {
        schema["x-kubernetes-preserve-unknown-fields"] = json!(true);
        let status = &mut schema["properties"]["status"];
        (status["required"], status["properties"]["note"]["nullable"]) = (json!(["note"]), json!(true));
        let conditions = &mut status["properties"]["conditions"];
        conditions["x-kubernetes-list-type"] = json!("map");
        conditions["x-kubernetes-list-map-keys"] = json!(["type"]);
        conditions["items"]["required"] = json!(["type"]);
        conditions["items"]["properties"].as_object_mut().unwrap().remove("observedGeneration");
    });
    let site = Site::with_kinds(local().object(&crd)).await;
    site.put(gadget(json!({}))).await;
    let operator = site.start::<Reporter>().await;
    let status = report(&site, json!({"note": null, "conditions": ours(&["Fine"])})).await;
    assert_eq!((status.get("note"), types_in(&status["conditions"])), (Some(&Value::Null), vec!["Fine"]));

    let writes = site.writes_of::<Gadget>();
    ask(&site, json!({"run": "again"})).await;
    site.settle().await.unwrap();
    let _operator = site.restart::<Reporter>(operator).await;
    assert_eq!(site.writes_of::<Gadget>(), writes);

    // Another controller's entry in an atomic list turns the write into a JSON Patch.
    site.edit_status::<Gadget>("other", json!({"parents": [{"name": "a", "controller": "them"}]})).await;
    ask(&site, json!({"shares": "us"})).await;
    let status = report(&site, json!({"parents": [{"name": "a", "controller": "us"}]})).await;
    assert_eq!((status.get("note"), status["parents"].as_array().unwrap().len()), (Some(&Value::Null), 2));
}

#[tokio::test]
async fn an_error_that_the_kind_has_no_place_for_says_so() {
    let plain = gadget_crd(|schema| {
        _ = schema["properties"]["status"]["properties"].as_object_mut().unwrap().remove("conditions")
    });
    let site = Site::with_kinds(local().object(&plain)).await;
    site.put(with(gadget(json!({})), json!({"metadata": {"labels": {"fail": "yes"}}}))).await;
    site.start::<Grumbler<Gadget>>().await;
    site.settle().await.unwrap();
    assert_eq!(site.lines_with("has no `status.conditions`. Add that field, or remove").len(), 1);
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[kube(group = "test.example.com", version = "v1", kind = "Queue", namespaced, status = "QueueStatus")]
struct QueueSpec {}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
struct QueueStatus {
    tasks: std::collections::BTreeMap<String, String>,
    phase: Phase,
    length: u32,
    #[serde(default)]
    conditions: Conditions,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
enum Phase {
    Pending,
    Running,
}

#[tokio::test]
async fn a_first_error_shows_though_the_status_has_required_fields_and_leaves_nothing_behind() {
    let site = Site::on(local().crd::<Queue>()).await;
    site.put(Queue::new("a", QueueSpec {})).await;
    let [shown, withdrawn] = show_and_withdraw::<Queue>(&site).await;
    assert_eq!(shown["conditions"][0]["status"], "False");
    assert_eq!(
        with(shown, json!({"conditions": null})),
        json!({"tasks": {}, "phase": "Pending", "length": 0})
    );
    assert_eq!(withdrawn, Value::Null);
}

#[tokio::test]
async fn a_first_error_is_not_stored_if_the_status_would_then_not_decode() {
    let mut lax = json!(<Queue as kube::CustomResourceExt>::crd());
    lax["spec"]["versions"][0]["schema"]["openAPIV3Schema"]["properties"]["status"]["required"] = json!([]);
    let site = Site::on(local().object(&lax)).await;
    site.put(Queue::new("a", QueueSpec {})).await;
    assert_eq!(show_and_withdraw::<Queue>(&site).await, [Value::Null, Value::Null]);
    site.logged("Make the other fields of its Rust type optional").await;
}

/// Fails once, and then starts each Queue that has no status yet.
#[derive(Controller)]
struct Starter(StatusWriter<Queue>);

#[hooks]
impl Starter {
    #[reconcile(error_condition = "Ready")]
    async fn run(&self, cx: &Cx, queue: &Queue) -> Result<()> {
        if queue.status.is_some() {
            return Ok(());
        } else if cx.attempt() == 1 {
            return Err("not yet".into());
        }
        let status = QueueStatus {
            tasks: Default::default(),
            phase: Phase::Running,
            length: 1,
            conditions: Conditions::new(),
        };
        Ok(self.0.set(cx, queue, status).await?)
    }
}

#[tokio::test]
async fn a_hook_does_not_take_the_placeholders_beside_its_error_for_a_status_of_its_own() {
    let site = Site::on(local().crd::<Queue>()).await;
    site.put(Queue::new("a", QueueSpec {})).await;
    site.start::<Starter>().await;
    site.settle().await.unwrap();
    assert_eq!(
        site.stored::<Queue>().await["status"],
        json!({"tasks": {}, "phase": "Running", "length": 1, "conditions": []})
    );
}
