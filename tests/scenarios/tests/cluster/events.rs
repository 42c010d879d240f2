//! Kubernetes Events.

use crate::support::*;

#[derive(Controller)]
struct Chatty(Events, Given<Journal>);

#[hooks]
impl Chatty {
    #[reconcile]
    async fn repeat(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        (0..50).for_each(|_| self.0.normal(cx, shelf, "Repeated", "é".repeat(2000)));
        self.1.note(format!("shelf {}", shelf.spec.value));
        Ok(())
    }

    #[reconcile]
    async fn flood(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        (0..100).for_each(|number| self.0.warning(cx, widget, "Flooded", number.to_string()));
        self.1.note("widget");
        Ok(())
    }
}

#[tokio::test]
async fn events_are_deduplicated_throttled_and_cut_to_size() {
    let site = Site::new().await;
    site.start::<Chatty>().await;
    site.widget("a", "").await;
    site.journal.has("widget").await;
    for (value, count) in [("1", 50), ("2", 100)] {
        site.put(Shelf::with("top", value)).await;
        until("the repeats are counted", async || site.event("Repeated").await.count == Some(count)).await;
    }
    let repeated = site.events("Repeated").await;
    assert_eq!((repeated.len(), repeated[0].message.as_ref().unwrap().len()), (1, 1024));
    assert_eq!(repeated[0].involved_object.uid, site.shelves.get("top").await.unwrap().uid());
    assert_eq!(
        (site.events("Flooded").await.len(), site.count(Requests::writes().of::<Event>())),
        (25, 25 + 2)
    );
}

#[tokio::test]
async fn events_that_hang_or_are_refused_neither_fail_nor_delay_a_hook() {
    let site = Site::new().await;
    let hung = site.inject(Requests::all().to("events"), Fault::Stall);
    let operator = site.start::<Chatty>().await;
    site.widget("a", "").await;
    hung.struck().await;
    site.put(Shelf::with("top", "1")).await;
    site.journal.has("shelf 1").await;
    assert_eq!(site.count(Requests::writes().of::<Event>()), 1);

    let _denied = site.inject(Requests::all().to("events"), Fault::Refuse(403));
    drop(hung);
    until("all are tried", async || site.count(Requests::writes().of::<Event>()) == 26).await;
    operator.stop().await.unwrap();
    assert_eq!(
        (site.lines_with("Events that fail are dropped").len(), site.lines_with("ERROR").len()),
        (1, 0)
    );
}
