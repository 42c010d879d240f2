//! Writes settle instead of looping, however the API server, a webhook or another writer changes the object.

use k8s_openapi::api::core::v1::ServiceAccount;
use kube::api::DeleteParams;
use operator_core::Kind;
use serde::Serialize;

use crate::support::*;

/// Returns the object's annotation keys, except for the annotation that `apply_only` gives each child.
fn annotations(object: &Value) -> Vec<String> {
    let keys =
        object["metadata"]["annotations"].as_object().into_iter().flatten().map(|(key, _)| key.clone());
    keys.filter(|key| key != "operator-core/listed-by").collect()
}

fn dry_runs(site: &Site) -> usize {
    site.count(Requests::all().with_parameter("dryRun"))
}

/// Returns how many writes the operator sends to apply `child`, and how many more it sends after a restart.
async fn cost_of<K: Kind + Serialize>(site: &Site, child: Value) -> [usize; 2] {
    let before = site.writes_of::<K>();
    site.ask_for([child]).await;
    let operator = site.start::<Maker<K>>().await;
    site.settle().await.unwrap();
    let first = site.writes_of::<K>();
    site.restart::<Maker<K>>(operator).await.stop().await.unwrap();
    [first - before, site.writes_of::<K>() - first]
}

#[tokio::test]
async fn a_child_that_is_stored_as_sent_costs_one_request_and_gets_no_fingerprint() {
    let site = Site::new().await;
    let ports = json!([{"name": "tcp", "port": 53}, {"name": "udp", "port": 53, "protocol": "UDP"}]);
    assert_eq!(cost_of::<Service>(&site, object::<Service>(json!({"spec": {"ports": ports}}))).await, [1, 0]);
    assert_eq!((site.count(Requests::all().of::<Service>().named("a")), dry_runs(&site)), (1, 0));

    let empty_values = deployment(json!({"stdin": false, "env": [], "args": [], "workingDir": ""}));
    assert_eq!(cost_of::<Deployment>(&site, empty_values).await, [1, 0]);
    assert_eq!(
        [annotations(&site.stored::<Service>().await), annotations(&site.stored::<Deployment>().await)],
        [[""; 0]; 2]
    );
}

#[tokio::test]
async fn what_the_server_rewrites_costs_one_more_write_and_none_after_a_restart() {
    let site = Site::with_gadgets().await;
    let claims = json!([{"metadata": {"name": "data"}, "spec": claim_spec("1Gi")}]);
    let set = object::<StatefulSet>(
        json!({"spec": with(workload(json!({})), json!({"volumeClaimTemplates": claims}))}),
    );
    let limited = |memory| deployment(json!({"resources": {"limits": {"memory": memory}}}));
    assert_eq!(cost_of::<StatefulSet>(&site, set).await, [2, 0]);
    assert_eq!(cost_of::<Gadget>(&site, gadget(json!({"rules": [{"host": "a"}]}))).await, [2, 0]);
    assert_eq!(cost_of::<Deployment>(&site, limited("2048Mi")).await, [2, 0]);
    assert_eq!(cost_of::<Deployment>(&site, limited("4096Mi")).await, [1, 0]);
    assert_eq!(dry_runs(&site), 0);

    let stored = site.stored::<Deployment>().await;
    assert_eq!(annotations(&stored["spec"]["template"]), [""; 0]);
    site.edit::<Deployment>(Patch::Strategic(limited("1Gi"))).await;
    assert_eq!(cost_of::<Deployment>(&site, limited("4096Mi")).await, [1, 0]);
    assert_eq!(site.stored::<Deployment>().await["spec"], stored["spec"]);
}

