//! Status and conditions, and several controllers that write to the same object.

use std::time::Duration;

use k8s_openapi::api::core::v1::{LoadBalancerIngress, LoadBalancerStatus, Service, ServiceStatus};
use kube::api::{Patch, PatchParams};

use crate::support::*;

/// Copies the Widget's value into `status.seen`, and sets `Ready` to true unless the value is `no`.
#[derive(Controller)]
struct First(StatusWriter<Widget>, Given<Journal>);

#[hooks]
impl First {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let value = &widget.spec.value;
        self.1.pass(format!("first {} {value}", widget.name_any())).await;
        let conditions = Conditions::new().with("Ready", value != "no", "Seen", value);
        Ok(self.0.set(cx, widget, WidgetStatus { conditions, ..WidgetStatus::seen(value) }).await?)
    }
}

#[derive(Controller)]
struct Second(StatusWriter<Widget>, Given<Journal>);

#[hooks]
impl Second {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let conditions = Conditions::new().with("Audited", true, "Ok", "");
        let result = self
            .0
            .set(cx, widget, WidgetStatus { seen: None, other: Some("second".into()), conditions })
            .await;
        self.1.note(format!("second {:?}", result.as_ref().map_err(ToString::to_string)));
        Ok(result?)
    }
}

#[tokio::test]
async fn two_controllers_write_their_own_fields_and_conditions_and_neither_sees_a_conflict() {
    let site = Site::new().await;
    site.apply_all((0..40).map(|number| Widget::with(&format!("w{number}"), "1"))).await.unwrap();
    let _slow = site.inject(Requests::writes(), Fault::DelayRequest(Duration::from_millis(50)));
    let operator = site.run(site.operator::<First>().controller::<Second>()).await;
    let is_whole = |status: &WidgetStatus| {
        status.seen.is_some() && status.other.is_some() && status.conditions.iter().count() == 2
    };
    until("every status is whole", async || {
        site.widgets
            .list(&Default::default())
            .await
            .unwrap()
            .iter()
            .all(|widget| widget.status.as_ref().is_some_and(is_whole))
    })
    .await;
    operator.stop().await.unwrap();
    let codes: Vec<_> =
        site.requests(Requests::writes()).iter().map(|write| write.status_code().unwrap()).collect();
    assert!(codes.contains(&409) && codes.iter().filter(|code| **code == 200).count() == 80, "{codes:?}");
    assert_eq!((site.journal.entries("second Err"), site.lines_with("attempt=2")), (vec![], vec![]));
}

#[tokio::test]
async fn the_transition_time_moves_only_with_the_status_so_the_writes_stop() {
    let site = Site::new().await;
    site.start::<First>().await;
    let ready_after = async |value: &str| {
        // Wait for two Lease renewals so that at least a second passes, because transition times are in whole seconds.
        site.more(renewals(), 2).await;
        site.widget("a", value).await;
        let widget = site.shows("a", value).await;
        let ready = widget.status.unwrap().conditions.get("Ready").unwrap().clone();
        assert_eq!(ready.observed_generation, widget.metadata.generation);
        ready.last_transition_time
    };
    let first = ready_after("1").await;
    assert_eq!(ready_after("2").await, first);
    site.patch("a", json!({"metadata": {"labels": {"poke": "1"}}})).await;
    site.journal.has_many("first a 2", 2).await;
    assert!(ready_after("no").await > first);
    assert_eq!(site.count(Requests::writes()), 3);
}

#[tokio::test]
async fn a_status_never_lands_on_a_later_spec_or_a_namesake() {
    let site = Site::new().await;
    site.apply_all(["edited", "replaced"].map(|name| Widget::with(name, "old"))).await.unwrap();
    site.journal.close("first");
    let _deaf = site.inject(resumed_watches_of("widgets"), Fault::Stall);
    site.start::<First>().await;
    site.journal.has_many("first", 2).await;
    site.delete("replaced").await;
    site.apply_all(["edited", "replaced"].map(|name| Widget::with(name, "new"))).await.unwrap();
    site.journal.open("first");
    site.shows("edited", "new").await;
    site.shows("replaced", "new").await;
    let landed =
        site.requests(Requests::writes()).into_iter().filter(|write| write.status_code() == Some(200));
    assert!(landed.into_iter().all(|write| !write.body().contains("old")));
    assert_eq!((site.lines_with("ERROR"), site.lines_with("WARN")), (vec![], vec![]));
}

