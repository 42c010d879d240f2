//! Watches that are chosen at run time.

use std::time::Duration;

use kube::api::ApiResource;
use operator_core::{Subscription, Watch, WatchEvent, WatchSpec, WatchState};

use crate::support::*;

fn widgets() -> WatchSpec {
    WatchSpec::namespaced(&ApiResource::erase::<Widget>(&()))
}

/// Opens a watch on Widgets at run time and lists them, when a Shelf has the value `read`.
#[derive(Clone, Controller)]
struct Curious {
    #[handle(groups = ["*"])]
    watches: Watches,
    journal: Given<Journal>,
    loan: Given<Loan<Curious>>,
}

#[hooks]
impl Curious {
    #[reconcile]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let mut values = Vec::new();
        if shelf.spec.value == "read" {
            let objects = self.watches.open(cx, widgets())?.list(cx)?.all()?;
            values.extend(objects.iter().map(|object| object.data["spec"]["value"].clone()));
        }
        self.journal.note(format!("{} {}", shelf.name_any(), json!(values)));
        Ok(())
    }

    #[while_leading]
    async fn lend(&self, cx: &Cx) -> Result<()> {
        self.loan.make(self.clone(), cx).await
    }
}

#[tokio::test]
async fn keys_share_one_watch_which_stops_when_the_last_of_them_no_longer_opens_it() {
    let site = Site::new().await;
    site.widget("w", "1").await;
    site.apply_all(["a", "b"].map(|name| Shelf::with(name, "read"))).await.unwrap();
    site.borrow::<Curious>().await;
    site.journal.has(r#"a ["1"]"#).await;
    site.journal.has(r#"b ["1"]"#).await;
    site.put(Shelf::with("a", "rest")).await;
    site.journal.has("a []").await;
    site.widget("w", "2").await;
    site.journal.has(r#"b ["2"]"#).await;
    let open_watches = || site.open_watches(Requests::all().of::<Widget>());
    assert_eq!((open_watches(), site.count(Requests::verb(Verb::List).to("widgets"))), (1, 1));

    site.shelves.delete("b", &Default::default()).await.unwrap();
    until("the Widgets are watched no more", async || open_watches() == 0).await;
    site.put(Shelf::with("a", "read")).await;
    site.journal.has(r#"a ["2"]"#).await;
    assert_eq!(site.lines_with("ERROR"), [""; 0]);
}

async fn next(subscription: &mut Subscription) -> String {
    eventually("there is an event", async || Some(format!("{:?}", subscription.next().await))).await
}

async fn synced(watch: &Watch) {
    eventually("it is synced", async || watch.synced().await.ok()).await;
}

#[tokio::test]
async fn subscribers_are_counted_and_a_slow_one_neither_blocks_the_others_nor_keeps_a_backlog() {
    let site = Site::new().await;
    let (_operator, Curious { watches, .. }, cx) = site.borrow().await;
    let spec = WatchSpec::namespaced(&ApiResource::erase::<ConfigMap>(&())).own_namespace().metadata_only();
    let watch = watches.open(&cx, spec.clone()).unwrap();
    let (mut quick, mut slow) = (watch.subscribe(), watches.open(&cx, spec).unwrap().subscribe());
    assert_eq!(
        (watch.subscribers(), &*next(&mut quick).await, &*next(&mut slow).await),
        (2, "Some(Resync)", "Some(Resync)")
    );

    for count in 0..1100 {
        site.put(config_map("page", &[("count", &count.to_string())])).await;
        assert_eq!(next(&mut quick).await, r#"Some(Changed("default/page"))"#);
    }
    let page = watch.get(&cx, Some("default"), "page").unwrap().unwrap();
    assert_eq!((&page.data, &*page.types.as_ref().unwrap().kind), (&json!({}), "ConfigMap"));
    assert_eq!(next(&mut slow).await, "Some(Resync)");
    site.configs.delete("page", &Default::default()).await.unwrap();
    assert_eq!(next(&mut slow).await, r#"Some(Deleted("default/page"))"#);
    drop(slow);
    assert_eq!(watch.subscribers(), 1);
}

#[tokio::test]
async fn a_user_hears_of_errors_and_may_let_it_retry_or_stop_it_and_a_stopped_watch_is_never_handed_out() {
    let site = Site::new().await;
    site.widget("w", "1").await;
    let (_operator, Curious { watches, .. }, cx) = site.borrow().await;
    let denied = site.inject(Requests::all().to("widgets"), Fault::Refuse(403));
    let watch = watches.open(&cx, widgets()).unwrap();
    let mut subscription = watch.subscribe();
    for _retry in 0..2 {
        let event = eventually("there is an event", async || subscription.next().await).await;
        assert!(
            matches!(event, WatchEvent::Failed(error) if error.to_string().starts_with("cannot list widgets"))
        );
    }
    assert!(matches!(watch.state(&cx), WatchState::Failing(_)) && watch.list(&cx).is_err());

    watch.stop(&cx, "no right to it");
    until("the subscription ends", async || subscription.next().await.is_none()).await;
    drop(denied);
    let fresh = watches.open(&cx, widgets()).unwrap();
    synced(&fresh).await;
    assert_eq!(fresh.list(&cx).unwrap().len(), 1);
    assert_eq!(watch.state(&cx), WatchState::Stopped("no right to it".into()));
    assert!(watch.list(&cx).unwrap_err().to_string().ends_with("the watch was stopped: no right to it"));
}

#[tokio::test]
async fn it_shares_a_declared_watch_waits_for_an_absent_kind_and_refuses_an_impossible_one() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "")).await;
    let (_operator, Curious { watches, .. }, cx) = site.borrow().await;
    let mut resource = ApiResource::erase::<Shelf>(&());
    let shared = watches.open(&cx, WatchSpec::cluster_scoped(&resource).metadata_only()).unwrap();
    synced(&shared).await;
    shared.stop(&cx, "enough");
    site.put(Shelf::with("low", "")).await;
    site.journal.has("low").await;
    assert!(
        site.requests(Requests::all().to("shelves"))
            .iter()
            .all(|request| !request.accept().contains("Metadata"))
    );

    resource.plural = "racks".into();
    let absent = watches.open(&cx, WatchSpec::cluster_scoped(&resource)).unwrap();
    synced(&absent).await;
    assert_eq!((absent.state(&cx), absent.list(&cx).unwrap().len()), (WatchState::Absent, 0));
    assert_eq!(site.count(Requests::all().to("racks")), 0);
    resource.plural = "../v1/secrets".into();
    assert!(watches.open(&cx, WatchSpec::cluster_scoped(&resource)).is_err());
}

#[tokio::test]
async fn an_absent_kind_reads_as_empty_again_after_an_outage() {
    let site = Site::on(local().crd::<Shelf>()).await;
    let (_operator, Curious { watches, .. }, cx) = site.borrow().await;
    let watch = watches.open(&cx, widgets()).unwrap();
    until("it is absent", async || watch.state(&cx) == WatchState::Absent).await;
    let outage =
        ["", "widgets"].map(|resource| site.inject(Requests::all().to(resource), Fault::Refuse(503)));
    until("it fails", async || matches!(watch.state(&cx), WatchState::Failing(_))).await;
    drop(outage);
    until("it reads as empty", async || watch.list(&cx).is_ok_and(|objects| objects.is_empty())).await;
}

#[tokio::test]
async fn it_is_read_by_namespace_and_by_label() {
    let site = Site::new().await;
    for (namespace, name, tier) in
        [("default", "a", "web"), ("default", "b", "db"), ("kube-public", "c", "web")]
    {
        let mut widget = Widget::with(name, "");
        widget.metadata.namespace = Some(namespace.into());
        widget.labels_mut().insert("tier".into(), tier.into());
        site.put(widget).await;
    }
    let (_operator, Curious { watches, .. }, cx) = site.borrow().await;
    let watch = watches.open(&cx, widgets().namespaces(["default", "kube-public"])).unwrap();
    watch.synced().await.unwrap();
    let web = || kube::core::Selector::from_iter([("tier", "web")]);
    let listings =
        [watch.list_in(&cx, "default"), watch.select(&cx, web()), watch.select_in(&cx, "default", web())];
    let names = listings
        .map(|listing| String::from_iter(listing.unwrap().decoded().iter().map(|found| found.name_any())));
    assert_eq!(names, ["ab", "ac", "a"]);
    assert_eq!(watch.list_in(&cx, "kube-system").unwrap_err().kind(), operator_core::ErrorKind::NotWatched);
}

/// Keeps a run-time watch on Widgets open on every replica, and counts that watch's objects in init.
#[derive(Controller)]
struct Vigil(#[handle(groups = ["*"])] Watches, Given<Journal>);

#[hooks]
impl Vigil {
    #[while_running]
    async fn keep(&self, cx: &Cx) -> Result<()> {
        let _watch = self.0.open(cx, widgets())?;
        cx.cancelled().await;
        Ok(())
    }

    #[on_init]
    async fn count(&self, cx: &Cx) -> Result<()> {
        let watch = self.0.open(cx, widgets())?;
        watch.synced().await?;
        self.1.note(format!("init sees {}", watch.list(cx)?.len()));
        Ok(())
    }
}

/// Breaks a standby's run-time watch with `fault`, and asserts that init still sees the current objects when the
/// standby takes over.
async fn one_that_a_standby_kept_open_is_current_by_the_time_of_init(fault: Fault, tries: usize) {
    let site = Site::new().await;
    let _deaf = site.inject(resumed_watches_of("widgets"), fault);
    let a = site.start::<Vigil>().await;
    site.journal.has("init").await;
    let b = site.start::<Vigil>().await;
    until("b watches", async || site.count(resumed_watches_of("widgets").by(&b)) >= tries).await;
    site.widget("w", "").await;
    let _slow =
        site.inject(Requests::verb(Verb::List).to("widgets"), Fault::DelayReply(Duration::from_secs(1)));
    a.stop().await.unwrap();
    site.journal.has_many("init", 2).await;
    assert_eq!(site.journal.entries("init"), ["init sees 0", "init sees 1"]);
}

#[tokio::test]
async fn one_that_lagged_on_a_standby_is_current_by_the_time_of_init() {
    one_that_a_standby_kept_open_is_current_by_the_time_of_init(Fault::Stall, 1).await;
}

#[tokio::test]
async fn one_that_was_failing_on_a_standby_is_current_by_the_time_of_init() {
    one_that_a_standby_kept_open_is_current_by_the_time_of_init(Fault::Refuse(403), 2).await;
}
