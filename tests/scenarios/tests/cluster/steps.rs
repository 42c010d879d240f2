//! Hooks that wait for their children, the condition that shows how a run has ended, and pausing.

use k8s_openapi::{
    api::{batch::v1::Job, core::v1::PersistentVolumeClaim, storage::v1::StorageClass},
    apimachinery::pkg::apis::meta::v1::Condition,
};
use operator_core::Readiness;

use crate::support::*;

pub fn job() -> Value {
    let pod = json!({"restartPolicy": "Never", "containers": [{"name": "main", "image": "main:1"}]});
    object::<Job>(json!({"spec": {"backoffLimit": 0, "template": {"spec": pod}}}))
}

/// Keeps a ConfigMap for each of the Widget's shelves, waits for a Job, and only then applies the ConfigMap `late`.
#[derive(Controller)]
struct Stepper {
    configs: Owned<ConfigMap>,
    jobs: Owned<Job>,
    journal: Given<Journal>,
}

#[hooks]
impl Stepper {
    #[reconcile(ready_condition = "Ready", pausable, changes = [spec])]
    async fn run(&self, cx: &Cx, widget: &Widget) -> anyhow::Result<()> {
        self.journal.note("run");
        self.configs
            .apply_only(cx, widget, widget.spec.shelves.iter().map(|name| config_map(name, &[])))
            .await?;
        let spec = json!({"ttlSecondsAfterFinished": widget.spec.size});
        let job = with(job(), json!({"metadata": {"name": widget.spec.value}, "spec": spec}));
        self.jobs.create_once(cx, widget, serde_json::from_value(job)?).await?.ready(cx)?;
        self.configs.apply(cx, widget, config_map("late", &[("after", &widget.spec.value)])).await?;
        Ok(())
    }

    #[finalize("test.example.com/steps")]
    async fn finish(&self, _: &Cx, _: &Widget) -> Result<Cleanup> {
        self.journal.note("finalize");
        Ok(Cleanup::Done)
    }
}

async fn condition(site: &Site, type_: &str) -> Option<Condition> {
    site.settle().await.unwrap();
    site.get::<Widget>("a").await.unwrap().status?.conditions.get(type_).cloned()
}

async fn ready(site: &Site) -> String {
    let Condition { status, reason, message, .. } = condition(site, "Ready").await.unwrap();
    format!("{status} {reason} {message}")
}

#[tokio::test]
async fn waiting_is_no_failure_prunes_nothing_behind_it_and_goes_on_after_a_restart() {
    let site = Site::new().await;
    let operator = site.start::<Stepper>().await;
    site.put(Widget::with("a", "first").on(&["kept", "dropped"])).await;
    site.make_ready::<Job>("first").await.unwrap();
    assert_eq!(ready(&site).await, "True Reconciled ");

    site.put(Widget::with("a", "second").on(&["kept"])).await;
    assert_eq!(ready(&site).await, "False Waiting waiting for Job default/second: it has not completed");
    let names =
        Vec::from_iter(site.list::<ConfigMap>().await.unwrap().iter().map(|config| config.name_any()));
    assert_eq!(names, ["kept", "late"]);

    let operator = site.restart::<Stepper>(operator).await;
    assert_eq!(site.count(Requests::writes().by(&operator)), 0);
    site.make_ready::<Job>("second").await.unwrap();
    site.wait_for("late", |late: &ConfigMap| late.data.as_ref().unwrap()["after"] == "second").await.unwrap();
    assert_eq!((site.lines_with("ERROR"), site.lines_with("WARN")), (vec![], vec![]));
}

#[tokio::test]
async fn a_failed_child_is_named_stalls_its_owner_and_is_not_retried() {
    let site = Site::new().await;
    let _operator = site.run(site.operator::<Stepper>().crd::<Widget>()).await;
    site.widget("a", "first").await;
    site.make_failed::<Job>("first").await.unwrap();
    assert_eq!(
        ready(&site).await,
        "False ChildFailed `reconcile` failed: Job default/first has failed: BackoffLimitExceeded: set by the test"
    );
    assert_eq!(condition(&site, "Stalled").await.unwrap().status, "True");

    site.widget("a", "second").await;
    assert_eq!(condition(&site, "Stalled").await, None);
}

#[tokio::test]
async fn a_paused_object_is_neither_reconciled_nor_finalized_until_the_annotation_goes() {
    let site = Site::new().await;
    let _operator = site.start::<Stepper>().await;
    site.widget("a", "first").await;
    let before = ready(&site).await;
    let pause = |value: Value| json!({"metadata": {"annotations": {"operator-core/paused": value}}});
    site.patch("a", pause(json!("True"))).await;
    site.settle().await.unwrap();
    let runs = site.journal.entries("").len();
    site.make_ready::<Job>("first").await.unwrap();
    assert_eq!(ready(&site).await, before);

    site.delete("a").await;
    assert!(site.event("FinalizerBlocked").await.message.unwrap().contains("while it is paused"));
    assert_eq!(site.journal.entries("").len(), runs);
    assert_eq!(site.lines_with("paused by the annotation").len(), 1);
    site.patch("a", pause(Value::Null)).await;
    site.wait_until_gone::<Widget>("a").await.unwrap();
}

