//! When a queued key runs. A key never runs twice at once, and changes during a run cause exactly one more run.

use std::time::Duration;

use operator_core::{Fields, Hooks, Part, Reconcile, ReconcileHook, Registry};

use crate::support::*;

/// Runs three keys at a time.
#[derive(Controller)]
struct Gated(Given<Journal>);

#[hooks]
impl Gated {
    #[reconcile(concurrency = 3)]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (name, value) = (widget.name_any(), &widget.spec.value);
        self.0.pass(format!("start {name} {value} first={}", cx.is_first_pass())).await;
        self.0.note(format!("end {name}"));
        Ok(())
    }
}

/// Records each Widget that it reconciles. Its journal entries show that the shared cache, and so every queue, has seen
/// a change.
#[derive(Controller)]
struct Witness(Given<Journal>);

#[hooks]
impl Witness {
    #[reconcile]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.0.note(format!("witness {} {}", widget.name_any(), widget.spec.value));
        Ok(())
    }
}

#[tokio::test]
async fn changes_during_a_run_cause_exactly_one_more_and_never_a_second_at_once() {
    let site = Site::new().await;
    site.journal.close("start a");
    site.widget("a", "1").await;
    let operator = site.run(site.operator::<Gated>().controller::<Witness>()).await;
    site.journal.has("start a 1").await;
    for value in ["2", "3", "4"] {
        site.widget("a", value).await;
    }
    site.widget("b", "1").await;
    site.journal.has("end b").await;
    assert_eq!(site.journal.entries("start a").len(), 1);

    site.journal.open("start a");
    site.journal.has_many("end a", 2).await;
    site.widget("b", "2").await;
    site.journal.has_many("end b", 2).await;
    operator.stop().await.unwrap();
    assert_eq!(site.journal.entries("start a"), ["start a 1 first=true", "start a 4 first=false"]);
}

#[tokio::test]
async fn concurrency_is_bounded_and_a_live_change_goes_ahead_of_the_first_pass() {
    let site = Site::new().await;
    site.apply_all((10..40).map(|number| Widget::with(&format!("old-{number}"), "1"))).await.unwrap();
    site.journal.close("start");
    site.run(site.operator::<Gated>().controller::<Witness>()).await;
    site.journal.has_many("start", 3).await;
    site.widget("young", "1").await;
    site.journal.has("witness young").await;
    assert_eq!(site.journal.entries("start").len(), 3);

    site.journal.open("start");
    site.journal.has_many("end", 31).await;
    assert_eq!(site.journal.entries("start")[3], "start young 1 first=false");
}

#[derive(Controller)]
struct Timed(Given<Journal>);

const PERIOD: Duration = Duration::from_millis(100);

#[hooks]
impl Timed {
    #[reconcile(every = PERIOD)]
    async fn periodic(&self, cx: &Cx, _: &Shelf) -> Result<()> {
        self.0.note(format!("periodic {}", cx.cause()));
        Ok(())
    }

    #[reconcile]
    async fn once_more(&self, cx: &Cx, _: &Widget) -> Result<()> {
        self.0.note(format!("asked {}", cx.cause()));
        if cx.is_first_pass() {
            cx.rerun_after(PERIOD);
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_key_runs_again_by_its_period_or_once_when_it_asks() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.put(Shelf::with("top", "1")).await;
    site.start::<Timed>().await;
    site.journal.has("asked timer").await;
    site.journal.has_many("periodic timer", site.journal.entries("periodic timer").len() + 4).await;
    assert!(site.journal.times("periodic timer").windows(2).all(|pair| pair[1] - pair[0] >= PERIOD));
    assert_eq!(site.journal.entries("asked"), ["asked first pass", "asked timer"]);
}

#[derive(Controller)]
struct Picky(Given<Journal>);

#[hooks]
impl Picky {
    #[reconcile(changes = [spec, labels], concurrency = 1)]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        self.0.note(format!("{} {} labels={}", widget.name_any(), widget.spec.value, widget.labels().len()));
        Ok(())
    }
}

/// The same controller as [`Picky`], written without the macros.
struct PlainPicky(Given<Journal>);

impl Controller for PlainPicky {
    const NAME: &str = "plain";

