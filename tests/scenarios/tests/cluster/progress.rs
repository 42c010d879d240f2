//! A leader either keeps working or gives up the lock, and no key waits in a queue without bound.

use std::{
    io::{Read, Write},
    process::{Child, Command},
    time::Duration,
};

use crate::support::*;

/// A `subject` process whose standard error goes to a pipe. The process is killed on drop.
struct Piped(Child);

impl Piped {
    fn start(site: &Site, log: std::io::PipeWriter, metrics: u16) -> Self {
        let mut subject = Command::new(SUBJECT);
        subject
            .arg("--kubeconfig")
            .arg(site.kubeconfig())
            .arg(format!("--metrics-bind-address=127.0.0.1:{metrics}"));
        Self(subject.env("RUST_LOG", "info").stderr(log).spawn().unwrap())
    }
}

impl Drop for Piped {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

/// Waits for twenty Widgets to be reconciled in turn, which is more Widgets than the operator has workers.
async fn serve_twenty(site: &Site, value: &str) {
    for number in 0..20 {
        site.widget(&format!("w{number}"), value).await;
        site.shows(&format!("w{number}"), value).await;
    }
}

#[tokio::test]
async fn a_log_whose_reader_has_gone_costs_lines_and_nothing_else() {
    let (site, (reader, log), port) =
        (Site::new().await, std::io::pipe().unwrap(), operator_testing::free_port().unwrap());
    let _operator = Piped::start(&site, log, port);
    serve_twenty(&site, "before").await;
    drop(reader);
    site.widget("broken", "panic").await;
    serve_twenty(&site, "after").await;
    let (_, metrics) = exchange(&format!("127.0.0.1:{port}"), "GET /metrics HTTP/1.0\r\n\r\n").await;
    let dropped = metrics
        .lines()
        .find_map(|line| line.strip_prefix("operator_log_lines_dropped_total")?.rsplit(' ').next());
    assert!(dropped.unwrap().parse::<u32>().unwrap() >= 20, "{dropped:?}");
}

#[tokio::test]
async fn a_log_that_nobody_reads_stops_neither_the_work_nor_a_shutdown() {
    let (site, (mut reader, log)) = (Site::new().await, std::io::pipe().unwrap());
    let mut filler = log.try_clone().unwrap();
    std::thread::spawn(move || filler.write_all(&vec![b'.'; 4 << 20]));
    reader.read_exact(&mut [0]).unwrap();
    let mut operator = Piped::start(&site, log, 0);
    serve_twenty(&site, "served").await;

    assert!(Command::new("kill").arg(operator.0.id().to_string()).status().unwrap().success());
    assert!(eventually("it exits", async || operator.0.try_wait().unwrap()).await.success());
    assert_eq!(site.holder("subject").await, "");
}

#[derive(Debug)]
struct Unspeakable;

impl std::fmt::Display for Unspeakable {
    fn fmt(&self, _: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        panic!("no words")
    }
}

impl std::error::Error for Unspeakable {}

#[derive(Controller)]
struct Speechless;

#[hooks]
impl Speechless {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        Err(Unspeakable.into())
    }
}

#[tokio::test]
async fn a_replica_whose_runtime_has_panicked_gives_up_the_lock_and_exits() {
    let site = Site::new().await;
    assert!(last_words(&site.start::<Speechless>().await).await.contains("panicked: no words"));
    assert_eq!(site.holder("test").await, "");
}

/// Acts on the first word of a Widget's value.
#[derive(Controller)]
struct Tenant {
    status: StatusWriter<Widget>,
    waker: Waker,
    journal: Given<Journal>,
}

#[hooks]
impl Tenant {
    #[reconcile(concurrency = 2)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.journal.note(format!("{} {}", widget.spec.value, Key::of(widget)));
        match widget.spec.value.as_str() {
            "unspeakable" => return Err(Unspeakable.into()),
            "fail" => {
                tokio::time::sleep(Duration::from_millis(2)).await;
                return Err("on purpose".into());
            }
            "busy" => {
                tokio::time::sleep(Duration::from_millis(2)).await;
                self.waker.wake(Key::of(widget));
            }
            "timer" => cx.rerun_after(Duration::from_millis(50)),
            value => self.status.set(cx, widget, WidgetStatus::seen(value)).await?,
        }
        Ok(())
    }
}

async fn widget_in(site: &Site, namespace: &str, name: &str, value: &str) {
    site.put(object::<Namespace>(json!({"metadata": {"name": namespace}}))).await;
    site.put(with(json!(Widget::with(name, value)), json!({"metadata": {"namespace": namespace}}))).await;
}

#[tokio::test]
async fn one_keys_error_that_cannot_be_printed_stops_no_other_key() {
    let site = Site::new().await;
    site.widget("a", "unspeakable").await;
    let operator = site.start::<Tenant>().await;
    site.journal.has_many("unspeakable", 3).await;
    site.widget("b", "fine").await;
    site.shows("b", "fine").await;
    assert!(operator.leads().await);
}

