//! A write that Kubernetes permits succeeds despite obstacles such as manual edits, and a write that Kubernetes forbids
//! changes nothing.

use std::time::Duration;

use kube::api::PostParams;
use operator_core::{
    ErrorKind,
    election::{Lock, Timings},
};

use crate::support::*;

fn container_of(deployment: &Value) -> &Value {
    let containers = deployment["spec"]["template"]["spec"]["containers"].as_array().unwrap();
    containers.iter().find(|container| container["name"] == "main").unwrap()
}

fn in_pod(spec: Value) -> Patch<Value> {
    Patch::Strategic(json!({"spec": {"template": {"spec": spec}}}))
}

fn service(port: u16) -> Value {
    object::<Service>(json!({"spec": {"ports": [{"name": "http", "port": port}]}}))
}

#[tokio::test]
async fn only_the_foreign_part_that_stands_in_the_way_is_removed_and_with_our_change_in_one_request() {
    let site = Site::new().await;
    let operator = site.start::<Maker<Deployment>>().await;
    let reference = json!({"configMapKeyRef": {"name": "settings", "key": "level"}});
    let ours = |image| {
        deployment(
            json!({"image": image, "env": [{"name": "LEVEL", "valueFrom": reference}], "livenessProbe": {"httpGet": {"port": 80}}}),
        )
    };
    site.make(&ours("main:1")).await;
    operator.stop().await.unwrap();
    let env =
        json!([{"name": "LEVEL", "value": "debug", "valueFrom": null}, {"name": "THEIRS", "value": "1"}]);
    let probe = json!({"httpGet": null, "exec": {"command": ["true"]}, "periodSeconds": 3});
    site.edit::<Deployment>(in_pod(json!({"containers": [{"name": "main", "env": env, "livenessProbe": probe}, {"name": "sidecar", "image": "side:1"}]}))).await;
    site.edit::<Deployment>(Patch::Merge(
        json!({"spec": {"template": {"metadata": {"annotations": {"restartedAt": "now"}}}}}),
    ))
    .await;
    let before = site.stored::<Deployment>().await;

    site.ask_for([ours("main:2")]).await;
    site.start::<Maker<Deployment>>().await;
    site.settle().await.unwrap();
    let after = site.stored::<Deployment>().await;
    let (template, main) = (&after["spec"]["template"], container_of(&after));
    assert_eq!(
        (&main["image"], &main["env"]),
        (&json!("main:2"), &json!([{"name": "LEVEL", "valueFrom": reference}, env[1]]))
    );
    assert_eq!(
        (&main["livenessProbe"]["exec"], &main["livenessProbe"]["periodSeconds"]),
        (&Value::Null, &json!(3))
    );
    assert_eq!(
        (&template["spec"]["containers"][1]["name"], &template["metadata"]["annotations"]["restartedAt"]),
        (&json!("sidecar"), &json!("now"))
    );
    assert_eq!(after["metadata"]["generation"], before["metadata"]["generation"].as_u64().unwrap() + 1);

    // The operator owns the fields that it set during the repair, so it can remove them again.
    site.make(&deployment(json!({"image": "main:2"}))).await;
    let after = site.stored::<Deployment>().await;
    assert_eq!(
        (&container_of(&after)["env"], &container_of(&after)["livenessProbe"]),
        (&json!([env[1]]), &Value::Null)
    );
}