#[tokio::test]
async fn a_change_back_to_a_rewritten_value_lands_though_the_reply_in_between_was_lost() {
    let site = Site::new().await;
    site.start::<Maker<Deployment>>().await;
    let limited = |memory| deployment(json!({"resources": {"limits": {"memory": memory}}}));
    site.make(&limited("2048Mi")).await;
    let before = site.stored::<Deployment>().await["spec"].take();
    let _lost = site.inject_once(Requests::writes(), Fault::LoseReply);
    site.make(&limited("4096Mi")).await;
    site.make(&limited("2048Mi")).await;
    assert_eq!(site.stored::<Deployment>().await["spec"], before);
}

#[tokio::test]
async fn a_key_is_not_woken_by_the_write_of_a_fingerprint() {
    let site = Site::with_kinds(local().second_pass(false)).await;
    site.start::<Maker<Deployment>>().await;
    site.make(&deployment(json!({"resources": {"limits": {"cpu": "0.5"}}}))).await;
    assert_eq!((site.writes_of::<Deployment>(), site.journal.entries("run").len()), (2, 1));
}

#[tokio::test]
async fn what_a_webhook_rewrites_comes_to_rest_and_nothing_is_stored_that_rests_on_a_secrets_data() {
    let site = Site::new().await;
    site.run(rewriter()).await;
    let marked = |object| with(object, json!({"metadata": {"annotations": {"rewrite": "yes"}}}));
    let config = marked(object::<ConfigMap>(json!({"data": {"stamp": "", "dropped": "1", "kept": "1"}})));
    assert_eq!(cost_of::<ConfigMap>(&site, config).await, [2, 0]);
    let pinned = with(
        deployment(json!({})),
        json!({"spec": {"template": {"spec": {"nodeSelector": {"os": "linux"}}}}}),
    );
    assert_eq!(cost_of::<Deployment>(&site, marked(pinned)).await, [2, 0]);

    assert_eq!(
        cost_of::<Secret>(&site, object::<Secret>(json!({"stringData": {"key": "vault:key"}}))).await,
        [1, 0]
    );
    assert_eq!(annotations(&site.stored::<Secret>().await), [""; 0]);
    site.start::<Remaker<Secret>>().await;
    let mut recorded = Vec::new();
    for password in ["one", "two"] {
        site.make(&object::<Secret>(json!({"stringData": {"key": password}}))).await;
        let stored = site.get::<Secret>("a").await.unwrap();
        assert_eq!(stored.data.as_ref().unwrap()["key"].0, password.as_bytes());
        recorded.push(stored.annotations().clone());
    }
    assert!(recorded[0].len() == 2 && recorded[0] == recorded[1], "{recorded:?}");
}

#[tokio::test]
async fn a_field_that_the_server_has_dropped_is_sent_again_once_it_is_kept() {
    let site = Site::new().await;
    let webhooks = site.run(rewriter()).await;
    let operator = site.start::<Maker<ConfigMap>>().await;
    site.make(&object::<ConfigMap>(
        json!({"metadata": {"annotations": {"rewrite": "yes"}}, "data": {"dropped": "1"}}),
    ))
    .await;
    assert_eq!(site.stored::<ConfigMap>().await["data"], Value::Null);
    webhooks.stop().await.unwrap();
    let configurations =
        site.api::<k8s_openapi::api::admissionregistration::v1::MutatingWebhookConfiguration>();
    configurations.delete_collection(&Default::default(), &Default::default()).await.unwrap();
    until("the webhook is gone", async || site.apply(&config_map("probe", &[])).await.is_ok()).await;
    // Interrupt the watches, as happens when the API server restarts with different feature gates.
    site.expire_watches(Requests::all());
    site.wait_for("a", |config: &ConfigMap| config.data.is_some()).await.unwrap();
    operator.stop().await.unwrap();

    // Set up a Deployment whose `managedFields` say that the operator owns a `false` field, while the field is absent.
    // The kind can store that `false`, so the operator must write it again.
    let child =
        with(deployment(json!({})), json!({"spec": {"template": {"spec": {"enableServiceLinks": false}}}}));
    assert_eq!(cost_of::<Deployment>(&site, child.clone()).await, [1, 0]);
    let managers = site.stored::<Deployment>().await["metadata"]["managedFields"].take();
    site.edit::<Deployment>(Patch::Merge(
        json!({"spec": {"template": {"spec": {"enableServiceLinks": null}}}}),
    ))
    .await;
    site.edit::<Deployment>(Patch::Merge(json!({"metadata": {"managedFields": managers}}))).await;
    assert_eq!(cost_of::<Deployment>(&site, child).await, [1, 0]);
    assert_eq!(site.stored::<Deployment>().await["spec"]["template"]["spec"]["enableServiceLinks"], false);
}

