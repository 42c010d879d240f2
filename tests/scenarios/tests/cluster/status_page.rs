//! The JSON routes of the status page.

use serde_json::Value;

use crate::support::*;

pub const MARKUP: &str = r#"<img src="x" onerror="document.title = 'broken'"></td>"#;

#[derive(Controller)]
struct Shop {
    shelves: Cache<Shelf>,
    pages: Owned<ConfigMap>,
    status: StatusWriter<Widget>,
}

#[hooks]
impl Shop {
    #[reconcile(backoff = "10m")]
    async fn stock(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value.starts_with('<') {
            return Err(format!("cannot stock {}", widget.spec.value).into());
        }
        let shelf = self.shelves.get(cx, "top")?.map(|shelf| shelf.spec.value.clone()).unwrap_or_default();
        self.pages.apply(cx, widget, config_map(&widget.name_any(), &[("shelf", &shelf)])).await?;
        Ok(self.status.set(cx, widget, WidgetStatus::seen("stocked")).await?)
    }

    #[reconcile_all(group_by = |widget: &Widget| Some(widget.spec.value.clone()))]
    async fn count(&self, _: &Cx, group: &Group<Widget, String>) -> Result<()> {
        if group.key().starts_with('<') { Err(Error::permanent("no such aisle")) } else { Ok(()) }
    }
}

/// Starts an operator, and waits until the Widget `good` has run twice and the Widget `bad` is failing in both queues.
pub async fn shop(site: &Site) -> Replica {
    site.widget("good", "apples").await;
    site.widget("bad", MARKUP).await;
    let shop = site.run(serving(site.operator::<Shop>())).await;
    site.shows("good", "stocked").await;
    site.put(Shelf::with("top", "full")).await;
    let is_done = |status: Value| {
        status["failing"][1].is_object() && status["recent"].to_string().contains("change to Shelf top")
    };
    until("it has come to rest", async || is_done(status_json(&shop, "/status.json").await)).await;
    shop
}

#[tokio::test]
async fn it_tells_who_leads_what_fails_and_what_woke_each_run_and_what_that_read_and_wrote() {
    let site = Site::new().await;
    let shop = shop(&site).await;
    let status = status_json(&shop, "/status.json").await;
    assert_eq!(
        (&status["phase"], &status["lock"]["holder"]),
        (&json!("reconciling"), &json!(site.holder("test").await))
    );
    let widgets = status["caches"]
        .as_array()
        .unwrap()
        .iter()
        .find(|cache| cache["name"] == "widgets.test.example.com")
        .unwrap();
    assert_eq!(
        json!([
            widgets["state"],
            widgets["objects"],
            status["queues"][1]["failing"],
            status["queues"][1]["waiting"]
        ]),
        json!(["watching", 2, 1, 1])
    );
    let [stalled, retried] = [&status["failing"][0], &status["failing"][1]];
    assert_eq!(
        json!([stalled["nextRun"], retried["key"]["title"], retried["failures"]]),
        json!([null, "Widget default/bad", 1])
    );
    assert!(
        retried["nextRun"].as_str() > status["now"].as_str()
            && retried["error"].as_str().unwrap().ends_with(MARKUP)
    );

    let key = &status_json(&shop, "/keys.json?search=ault/go").await["keys"][0];
    assert_eq!(
        *key,
        json!({"controller": "shop", "queue": 1, "namespace": "default", "name": "good", "title": "Widget default/good"})
    );
    let story = status_json(&shop, "/runs.json?controller=shop&queue=1&namespace=default&name=good").await;
    let read = ["Shelf top", "ConfigMap default/good"];
    let summary = |run: &Value| {
        json!([
            run["cause"],
            run["result"],
            run["read"]["lines"],
            run["wrote"]["lines"],
            run["skipped"]["lines"]
        ])
    };
    let expected = json!([
        ["change to Shelf top", "succeeded", read, ["apply ConfigMap default/good"], ["Widget default/good"]],
        [
            "first pass",
            "succeeded",
            read,
            ["apply ConfigMap default/good", "set the status of Widget default/good"],
            []
        ],
    ]);
    assert_eq!(Value::from_iter(story["runs"].as_array().unwrap().iter().map(summary)), expected);
    assert_eq!(story["wokenBy"], json!(["ConfigMap default/good", "Shelf top"]));
    assert_eq!(
        site.lines_with(&format!("run_id={}", story["runs"][0]["id"]))
            .iter()
            .filter(|line| line.contains("change to Shelf"))
            .count(),
        1
    );

    assert_eq!(json!([story["state"], story["note"]]), json!(["at rest", null]));
    let mistyped = status_json(&shop, "/runs.json?controller=shop&queue=1&name=good").await;
    assert_eq!(mistyped["state"], "absent");
    let (code, refusal) = fetch(&shop, "status", "/runs.json?controller=shop&queue=9&name=good").await;
    assert!(code == 400 && refusal.starts_with("`queue` is"), "{code} {refusal}");

    let standby = site.run(serving(site.operator::<Shop>())).await;
    let sees_the_leader =
        |seen: Value| seen["phase"] == "standby" && seen["lock"]["holder"] == status["lock"]["identity"];
    until("the standby names the leader", async || {
        sees_the_leader(status_json(&standby, "/status.json").await)
    })
    .await;
    let story = status_json(&standby, "/runs.json?controller=shop&queue=1&namespace=default&name=good").await;
    assert!(story["note"].as_str().unwrap().contains("ask the leader"), "{story}");
}

