//! What `/metrics` counts. The CLI's tests check the same page with promtool and Prometheus.

use std::time::Duration;

use operator_core::{
    Counter, Gauge, Histogram,
    election::{Lock, Timings},
};

use crate::support::*;

#[derive(Controller)]
struct Mill {
    shelves: Cache<Shelf>,
    status: StatusWriter<Widget>,
    journal: Given<Journal>,
    #[handle(name = "mill_visits_total", help = "Runs", label_names = ["value"])]
    visits: Counter<1>,
    #[handle(name = "mill_shelves", help = "Shelves")]
    shelf_count: Gauge,
}

#[hooks]
impl Mill {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        self.shelf_count.set(self.shelves.list(cx).len() as f64);
        if self.journal.note("init") == 1 { Err("too early".into()) } else { Ok(()) }
    }

    #[reconcile(backoff = "1h", concurrency = 1, timeout = "1h")]
    async fn grind(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let value = widget.spec.value.as_str();
        self.visits.with([value]).inc();
        self.shelves.get(cx, "top")?;
        match value {
            "error" => return Err("jammed".into()),
            "permanent" => return Err(Error::permanent("broken")),
            "panic" => panic!("ouch"),
            "timer" => cx.rerun_after(Duration::from_hours(1)),
            "slow" => drop(self.journal.pass("slow").await),
            _ => {}
        }
        self.status.set(cx, widget, WidgetStatus::seen(value)).await?;
        // This second write changes nothing, so it is counted as skipped.
        Ok(self.status.set(cx, widget, WidgetStatus::seen(value)).await?)
    }

    #[while_leading]
    async fn sweep(&self, _: &Cx) -> Result<()> {
        Err(Error::permanent("no broom"))
    }

    #[reconcile_all(timeout = "50ms", backoff = "1h", labels = "stuck")]
    async fn stall(&self, _: &Cx, _: &Group<Shelf>) -> Result<()> {
        std::future::pending().await
    }
}

