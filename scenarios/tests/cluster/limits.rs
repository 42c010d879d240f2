//! The rate limit, and what a 429 does.

use std::time::{Duration, Instant};

use crate::support::*;

#[tokio::test]
async fn a_rate_limit_paces_the_work_and_leaves_the_election_alone() {
    let site = Site::new().await;
    site.cluster.apply_all((0..30).map(|number| Widget::with(&format!("w{number}"), "1"))).await.unwrap();
    let began = Instant::now();
    let (subject, proxy) = site
        .replica(|command| command.args(SHORT_LEASE).args(["--kube-api-qps=4", "--kube-api-burst=2"]))
        .await;
    until("all are written", async || proxy.count(work()) == 30).await;
    let writes = proxy.requests(work());
    assert!(
        writes.iter().zip(0u32..).all(|(write, earlier)| write.received - began
            >= Duration::from_millis(250) * earlier.saturating_sub(1))
    );
    assert!(!subject.log().contains("lost the lock"));
}

#[derive(Controller)]
struct Busy(StatusWriter<Widget>, Writer<ConfigMap>, Given<Journal>);

#[hooks]
impl Busy {
    #[reconcile]
    async fn widget(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.0.set(cx, widget, WidgetStatus::seen("done")).await?)
    }

    #[reconcile]
    async fn shelf(&self, cx: &Cx, _: &Shelf) -> Result<()> {
        self.2.pass("shelf").await;
        self.1.create(cx, config_map("page", &[])).await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_429_on_one_key_slows_every_key_down_and_is_no_error() {
    let site = Site::new().await;
    site.journal.close("shelf");
    site.put(Shelf::with("top", "")).await;
    let busy = site.proxy.inject(work().to("widgets"), Fault::Refuse(429));
    let _operator = site.start::<Busy>();
    site.widget("a", "").await;
    until("it is refused again", async || site.proxy.count(work()) >= 2).await;
    // One more exchange with the proxy, by which time the refusal has arrived.
    site.widgets.get("a").await.unwrap();
    let refused = site.proxy.requests(work())[1].received;
    site.journal.open("shelf");
    until("the other key writes", async || site.configs.get("page").await.is_ok()).await;
    assert!(site.proxy.requests(work().to("configmaps"))[0].received >= refused + Duration::from_secs(2));
    drop(busy);
    site.shows("a", "done").await;
    assert_eq!(site.log.lines_with("ERROR"), [""; 0]);
}