#[tokio::test]
async fn its_size_does_not_follow_the_number_of_keys_and_it_refuses_foreign_hosts() {
    let site = Site::new().await;
    site.apply_all((0..200).map(|number| Widget::with(&format!("w-{number}"), &"<".repeat(10_000))))
        .await
        .unwrap();
    let shop = site.run(serving(site.operator::<Shop>())).await;
    let all_fail = async || {
        Some(status_json(&shop, "/status.json").await).filter(|status| status["queues"][1]["failing"] == 200)
    };
    assert!(eventually("all have failed", all_fail).await.to_string().len() < 300_000);
    let found = status_json(&shop, "/keys.json?search=w-1").await;
    assert_eq!(json!([found["keys"].as_array().unwrap().len(), found["hasMore"]]), json!([20, true]));
    assert_eq!(fetch(&shop, "status", "/runs.json?controller=other").await.0, 400);

    let address = address_of(&shop, "status").await;
    let hosts = [
        ("localhost:9", 200),
        ("127.0.0.1", 200),
        ("[::1]:80", 200),
        ("example.com", 403),
        ("localhost.example.com", 403),
        ("127.0.0.1.example.com", 403),
        ("192.0.2.1:8082", 403),
        ("example.com@localhost", 403),
        ("localhost\r\nHost: example.com", 403),
    ];
    for (host, code) in hosts {
        assert_eq!(
            exchange(&address, &format!("GET /status.json HTTP/1.1\r\nHost: {host}\r\n\r\n")).await.0,
            code,
            "{host}"
        );
    }
}

/// Refuses the Widgets of a Shelf that does not exist, and otherwise lists them in a ConfigMap.
#[derive(Controller)]
pub struct Aisles(Cache<Shelf>, Owned<ConfigMap>, StatusWriter<Widget>);

#[hooks]
impl Aisles {
    #[reconcile_all(group_by = |widget: &Widget| Key::<Shelf>::cluster(&widget.spec.value))]
    async fn fill(&self, cx: &Cx, widgets: &Group<Widget, Key<Shelf>>) -> Result<()> {
        let shelf = self.0.get(cx, widgets.key())?;
        if let Some(shelf) = &shelf {
            self.1
                .apply(cx, shelf, config_map(&shelf.name_any(), &[("count", &widgets.len().to_string())]))
                .await?;
        }
        let reason = if shelf.is_some() { "Shelved" } else { "NoShelf" };
        let conditions =
            Conditions::new().with("Accepted", shelf.is_some(), reason, "").with("Degraded", false, "No", "");
        Ok(self
            .2
            .set_each(cx, widgets, |_| WidgetStatus { conditions: conditions.clone(), ..Default::default() })
            .await?)
    }
}

/// Starts an operator that refuses 75 Widgets, `w-00` to `w-74`.
pub async fn aisles(site: &Site) -> Replica {
    site.apply_all((0..75).map(|number| Widget::with(&format!("w-{number:02}"), "top"))).await.unwrap();
    let replica = site.run(serving(site.operator::<Aisles>())).await;
    site.settle().await.unwrap();
    replica
}

async fn about(replica: &Replica, kind: &str, name: &str) -> Value {
    status_json(replica, &format!("/object.json?kind={kind}&namespace=default&name={name}")).await
}

async fn answers(replica: &Replica, kind: &str, name: &str, state: &str, words: &str) -> Value {
    let fits = |found: &Value| found["state"] == state && found["answer"].as_str().unwrap().contains(words);
    eventually(&format!("{kind} {name} is {state}: {words}"), async || {
        Some(about(replica, kind, name).await).filter(fits)
    })
    .await
}

