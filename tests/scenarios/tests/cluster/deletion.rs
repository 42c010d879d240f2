//! `#[finalize]` and `#[on_gone]`.

use crate::support::*;

const OURS: &str = "test.example.com/sweep";

/// Holds a deleted Widget for as long as the Shelf `hold` exists.
#[derive(Controller)]
struct Sweeper {
    shelves: Cache<Shelf>,
    journal: Given<Journal>,
}

#[hooks]
impl Sweeper {
    #[reconcile]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.journal.note(format!("reconcile {:?}", widget.finalizers()));
        Ok(())
    }

    #[finalize(OURS)]
    async fn sweep(&self, cx: &Cx, _: &Widget) -> Result<Cleanup> {
        let cleanup = if self.shelves.get(cx, "hold")?.is_some() { Cleanup::Pending } else { Cleanup::Done };
        self.journal.pass(format!("finalize {cleanup:?}")).await;
        Ok(cleanup)
    }
}

#[tokio::test]
async fn a_finalizer_is_on_before_the_first_reconcile_and_only_ours_comes_off_when_the_hook_is_done() {
    let site = Site::new().await;
    site.put(Shelf::with("hold", "")).await;
    site.widget("a", "1").await;
    site.patch("a", json!({"metadata": {"finalizers": ["example.org/theirs"]}})).await;
    site.start::<Sweeper>().await;
    site.journal.has("reconcile").await;
    site.delete("a").await;
    site.journal.has("finalize Pending").await;
    let finalizers = async || site.widgets.get("a").await.unwrap().finalizers().to_vec();
    assert_eq!(finalizers().await, ["example.org/theirs", OURS]);

    site.shelves.delete("hold", &Default::default()).await.unwrap();
    until("ours is off", async || finalizers().await == ["example.org/theirs"]).await;
    let reconcile = format!(r#"reconcile ["example.org/theirs", "{OURS}"]"#);
    assert_eq!(site.journal.entries(""), [&reconcile, "finalize Pending", "finalize Done"]);
}

#[tokio::test]
async fn an_object_deleted_while_the_operator_was_down_is_finalized() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    let operator = site.start::<Sweeper>().await;
    site.journal.has("reconcile").await;
    operator.stop().await.unwrap();
    site.delete("a").await;
    assert!(site.widgets.get_opt("a").await.unwrap().is_some());
    site.start::<Sweeper>().await;
    until("it is gone", async || site.widgets.get_opt("a").await.unwrap().is_none()).await;
    assert_eq!(site.journal.entries("").len(), 2);
}

#[tokio::test]
async fn a_finalizer_never_comes_off_a_later_object_of_the_same_name() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.start::<Sweeper>().await;
    site.journal.has("reconcile").await;
    site.journal.close("finalize");
    site.delete("a").await;
    site.journal.has("finalize Done").await;

    let lag = site.inject(Requests::verb(Verb::Watch).to("widgets"), Fault::Stall);
    site.patch("a", json!({"metadata": {"finalizers": null}})).await;
    let mut namesake = Widget::with("a", "2");
    namesake.metadata.finalizers = Some(vec![OURS.into()]);
    let version = site.put(namesake).await["metadata"]["resourceVersion"].clone();
    site.journal.open("finalize");
    site.journal.has_many("reconcile", 2).await;
    drop(lag);
    assert_eq!(json!(site.widgets.get("a").await.unwrap().resource_version()), version);
}

#[derive(Controller)]
struct Mourner(Given<Journal>);

#[hooks]
impl Mourner {
    #[reconcile]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.0.pass(format!("reconcile {} {}", widget.name_any(), widget.spec.value)).await;
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, cx: &Cx, gone: &Gone<Widget>) -> Result<()> {
        let value = &gone.object().ok_or("it never decoded")?.spec.value;
        if value == "2" && cx.attempt() == 1 {
            return Err("not this time".into());
        }
        self.0.note(format!("gone {} {value}", gone.key().name()));
        Ok(())
    }
}

#[tokio::test]
async fn each_vanished_object_is_reported_in_its_last_form_before_its_namesake_is_reconciled() {
    let site = Site::new().await;
    site.journal.close("reconcile a");
    site.widget("a", "0").await;
    site.start::<Mourner>().await;
    site.journal.has("reconcile a").await;
    for value in ["1", "2"] {
        site.widget("a", value).await;
        site.delete("a").await;
    }
    site.widget("a", "3").await;
    site.widget("marker", "").await;
    site.journal.has("reconcile marker").await;
    site.journal.open("reconcile a");
    site.journal.has("reconcile a 3").await;
    assert_eq!(site.journal.entries("")[2..], ["gone a 1", "gone a 2", "reconcile a 3"]);
}

#[derive(Controller)]
struct Expiring {
    writer: Writer<Widget>,
    journal: Given<Journal>,
}

#[hooks]
impl Expiring {
    #[reconcile]
    async fn expire(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        Ok(self.writer.delete(cx, widget).await?)
    }

    #[finalize(OURS)]
    async fn sweep(&self, _: &Cx, _: &Widget) -> Result<Cleanup> {
        self.journal.note("finalize");
        Ok(Cleanup::Done)
    }
}

#[tokio::test]
async fn an_object_that_its_own_reconcile_deletes_is_finalized() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.start::<Expiring>().await;
    until("it is gone", async || site.widgets.get_opt("a").await.unwrap().is_none()).await;
    assert_eq!(site.journal.entries(""), ["finalize"]);
}
