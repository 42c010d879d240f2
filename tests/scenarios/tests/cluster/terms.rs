//! Which work is tied to a term, which is one unbroken period of leadership: tasks, stepping down, standbys, and
//! operators that each serve a share of a cluster.

use std::time::Duration;

use operator_core::{ErrorKind, election::Lock};

use crate::support::*;

/// The name of the replica that a hook runs on.
struct Replica(&'static str);

#[derive(Controller)]
struct Leading {
    replica: Given<Replica>,
    journal: Given<Journal>,
}

#[hooks]
impl Leading {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<usize> {
        Ok(self.journal.note(format!("init {}", self.replica.0)))
    }

    #[reconcile(concurrency = 1)]
    async fn run(&self, cx: &Cx, widget: &Widget, _: &usize) -> Result<()> {
        self.journal.note(format!("reconcile {} {}", self.replica.0, Key::of(widget)));
        if widget.spec.value == self.replica.0 {
            cx.step_down();
        }
        Ok(())
    }

    #[while_leading(backoff = "50ms")]
    async fn lead(&self, cx: &Cx, term: &usize) -> Result<()> {
        let name = self.replica.0;
        self.journal.note(format!(
            "task {name} term {term} attempt {} holds {}",
            cx.attempt(),
            cx.holds_lock()
        ));
        match cx.attempt() {
            1 => return Err("not yet".into()),
            2 => panic!("on purpose"),
            _ => cx.cancelled().await,
        }
        self.journal.note(format!("cancelled {name} holds {}", cx.holds_lock()));
        Ok(())
    }

    #[while_running]
    async fn serve(&self, cx: &Cx) -> Result<()> {
        self.journal.note(format!("serving {}", self.replica.0));
        cx.cancelled().await;
        Ok(())
    }
}

#[derive(Controller)]
#[controller(every_replica)]
struct Everywhere {
    replica: Given<Replica>,
    journal: Given<Journal>,
}

#[hooks]
impl Everywhere {
    #[reconcile]
    async fn run(&self, _: &Cx, shelf: &Shelf) -> Result<()> {
        self.journal.note(format!("everywhere {} {}", self.replica.0, shelf.name_any()));
        Ok(())
    }
}

fn replica(site: &Site, name: &'static str) -> Operator {
    site.operator::<Leading>().given(Replica(name))
}

#[tokio::test]
async fn a_leader_task_starts_after_init_is_restarted_with_backoff_and_ends_with_the_term() {
    let site = Site::new().await;
    let _a = site.run(replica(&site, "a")).await;
    site.journal.has("task a term 1 attempt 3").await;
    let starts = [1, 2, 3]
        .map(|attempt| site.journal.times(&format!("task a term 1 attempt {attempt} holds true"))[0]);
    assert!(
        starts[1] - starts[0] >= Duration::from_millis(50)
            && starts[2] - starts[1] >= Duration::from_millis(100)
    );

    site.usurp("test", "").await;
    site.journal.has("task a term 2 attempt 1").await;
    assert_eq!(site.journal.entries("cancelled"), ["cancelled a holds false"]);
    assert_eq!(site.journal.entries("serving"), ["serving a"]);
}

#[tokio::test]
async fn a_standby_runs_only_what_is_marked_for_every_replica_until_the_leader_steps_down() {
    let site = Site::new().await;
    let _a = site.run(replica(&site, "a").controller::<Everywhere>()).await;
    site.journal.has("task a term 1 attempt 3").await;
    let _b = site.run(replica(&site, "b").controller::<Everywhere>()).await;
    site.widget("w", "").await;
    site.put(Shelf::with("top", "")).await;
    for entry in ["serving b", "everywhere a top", "everywhere b top", "reconcile a"] {
        site.journal.has(entry).await;
    }
    assert_eq!(site.journal.entries("init"), ["init a"]);

    site.widget("w", "a").await;
    site.journal.has("reconcile b").await;
    assert_eq!(site.journal.entries("cancelled"), ["cancelled a holds true"]);
    site.put(Shelf::with("low", "")).await;
    site.journal.has("everywhere a low").await;
}

#[tokio::test]
async fn an_operator_can_choose_to_exit_when_it_loses_the_lock() {
    let site = Site::new().await;
    let a = site.run(replica(&site, "a").exit_on_loss(true)).await;
    site.journal.has("init a").await;
    site.usurp("test", "intruder").await;
    assert!(last_words(&a).await.contains("the lock was lost"));
    assert_eq!(site.holder("test").await, "intruder");
}

#[tokio::test]
async fn a_cold_standby_watches_nothing_until_it_leads() {
    let site = Site::new().await;
    site.widget("w", "").await;
    let a = site.run(replica(&site, "a")).await;
    site.journal.has("reconcile a").await;
    let b = site.run(replica(&site, "b").warm_standby(false)).await;
    site.more(Requests::verb(Verb::Get).to("leases").by(&b), 2).await;
    assert_eq!(site.count(Requests::all().to("widgets").by(&b)), 0);
    a.stop().await.unwrap();
    site.journal.has("reconcile b").await;
}

#[derive(Controller)]
struct Prying {
    widgets: Cache<Widget>,
    journal: Given<Journal>,
}

#[hooks]
impl Prying {
    #[on_init]
    async fn init(&self, cx: &Cx) -> Result<()> {
        let outside = self.widgets.get(cx, Key::new("default", "w"));
        self.journal
            .note(format!("refused {}", outside.is_err_and(|error| error.kind() == ErrorKind::NotWatched)));
        Ok(())
    }
}

#[tokio::test]
async fn deployments_with_a_lock_and_namespaces_each_share_a_cluster() {
    let site = Site::new().await;
    for namespace in ["default", "kube-public", "kube-system", "kube-node-lease"] {
        let mut widget = Widget::with("w", "");
        widget.metadata.namespace = Some(namespace.into());
        until("the namespace is there", async || site.apply(&widget).await.is_ok()).await;
    }
    let _a = site.run(replica(&site, "a").lock(Lock::new("first")).watch_namespace("default")).await;
    let b = replica(&site, "b").controller::<Prying>().lock(Lock::new("second"));
    let _b = site.run(b.watch_namespace("kube-public").watch_namespace("kube-system")).await;
    site.journal.has_many("reconcile", 3).await;
    assert_eq!(site.journal.entries("reconcile a"), ["reconcile a default/w"]);
    let mut of_b = site.journal.entries("reconcile b");
    of_b.sort();
    assert_eq!(of_b, ["reconcile b kube-public/w", "reconcile b kube-system/w"]);
    assert_eq!(site.journal.entries("refused"), ["refused true"]);
    assert!(site.requests(Requests::all().to("widgets")).iter().all(|request| request.namespace().is_some()));
}

#[derive(Controller)]
struct Mourner(Given<Journal>);

#[hooks]
impl Mourner {
    #[reconcile]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.0.note(format!("saw {}", widget.name_any()));
        Ok(())
    }

    #[on_gone]
    async fn mourn(&self, _: &Cx, widget: &Gone<Widget>) -> Result<()> {
        self.0.note(format!("lost {}", widget.key().name()));
        Ok(())
    }
}

#[tokio::test]
async fn what_came_and_went_under_the_last_leader_does_not_come_back_with_the_successors_late_watch() {
    let site = Site::new().await;
    let a = site.start::<Mourner>().await;
    a.logged("init is done").await;
    let b = site.start::<Mourner>().await;
    until("b watches", async || site.open_watches(resumed_watches_of("widgets").by(&b)) > 0).await;
    let lag = site.inject(resumed_watches_of("widgets").by(&b), Fault::Stall);
    site.widget("brief", "").await;
    site.journal.has("saw brief").await;
    site.delete("brief").await;
    site.journal.has("lost brief").await;
    a.stop().await.unwrap();
    b.logged("init is done").await;

    drop(lag);
    for marker in ["first", "second"] {
        site.widget(marker, "").await;
        site.journal.has(&format!("saw {marker}")).await;
    }
    assert_eq!(site.journal.entries(""), ["saw brief", "lost brief", "saw first", "saw second"]);
    assert_eq!(site.count(Requests::verb(Verb::List).to("widgets").by(&b)), 1);
}