#[tokio::test]
async fn a_port_that_was_edited_by_hand_or_lost_its_managers_is_repaired_and_an_added_one_stays() {
    let site = Site::new().await;
    let operator = site.start::<Maker<Service>>().await;
    let ports = async || {
        Value::from_iter(
            site.stored::<Service>().await["spec"]["ports"]
                .as_array()
                .unwrap()
                .iter()
                .map(|port| port["port"].clone()),
        )
    };
    site.make(&service(80)).await;
    site.edit::<Service>(Patch::Merge(
        json!({"spec": {"ports": [{"name": "debug", "port": 9}, {"name": "http", "port": 81}]}}),
    ))
    .await;
    site.settle().await.unwrap();
    assert_eq!(ports().await, json!([9, 80]));

    let clear = || Patch::Merge(json!({"metadata": {"managedFields": [{}]}}));
    site.edit::<Service>(clear()).await;
    site.settle().await.unwrap();
    site.make(&service(82)).await;
    assert_eq!(ports().await, json!([9, 82]));

    operator.stop().await.unwrap();
    site.edit::<Service>(clear()).await;
    site.ask_for([service(83)]).await;
    site.start::<Maker<Service>>().await;
    site.settle().await.unwrap();
    assert_eq!(ports().await, json!([9, 83]));
}

#[tokio::test]
async fn only_the_entry_of_a_foreign_map_that_is_in_the_way_goes_and_an_event_says_so() {
    let site = Site::new().await;
    site.start::<Maker<Deployment>>().await;
    let ours = |memory| deployment(json!({"resources": {"requests": {"memory": memory}}}));
    site.make(&ours("1Gi")).await;
    let limits = json!({"cpu": "1", "memory": "1Gi"});
    site.edit::<Deployment>(in_pod(
        json!({"containers": [{"name": "main", "resources": {"limits": limits}}]}),
    ))
    .await;
    site.make(&ours("2Gi")).await;
    let resources = json!({"requests": {"memory": "2Gi"}, "limits": {"cpu": "1"}});
    assert_eq!(container_of(&site.stored::<Deployment>().await)["resources"], resources);
    let note = site.event("FieldRemoved").await.message.unwrap();
    assert!(note.contains("containers[0].resources.limits.memory` from Deployment default/a"), "{note}");
}

#[tokio::test]
async fn a_default_that_a_new_value_forbids_goes() {
    let site = Site::new().await;
    site.start::<Maker<Deployment>>().await;
    site.make(&deployment(json!({}))).await;
    site.make(&with(deployment(json!({})), json!({"spec": {"strategy": {"type": "Recreate"}}}))).await;
    assert_eq!(site.stored::<Deployment>().await["spec"]["strategy"], json!({"type": "Recreate"}));
}

#[tokio::test]
async fn on_a_custom_kind_a_rule_is_satisfied_and_a_map_becomes_empty_and_not_null() {
    let site = Site::with_gadgets().await;
    site.start::<Maker<Gadget>>().await;
    site.make(&gadget(json!({"source": {"git": "ours"}, "settings": {"a": "1"}, "hints": {"a": "1"}}))).await;
    site.edit::<Gadget>(Patch::Merge(
        json!({"spec": {"source": {"git": null, "image": "theirs"}, "enabled": true}}),
    ))
    .await;
    site.settle().await.unwrap();
    for (settings, hints) in [(json!({"a": "1"}), json!({})), (json!({}), json!({}))] {
        let spec = json!({"source": {"git": "ours"}, "settings": settings, "hints": hints});
        site.make(&gadget(spec.clone())).await;
        assert_eq!(
            site.stored::<Gadget>().await["spec"],
            with(spec, json!({"enabled": true, "instances": 1, "mode": "plain"}))
        );
    }
}

/// A webhook that denies a combination of two fields, without naming either field in its message.
#[derive(Controller)]
struct Referee;

#[hooks]
impl Referee {
    #[validate]
    async fn check(&self, cx: &AdmissionCx, gadget: &Gadget) -> Result<()> {
        if gadget.spec.fields["mode"] == "fancy" && gadget.spec.fields.contains_key("enabled") {
            cx.deny("", "not both");
        }
        Ok(())
    }
}

