//! The requests that the handles for writing send to the API server.

use k8s_openapi::api::core::v1::Secret;
use kube::api::{Patch, PatchParams};
use operator_core::ErrorKind;
use serde_json::Value;

use crate::support::*;

/// Writes a different status in every run, so it would loop forever if its own writes woke it.
#[derive(Controller)]
struct Restless {
    status: StatusWriter<Widget>,
    configs: Owned<ConfigMap>,
    journal: Given<Journal>,
}

#[hooks]
impl Restless {
    #[reconcile(concurrency = 1)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let run = self.journal.note(format!("run {}", widget.name_any())).to_string();
        self.configs.apply(cx, widget, config_map(&widget.name_any(), &[("run", &run)])).await?;
        let conditions = Conditions::new().with("Ready", true, "Done", "");
        Ok(self.status.set(cx, widget, WidgetStatus { conditions, ..WidgetStatus::seen(run) }).await?)
    }
}

#[tokio::test]
async fn a_key_is_not_woken_by_its_own_writes_whether_the_reply_or_the_event_comes_first() {
    let site = Site::new().await;
    site.start::<Restless>().await;
    site.widget("a", "").await;
    site.shows("a", "1").await;
    let slow = Fault::DelayReply(std::time::Duration::from_millis(200));
    let _replies_come_last = site.inject(Requests::writes(), slow);
    for name in ["b", "c"] {
        site.widget(name, "").await;
        site.shows(name, "1").await;
    }
    assert_eq!(site.journal.entries(""), ["run a", "run b", "run c"]);
}

#[tokio::test]
async fn status_and_children_go_by_apply_under_the_controllers_name_with_no_unset_field() {
    let site = Site::new().await;
    site.start::<Restless>().await;
    site.widget("a", "").await;
    let widget = site.shows("a", "1").await;
    let writes = site.requests(Requests::writes());
    assert_eq!(
        writes.iter().map(|write| write.resource()).collect::<Vec<_>>(),
        ["configmaps", "widgets/status"]
    );
    for write in &writes {
        assert_eq!(write.parameter("fieldManager"), Some("test/restless"));
        assert!(!write.body().contains("null") && !write.body().contains("spec"), "{}", write.body());
    }
    let child = site.configs.get("a").await.unwrap();
    assert_eq!(child.managed_fields()[0].operation.as_deref(), Some("Apply"));
    let owner = &child.owner_references()[0];
    assert_eq!((Some(&owner.uid), owner.controller), (widget.uid().as_ref(), Some(true)));
}

#[tokio::test]
async fn a_child_that_changes_or_goes_runs_its_owner_again() {
    let site = Site::new().await;
    site.start::<Restless>().await;
    site.widget("a", "").await;
    site.shows("a", "1").await;
    site.put(config_map("a", &[("run", "edited")])).await;
    site.shows("a", "2").await;
    site.configs.delete("a", &Default::default()).await.unwrap();
    site.shows("a", "3").await;
    assert_eq!(site.configs.get("a").await.unwrap().data.unwrap()["run"], "3");
}

#[tokio::test]
async fn conditions_are_a_map_list_so_another_managers_condition_stays() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let condition = json!({"type": "Audited", "status": "True", "reason": "Ok", "message": "", "lastTransitionTime": "2020-01-01T00:00:00Z"});
    let theirs =
        json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "status": {"conditions": [condition]}});
    site.widgets.patch_status("a", &PatchParams::apply("auditor"), &Patch::Apply(theirs)).await.unwrap();
    site.start::<Restless>().await;
    let conditions = site.shows("a", "1").await.status.unwrap().conditions;
    assert!(conditions.is_true("Audited") && conditions.is_true("Ready"));
}

#[derive(Controller)]
struct Clerk {
    writer: Writer<ConfigMap>,
    journal: Given<Journal>,
}

#[hooks]
impl Clerk {
    #[while_leading]
    async fn work(&self, cx: &Cx) -> Result<()> {
        let note = async |step: &str, result: Value| self.journal.pass(format!("{step} {result}")).await;
        let created = self.writer.create(cx, config_map("a", &[("one", "1")])).await?;
        let again = self.writer.create(cx, config_map("a", &[])).await;
        note("again", json!(again.is_err_and(|error| error.kind() == ErrorKind::AlreadyExists))).await;
        self.writer.apply(cx, config_map("a", &[("two", "2"), ("three", "3")])).await?;
        note("applied", json!(self.writer.apply(cx, config_map("a", &[("two", "2")])).await?.data)).await;
        note("patched", json!(self.writer.patch(cx, &created, json!({"data": {"one": null}})).await?.data))
            .await;
        self.writer.delete(cx, &created).await?;
        note("deleted", json!(self.writer.create_if_absent(cx, config_map("a", &[("new", "1")])).await?))
            .await;
        self.writer.delete(cx, &created).await?;
        let late = self.writer.patch(cx, &created, json!({"data": {"late": "1"}})).await;
        note("late", json!(late.is_err_and(|error| error.kind() == ErrorKind::Stale))).await;
        Ok(())
    }
}

#[tokio::test]
async fn a_writer_creates_applies_patches_and_deletes_but_never_hits_a_namesake() {
    let site = Site::new().await;
    site.start::<Clerk>().await;
    site.journal.has("late").await;
    let expected = [
        "again true",
        r#"applied {"one":"1","two":"2"}"#,
        r#"patched {"two":"2"}"#,
        "deleted true",
        "late true",
    ];
    assert_eq!(site.journal.entries(""), expected);
    assert_eq!(json!(site.configs.get("a").await.unwrap().data), json!({"new": "1"}));
}

#[derive(Clone, Controller)]
struct Lender(Writer<Widget>, Given<Loan<Lender>>, Writer<Secret>);

#[hooks]
impl Lender {
    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.1.make(self.clone(), cx).await
    }
}

#[tokio::test]
async fn a_patch_from_an_older_read_lands_unless_it_would_overwrite_a_list_that_has_changed() {
    let site = Site::new().await;
    let (_operator, Lender(writer, ..), cx) = site.borrow().await;
    let seen = serde_json::from_value(site.put(Widget::with("a", "1").on(&["first"])).await).unwrap();
    site.put(Widget::with("a", "1").on(&["first", "theirs"])).await;
    let refusal =
        writer.patch(&cx, &seen, json!({"spec": {"shelves": ["first", "ours"]}})).await.unwrap_err();
    let patched = writer.patch(&cx, &seen, json!({"spec": {"value": "2"}})).await.unwrap();
    assert_eq!(
        (refusal.kind(), &*patched.spec.value, &*patched.spec.shelves[1]),
        (ErrorKind::Stale, "2", "theirs")
    );
}

#[tokio::test]
async fn the_refusal_of_a_secret_explains_a_bad_name_and_never_quotes_the_data() {
    let site = Site::new().await;
    let (_operator, Lender(.., secrets), cx) = site.borrow().await;
    let refusal = async |name: &str, key: &str| {
        let secret =
            json!({"metadata": {"name": name, "namespace": "default"}, "stringData": {key: "marker"}});
        secrets.create(&cx, serde_json::from_value(secret).unwrap()).await.unwrap_err().to_string()
    };
    assert!(refusal("BAD_name", "key").await.contains("lowercase RFC 1123"));
    assert!(
        refusal("name", "bad key")
            .await
            .ends_with("at `data[bad key]`. The rest could quote the Secret, and is left out")
    );
}
