//! A cached read subscribes the running key to changes, topics wake the keys that wait for them, and controllers share
//! one watch for each kind and selector.

use crate::support::*;

/// Reads the Shelf that a Widget's value names.
#[derive(Controller)]
struct Reader {
    shelves: Cache<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Reader {
    #[reconcile(concurrency = 1)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let shelf = self.shelves.get(cx, &widget.spec.value)?;
        let found = shelf.as_ref().map_or("nothing", |shelf| &shelf.spec.value);
        self.journal.pass(format!("{} read {found} for {}", widget.name_any(), cx.cause())).await;
        Ok(())
    }
}

#[tokio::test]
async fn a_change_wakes_exactly_the_keys_that_last_read_the_object_found_or_not() {
    let site = Site::new().await;
    site.widget("a", "top").await;
    site.widget("b", "low").await;
    site.start::<Reader>().await;
    site.journal.has("b read nothing").await;
    site.put(Shelf::with("top", "1")).await;
    site.journal.has("a read 1").await;
    site.widget("a", "side").await;
    site.journal.has_many("a read", 3).await;
    site.put(Shelf::with("top", "2")).await;
    site.put(Shelf::with("low", "3")).await;
    site.journal.has("b read 3").await;
    site.shelves.delete("low", &Default::default()).await.unwrap();
    site.journal.has_many("b read", 3).await;
    let expected = [
        "a read nothing for first pass",
        "b read nothing for first pass",
        "a read 1 for change to Shelf top",
        "a read nothing for change to Widget default/a",
        "b read 3 for change to Shelf low",
        "b read nothing for change to Shelf low",
    ];
    assert_eq!(site.journal.entries(""), expected);
}

#[derive(Controller)]
struct Counter {
    widgets: Cache<Widget>,
    journal: Given<Journal>,
}

#[hooks]
impl Counter {
    #[reconcile]
    async fn run(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let widgets = self.widgets.list_in(cx, &shelf.spec.value)?.all()?;
        self.journal.note(format!("{} counts {}", shelf.name_any(), widgets.len()));
        Ok(())
    }
}

#[tokio::test]
async fn controllers_share_one_watch_for_each_kind() {
    let site = Site::new().await;
    site.put(Shelf::with("top", "default")).await;
    site.put(Shelf::with("far", "kube-system")).await;
    site.run(site.operator::<Reader>().controller::<Counter>()).await;
    site.journal.has("top counts 0").await;
    site.widget("a", "low").await;
    site.journal.has("top counts 1").await;
    site.put(Shelf::with("low", "default")).await;
    site.journal.has("a read default").await;
    assert_eq!(site.journal.entries("far"), ["far counts 0"]);
    for kind in ["widgets", "shelves"] {
        assert_eq!(site.count(Requests::verb(Verb::List).to(kind)), 1, "{kind}");
        let watches = site.requests(resumed_watches_of(kind));
        assert_eq!(watches.iter().filter(|watch| watch.status_code() == Some(200)).count(), 1, "{kind}");
    }
}

/// Each Widget's reconcile waits for a topic, and each Shelf's reconcile notifies that topic.
#[derive(Controller)]
struct Waiting(Given<Journal>);

#[hooks]
impl Waiting {
    #[reconcile(concurrency = 1)]
    async fn wait(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.0.note(format!("{} for {}", widget.name_any(), cx.cause()));
        if cx.is_first_pass() {
            cx.wait_for("room");
        }
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        self.0.note(format!("gone {}", widget.key()));
        Ok(())
    }

    #[reconcile]
    async fn notify(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        if shelf.spec.value == "all" {
            cx.notify_all("room")
        } else {
            cx.notify_one("room")
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_topic_wakes_the_longest_waiter_that_is_still_there_or_all_of_them() {
    let site = Site::new().await;
    site.apply_all(["a", "b", "c", "d"].map(|name| Widget::with(name, ""))).await.unwrap();
    site.start::<Waiting>().await;
    site.journal.has("d for first pass").await;
    site.delete("a").await;
    site.journal.has("gone").await;
    site.put(Shelf::with("top", "one")).await;
    site.journal.has("b for topic").await;
    site.widget("marker", "").await;
    site.journal.has("marker").await;
    site.put(Shelf::with("top", "all")).await;
    site.journal.has("d for topic").await;
    let woken: Vec<_> = site
        .journal
        .entries("")
        .iter()
        .skip(5)
        .map(|entry| entry.replace(" for topic \"room\"", ""))
        .collect();
    assert_eq!(woken, ["b", "marker for change to Widget default/marker", "c", "d"]);
}