#[tokio::test]
async fn an_edit_that_only_a_webhook_objects_to_is_removed_and_no_other() {
    let site = Site::with_gadgets().await;
    site.run(site.operator::<Maker<Gadget>>().controller::<Referee>()).await;
    site.make(&gadget(json!({"mode": "fancy"}))).await;
    let kept = json!({"class": "theirs", "hints": {"a": "1"}, "rules": [], "settings": {"a": "1"}});
    site.edit::<Gadget>(Patch::Merge(
        json!({"spec": with(kept.clone(), json!({"mode": "plain", "enabled": true}))}),
    ))
    .await;
    site.settle().await.unwrap();
    assert_eq!(site.stored::<Gadget>().await["spec"], with(kept, json!({"mode": "fancy", "instances": 1})));
}

#[tokio::test]
async fn a_field_of_an_older_operator_goes_once_we_have_set_and_dropped_it_and_its_other_fields_stay() {
    let site = Site::new().await;
    let ours = deployment(
        json!({"env": [{"name": "LEVEL", "value": "debug"}], "securityContext": {"runAsUser": 1}}),
    );
    let env = json!([{"name": "LEVEL", "value": "debug"}, {"name": "OLD", "value": "1"}]);
    for it_applied in [false, true] {
        site.ask_for([ours.clone()]).await;
        let owner = site.get::<Widget>("a").await.unwrap().controller_owner_ref(&());
        let old = deployment(json!({"env": env, "securityContext": {"runAsUser": 1, "runAsGroup": 2}}));
        let (old, api) =
            (with(old, json!({"metadata": {"ownerReferences": [owner]}})), site.untyped::<Deployment>());
        let as_old_operator = PostParams { field_manager: Some("manager".into()), ..Default::default() };
        let old = match it_applied {
            true => api.patch("a", &by("manager"), &Patch::Apply(old)).await.unwrap(),
            false => api.create(&as_old_operator, &serde_json::from_value(old).unwrap()).await.unwrap(),
        };
        let operator = site.start::<Maker<Deployment>>().await;
        site.settle().await.unwrap();
        let operator = site.restart::<Maker<Deployment>>(operator).await;
        let taken_over = site.stored::<Deployment>().await;
        assert_eq!(taken_over["spec"], old.data["spec"]);

        site.make(&deployment(json!({}))).await;
        let stored = site.stored::<Deployment>().await;
        let main = container_of(&stored);
        assert_eq!((&main["env"], &main["securityContext"]), (&json!([env[1]]), &json!({"runAsGroup": 2})));
        let generation = |object: &Value| object["metadata"]["generation"].as_u64().unwrap();
        assert_eq!(generation(&stored), generation(&taken_over) + 1, "the pods roll once");
        operator.stop().await.unwrap();
        api.delete("a", &Default::default()).await.unwrap();
    }
}

#[tokio::test]
async fn a_change_that_kubernetes_forbids_changes_nothing_and_its_error_names_the_field_and_the_remedy() {
    let site = Site::new().await;
    site.start::<Maker<StatefulSet>>().await;
    let set = |size, container| {
        let claims = json!([{"metadata": {"name": "data"}, "spec": claim_spec(size)}]);
        object::<StatefulSet>(
            json!({"spec": with(workload(container), json!({"volumeClaimTemplates": claims}))}),
        )
    };
    site.make(&set("1Gi", json!({}))).await;
    site.edit::<StatefulSet>(in_pod(
        json!({"containers": [{"name": "sidecar", "image": "side:1"}], "hostname": "theirs"}),
    ))
    .await;
    site.settle().await.unwrap();
    let before = site.stored::<StatefulSet>().await;
    for (child, expected) in [
        (
            set("2Gi", json!({"image": "main:2"})),
            ["`spec.volumeClaimTemplates[0].spec.resources.requests.storage`", "recreate"],
        ),
        (set("1Gi", json!({"ports": [{"containerPort": 70_000}]})), ["containerPort", "Correct that field"]),
        (set("1Gi", json!({"env": [{"name": "LEVEL"}, {"name": "LEVEL"}]})), ["LEVEL", "only once"]),
        (
            set("1Gi", json!({"resources": {"limits": {"memory": "2GB"}}})),
            ["`2Gi`", "resources.limits.memory`"],
        ),
    ] {
        let error = site.refusal_of(&child).await;
        assert!(expected.iter().all(|words| error.contains(words)) && !error.contains("CRD"), "{error}");
        assert!(!error.contains(".image"), "{error}");
        assert_eq!(site.stored::<StatefulSet>().await, before);
    }
}

