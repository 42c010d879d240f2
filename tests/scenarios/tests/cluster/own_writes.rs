//! A cached read shows this process's own writes, however far the watch lags.

use std::time::Duration;

use crate::support::*;

/// Writes the next number into the status of each Widget that has no number yet.
#[derive(Controller)]
struct Numberer {
    shelves: Cache<Shelf>,
    status: StatusWriter<Widget>,
    journal: Given<Journal>,
}

#[hooks]
impl Numberer {
    #[reconcile]
    async fn number(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.shelves.get(cx, "poke")?;
        if widget.seen().is_none() {
            let number = self.journal.note("allocation");
            self.status.set(cx, widget, WidgetStatus::seen(number.to_string())).await?;
        }
        self.journal.note(format!("done {}", widget.name_any()));
        Ok(())
    }
}

#[tokio::test]
async fn each_object_gets_one_allocation_though_it_runs_again_before_its_watch_event() {
    let site = Site::new().await;
    let _lag = site.inject(watches_of("widgets"), Fault::DelayReply(Duration::from_secs(3)));
    site.start::<Numberer>().await;
    site.apply_all((0..20).map(|number| Widget::with(&format!("w{number}"), ""))).await.unwrap();
    site.journal.has_many("done", 20).await;
    site.put(Shelf::with("poke", "")).await;
    site.journal.has_many("done", 40).await;
    assert_eq!((site.journal.entries("allocation").len(), site.count(Requests::writes())), (20, 20));
    assert_eq!(site.count(Requests::verb(Verb::Get).to("widgets")), 0);
}

#[tokio::test]
async fn after_a_lost_reply_the_next_run_starts_from_a_live_read() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let _deaf = site.inject(resumed_watches_of("widgets"), Fault::Stall);
    let _lost = site.inject_once(Requests::writes(), Fault::LoseReply);
    site.start::<Numberer>().await;
    site.journal.has("done a").await;
    assert_eq!((site.journal.entries("allocation").len(), site.count(Requests::writes())), (1, 1));
}

/// Creates, relabels or deletes the ConfigMap `page`, as the Shelf's value says.
#[derive(Controller)]
struct Author(Writer<ConfigMap>, Cache<ConfigMap>);

#[hooks]
impl Author {
    #[reconcile]
    async fn write(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let mut page = config_map("page", &[]);
        page.labels_mut().insert("tier".into(), shelf.spec.value.clone());
        match (shelf.spec.value.as_str(), self.1.get(cx, Key::new("default", "page"))?) {
            ("gone", None) => {}
            ("gone", Some(page)) => self.0.delete(cx, &page).await?,
            (_, None) => drop(self.0.create(cx, page).await?),
            (_, Some(_)) => drop(self.0.apply(cx, page).await?),
        }
        Ok(())
    }
}

#[derive(Controller)]
struct Onlooker {
    #[handle(own_namespace)]
    all: Cache<ConfigMap>,
    #[handle(labels = "tier=web")]
    web: Cache<ConfigMap>,
    #[handle(by = |config| config.labels().get("tier").cloned())]
    by_tier: Index<ConfigMap, String>,
    journal: Given<Journal>,
}

#[hooks]
impl Onlooker {
    #[reconcile_all(labels = "tier", debounce = "10ms")]
    async fn look(&self, cx: &Cx, group: &Group<ConfigMap>) -> Result<()> {
        let counts = [
            self.all.list(cx).len(),
            group.len(),
            self.web.list(cx).len(),
            self.by_tier.get(cx, &"db".into()).len(),
        ];
        self.journal.note(format!("all, group, web, db: {counts:?}"));
        Ok(())
    }
}

#[tokio::test]
async fn another_controller_sees_creates_updates_and_deletes_in_lists_indexes_groups_and_selectors_with_no_watch()
 {
    let site = Site::new().await;
    let deaf = site.inject(resumed_watches_of("configmaps"), Fault::Stall);
    site.run(site.operator::<Author>().controller::<Onlooker>()).await;
    let shows = async |counts: [usize; 4]| {
        let expected = format!("all, group, web, db: {counts:?}");
        until(&expected, async || site.journal.entries("").last() == Some(&expected)).await;
    };
    for (tier, counts) in [
        ("web", [1, 1, 1, 0]),
        ("db", [1, 1, 0, 1]),
        ("web", [1, 1, 1, 0]),
        ("gone", [0; 4]),
        ("db", [1, 1, 0, 1]),
    ] {
        site.put(Shelf::with("order", tier)).await;
        shows(counts).await;
    }

    // The stalled watch events that now arrive must not roll any cache back to an older state.
    let runs = site.journal.entries("").len();
    drop(deaf);
    site.put(config_map("marker", &[])).await;
    shows([2, 1, 0, 1]).await;
    assert_eq!((site.journal.entries("").len(), site.count(Requests::writes())), (runs + 1, 5));
}