/// Waits for the object that a Widget's value gives, and says so in the Widget's own status once it is ready.
#[derive(Controller)]
struct Waiter<K: operator_core::Kind + serde::Serialize>(Owned<K>, StatusWriter<Widget>);

#[hooks]
impl<K: operator_core::Kind + serde::Serialize> Waiter<K> {
    #[reconcile(ready_condition = "Ready")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let children =
            self.0.apply_only(cx, widget, serde_json::from_str::<Vec<K>>(&widget.spec.value)?).await?;
        match widget.spec.size {
            None => children.ready(cx)?,
            Some(wanted) => {
                children.ready_by(cx, |child| match json!(child)["status"]["beat"] == wanted {
                    true => Readiness::Ready,
                    false => Readiness::Waiting(format!("its beat is not {wanted}")),
                })?
            }
        }
        let conditions = Conditions::new().with("Ready", true, "Mine", "");
        Ok(self.1.set(cx, widget, WidgetStatus { conditions, ..Default::default() }).await?)
    }
}

#[tokio::test]
async fn another_projects_kind_is_ready_by_its_conditions_or_by_the_hooks_rule() {
    let site = Site::with_gadgets().await;
    let _operator = site.start::<Waiter<Gadget>>().await;
    site.ask_for([gadget(json!({}))]).await;
    assert_eq!(ready(&site).await, "False Waiting waiting for Gadget default/a: it has no status yet");
    site.make_ready::<Gadget>("a").await.unwrap();
    assert_eq!(ready(&site).await, "True Mine ");

    site.patch("a", json!({"spec": {"size": 3}})).await;
    assert_eq!(ready(&site).await, "False Waiting waiting for Gadget default/a: its beat is not 3");
    site.edit_status::<Gadget>("theirs", json!({"beat": 3})).await;
    assert_eq!(ready(&site).await, "True Mine ");
}

#[tokio::test]
async fn a_claim_that_binds_on_first_use_does_not_hold_up_the_step_that_makes_its_pod() {
    let site = Site::new().await;
    let _operator = site.start::<Waiter<PersistentVolumeClaim>>().await;
    let spec = with(claim_spec("1Gi"), json!({"storageClassName": "a"}));
    site.ask_for([object::<PersistentVolumeClaim>(json!({"spec": spec}))]).await;
    let unbound = "False Waiting waiting for PersistentVolumeClaim default/a: it is not bound";
    assert_eq!(ready(&site).await, unbound);

    site.put(object::<StorageClass>(
        json!({"provisioner": "example.com/a", "volumeBindingMode": "WaitForFirstConsumer"}),
    ))
    .await;
    assert_eq!(ready(&site).await, "True Mine ");
    let selected = json!({"metadata": {"annotations": {"volume.kubernetes.io/selected-node": "a"}}});
    site.edit::<PersistentVolumeClaim>(Patch::Merge(selected)).await;
    assert_eq!(ready(&site).await, unbound);
    site.make_ready::<PersistentVolumeClaim>("a").await.unwrap();
    assert_eq!(ready(&site).await, "True Mine ");
}

/// Sets its own condition once a ConfigMap that it only reads exists.
#[derive(Controller)]
struct Reader(Cache<ConfigMap>, StatusWriter<Widget>);

#[hooks]
impl Reader {
    #[reconcile(error_condition = "Ready")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.0.get(cx, Key::beside(widget, "input"))?.ok_or_else(|| Error::waiting("the ConfigMap input"))?;
        Ok(self.1.set(cx, widget, WidgetStatus::seen("input")).await?)
    }
}

#[tokio::test]
async fn an_error_condition_shows_a_wait_and_goes_when_the_wait_is_over() {
    let site = Site::new().await;
    let _operator = site.start::<Reader>().await;
    site.widget("a", "").await;
    assert_eq!(ready(&site).await, "False Waiting waiting for the ConfigMap input");
    site.put(config_map("input", &[])).await;
    assert_eq!(condition(&site, "Ready").await, None);
}

#[tokio::test]
async fn a_step_does_not_pass_on_the_old_state_of_a_child_that_could_not_be_written() {
    let site = Site::new().await;
    site.put(object::<Namespace>(json!({"metadata": {"name": "closing"}}))).await;
    let wanted = Value::from_iter([json!(config_map("a", &[]))]).to_string().replace("default", "closing");
    site.put(with(json!(Widget::with("a", &wanted)), json!({"metadata": {"namespace": "closing"}}))).await;
    site.close_namespace("closing").await;
    let _operator = site.start::<Waiter<ConfigMap>>().await;
    site.settle().await.unwrap();
    let conditions = site.get::<Widget>("closing/a").await.unwrap().status.unwrap().conditions;
    assert_eq!(
        conditions.get("Ready").unwrap().message,
        "waiting for ConfigMap closing/a: its namespace is being deleted"
    );
}

#[tokio::test]
async fn a_job_that_would_expire_and_run_again_is_not_made_once() {
    let site = Site::new().await;
    let _operator = site.start::<Stepper>().await;
    site.put(with(json!(Widget::with("a", "first")), json!({"spec": {"size": 60}}))).await;
    let is_refused =
        |widget: &Widget| json!(widget.status).to_string().contains("Leave out `ttlSecondsAfterFinished`");
    site.wait_for("a", is_refused).await.unwrap();
    assert_eq!(site.writes_of::<Job>(), 0);
}