#[tokio::test]
async fn others_data_is_never_removed_to_make_room_for_ours() {
    let site = Site::new().await;
    site.start::<Maker<ConfigMap>>().await;
    site.make(&object::<ConfigMap>(json!({"data": {"ours": ""}}))).await;
    site.edit::<ConfigMap>(Patch::Merge(json!({"data": {"theirs": "x".repeat(1_000_000)}}))).await;
    site.refusal_of(&object::<ConfigMap>(json!({"data": {"ours": "x".repeat(100_000)}}))).await;
    assert!(site.stored::<ConfigMap>().await["data"]["theirs"].is_string());
}

#[derive(Clone, Controller)]
struct Lender(Writer<Gadget>, Writer<Secret>, Given<Loan<Lender>>);

#[hooks]
impl Lender {
    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.2.make(self.clone(), cx).await
    }
}

#[tokio::test]
async fn an_apply_stores_every_text_that_a_create_does() {
    let site = Site::with_gadgets().await;
    let (_operator, Lender(writer, ..), cx) = site.borrow().await;
    let letters = ('\0'..='\u{ffff}').chain(['\u{10000}', '\u{1f600}', '\u{10ffff}']);
    let every_letter = String::from_iter(letters.flat_map(|letter| [' ', letter]));
    let settings = json!({"every": every_letter, "\u{85}\u{2028} key": " wait\u{85}done ", "k".repeat(2000): "long key", "<<": "- yes: #no"});
    let object = with(gadget(json!({"settings": settings})), json!({"metadata": {"namespace": "default"}}));
    writer.apply(&cx, serde_json::from_value(object).unwrap()).await.unwrap();
    assert!(site.stored::<Gadget>().await["spec"]["settings"] == settings);
}

#[tokio::test]
async fn a_create_stores_a_required_null_even_under_a_key_with_a_dot() {
    let crd = gadget_crd(|schema| {
        let backup = json!({"backup": {"type": "string", "nullable": true}});
        let zone = json!({"type": "object", "required": ["backup"], "properties": backup});
        schema["properties"]["spec"]["properties"]["zones"] =
            json!({"type": "object", "additionalProperties": zone});
    });
    let site = Site::with_kinds(local().object(&crd)).await;
    let (_operator, Lender(writer, ..), cx) = site.borrow().await;
    let zones = json!({"example.com": {"backup": null}});
    let object = with(gadget(json!({"zones": zones})), json!({"metadata": {"namespace": "default"}}));
    writer.create(&cx, serde_json::from_value(object).unwrap()).await.unwrap();
    assert_eq!(site.stored::<Gadget>().await["spec"]["zones"], zones);
}

#[tokio::test]
async fn a_field_that_the_kind_lacks_is_an_error_that_quotes_no_body() {
    let site = Site::with_gadgets().await;
    let (_operator, Lender(gadgets, secrets, _), cx) = site.borrow().await;
    let stored = serde_json::from_value(site.put(gadget(json!({"class": "marker"}))).await).unwrap();
    let secret =
        serde_json::from_value(site.put(object::<Secret>(json!({"stringData": {"marker": "marker"}}))).await)
            .unwrap();
    let of_gadget = gadgets.patch(&cx, &stored, json!({"spec": {"mdoe": "fancy"}})).await.unwrap_err();
    let of_secret = secrets.patch(&cx, &secret, json!({"tpye": "Opaque"})).await.unwrap_err();
    for (error, field) in [(of_gadget, "spec.mdoe"), (of_secret, "tpye")] {
        let text = error.to_string();
        assert!(
            error.kind() == ErrorKind::Invalid && text.contains(field) && !text.contains("marker"),
            "{text}"
        );
    }
}