#[derive(Controller)]
struct Pruner(Cache<ConfigMap>, Writer<ConfigMap>, Given<Journal>);

#[hooks]
impl Pruner {
    #[reconcile]
    async fn prune(&self, cx: &Cx, _: &Shelf) -> Result<()> {
        for config in self.0.list_live(cx).await?.all()?.iter().filter(|config| config.name_any() == "doomed")
        {
            self.1.delete(cx, config).await?;
        }
        self.2.note("pruned");
        Ok(())
    }
}

#[tokio::test]
async fn an_object_that_was_read_live_can_be_written_before_the_cache_has_it() {
    let site = Site::new().await;
    let _deaf = site.inject(resumed_watches_of("configmaps"), Fault::Stall);
    site.start::<Pruner>().await;
    site.logged("init is done").await;
    site.put(config_map("doomed", &[])).await;
    site.put(Shelf::with("go", "")).await;
    site.journal.has("pruned").await;
    assert!(site.configs.get_opt("doomed").await.unwrap().is_none());
}

/// Patches the ConfigMaps that it sees through a watch with a label selector. Its group hook records what a second
/// watch, with no selector, has cached.
#[derive(Controller)]
struct Stamper(Writer<ConfigMap>, Given<Journal>);

#[hooks]
impl Stamper {
    #[reconcile(labels = "ours")]
    async fn stamp(&self, cx: &Cx, page: &ConfigMap) -> Result<()> {
        self.1.pass(format!("stamping {}", json!(page.data)["text"].as_str().unwrap_or_default())).await;
        self.0.patch(cx, page, json!({"data": {"stamp": "yes"}})).await?;
        Ok(())
    }

    #[reconcile_all(debounce = "1ms")]
    async fn look(&self, _: &Cx, pages: &Group<ConfigMap>) -> Result<()> {
        pages
            .iter()
            .filter(|page| json!(page.data)["text"] == "new")
            .for_each(|_| _ = self.1.note("new is cached"));
        Ok(())
    }
}

#[tokio::test]
async fn a_keys_own_write_hides_no_edit_that_only_another_watch_of_the_kind_has_seen() {
    let site = Site::new().await;
    let page = |text| json!({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "page", "labels": {"ours": ""}}, "data": {"text": text}});
    site.put(page("old")).await;
    let _deaf = site.inject(resumed_watches_of("configmaps").with_parameter("labelSelector"), Fault::Stall);
    site.journal.close("stamping");
    site.start::<Stamper>().await;
    site.journal.has("stamping old").await;
    site.put(page("new")).await;
    site.journal.has("new is cached").await;
    site.journal.open("stamping");
    site.journal.has("stamping new").await;
}

/// Creates a ConfigMap through a raw API unless the ConfigMap is cached, and stops waiting for the reply when the test
/// says so.
#[derive(Controller)]
struct Impatient {
    #[handle(verbs = [create])]
    raw: Raw<ConfigMap>,
    configs: Cache<ConfigMap>,
    journal: Given<Journal>,
}

#[hooks]
impl Impatient {
    #[reconcile]
    async fn make(&self, cx: &Cx, _: &Widget) -> Result<()> {
        let is_cached = self.configs.get(cx, Key::new("default", "page"))?.is_some();
        self.journal.note(format!("cached: {is_cached}"));
        let (api, params, page) =
            (self.raw.namespaced(cx, "default"), Default::default(), config_map("page", &[]));
        tokio::select! {
            biased;
            _ = api.create(&params, &page), if !is_cached => Ok(()),
            _ = self.journal.pass("gives up") => if is_cached { Ok(()) } else { Err("too slow".into()) },
        }
    }
}

#[tokio::test]
async fn after_a_raw_write_that_outlasts_its_run_the_next_starts_from_a_live_read() {
    let site = Site::new().await;
    site.widget("a", "").await;
    let _deaf = site.inject(resumed_watches_of("configmaps"), Fault::Stall);
    let _held = site.inject_once(Requests::writes(), Fault::StallReply);
    site.journal.close("gives up");
    site.start::<Impatient>().await;
    site.wait_for("page", |_: &ConfigMap| true).await.unwrap();
    site.journal.open("gives up");
    site.journal.has_many("cached", 2).await;
    assert_eq!(site.journal.entries("cached")[..2], ["cached: false", "cached: true"]);
}