    fn declare(fields: &mut Fields) -> Self {
        Self(fields.handle())
    }
}

impl Hooks for PlainPicky {
    type State = ();

    fn register(hooks: &mut Registry<Self>) {
        hooks
            .reconcile(ReconcileHook::<Widget>::default().changes([Part::Spec, Part::Labels]).concurrency(1));
    }

    async fn on_init(&self, _: &Cx) -> Result<()> {
        Ok(())
    }
}

impl Reconcile<Widget> for PlainPicky {
    type Access = ();

    async fn reconcile(&self, cx: &Cx, widget: &Widget, (): &mut ()) -> Result<()> {
        Picky(self.0.clone()).run(cx, widget).await
    }
}

async fn only_the_chosen_changes_run<C: Controller + Hooks>() {
    let site = Site::new().await;
    site.widget("a", "1").await;
    site.start::<C>().await;
    site.journal.has("a 1").await;
    site.patch("a", json!({"metadata": {"annotations": {"note": "ignored"}}})).await;
    site.widget("marker", "1").await;
    site.journal.has("marker").await;
    site.patch("a", json!({"metadata": {"labels": {"tier": "gold"}}})).await;
    site.journal.has("a 1 labels=1").await;
    site.widget("a", "2").await;
    site.journal.has("a 2").await;
    assert_eq!(site.journal.entries("a"), ["a 1 labels=0", "a 1 labels=1", "a 2 labels=1"]);
}

#[tokio::test]
async fn only_the_chosen_changes_run_a_hook() {
    only_the_chosen_changes_run::<Picky>().await;
}

#[tokio::test]
async fn a_controller_on_the_plain_traits_does_the_same() {
    only_the_chosen_changes_run::<PlainPicky>().await;
}

#[derive(Controller)]
struct Patient(Given<Journal>);

#[hooks]
impl Patient {
    #[reconcile]
    async fn run(&self, cx: &Cx, widget: &Widget) -> Result<()> {
        let (journal, name, cancelled) = (self.0.clone(), widget.name_any(), cx.cancelled());
        journal.note(format!("waiting {name}"));
        let helper = tokio::spawn(async move {
            cancelled.await;
            journal.note(format!("cancelled {name}"));
        });
        if widget.spec.value == "long" {
            helper.await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn each_run_has_its_own_span_and_cancellation_signal() {
    let site = Site::new().await;
    site.widget("a", "long").await;
    site.widget("b", "short").await;
    let operator = site.start::<Patient>().await;
    site.journal.has("cancelled b").await;
    assert_eq!(site.journal.entries("cancelled"), ["cancelled b"]);
    operator.stop().await.unwrap();
    assert_eq!(site.journal.entries("cancelled"), ["cancelled b", "cancelled a"]);

    let line = site.lines_with("waiting a").remove(0);
    assert!(
        line.contains(
            r#"run{controller="patient" kind="Widget" key=default/a attempt=1 cause=first pass run_id="#
        ),
        "{line}"
    );
}

#[derive(Controller)]
struct Uneven(Given<Journal>);

#[hooks]
impl Uneven {
    #[reconcile(concurrency = 4)]
    async fn run(&self, _: &Cx, widget: &Widget) -> Result<()> {
        if widget.spec.value == "slow" {
            tokio::time::sleep(Duration::from_secs(1)).await;
        }
        self.0.note(format!("{} {}", widget.spec.value, widget.name_any()));
        Ok(())
    }
}

/// Uses a harness's simulated clock, on which every run that does not wait is quick, however loaded the machine is.
#[test]
fn after_quick_runs_on_one_task_slow_ones_at_once_run_side_by_side() -> operator_testing::Result {
    let journal = Journal::default();
    let given = journal.clone();
    let mut harness = operator_testing::Harness::new(move || {
        Operator::new("test").given(given.clone()).controller::<Uneven>()
    })?;
    harness.apply_all(
        (100..312)
            .map(|number| Widget::with(&number.to_string(), if number < 300 { "quick" } else { "slow" })),
    )?;
    harness.advance(Duration::from_millis(1002))?;
    assert_eq!([journal.entries("quick").len(), journal.entries("slow").len()], [200, 4]);
    Ok(())
}
