//! A context (`Cx`) gives the same guarantees in every kind of hook, but only until its leadership term ends.

use std::time::Duration;

use parking_lot::Mutex;

use crate::support::*;

#[derive(Controller)]
struct Bystander(Given<Journal>);

#[hooks]
impl Bystander {
    #[reconcile]
    async fn wait(&self, cx: &Cx, _: &Widget) -> Result<()> {
        cx.wait_for("bell");
        self.0.note("waits");
        Ok(())
    }

    #[while_running]
    async fn ring(&self, cx: &Cx) -> Result<()> {
        self.0.pass("ring").await;
        cx.notify_all("bell");
        self.0.pass("step down").await;
        cx.step_down();
        cx.cancelled().await;
        Ok(())
    }
}

#[tokio::test]
async fn a_task_of_every_replica_wakes_the_leaders_waiters_and_ends_the_leaders_term() {
    let site = Site::new().await;
    ["ring", "step down"].iter().for_each(|gate| site.journal.close(gate));
    site.widget("a", "").await;
    site.start::<Bystander>().await;
    site.journal.has("waits").await;
    site.journal.open("ring");
    site.journal.has_many("waits", 2).await;
    site.journal.open("step down");
    site.logged("the term is over").await;
    assert_eq!(site.journal.times("ring").len(), 1);
}

#[derive(Controller)]
struct Zones(Waker, Given<Journal>);

#[hooks]
impl Zones {
    #[reconcile_all(group_by = |widget| widget.namespace().map(Key::cluster), concurrency = 1, debounce = "0s")]
    async fn run(&self, cx: &Cx, widgets: &Group<Widget, Key<Namespace>>) -> Result<()> {
        self.1.note(widgets.key().name());
        if cx.is_first_pass() {
            self.0.wake_group::<Widget, Key<Namespace>>(&Key::cluster("kube-system"));
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_waker_runs_no_group_for_a_namespace_that_is_not_watched() {
    let site = Site::new().await;
    site.run(site.operator::<Zones>().watch_namespace("default")).await;
    site.settle().await.unwrap();
    assert_eq!((site.journal.times("default").len(), site.journal.entries("kube")), (2, vec![]));
}

/// Stores the context of its first leadership term, and then steps down to end that term.
#[derive(Controller)]
struct Hoarder(Given<Mutex<Option<Cx>>>, Cache<Widget>, Given<Journal>);

#[hooks]
impl Hoarder {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        self.0.lock().get_or_insert_with(|| {
            cx.step_down();
            cx.clone()
        });
        self.2.note(format!("run {}", widget.name_any()));
        Ok(())
    }

    #[on_gone]
    async fn forget(&self, _: &Cx, gone: &Gone<Widget>) -> Result<()> {
        self.2.note(format!("gone {}", gone.key().name()));
        Ok(())
    }

    /// Reads one Widget often enough that the cache keeps it decoded, and waits until the decoded copy is freed. The
    /// copy lives for as long as anything holds its cache entry.
    #[while_leading]
    async fn follow(&self, cx: &Cx) -> Result<()> {
        self.2.pass("follow").await;
        let reads =
            Vec::from_iter((0..8).map(|_| self.1.get(cx, Key::new("default", "b")).unwrap().unwrap()));
        let decoded = reads.last().map(std::sync::Arc::downgrade).unwrap();
        drop(reads);
        self.2.note("followed");
        while decoded.strong_count() > 0 {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        self.2.note("freed");
        Ok(())
    }
}

#[tokio::test]
async fn a_term_whose_context_is_kept_holds_no_object_that_goes_after_it_has_ended() {
    let site = Site::new().await;
    site.journal.close("follow");
    site.widget("b", "").await;
    let operator = site.operator::<Hoarder>().given(Mutex::<Option<Cx>>::default());
    site.run(operator.grace_period(Duration::from_millis(10))).await;
    site.journal.has_many("run b", 2).await;
    site.journal.open("follow");
    site.journal.has("followed").await;
    site.delete("b").await;
    site.journal.has("freed").await;
}

/// Its task fails permanently after the first init. Its first reconcile panics while holding the state, which makes the
/// controller run init again.
#[derive(Controller)]
struct Convalescent(Given<Journal>);

#[hooks]
impl Convalescent {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<u8> {
        Ok(0)
    }

    #[reconcile]
    async fn run(&self, _: &Cx, _: &Widget, _: &mut u8) -> Result<()> {
        assert!(self.0.note("run") > 1);
        Ok(())
    }

    #[while_leading]
    async fn task(&self, cx: &Cx) -> Result<()> {
        if self.0.note("task") == 1 {
            return Err(Error::permanent("out of glue"));
        }
        cx.cancelled().await;
        Ok(())
    }
}

#[tokio::test]
async fn a_task_that_runs_well_after_a_new_init_is_not_reported_as_failing() {
    let site = Site::new().await;
    site.start::<Convalescent>().await;
    until("the task is reported", async || !site.problems().await.is_empty()).await;
    site.widget("a", "").await;
    site.journal.has_many("task", 2).await;
    site.settle().await.unwrap();
    assert_eq!(site.problems().await, [""; 0]);
}

#[derive(Controller)]
struct Impatient(Given<Journal>);

#[hooks]
impl Impatient {
    #[reconcile(backoff = "1h")]
    async fn run(&self, cx: &Cx, _: &Widget) -> Result<()> {
        cx.rerun_after(Duration::from_millis(10));
        Err(if self.0.note("run").is_multiple_of(2) {
            Error::permanent("for good")
        } else {
            "for now".into()
        })
    }
}

#[tokio::test]
async fn a_run_that_fails_keeps_a_timer_that_is_sooner_than_its_backoff() {
    let site = Site::new().await;
    site.widget("a", "").await;
    site.start::<Impatient>().await;
    site.journal.has_many("run", 4).await;
}
