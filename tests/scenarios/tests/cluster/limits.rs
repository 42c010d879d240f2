//! The client's rate limit, and how the operator reacts to a 429 response.

use std::time::{Duration, Instant};

use crate::support::*;

#[tokio::test]
async fn a_rate_limit_paces_the_work_and_leaves_the_election_alone() {
    let site = Site::new().await;
    site.apply_all((0..30).map(|number| Widget::with(&format!("w{number}"), "1"))).await.unwrap();
    let began = Instant::now();
    let subject =
        site.run(subject().args(SHORT_LEASE).args(["--kube-api-qps=4", "--kube-api-burst=2"])).await;
    until("all are written", async || site.count(Requests::writes()) == 30).await;
    let writes = site.requests(Requests::writes());
    assert!(
        writes.iter().zip(0u32..).all(|(write, earlier)| write.sent_at() - began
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
    let busy = site.inject(Requests::writes().to("widgets"), Fault::Refuse(429));
    site.start::<Busy>().await;
    site.widget("a", "").await;
    until("it is refused again", async || site.count(Requests::writes()) >= 2).await;
    // Make one more round trip through the proxy, so that the 429 has reached the operator by the time it ends.
    site.widgets.get("a").await.unwrap();
    let refused = site.requests(Requests::writes())[1].sent_at();
    site.journal.open("shelf");
    until("the other key writes", async || site.configs.get("page").await.is_ok()).await;
    assert!(
        site.requests(Requests::writes().to("configmaps"))[0].sent_at() >= refused + Duration::from_secs(2)
    );
    drop(busy);
    site.shows("a", "done").await;
    assert_eq!(site.lines_with("ERROR"), [""; 0]);
}