#[derive(Controller)]
struct Grouped(StatusWriter<Widget>, Given<Journal>);

#[hooks]
impl Grouped {
    #[reconcile_all(group_by = |widget| widget.spec.value.clone(), debounce = "10ms")]
    async fn run(&self, cx: &Cx, group: &Group<Widget, String>) -> Result<()> {
        self.1.pass(format!("group {} of {}", group.key(), group.len())).await;
        Ok(self.0.set_each(cx, group, |_| WidgetStatus::seen(group.key())).await?)
    }
}

#[tokio::test]
async fn the_new_groups_status_stands_when_a_member_moves_during_its_old_groups_run() {
    let site = Site::new().await;
    site.widget("a", "old").await;
    site.journal.close("group old of 1");
    site.start::<Grouped>().await;
    site.journal.has("group old of 1").await;
    site.widget("a", "new").await;
    site.shows("a", "new").await;
    site.journal.open("group old of 1");
    site.journal.has("group old of 0").await;
    assert_eq!(
        (site.widgets.get("a").await.unwrap().seen(), site.count(Requests::writes())),
        (Some("new"), 1)
    );
}

#[tokio::test]
async fn groups_share_a_limit_on_status_writes_in_flight_and_each_makes_progress() {
    let site = Site::new().await;
    let widget = |number| Widget::with(&format!("w{number}"), if number < 10 { "first" } else { "second" });
    site.apply_all((0..20).map(widget)).await.unwrap();
    let statuses = || Requests::writes().of::<Widget>();
    let _stalled = site.inject(statuses(), Fault::Stall);
    site.start::<Grouped>().await;
    until("nine writes are in flight", async || site.count(statuses()) >= 9).await;
    // A third group gets a write although the others have every extra one.
    site.widget("late", "third").await;
    until("the third group writes", async || site.count(statuses().named("default/late")) > 0).await;
    assert_eq!(site.count(statuses()), 10);
}

/// Publishes the address that a Service's annotation names. Removes the published address if there is no annotation.
#[derive(Controller)]
struct Balancer(StatusWriter<Service>, Given<Journal>);

#[hooks]
impl Balancer {
    #[reconcile(fields = "metadata.name=shop")]
    async fn run(&self, cx: &Cx, service: &Service) -> Result<()> {
        match service.annotations().get("address") {
            None => self.0.remove(cx, service, &["loadBalancer", "ingress"]).await?,
            Some(address) => {
                let ingress =
                    Some(vec![LoadBalancerIngress { ip: Some(address.clone()), ..Default::default() }]);
                self.0
                    .set(
                        cx,
                        service,
                        ServiceStatus {
                            load_balancer: Some(LoadBalancerStatus { ingress }),
                            conditions: None,
                        },
                    )
                    .await?;
            }
        }
        self.1.note("balanced");
        Ok(())
    }
}

#[tokio::test]
async fn a_built_in_status_is_set_not_sent_again_after_a_restart_and_removed_whoever_owns_it() {
    let site = Site::new().await;
    let services = Api::<Service>::default_namespaced(site.client());
    let service = |annotations| {
        json!({
            "apiVersion": "v1", "kind": "Service", "metadata": {"name": "shop", "annotations": annotations},
            "spec": {"type": "LoadBalancer", "ports": [{"port": 80}]},
        })
    };
    let address = async || services.get("shop").await.unwrap().status?.load_balancer?.ingress?.pop()?.ip;
    site.put(service(json!({"address": "192.0.2.1"}))).await;
    for start in 1..=2 {
        let operator = site.start::<Balancer>().await;
        site.journal.has_many("balanced", start).await;
        operator.stop().await.unwrap();
    }
    assert_eq!((address().await.as_deref(), site.count(Requests::writes())), (Some("192.0.2.1"), 1));

    let theirs = json!({"status": {"loadBalancer": {"ingress": [{"ip": "192.0.2.9"}]}}});
    services.patch_status("shop", &PatchParams::default(), &Patch::Merge(theirs)).await.unwrap();
    site.put(service(json!({}))).await;
    site.start::<Balancer>().await;
    until("the address is withdrawn", async || address().await.is_none()).await;
}

#[derive(Controller)]
struct Showing(StatusWriter<Widget>, Given<Journal>);