#[tokio::test]
async fn a_warning_of_the_server_is_logged_once() {
    let site = Site::new().await;
    let labels = json!({"pod-security.kubernetes.io/warn": "restricted"});
    site.put(
        json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": "default", "labels": labels}}),
    )
    .await;
    site.start::<Maker<Pod>>().await;
    let spec = &workload(json!({}))["template"]["spec"];
    site.ask_for(["a", "b"].map(|name| object::<Pod>(json!({"metadata": {"name": name}, "spec": spec}))))
        .await;
    site.settle().await.unwrap();
    assert_eq!((site.writes_of::<Pod>(), site.lines_with("would violate PodSecurity").len()), (2, 1));
}

/// Writes the Widget's value into a child Gadget with every kind of write, one after the other.
#[derive(Controller)]
struct Contender {
    children: Owned<Gadget>,
    status: StatusWriter<Gadget>,
    writer: Writer<Gadget>,
}

#[hooks]
impl Contender {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let value = &widget.spec.value;
        let child =
            (value != "none").then(|| serde_json::from_value(gadget(json!({"mode": value})))).transpose()?;
        for child in self.children.apply_only(cx, widget, child).await? {
            let listener =
                json!({"name": "ours", "conditions": Conditions::new().with("Ready", true, "Set", value)});
            self.status.set(cx, &child, json!({"note": value, "listeners": [listener]})).await?;
            self.writer
                .patch(
                    cx,
                    &child,
                    json!({"metadata": {"labels": {"patched": value.replace(['<', '&'], "")}}}),
                )
                .await?;
        }
        Ok(())
    }

    #[finalize("test.example.com/busy")]
    async fn clean_up(&self, _: &Cx, _: &Gadget) -> Result<Cleanup> {
        Ok(Cleanup::Done)
    }
}

