//! What becomes of a reconcile that returns an error, panics or hangs.

use std::time::Duration;

use crate::support::*;

/// Does what the Widget's value says.
async fn obey(journal: &Journal, cx: &Cx, widget: &Widget) -> Result<()> {
    let value = widget.spec.value.as_str();
    journal.note(format!("{} {value} {}", widget.name_any(), cx.attempt()));
    match value {
        "error" => Err(anyhow::anyhow!("out of glue").context("sticking"))?,
        "permanent" => Err(Error::permanent("no such glue")),
        "fatal" => Err(Error::fatal("the glue is on fire")),
        "panic" => panic!("on purpose"),
        "hang" => std::future::pending().await,
        _ => Ok(()),
    }
}

const BACKOFF: Duration = Duration::from_millis(40);

#[derive(Controller)]
struct Sharing(Given<Journal>);

#[hooks]
impl Sharing {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<usize> {
        Ok(self.0.note("init sharing"))
    }

    #[reconcile(timeout = "300ms", backoff = BACKOFF)]
    async fn run(&self, cx: &Cx, widget: &Widget, _: &usize) -> Result<()> {
        obey(&self.0, cx, widget).await
    }
}

#[derive(Controller)]
struct Mutating(Given<Journal>);

#[hooks]
impl Mutating {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<bool> {
        self.0.note("init mutating");
        Ok(true)
    }

    #[reconcile(timeout = "300ms", backoff = BACKOFF)]
    async fn run(&self, cx: &Cx, widget: &Widget, is_whole: &mut bool) -> Result<()> {
        if !std::mem::take(is_whole) {
            self.0.note("half-changed state");
        }
        let result = obey(&self.0, cx, widget).await;
        *is_whole = true;
        result
    }
}

#[derive(Controller)]
struct Bystander(Given<Journal>);

#[hooks]
impl Bystander {
    #[on_init]
    async fn init(&self, _: &Cx) -> Result<()> {
        self.0.note("init bystander");
        Ok(())
    }
}

async fn assert_backs_off(journal: &Journal, run: &str) {
    journal.has(&format!("{run} 4")).await;
    let times: Vec<_> = (1..=4).flat_map(|attempt| journal.times(&format!("{run} {attempt}"))).collect();
    assert_eq!(times.len(), 4);
    assert!(times.windows(2).zip([1, 2, 4]).all(|(pair, factor)| pair[1] - pair[0] >= BACKOFF * factor));
}

#[tokio::test]
async fn an_error_is_retried_with_backoff_for_that_key_alone_until_it_succeeds() {
    let site = Site::new().await;
    site.widget("bad", "error").await;
    site.widget("good", "fine").await;
    site.start::<Sharing>().await;
    assert_backs_off(&site.journal, "bad error").await;
    site.logged("`reconcile` failed: sticking: out of glue. Trying again in 40.0ms").await;
    site.widget("bad", "fine").await;
    site.journal.has("bad fine").await;
    site.widget("bad", "better").await;
    site.journal.has("bad better 1").await;
    assert_eq!(site.journal.entries("good"), ["good fine 1"]);
}

#[tokio::test]
async fn a_permanent_error_is_not_retried_until_something_changes() {
    let site = Site::new().await;
    site.widget("stuck", "permanent").await;
    site.widget("clock", "error").await;
    site.start::<Sharing>().await;
    site.journal.has("clock error 4").await;
    assert_eq!(site.journal.entries("stuck"), ["stuck permanent 1"]);
    site.widget("stuck", "fine").await;
    site.journal.has("stuck fine").await;
}

#[tokio::test]
async fn a_fatal_error_releases_the_lock_and_stops_the_operator() {
    let site = Site::new().await;
    site.widget("a", "fatal").await;
    let error = last_words(&site.start::<Sharing>().await).await;
    assert_eq!(error, "`reconcile` failed: the glue is on fire (controller `sharing`, key default/a)");
    assert_eq!(site.holder("test").await, "");
}

