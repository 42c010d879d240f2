//! The operator learns from the reply to a write even if the hook has stopped waiting for that reply.

use std::time::Duration;

use futures::FutureExt;
use k8s_openapi::api::core::v1::ResourceQuota;

use crate::support::*;

/// Drops `write` as soon as it has to wait, and then asks for another run. Otherwise notes that the write is done.
fn hurry<T>(cx: &Cx, journal: &Journal, write: impl Future<Output = Result<T>>) -> Result<()> {
    match write.now_or_never().transpose()? {
        Some(_) => _ = journal.note("done"),
        None => cx.rerun_after(Duration::from_millis(10)),
    }
    Ok(())
}

#[derive(Controller)]
struct HurriedMaker(Owned<StatefulSet>, Given<Journal>);

#[hooks]
impl HurriedMaker {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let claims = json!([{"metadata": {"name": "data"}, "spec": claim_spec("2048Mi")}]);
        let spec = with(workload(json!({})), json!({"volumeClaimTemplates": claims}));
        let set = serde_json::from_value(object::<StatefulSet>(json!({"spec": spec})))?;
        hurry(cx, &self.1, async { Ok(self.0.apply(cx, widget, set).await?) })
    }
}

#[tokio::test]
async fn a_dropped_apply_that_the_server_rewrites_gets_its_fingerprint_and_is_not_sent_again() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let operator = site.start::<HurriedMaker>().await;
    site.journal.has("done").await;
    site.restart::<HurriedMaker>(operator).await;
    assert_eq!(site.writes_of::<StatefulSet>(), 2);
}

#[derive(Controller)]
struct HurriedLimiter(Writer<Deployment>, Given<Journal>);

#[hooks]
impl HurriedLimiter {
    #[reconcile]
    async fn run(&self, cx: &Cx, stored: &Deployment) -> Result<()> {
        let patch = json!({"spec": {"template": {"spec": {"overhead": {"cpu": "0.5"}}}}});
        hurry(cx, &self.1, async { Ok(self.0.patch(cx, stored, patch).await?) })
    }
}

#[tokio::test]
async fn a_dropped_patch_that_the_server_rewrites_is_sent_once_and_again_after_an_edit() {
    let site = Site::new().await;
    site.start::<HurriedLimiter>().await;
    site.settle().await.unwrap();
    site.put(deployment(json!({}))).await;
    site.journal.has("done").await;
    assert_eq!(site.writes_of::<Deployment>(), 1);

    let before = site.stored::<Deployment>().await["spec"].take();
    site.edit::<Deployment>(Patch::Merge(
        json!({"spec": {"template": {"spec": {"overhead": {"cpu": "2"}}}}}),
    ))
    .await;
    until("the edit is undone", async || site.stored::<Deployment>().await["spec"] == before).await;
}

#[derive(Controller)]
struct HurriedReporter(StatusWriter<ResourceQuota>, Given<Journal>);

#[hooks]
impl HurriedReporter {
    #[reconcile]
    async fn run(&self, cx: &Cx, quota: &ResourceQuota) -> Result<()> {
        let status = serde_json::from_value(json!({"used": {"cpu": "0.5"}}))?;
        hurry(cx, &self.1, async { Ok(self.0.set(cx, quota, status).await?) })
    }
}

#[tokio::test]
async fn a_dropped_status_that_the_server_rewrites_is_sent_once() {
    let site = Site::new().await;
    site.start::<HurriedReporter>().await;
    site.settle().await.unwrap();
    site.put(object::<ResourceQuota>(json!({}))).await;
    site.journal.has("done").await;
    assert_eq!(site.stored::<ResourceQuota>().await["status"]["used"]["cpu"], "500m");
    assert_eq!(site.writes_of::<ResourceQuota>(), 1);
}
