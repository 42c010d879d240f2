//! The escape hatches: using a raw `kube::Api`, and waking a queue's key from outside a hook.

use k8s_openapi::api::{apps::v1::Deployment, core::v1::Pod};
use kube::api::{Patch, PatchParams};

use crate::support::*;

/// Hands itself and its context to the test.
#[derive(Clone, Controller)]
struct Lender {
    deployments: Cache<Deployment>,
    #[handle(subresource = "scale", verbs = [get, patch])]
    scales: Raw<Deployment>,
    #[handle(verbs = [create, deletecollection])]
    whole: Raw<Deployment>,
    #[handle(subresource = "exec", verbs = [create])]
    shells: Raw<Pod>,
    waker: Waker,
    journal: Given<Journal>,
    loan: Given<Loan<Lender>>,
}

#[hooks]
impl Lender {
    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.loan.make(self.clone(), cx).await
    }

    #[reconcile(concurrency = 1)]
    async fn one(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.journal.note(format!("widget {} for {}", widget.name_any(), cx.cause()));
        cx.wait_for("bell");
        if widget.spec.value == "astray" {
            self.waker.wake(Key::<Shelf>::cluster("top"));
        }
        Ok(())
    }

    #[reconcile_all(group_by = |widget| widget.spec.value.clone(), debounce = "10ms")]
    async fn group(&self, cx: &Cx, group: &Group<Widget, String>) -> Result<()> {
        self.journal.note(format!("group {} for {}", group.key(), cx.cause()));
        Ok(())
    }
}

fn deployment() -> Deployment {
    let pod = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"containers": [{"name": "a", "image": "a:1"}]}});
    serde_json::from_value(json!({"metadata": {"name": "a"}, "spec": {"selector": {"matchLabels": {"app": "a"}}, "template": pod}})).unwrap()
}

#[tokio::test]
async fn a_raw_api_does_only_what_it_declares_shows_in_the_cache_and_is_fenced() {
    let site = Site::new().await;
    let _deaf = site.inject(resumed_watches_of("deployments"), Fault::Stall);
    let (_operator, lender, cx) = site.borrow::<Lender>().await;
    let (whole, scales) = (lender.whole.namespaced(&cx, "default"), lender.scales.namespaced(&cx, "default"));
    let cached = || {
        lender
            .deployments
            .get(&cx, Key::new("default", "a"))
            .unwrap()
            .and_then(|found| found.spec.as_ref()?.replicas)
    };
    let (params, to_five) = (PatchParams::default(), Patch::Merge(json!({"spec": {"replicas": 5}})));
    whole.create(&Default::default(), &deployment()).await.unwrap();
    assert_eq!(cached(), Some(1));
    scales.patch_scale("a", &params, &to_five).await.unwrap();
    assert_eq!((cached(), scales.get_scale("a").await.unwrap().spec.unwrap().replicas), (Some(5), Some(5)));

    let other_kind = Api::<ConfigMap>::default_namespaced(scales.clone().into_client());
    let undeclared = [
        scales.patch("a", &params, &to_five).await.err(),
        whole.get("a").await.err(),
        other_kind.get("a").await.err(),
    ];
    assert!(
        undeclared.iter().all(|error| error.as_ref().unwrap().to_string().contains("does not declare that"))
    );
    whole.delete_collection(&Default::default(), &Default::default()).await.unwrap();
    assert_eq!(cached(), None);
    assert!(site.requests(Requests::writes()).iter().all(|write| write.parameter("timeout").is_some()));

    site.usurp("test", "intruder").await;
    until("the lock is lost", async || !cx.holds_lock()).await;
    assert!(
        scales.patch_scale("a", &params, &to_five).await.unwrap_err().to_string().contains("term is over")
    );
    assert_eq!(site.count(Requests::writes()), 3);
    let call = cx.outside("put record", async { Err::<(), _>("the call was made") });
    assert_eq!(call.await.unwrap_err().to_string(), "put record: this replica's term is over");
}

/// With no kubelet, the test can show only that the API server receives the exec request.
#[tokio::test]
async fn a_raw_api_passes_an_exec_on() {
    let site = Site::new().await;
    site.put(json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "a"}, "spec": {"containers": [{"name": "a", "image": "a:1"}]}})).await;
    let (_operator, lender, cx) = site.borrow::<Lender>().await;
    let exec = http::Request::get("/api/v1/namespaces/default/pods/a/exec?command=true&stdout=true");
    let exec = exec.header("connection", "Upgrade").header("upgrade", "websocket").body(Vec::new()).unwrap();
    let error = lender.shells.namespaced(&cx, "default").into_client().request_text(exec).await.unwrap_err();
    assert!(error.to_string().contains("does not have a host assigned"), "{error}");
}

#[tokio::test]
async fn any_thread_can_wake_a_key_or_a_group_or_notify_a_topic_even_in_a_later_term() {
    let site = Site::new().await;
    site.apply_all(["a", "b"].map(|name| Widget::with(name, "shared"))).await.unwrap();
    let (_operator, Lender { waker, .. }, _) = site.borrow::<Lender>().await;
    site.journal.has_many("", 3).await;
    site.usurp("test", "").await;
    site.journal.has_many("", 6).await;

    let on_a_thread = |act: fn(&Waker)| std::thread::scope(|scope| drop(scope.spawn(|| act(&waker))));
    on_a_thread(|waker| waker.wake(Key::<Widget>::new("default", "b")));
    site.journal.has("widget b for outside trigger").await;
    on_a_thread(|waker| waker.wake_group::<Widget, String>(&"shared".into()));
    site.journal.has("group shared for outside trigger").await;
    on_a_thread(|waker| waker.notify_one("bell"));
    site.journal.has("widget a for topic").await;
    on_a_thread(|waker| waker.notify_all("bell"));
    site.journal.has_many("", 11).await;
    site.widget("c", "astray").await;
    site.logged("the controller `lender` has no hook for it").await;
}