#[tokio::test]
async fn refused_members_are_counted_found_and_explained_and_their_statuses_hide_no_other_write() {
    let site = Site::new().await;
    let replica = aisles(&site).await;
    let attention = &status_json(&replica, "/status.json").await["attention"];
    let [refused] = &attention.as_array().unwrap()[..] else { panic!("{attention}") };
    assert_eq!(
        json!([refused["state"], refused["count"], refused["reasons"][0]["count"]]),
        json!(["refused", 75, 75])
    );
    let reason = refused["reasons"][0]["reason"].as_str().unwrap();
    let last =
        status_json(&replica, &format!("/attention.json?state=refused&reason={reason}&offset=50")).await;
    assert_eq!(json!([last["items"][24]["object"]["name"], last["items"][25]]), json!(["w-74", null]));

    for text in ["W-07", "default/w-07", "widget+Default/w-07"] {
        let found = status_json(&replica, &format!("/keys.json?search={text}")).await;
        assert_eq!(
            json!([found["objects"][0]["title"], found["keys"][0]["title"]]),
            json!(["Widget default/w-07", "Widget * by top"])
        );
    }
    let member = answers(&replica, "Widget", "w-07", "refused", "It has Accepted=False: NoShelf.").await;
    let read = &member["runs"][0]["read"];
    assert_eq!(json!([read["lines"], read["details"][0]["found"]]), json!([["Shelf top"], 0]));

    site.put(Shelf::with("top", "")).await;
    site.settle().await.unwrap();
    let member = answers(&replica, "Widget", "w-07", "fine", "is fine").await;
    assert_eq!(status_json(&replica, "/status.json").await["attention"], json!([]));
    let run =
        member["runs"].as_array().unwrap().iter().find(|run| run["cause"] == "change to Shelf top").unwrap();
    assert_eq!(
        json!([run["read"]["details"][0]["found"], run["wrote"]["lines"][0]]),
        json!([1, "apply ConfigMap default/top"])
    );
    let fields = |at: usize| run["wrote"]["details"][at]["fields"].to_string();
    assert!(
        fields(0).starts_with(r#"["data.count","#) && fields(1).contains(r#"[type=\"Accepted\"].status"#),
        "{run}"
    );
    assert!(!run.to_string().contains("Shelved"), "a field's value is shown");

    let child = answers(&replica, "ConfigMap", "top", "fine", "It is a child of Shelf top.").await;
    assert_eq!(child["owner"]["object"]["namespace"], Value::Null);
    site.delete("w-07").await;
    let deleted = answers(&replica, "Widget", "w-07", "deleted", "Widget default/w-07 was deleted.").await;
    assert_eq!(
        status_json(&replica, "/keys.json?search=w-07").await["objects"][0]["isDeleted"],
        true,
        "{deleted}"
    );
    until("its last run is shown", async || {
        about(&replica, "Widget", "w-07").await["runs"][0]["cause"] == "deletion of Widget default/w-07"
    })
    .await;
    answers(&replica, "Widget", "other", "absent", "does not exist").await;
    answers(&replica, "Pod", "other", "unknown", "does not watch that kind").await;
}

#[derive(Controller)]
#[controller(sharded)]
struct Deployer(Owned<Deployment>, #[handle(retain)] Owned<Secret>, Cache<Shelf>);

#[hooks]
impl Deployer {
    #[reconcile(ready_condition = "Ready", pausable)]
    async fn deploy(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let named = |object| with(object, json!({"metadata": {"name": widget.name_any()}}));
        let secret = object::<Secret>(json!({"stringData": {"password": "hunter2"}}));
        self.1.apply(cx, widget, serde_json::from_value(named(secret))?).await?;
        let image = if self.2.get(cx, "release")?.is_some() { "main:2" } else { "main:1" };
        let child = serde_json::from_value(named(deployment(json!({"image": image}))))?;
        Ok(self.0.apply(cx, widget, child).await?.ready(cx)?)
    }
}

#[tokio::test]
async fn an_owner_says_whether_it_waits_is_paused_or_is_contested_and_a_rollout_shows() {
    let site = Site::new().await;
    let replica = site.run(serving(site.operator::<Deployer>()).max_concurrent_restarts(1)).await;
    for name in ["a", "b"] {
        site.widget(name, "").await;
        let owner = answers(
            &replica,
            "Widget",
            name,
            "waiting",
            &format!("is waiting for Deployment default/{name}: "),
        )
        .await;
        let states = owner["children"]
            .as_array()
            .unwrap()
            .iter()
            .map(|child| json!([child["object"]["kind"], child["state"]]));
        assert_eq!(Value::from_iter(states), json!([["Deployment", "unready"], ["Secret", "ready"]]));
        let all = format!("{owner}{}", about(&replica, "Secret", name).await);
        assert!(
            all.contains("data.password") && !all.contains("hunter2") && !all.contains("aHVudGVyMg"),
            "{all}"
        );
    }
    let attention = status_json(&replica, "/status.json").await["attention"].take();
    assert_eq!(
        json!([attention[0]["state"], attention[0]["reasons"][0]["count"], attention[1]]),
        json!(["waiting", 2, null])
    );
    for name in ["a", "b"] {
        site.make_ready::<Deployment>(name).await.unwrap();
        answers(&replica, "Widget", name, "fine", "is fine").await;
    }

    site.put(Shelf::with("release", "")).await;
    until("the rollout shows", async || {
        let rollout = &status_json(&replica, "/status.json").await["rollout"];
        rollout["waiting"] == 1 && rollout["restarting"][0]["state"] == "unready"
    })
    .await;
    site.patch("b", json!({"metadata": {"annotations": {"operator-core/paused": "true"}}})).await;
    answers(&replica, "Widget", "b", "paused", "is paused by the annotation operator-core/paused.").await;

    until("the fight shows", async || {
        site.edit::<Secret>(Patch::Merge(json!({"stringData": {"password": "other"}}))).await;
        about(&replica, "Widget", "a").await["state"] == "contested"
    })
    .await;
    answers(&replica, "Secret", "a", "contested", r#""kubectl-edit" keeps changing `data.password`"#).await;
    site.delete("a").await;
    answers(&replica, "Widget", "a", "deleted", "was deleted.").await;
}

#[tokio::test]
async fn a_replica_that_lacks_a_key_names_the_one_that_has_it() {
    let site = Site::new().await;
    let operator = || serving(site.operator::<Deployer>()).shards(2);
    let replicas = [site.run(operator()).await, site.run(operator()).await];
    site.widget("a", "").await;
    until("the one names the other", async || {
        let mut views = Vec::new();
        for replica in &replicas {
            let identity = status_json(replica, "/status.json").await["lock"]["identity"]
                .as_str()
                .unwrap_or("?")
                .to_owned();
            views.push((about(replica, "Widget", "a").await, identity));
        }
        views.sort_by_key(|(view, _)| view["state"] == "elsewhere");
        let named = format!("which the replica {} holds.", views[0].1);
        views[0].0["state"] == "waiting" && views[1].0["answer"].as_str().unwrap().ends_with(&named)
    })
    .await;
}

#[tokio::test]
async fn a_deposed_leader_says_how_it_lost_the_lock_and_who_has_its_keys() {
    let site = Site::new().await;
    let shop = shop(&site).await;
    site.usurp("test", "rival").await;
    answers(&shop, "Widget", "good", "elsewhere", "The leader, rival, works on it.").await;
    let loss = &status_json(&shop, "/status.json").await["lock"]["lastLoss"];
    assert!(
        loss["reason"].as_str().unwrap().starts_with(r#"lost the lock default/test to "rival""#),
        "{loss}"
    );
}

#[derive(Controller)]
struct Picky(StatusWriter<Widget>);

#[hooks]
impl Picky {
    fn is_ours(&self, _: &Cx, widget: &Widget) -> Result<bool> {
        Ok(widget.spec.value != "theirs")
    }

    #[reconcile(only_if = Self::is_ours)]
    async fn inspect(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let conditions = Conditions::new().with("Degraded", widget.spec.value == "worn", "Worn", "");
        Ok(self.0.set(cx, widget, WidgetStatus { conditions, ..Default::default() }).await?)
    }
}

#[tokio::test]
async fn an_object_is_not_called_fine_while_it_is_ignored_or_degraded() {
    let site = Site::new().await;
    let replica = site.run(serving(site.operator::<Picky>())).await;
    site.widget("a", "theirs").await;
    answers(&replica, "Widget", "a", "ignored", "`only_if` in the controller picky rejects it.").await;
    site.widget("a", "worn").await;
    answers(&replica, "Widget", "a", "degraded", "has Degraded=True: Worn.").await;
    site.widget("a", "new").await;
    answers(&replica, "Widget", "a", "fine", "is fine").await;
    site.patch("a", json!({"metadata": {"annotations": {"operator-core/paused": "true"}}})).await;
    answers(&replica, "Widget", "a", "fine", "does not stop a hook that is not `pausable`.").await;
}