/// Checks that a reconcile that panics or hangs is retried with backoff, and affects neither other objects, other
/// controllers nor the Lease.
async fn the_others_go_on<C: Controller + operator_core::Hooks>() -> Site {
    let site = Site::new().await;
    site.widget("a", "panic").await;
    site.widget("b", "hang").await;
    site.run(site.operator::<C>().controller::<Bystander>()).await;
    site.journal.has("a panic").await;
    let lease = site.leases.get("test").await.unwrap().spec.unwrap();
    site.widget("c", "fine").await;
    site.journal.has("c fine").await;
    assert_backs_off(&site.journal, "a panic").await;
    assert_backs_off(&site.journal, "b hang").await;
    site.logged("`reconcile` panicked: on purpose").await;
    site.logged("`reconcile` timed out after 300ms").await;
    assert_eq!(site.leases.get("test").await.unwrap().spec.unwrap().acquire_time, lease.acquire_time);
    assert_eq!(site.journal.entries("init bystander").len(), 1);
    site
}

#[tokio::test]
async fn a_panic_or_a_timeout_is_backed_off_while_the_others_go_on_and_the_lock_is_kept() {
    let site = the_others_go_on::<Sharing>().await;
    assert_eq!(site.journal.entries("init sharing").len(), 1);
}

#[tokio::test]
async fn under_mutable_state_that_controller_alone_inits_again_and_nobody_sees_the_old_state() {
    let site = the_others_go_on::<Mutating>().await;
    assert!(site.journal.entries("init mutating").len() > 6);
    assert_eq!(site.journal.entries("half-changed"), [""; 0]);
}

/// Sets an interval, a timeout and a backoff on its reconcile hook, and none on its finalize hook.
#[derive(Controller)]
struct Periodic(Given<Journal>);

#[hooks]
impl Periodic {
    #[reconcile(every = "1m", timeout = "5s", backoff = "10s")]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        match widget.spec.value.as_str() {
            "busy" => Err(Error::from("busy").retry_after(Duration::from_secs(200))),
            "hasty" => Err(Error::from("busy").retry_after(Duration::ZERO)),
            _ => obey(&self.0, cx, widget).await,
        }
    }

    #[finalize("test.example.com/periodic")]
    async fn clean(&self, cx: &Cx, widget: &Widget) -> Result<Cleanup> {
        obey(&self.0, cx, widget).await.map(|()| Cleanup::Pending)
    }
}

/// Returns the delay in seconds that was scheduled after each of the Widget's first four runs.
fn delays(value: &str, is_deleted: bool) -> operator_testing::Result<Vec<u64>> {
    let mut harness = operator_testing::Harness::new(|| {
        Operator::new("test").given(Journal::default()).controller::<Periodic>()
    })?;
    let mut widget = json!(Widget::with("a", value));
    widget["metadata"]["finalizers"] = json!(["test.example.com/periodic"]);
    harness.apply(&widget)?;
    if is_deleted {
        harness.delete::<Widget>("a")?;
    }
    let timers = harness.advance(Duration::from_secs(700))?.timers();
    Ok(timers.iter().take(4).map(|delay| delay.as_secs_f64().round() as u64).collect())
}

#[test]
fn a_key_with_a_period_keeps_it_however_it_fails_unless_its_error_names_a_delay() -> operator_testing::Result
{
    assert_eq!(delays("error", false)?, [10, 20, 40, 60]);
    assert_eq!(delays("permanent", false)?, [60; 4]);
    assert_eq!(delays("busy", false)?, [200; 4]);
    assert_eq!(delays("hasty", false)?, [10, 20, 40, 60]);
    Ok(())
}

#[test]
fn a_finalizer_has_the_limits_and_the_period_of_its_kinds_reconcile() -> operator_testing::Result {
    assert_eq!(delays("hang", true)?, [10, 20, 40, 60]);
    assert_eq!(delays("permanent", true)?, [60; 4]);
    assert_eq!(delays("pending", true)?, [60; 4]);
    Ok(())
}