#[tokio::test]
async fn a_field_that_an_older_crd_has_pruned_is_sent_again_when_the_crd_is_upgraded() {
    let older = gadget_crd(|schema| {
        schema["properties"]["spec"]["properties"]["settings"] = json!({"type": "object"})
    });
    let site = Site::with_kinds(local().object(&older)).await;
    site.start::<Maker<Gadget>>().await;
    site.make(&gadget(json!({"settings": {"new": ""}}))).await;
    assert_eq!(site.stored::<Gadget>().await["spec"]["settings"], json!({}));
    site.put(gadget_crd(|_| {})).await;
    site.wait_for("a", |gadget: &Gadget| gadget.spec.fields["settings"] == json!({"new": ""})).await.unwrap();
}

#[derive(Controller)]
struct Limiter(Writer<Deployment>);

#[hooks]
impl Limiter {
    #[reconcile]
    async fn run(&self, cx: &Cx, stored: &Deployment) -> Result<()> {
        let patch = json!({"spec": {"paused": false, "template": {"spec": {"overhead": {"cpu": "0.5"}}}}});
        self.0.patch(cx, stored, patch).await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_patch_that_the_server_rewrites_is_sent_once() {
    let site = Site::new().await;
    site.put(deployment(json!({}))).await;
    let operator = site.start::<Limiter>().await;
    site.settle().await.unwrap();
    site.restart::<Limiter>(operator).await;
    assert_eq!(site.writes_of::<Deployment>(), 1);
}

/// Keeps one key of the Secret `a` at a fixed value, and writes that key again when a Widget is deleted.
#[derive(Controller)]
struct Enforcer(Writer<Secret>, Cache<Secret>);

#[hooks]
impl Enforcer {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if let Some(secret) = self.1.get(cx, Key::beside(widget, "a"))? {
            self.0.patch(cx, &secret, json!({"stringData": {"key": "ours"}})).await?;
        }
        Ok(())
    }

    #[finalize("test.example.com/reset")]
    async fn reset(&self, cx: &Cx, widget: &Widget) -> Result<Cleanup> {
        self.run(cx, widget).await.map(|()| Cleanup::Done)
    }
}

#[tokio::test]
async fn a_patch_of_string_data_is_sent_whenever_it_is_needed_and_a_finalizer_waits_for_one_that_is_postponed()
 {
    let site = Site::new().await;
    let theirs = object::<Secret>(json!({"data": {"key": ""}}));
    site.widget("a", "").await;
    site.start::<Enforcer>().await;
    for _ in 0..10 {
        site.put(&theirs).await;
        site.settle().await.unwrap();
        assert_eq!(site.stored::<Secret>().await["data"]["key"], "b3Vycw==");
    }
    site.put(&theirs).await;
    site.delete("a").await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
    assert_eq!(site.stored::<Secret>().await["data"]["key"], "b3Vycw==");
}

#[derive(Controller)]
struct Gambler(Owned<ConfigMap>);

#[hooks]
impl Gambler {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.0
            .apply(cx, widget, config_map("a", &[("fixed", "1"), ("dice", &fastrand::u64(..).to_string())]))
            .await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_second_pass_that_writes_names_the_fields() {
    let site = Site::new().await;
    site.widget("a", "").await;
    site.start::<Gambler>().await;
    let error = site.settle().await.unwrap_err().to_string();
    assert!(error.contains("- apply ConfigMap default/a, for `data.dice`\n"), "{error}");
}

#[tokio::test]
async fn a_fight_slows_down_is_reported_never_gives_up_and_holds_back_no_real_change() {
    let site = Site::new().await;
    let operator = site.run(serving(site.operator::<Maker<ServiceAccount>>())).await;
    let account = |secret| object::<ServiceAccount>(json!({"imagePullSecrets": [{"name": secret}]}));
    let has = async |secret| {
        site.wait_for("a", |stored: &ServiceAccount| {
            json!(stored.image_pull_secrets) == json!([{"name": secret}])
        })
        .await
        .unwrap()
    };
    let undo = async || {
        site.untyped::<ServiceAccount>()
            .patch("a", &by("platform"), &Patch::Merge(account("theirs")))
            .await
            .unwrap()
    };
    site.make(&account("ours")).await;
    for _ in 0..9 {
        undo().await;
        has("ours").await;
    }
    let times = Vec::from_iter(site.requests(Requests::writes()).iter().map(|write| write.sent_at()));
    assert!(times[9] - times[5] >= std::time::Duration::from_millis(3700), "the pauses double from 250 ms");
    let event = site.event("WriteFight").await;
    let lines = site.lines_with("keeps changing");
    for text in [event.message.as_ref().unwrap(), &lines[0]] {
        assert!(
            text.contains(r#""platform" keeps changing `imagePullSecrets` of ServiceAccount default/a"#),
            "{text}"
        );
    }
    assert_eq!((lines.len(), event.involved_object.kind.as_deref()), (1, Some("Widget")));
    assert_eq!(series(&operator, r#"operator_write_fights_total{controller="maker"}"#).await, Some(4.0));

    // `settle` skips the pause that the operator puts between repeated writes, which by the end is half a minute.
    for _ in 0..4 {
        undo().await;
        site.settle().await.unwrap();
        assert_eq!(site.stored::<ServiceAccount>().await["imagePullSecrets"][0]["name"], "ours");
    }
    site.ask_for([account("new")]).await;
    has("new").await;
    assert_eq!(series(&operator, r#"operator_write_fights_total{controller="maker"}"#).await, Some(8.0));
}

#[tokio::test]
async fn the_report_of_a_fight_leaves_out_the_fields_that_the_server_rewrites() {
    let site = Site::new().await;
    site.start::<Maker<Deployment>>().await;
    site.make(&deployment(json!({"resources": {"limits": {"memory": "2048Mi"}}}))).await;
    for _ in 0..7 {
        site.edit::<Deployment>(Patch::Strategic(deployment(json!({"image": "theirs"})))).await;
        site.settle().await.unwrap();
    }
    let report = site.event("WriteFight").await.message.unwrap();
    assert!(report.contains("image") && !report.contains("memory"), "{report}");
}

#[tokio::test]
async fn a_child_that_keeps_being_deleted_is_made_again_ever_more_slowly() {
    let site = Site::new().await;
    site.start::<Maker<ConfigMap>>().await;
    site.make(&object::<ConfigMap>(json!({}))).await;
    for _ in 0..7 {
        site.configs.delete("a", &Default::default()).await.unwrap();
        site.wait_for("a", |_: &ConfigMap| true).await.unwrap();
    }
    assert!(site.event("WriteFight").await.message.unwrap().contains("keeps deleting ConfigMap default/a"));
}

/// Gives every Widget a ConfigMap, all in one run.
#[derive(Controller)]
struct Wholesaler(Owned<ConfigMap>);

#[hooks]
impl Wholesaler {
    #[reconcile_all(debounce = "0s")]
    async fn run(&self, cx: &Cx, widgets: &Group<Widget>) -> Result<()> {
        for widget in widgets.iter() {
            let child = object::<ConfigMap>(
                json!({"metadata": {"name": widget.name_any()}, "data": {"value": widget.spec.value}}),
            );
            self.0.apply(cx, widget, serde_json::from_value(child)?).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_child_whose_namespace_or_owner_is_going_waits_quietly_and_holds_back_no_other() {
    let site = Site::new().await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "closing"}}))).await;
    site.put(with(json!(Widget::with("a", "")), json!({"metadata": {"namespace": "closing"}}))).await;
    site.apply_all([Widget::with("b", ""), Widget::with("c", "1")]).await.unwrap();
    site.start::<Wholesaler>().await;
    site.settle().await.unwrap();

    // No garbage collector runs here, so the deleted owner and namespace stay terminating forever.
    let deaf = site.inject(resumed_watches_of("widgets"), Fault::Stall);
    site.widgets.delete("b", &DeleteParams::foreground()).await.unwrap();
    site.configs.delete("b", &Default::default()).await.unwrap();
    until("the operator asks about the owner", async || {
        site.count(Requests::verb(Verb::Get).of::<Widget>()) > 0
    })
    .await;
    drop(deaf);
    site.close_namespace("closing").await;
    Cluster::delete::<ConfigMap>(&site, "closing/a").await.unwrap();
    for value in ["2", "3"] {
        site.widget("c", value).await;
        site.settle().await.unwrap();
    }
    assert_eq!(site.configs.get("c").await.unwrap().data.unwrap()["value"], "3");
    assert_eq!(["closing/a", "default/b"].map(|name| site.count(Requests::writes().named(name))), [2, 1]);
    assert_eq!((site.lines_with("ERROR"), site.lines_with("WARN")), (vec![], vec![]));
}

/// Gives each of a Gadget's parts a field `backup`, which is required and may be null.
fn require_a_backup(schema: &mut Value) {
    let part = &mut schema["properties"]["spec"]["properties"]["parts"]["items"];
    part["properties"]["backup"] = json!({"type": "string", "nullable": true});
    part["required"] = json!(["name", "backup"]);
}

#[tokio::test]
async fn a_pruned_field_beside_a_required_null_is_sent_again_when_the_crd_is_upgraded() {
    let older = gadget_crd(|schema| {
        require_a_backup(schema);
        schema["properties"]["spec"]["properties"]["settings"] = json!({"type": "object"})
    });
    let site = Site::with_kinds(local().object(&older)).await;
    site.start::<Maker<Gadget>>().await;
    site.make(&gadget(json!({"settings": {"new": "1"}, "parts": [{"name": "x", "backup": null}]}))).await;
    assert_eq!(site.stored::<Gadget>().await["spec"]["settings"], json!({}));
    site.put(gadget_crd(require_a_backup)).await;
    site.wait_for("a", |gadget: &Gadget| gadget.spec.fields["settings"] == json!({"new": "1"}))
        .await
        .unwrap();
}

#[tokio::test]
async fn a_required_null_is_stored_and_never_replaces_another_writers_value() {
    let site = Site::with_kinds(local().object(&gadget_crd(require_a_backup))).await;
    let operator = site.start::<Maker<Gadget>>().await;
    let parts = |names: &[&str]| {
        let parts = Vec::from_iter(names.iter().map(|name| json!({"name": name, "backup": null})));
        gadget(json!({"parts": parts}))
    };
    let backups = async || {
        let parts = site.stored::<Gadget>().await["spec"]["parts"].take();
        Vec::from_iter(parts.as_array().unwrap().iter().map(|part| part.get("backup").cloned()))
    };
    site.make(&parts(&["x"])).await;
    assert_eq!(backups().await, [Some(Value::Null)]);

    site.edit::<Gadget>(Patch::Merge(json!({"spec": {"parts": [{"name": "x", "backup": "daily"}]}}))).await;
    site.make(&parts(&["x", "y"])).await;
    assert_eq!(backups().await, [Some(json!("daily")), Some(Value::Null)]);

    let writes = site.writes_of::<Gadget>();
    let _operator = site.restart::<Maker<Gadget>>(operator).await;
    assert_eq!(site.writes_of::<Gadget>(), writes);
}