#[tokio::test]
async fn keys_that_always_fail_are_tried_once_before_the_first_pass_reaches_a_healthy_one() {
    let site = Site::new().await;
    site.apply_all((0..300).map(|number| Widget::with(&format!("a{number}"), "fail"))).await.unwrap();
    site.widget("z", "healthy").await;
    site.start::<Tenant>().await;
    site.journal.has("healthy").await;
    let tries = site.journal.entries("").into_iter().take_while(|entry| entry.starts_with("fail"));
    assert_eq!(tries.filter(|entry| entry == "fail default/a0").count(), 1);
}

#[tokio::test]
async fn a_timer_fires_while_another_namespace_keeps_every_worker_busy() {
    let site = Site::new().await;
    site.start::<Tenant>().await;
    site.apply_all((0..20).map(|number| Widget::with(&format!("a{number}"), "busy"))).await.unwrap();
    widget_in(&site, "quiet", "a", "timer").await;
    site.journal.has_many("timer", 10).await;
}

/// Gives each Widget the children that its value lists, and counts all Widgets at init.
#[derive(Controller)]
struct Counting(Cache<Widget>, Owned<ConfigMap>, Given<Journal>);

#[hooks]
impl Counting {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        self.2.note(format!("init {}", self.0.list(cx).all()?.len()));
        Ok(())
    }

    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.2.note(format!("run {}", Key::of(widget)));
        self.1
            .apply_only(
                cx,
                widget,
                [object_of(object::<ConfigMap>(json!({"metadata": {"name": widget.spec.value}})))],
            )
            .await?;
        Ok(())
    }
}

fn object_of<K: serde::de::DeserializeOwned>(json: Value) -> K {
    serde_json::from_value(json).unwrap()
}

#[tokio::test]
async fn a_watched_namespace_that_has_lost_its_role_is_reported_and_the_other_is_served() {
    use k8s_openapi::api::rbac::v1::RoleBinding;
    let site = Site::new().await;
    for namespace in ["kept", "lost"] {
        widget_in(&site, namespace, "a", "first").await;
    }
    let operator = || serving(site.operator::<Counting>().watch_namespace("kept").watch_namespace("lost"));
    let (leader, bindings) =
        (site.run(operator()).await, Api::<RoleBinding>::namespaced(site.client(), "lost"));
    site.settle().await.unwrap();
    let standby = site.run(operator()).await;
    probe_says(&standby, "/readyz", 200, "").await;
    let mut binding = bindings.list(&Default::default()).await.unwrap().items.remove(0);
    bindings.delete(&binding.name_any(), &Default::default()).await.unwrap();
    until("both replicas have noticed", async || {
        site.expire_watches(Requests::watches().of::<Widget>());
        [&leader, &standby].iter().all(|replica| replica.log().contains("Nothing in it is reconciled"))
    })
    .await;
    probe_says(&leader, "/readyz?verbose", 200, "warn: cannot list widgets.test.example.com in lost").await;

    leader.crash().await;
    widget_in(&site, "kept", "a", "second").await;
    widget_in(&site, "lost", "b", "new").await;
    // Poll directly, because the `Cluster`'s own wait methods would fail on the operator's missing right.
    let has = async |name| site.has::<ConfigMap>(name).await.unwrap();
    until("the child is replaced", async || !has("kept/first").await).await;
    probe_says(&standby, "/readyz?verbose", 200, "warn: cannot list widgets.test.example.com in lost").await;
    assert_eq!(site.journal.times("run lost/a").len(), 2, "its first run and the second pass");
    assert!(has("lost/first").await);

    binding.metadata.resource_version = None;
    bindings.create(&Default::default(), &binding).await.unwrap();
    until("the namespace is served", async || has("lost/new").await).await;
    assert_eq!(site.journal.entries("init").last().unwrap(), "init 3");
    assert!(site.check_rights().unwrap_err().to_string().contains(r#"in the namespace "lost""#));
}

#[tokio::test]
async fn a_watch_that_the_server_keeps_putting_off_is_reported_with_its_message() {
    let site = Site::new().await;
    let message = "storage is (re)initializing: conversion webhook for Widget failed";
    let config = refusing(&site, |request| request.uri().path().ends_with("/widgets"), 429, message).await;
    let operator = site.spawn_subject(&config, &[]);
    operator.logged(message).await;
}

#[tokio::test]
async fn a_429_from_admission_refuses_one_write_and_brakes_no_other() {
    let of_a_webhook = r#"admission webhook "quota.example.com" denied the request: too many requests"#;
    for message in [of_a_webhook, "Too many requests: limit reached on type Namespace for key default"] {
        let site = Site::new().await;
        let config =
            refusing(&site, |request| request.uri().path().ends_with("/denied/status"), 429, message).await;
        site.widget("denied", "any").await;
        let operator = site.spawn_subject(&config, &[]);
        // The 429 asks for a one-minute pause, and the denied Widget keeps failing. Other Widgets must still be served.
        operator.logged(message).await;
        serve_twenty(&site, "served").await;
    }
}

#[tokio::test]
async fn the_limit_on_open_files_is_raised_to_the_hard_one() {
    let site = Site::new().await;
    let mut limited = Command::new("sh");
    limited.args(["-c", r#"ulimit -S -n 12 && exec "$0""#, SUBJECT]);
    let _operator = site.spawn(limited).unwrap();
    serve_twenty(&site, "served").await;
}