/// Waits until each series has its expected value. In a series name, `CONTROLLER` and `QUEUE` stand for the labels of
/// the `Mill` controller and of its queue.
async fn assert_series(operator: &Process, expected: &[(&str, f64)]) {
    for (name, value) in expected {
        let name =
            name.replace("QUEUE", r#"CONTROLLER,name="mill""#).replace("CONTROLLER", r#"controller="mill""#);
        until(&format!("{name} is {value}"), async || series(operator, &name).await == Some(*value)).await;
    }
}

#[tokio::test]
async fn each_run_and_write_is_counted_under_controller_runtimes_names() {
    let site = Site::new().await;
    for value in ["fine", "error", "permanent", "panic", "timer"] {
        site.widget(value, value).await;
    }
    // Use long timings, so that a running hook is not aborted as soon as the lock is lost.
    let hour = Duration::from_hours(1);
    let lock = Lock::new("test").timings(Timings::new(hour * 2, hour, Duration::from_millis(200)).unwrap());
    let mill = site
        .run(
            serving(site.operator::<Mill>().lock(lock).grace_period(hour))
                .more_metrics(|| "foreign 7\n# EOF".into()),
        )
        .await;
    let after_the_first_pass = [
        (r#"controller_runtime_reconcile_total{CONTROLLER,result="success"}"#, 1.0),
        (r#"controller_runtime_reconcile_total{CONTROLLER,result="requeue_after"}"#, 1.0),
        (r#"controller_runtime_reconcile_total{CONTROLLER,result="error"}"#, 4.0),
        (r#"controller_runtime_reconcile_total{CONTROLLER,result="requeue"}"#, 0.0),
        ("controller_runtime_reconcile_errors_total{CONTROLLER}", 4.0),
        ("controller_runtime_terminal_reconcile_errors_total{CONTROLLER}", 1.0),
        ("controller_runtime_reconcile_panics_total{CONTROLLER}", 1.0),
        ("controller_runtime_reconcile_timeouts_total{CONTROLLER}", 1.0),
        ("controller_runtime_reconcile_time_seconds_count{CONTROLLER}", 6.0),
        ("controller_runtime_max_concurrent_reconciles{CONTROLLER}", 17.0),
        ("workqueue_adds_total{QUEUE}", 6.0),
        ("workqueue_retries_total{QUEUE}", 3.0),
        ("workqueue_queue_duration_seconds_count{QUEUE}", 6.0),
        ("workqueue_work_duration_seconds_count{QUEUE}", 6.0),
        (r#"leader_election_master_status{name="test"}"#, 1.0),
        (r#"operator_phase{phase="reconciling"}"#, 1.0),
        ("operator_terms_total", 1.0),
        ("operator_init_failures_total{CONTROLLER}", 1.0),
        ("operator_failing_keys{CONTROLLER}", 4.0),
        ("operator_failing_tasks{CONTROLLER}", 1.0),
        ("operator_dependencies{CONTROLLER}", 5.0),
        ("operator_group_members_count{CONTROLLER}", 1.0),
        (r#"operator_writes_total{CONTROLLER,result="sent"}"#, 2.0),
        (r#"operator_writes_total{CONTROLLER,result="skipped"}"#, 2.0),
        (r#"mill_visits_total{value="fine"}"#, 1.0),
        ("mill_shelves", 0.0),
        ("foreign", 7.0),
    ];
    assert_series(&mill, &after_the_first_pass).await;
    let value_of = async |name: &str| series(&mill, name).await.unwrap();
    assert!(value_of(r#"operator_init_duration_seconds{controller="mill",hook="on_init"}"#).await >= 0.1);
    assert!(value_of("process_cpu_seconds_total").await > 0.0);
    let page = fetch(&mill, "metrics", "/metrics").await.1;
    let is_patches = |line: &&str| {
        line.starts_with(r#"rest_client_requests_total{code="200",host="127.0.0.1:"#)
            && line.contains("PATCH")
    };
    assert!(page.lines().find(is_patches).unwrap().ends_with(" 2") && !page.contains("EOF"), "{page}");

    let problem = "the task `sweep` of the controller `mill` failed: no broom";
    assert_eq!(status_json(&mill, "/status.json").await["problems"], json!([problem]));

    site.journal.close("slow");
    site.widget("first", "slow").await;
    site.journal.has("slow").await;
    site.widget("second", "fine").await;
    assert_series(
        &mill,
        &[("controller_runtime_active_workers{CONTROLLER}", 1.0), ("workqueue_depth{QUEUE}", 1.0)],
    )
    .await;
    assert!(
        value_of(r#"workqueue_longest_running_processor_seconds{controller="mill",name="mill"}"#).await > 0.0
    );

    site.usurp("test", "another").await;
    assert_series(&mill, &[(r#"operator_phase{phase="stopping"}"#, 1.0)]).await;
    site.journal.open("slow");
    let as_standby = [
        (r#"operator_writes_total{CONTROLLER,result="fenced"}"#, 1.0),
        (r#"operator_phase{phase="standby"}"#, 1.0),
        (r#"leader_election_master_status{name="test"}"#, 0.0),
        ("operator_failing_keys{CONTROLLER}", 0.0),
    ];
    assert_series(&mill, &as_standby).await;
    assert_eq!(series(&mill, "mill_shelves").await, None);
}

#[tokio::test]
async fn churning_a_thousand_names_adds_no_series() {
    let site = Site::new().await;
    let subject = site.run(subject().args(SERVING)).await;
    let churn = async |names: std::ops::Range<usize>| {
        site.apply_all(names.map(|number| Widget::with(&format!("churn-{number}"), "fine"))).await.unwrap();
        site.settle().await.unwrap();
        site.widgets.delete_collection(&Default::default(), &Default::default()).await.unwrap();
        site.settle().await.unwrap();
        let page = fetch(&subject, "metrics", "/metrics").await.1;
        assert!(!page.contains("churn-"));
        // Ignore the `rest_client_` series. A new HTTP status code can add a series at any time, but the number of
        // codes is bounded.
        let series =
            page.lines().filter(|line| !line.starts_with(['#']) && !line.starts_with("rest_client_"));
        Vec::from_iter(series.map(|line| line.rsplit_once(' ').unwrap().0.to_owned()))
    };
    assert_eq!(churn(0..1).await, churn(1..1001).await);
}

#[derive(Controller)]
struct Unbounded(#[handle(name = "names", help = "One for each name", label_names = ["name"])] Counter<1>);

#[hooks]
impl Unbounded {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        (0..1500).chain([0]).for_each(|number| self.0.with([&number.to_string()]).inc());
        Ok(())
    }
}

#[tokio::test]
async fn a_users_labels_cannot_grow_without_end() {
    let site = Site::new().await;
    let operator = site.run(serving(site.operator::<Unbounded>())).await;
    assert_series(&operator, &[(r#"names_total{name="0"}"#, 2.0), (r#"names_total{name="(other)"}"#, 500.0)])
        .await;
}

#[derive(Controller)]
#[allow(dead_code, reason = "it never runs")]
struct Mistaken {
    nameless: Counter,
    #[handle(name = "my-count", help = "A")]
    dashed: Counter,
    #[handle(name = "workqueue_depth", help = "A")]
    taken: Gauge,
    #[handle(name = "a", help = "A", label_names = ["x"])]
    miscounted: Counter,
    #[handle(name = "a", help = "A")]
    retyped: Gauge,
    #[handle(name = "b", help = "A", buckets = [2, 1])]
    unsorted: Histogram,
}

#[hooks]
impl Mistaken {}

#[test]
fn a_mistake_in_a_metric_is_refused_at_the_start() {
    let error = operator_testing::Harness::new(|| Operator::new("test").controller::<Mistaken>())
        .unwrap_err()
        .to_string();
    for reason in [
        "needs `#[handle(name",
        "cannot have that name",
        "framework's own",
        "its type says 0",
        "differs from another",
        "do not rise",
    ] {
        assert!(error.contains(reason), "{reason:?} is not in:\n{error}");
    }
}