#[tokio::test]
async fn every_kind_of_write_lands_though_a_neighbour_changes_the_object_before_each_one_arrives() {
    let site = Site::with_gadgets().await;
    site.start::<Contender>().await;
    site.widget("a", "x<1&").await;
    site.settle().await.unwrap();
    let late =
        site.inject(Requests::writes().of::<Gadget>(), Fault::DelayRequest(Duration::from_millis(100)));
    let neighbour = async {
        for beat in 0.. {
            let status = with(
                gadget(json!({})),
                json!({"spec": null, "status": {"beat": beat, "listeners": [{"name": "theirs", "routes": beat}]}}),
            );
            let _gone_at_last =
                site.untyped::<Gadget>().patch_status("a", &by("neighbour"), &Patch::Apply(status)).await;
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    };
    let ours = async {
        site.wait_for("a", |gadget: &Gadget| json!(gadget)["status"]["beat"].is_number()).await.unwrap();
        site.widget("a", "2").await;
        let stored =
            json!(site.wait_for("a", |gadget: &Gadget| gadget.labels()["patched"] == "2").await.unwrap());
        assert_eq!((&stored["spec"]["mode"], &stored["status"]["note"]), (&json!("2"), &json!("2")));
        let listeners = stored["status"]["listeners"].as_array().unwrap();
        assert!(
            listeners.len() == 2
                && listeners.iter().any(|listener| listener["conditions"][0]["message"] == "2")
        );
        site.widget("a", "none").await;
        site.wait_until_gone::<Gadget>("a").await.unwrap();
    };
    tokio::select! { () = neighbour => {} () = ours => {} }
    assert!(late.has_struck() && site.lines_with("ERROR").is_empty());
}

#[tokio::test]
async fn a_write_that_has_given_up_its_version_still_lands_on_no_namesake_and_no_other_owners_child() {
    let site = Site::with_gadgets().await;
    site.start::<Maker<Gadget>>().await;
    let other = site.put(Shelf::with("other", "")).await;
    let theirs = json!([{"apiVersion": other["apiVersion"], "kind": "Shelf", "name": "other", "uid": other["metadata"]["uid"], "controller": true}]);
    for is_namesake in [false, true] {
        site.make(&gadget(json!({"mode": "first"}))).await;
        let mut held = site.inject(Requests::writes(), Fault::Stall);
        site.ask_for([gadget(json!({"mode": "second"}))]).await;
        for beat in 0..3 {
            held.struck().await;
            site.edit_status::<Gadget>("neighbour", json!({"beat": beat})).await;
            drop(std::mem::replace(&mut held, site.inject(Requests::writes(), Fault::Stall)));
        }
        held.struck().await;
        assert!(
            !site.requests(Requests::writes())[site.count(Requests::writes()) - 1]
                .body()
                .contains("resourceVersion")
        );
        if is_namesake {
            Cluster::delete::<Gadget>(&site, "a").await.unwrap();
            site.put(gadget(json!({"mode": "first"}))).await;
        } else {
            site.edit::<Gadget>(Patch::Merge(json!({"metadata": {"ownerReferences": theirs}}))).await;
        }
        let errors = site.journal.entries("error").len();
        drop(held);
        site.journal.has_many("error", errors + 1).await;
        assert_eq!(site.stored::<Gadget>().await["spec"]["mode"], "first");
        Cluster::delete::<Gadget>(&site, "a").await.unwrap();
    }
}

#[tokio::test]
async fn a_write_behind_slow_webhooks_lands_and_only_while_the_lock_outlasts_it() {
    let site = Site::with_kinds(local().dedicated()).await;
    // The kernel accepts connections to this listener but nothing answers, so each webhook call times out.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let webhook = |name| {
        json!({
            "name": name, "admissionReviewVersions": ["v1"], "sideEffects": "None", "failurePolicy": "Ignore", "timeoutSeconds": 4,
            "clientConfig": {"url": format!("https://{}", silent.local_addr().unwrap())},
            "rules": [{"apiGroups": [""], "apiVersions": ["v1"], "resources": ["services"], "operations": ["CREATE"]}],
        })
    };
    let webhooks = [webhook("one.example.com"), webhook("two.example.com")];
    site.put(json!({"apiVersion": "admissionregistration.k8s.io/v1", "kind": "MutatingWebhookConfiguration", "metadata": {"name": "slow"}, "webhooks": webhooks})).await;
    let timings =
        Timings::new(Duration::from_secs(7), Duration::from_secs(6), Duration::from_millis(500)).unwrap();
    site.run(site.operator::<Maker<Service>>().lock(Lock::new("test").timings(timings))).await;
    site.ask_for([service(80)]).await;
    site.wait_for("a", |_: &Service| true).await.unwrap();

    let duration_of = |renewal: &operator_testing::Request| {
        Duration::from_secs(
            renewal.body().parse::<Value>().unwrap()["spec"]["leaseDurationSeconds"].as_u64().unwrap(),
        )
    };
    until("the lock has its ordinary duration again", async || {
        site.requests(renewals())
            .last()
            .is_some_and(|renewal| duration_of(renewal) == timings.lease_duration())
    })
    .await;
    let write = site.requests(Requests::writes()).pop().unwrap();
    let ends = write.sent_at()
        + Duration::from_millis(write.parameter("timeout").unwrap().trim_end_matches("ms").parse().unwrap());
    assert!(ends > write.sent_at() + timings.lease_duration());
    let renewals = site.requests(renewals());
    let in_force = renewals
        .iter()
        .rposition(|renewal| renewal.answered_at().is_some_and(|at| at < write.sent_at()))
        .unwrap();
    assert!(renewals[in_force..].iter().all(|renewal| renewal.sent_at() + duration_of(renewal) > ends));
}
