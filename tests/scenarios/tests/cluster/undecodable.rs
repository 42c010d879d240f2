//! Objects that the API server accepts but that do not decode into the Rust type. Such objects must not block the rest
//! of their kind.

use kube::{CustomResource, CustomResourceExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::support::*;

fn too_large(name: &str) -> Value {
    let mut widget = json!(Widget::with(name, "marker").on(&["top"]));
    widget["spec"]["size"] = json!(1u64 << 40);
    widget
}

#[tokio::test]
async fn the_rest_are_served_and_each_bad_object_is_reported_until_it_is_deleted() {
    let site = Site::new().await;
    site.put(too_large("early")).await;
    site.widget("good", "1").await;
    site.widget("late", "1").await;
    let subject = site.run(subject().args(SERVING)).await;
    site.shows("late", "1").await;
    site.put(too_large("late")).await;
    site.widget("good", "2").await;
    site.shows("good", "2").await;

    until("both have an Event", async || site.events("Undecodable").await.len() == 2).await;
    for (event, name) in site.events("Undecodable").await.into_iter().zip(["early", "late"]) {
        let report = format!("Widget default/{name} does not decode: at `spec.size`, expected u32");
        assert!(subject.log().contains(&report) && event.message.unwrap().starts_with(&report));
        assert_eq!(
            (event.type_.unwrap(), event.involved_object.name.unwrap()),
            ("Warning".into(), name.into())
        );
    }
    assert!(!subject.log().contains("marker"));
    let story =
        status_json(&subject, "/runs.json?controller=subject&queue=0&namespace=default&name=early").await;
    assert!(story["note"].as_str().unwrap().contains("does not decode: at `spec.size`"), "{story}");
    let undecodable = async || metric(&subject, "operator_cache_undecodable_objects").await;
    assert_eq!(undecodable().await, Some(2.0));
    site.delete("late").await;
    until("the deletion is seen", async || undecodable().await == Some(1.0)).await;
}

#[derive(Controller)]
struct Reader {
    widgets: Cache<Widget>,
    #[handle(by = |widget| widget.spec.shelves.clone())]
    by_shelf: Index<Widget, String>,
    journal: Given<Journal>,
}

#[hooks]
impl Reader {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        let (good, bad) = self.widgets.list(cx).with_undecodable();
        let sizes: Vec<u64> = bad.iter().filter_map(|bad| bad.field(&["spec", "size"])).collect();
        let refusals =
            [self.widgets.list(cx).all().is_err(), self.by_shelf.get(cx, &"any".into()).all().is_err()];
        self.journal.note(format!("init {} {sizes:?} {refusals:?}", good.len()));
        Ok(())
    }

    #[reconcile]
    async fn look(&self, cx: &Cx, shelf: &Shelf) -> Result<()> {
        let found = self.widgets.get(cx, Key::new("default", shelf.name_any()));
        let found =
            found.map(|found| found.map(|widget| widget.spec.value.clone())).map_err(|error| error.kind());
        self.journal.note(format!("get {} {found:?}", shelf.name_any()));
        Ok(())
    }

    #[reconcile_all(group_by = |widget| widget.spec.shelves.clone(), debounce = "10ms")]
    async fn group(&self, cx: &Cx, group: &Group<Widget, String>) -> Result<()> {
        self.journal.note(format!("group of {} and {} unplaced", group.len(), group.undecodable(cx).len()));
        Ok(())
    }

    #[on_gone]
    async fn gone(&self, _: &Cx, gone: &Gone<Widget>) -> Result<()> {
        self.journal.note(format!(
            "gone {} {}",
            gone.metadata().name.unwrap_or_default(),
            gone.object().is_some()
        ));
        Ok(())
    }
}

#[tokio::test]
async fn a_bad_object_never_passes_for_absent_and_readers_keep_its_last_good_version() {
    let site = Site::new().await;
    site.put(too_large("early")).await;
    site.put(Widget::with("late", "good").on(&["top"])).await;
    site.apply_all(["early", "late"].map(|name| Shelf::with(name, ""))).await.unwrap();
    site.start::<Reader>().await;
    for entry in [
        "init 1 [1099511627776] [true, true]",
        "get early Err(Undecodable)",
        "get late",
        "group of 1 and 1 unplaced",
    ] {
        site.journal.has(entry).await;
    }
    site.put(too_large("late")).await;
    site.journal.has_many(r#"get late Ok(Some("good"))"#, 2).await;
    site.delete("early").await;
    site.delete("late").await;
    for entry in ["gone early false", "gone late true", "get early Ok(None)", "group of 0 and 0 unplaced"] {
        site.journal.has(entry).await;
    }
}

#[derive(CustomResource, Clone, Debug, Serialize, Deserialize)]
#[kube(group = "test.example.com", version = "v1", kind = "Nest", namespaced, schema = "disabled")]
struct NestSpec {
    content: Value,
}

#[derive(Controller)]
struct Keeper(Given<Journal>);

#[hooks]
impl Keeper {
    #[finalize("test.example.com/keep")]
    async fn release(&self, _: &Cx, nest: &Nest) -> Result<Cleanup> {
        self.0.note(format!("finalize {}", nest.spec.content));
        Ok(Cleanup::Done)
    }
}

#[tokio::test]
async fn one_that_is_nested_too_deeply_and_waits_on_our_finalizer_is_reported_and_finalized_once_mended() {
    let site = Site::new().await;
    let mut crd = json!(Nest::crd());
    crd["spec"]["versions"][0]["schema"] =
        json!({"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": true}});
    site.put(crd).await;
    let send = async |method: &str, path: &str, body: String| {
        let content_type =
            if method == "PATCH" { "application/merge-patch+json" } else { "application/json" };
        let request = http::Request::builder().method(method).header("content-type", content_type);
        let request = request.uri(format!("/apis/test.example.com/v1/namespaces/default/nests{path}"));
        site.client().request_text(request.body(body.into_bytes()).unwrap()).await.unwrap();
    };
    let mut nest = Nest::new("deep", NestSpec { content: "here".into() });
    nest.metadata.finalizers = Some(vec!["test.example.com/keep".into()]);
    send(
        "POST",
        "",
        json!(nest)
            .to_string()
            .replace(r#""here""#, &format!("{}1{}", r#"{"a":"#.repeat(300), "}".repeat(300))),
    )
    .await;
    send("DELETE", "/deep", String::new()).await;

    site.start::<Keeper>().await;
    assert!(site.event("Undecodable").await.message.unwrap().contains("recursion limit"));
    assert!(
        site.event("FinalizerBlocked")
            .await
            .message
            .unwrap()
            .contains("Nest default/deep waits for the finalizer")
    );
    send("PATCH", "/deep", json!({"spec": {"content": 1}}).to_string()).await;
    site.journal.has("finalize 1").await;
}