#[hooks]
impl Showing {
    #[reconcile(error_condition = "Reconciled", max_backoff = "100ms")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.1.pass(format!("run {}", widget.spec.value)).await;
        match widget.spec.value.as_str() {
            "error" => Err("out of glue".into()),
            "panic" => panic!("on purpose"),
            "reason" => Err(Error::from("no answer").with_reason("ServerDown")),
            "idle" => Ok(()),
            value => {
                let conditions = Conditions::new().with("Reconciled", true, "Done", "");
                Ok(self.0.set(cx, widget, WidgetStatus { conditions, ..WidgetStatus::seen(value) }).await?)
            }
        }
    }
}

#[tokio::test]
async fn by_one_option_an_error_shows_on_the_object_once_and_goes_with_the_next_success() {
    let site = Site::new().await;
    site.start::<Showing>().await;
    let condition =
        async || site.widgets.get("a").await.unwrap().status?.conditions.get("Reconciled").cloned();
    site.widget("a", "1").await;
    site.shows("a", "1").await;
    for (value, reason, message) in [
        ("error", "ReconcileFailed", "`reconcile` failed: out of glue"),
        ("panic", "ReconcileFailed", "`reconcile` panicked: on purpose"),
        ("reason", "ServerDown", "`reconcile` failed: no answer"),
    ] {
        site.widget("a", value).await;
        site.journal.has_many(&format!("run {value}"), 3).await;
        let shown = condition().await.unwrap();
        assert_eq!((&*shown.status, &*shown.reason, &*shown.message), ("False", reason, message));
    }
    assert_eq!(site.count(Requests::writes()), 4);
    site.shows("a", "1").await;
    site.widget("a", "idle").await;
    until("the error is withdrawn", async || condition().await.is_none()).await;

    site.widget("a", "error").await;
    until("the error shows again", async || condition().await.is_some()).await;
    site.widget("a", "2").await;
    site.shows("a", "2").await;
    until("only the hook manages the status", async || {
        site.widgets.get("a").await.unwrap().managed_fields().len() == 2
    })
    .await;
    assert_eq!(condition().await.unwrap().status, "True");
}

#[tokio::test]
async fn an_error_that_an_earlier_version_showed_in_another_condition_is_withdrawn_alone() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    let conditions = json!([{"type": "Earlier", "status": "False", "reason": "ReconcileFailed", "message": "no", "lastTransitionTime": "2020-01-01T00:00:00Z"}]);
    let error =
        json!({"apiVersion": "test.example.com/v1", "kind": "Widget", "status": {"conditions": conditions}});
    site.widgets
        .patch_status("a", &PatchParams::apply("test/showing/errors"), &Patch::Apply(error))
        .await
        .unwrap();
    site.start::<Showing>().await;
    site.settle().await.unwrap();
    let conditions = site.shows("a", "1").await.status.unwrap().conditions;
    assert_eq!(Vec::from_iter(conditions.iter().map(|condition| &condition.type_)), ["Reconciled"]);
}

#[tokio::test]
async fn an_error_names_the_generation_that_failed_even_if_the_object_was_edited_meanwhile() {
    let site = Site::new().await;
    site.journal.close("run error");
    site.journal.close("run idle");
    site.widget("a", "error").await;
    site.start::<Showing>().await;
    site.journal.has("run error").await;
    site.widget("a", "idle").await;
    site.journal.open("run error");
    site.journal.has("run idle").await;
    let widget = site.widgets.get("a").await.unwrap();
    let shown = widget.status.unwrap().conditions.get("Reconciled").unwrap().observed_generation;
    assert_eq!((shown, widget.metadata.generation), (Some(1), Some(2)));
}

macro_rules! serial_controller {
    ($controller:ident, $kind:ty) => {
        #[derive(Controller)]
        #[controller(serial_group = "ledger")]
        struct $controller(Given<Journal>);

        #[hooks]
        impl $controller {
            #[reconcile]
            async fn run(&self, _: &Cx, _: &$kind) -> Result<()> {
                self.0.note("in");
                tokio::time::sleep(Duration::from_millis(20)).await;
                self.0.note("out");
                Ok(())
            }
        }
    };
}

serial_controller!(OfWidgets, Widget);
serial_controller!(OfShelves, Shelf);

#[tokio::test]
async fn the_controllers_of_a_serial_group_run_one_hook_at_a_time() {
    let site = Site::new().await;
    for name in ["a", "b", "c"] {
        site.widget(name, "").await;
        site.put(Shelf::with(name, "")).await;
    }
    site.run(site.operator::<OfWidgets>().controller::<OfShelves>()).await;
    site.journal.has_many("out", 6).await;
    assert_eq!(site.journal.entries(""), ["in", "out"].repeat(6));
}
