//! What a `Simulation` finds that a `Sweep` cannot, and how it tells of a failure.
//!
//! Each operator has its bug only if it is given `Planted(true)`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use operator_testing::{Simulation, until};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    kinds::*,
    planted::{Planted, anything_goes},
};

/// Asserts that with the bug a sweep passes and a simulation fails, and that without the bug the simulation passes that
/// case. Returns the report, and the names of the faults that it has been shrunk to.
async fn only_a_simulation_finds(
    scenario: impl AsyncFn(&Cluster, bool) -> Outcome + Sync,
) -> (String, Vec<String>) {
    let with = |is_planted| {
        let scenario = &scenario;
        async move |cluster: &Cluster| scenario(cluster, is_planted).await
    };
    Sweep::on(cluster()).run(anything_goes, with(true)).await.unwrap();
    let simulation = || Simulation::on(cluster()).sample(2000, 0);
    let report = assert_has(simulation().run(anything_goes, with(true)).await, &["To replay just this case"]);
    let case = report.split('`').nth(1).unwrap();
    assert_has(
        simulation().only(case).run(anything_goes, with(true)).await,
        &["What happened", "The log of replica"],
    );
    simulation().sample(15, 0).run(anything_goes, with(false)).await.unwrap();
    let faults = case.split(' ').skip(1).map(|fault| fault.split('@').next().unwrap().to_owned()).collect();
    (report, faults)
}

/// Has the bug of doing its two writes in the wrong order when it tries again, and never checking a done Order.
#[derive(Controller)]
struct Flustered(Owned<ConfigMap>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Flustered {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() {
            if self.2.0 && cx.attempt() > 1 {
                self.1.set(cx, order, answer("done")).await?;
            }
            self.0.apply(cx, order, page(&order.name_any(), "")).await?;
            self.1.set(cx, order, answer("done")).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_bug_that_takes_two_faults() {
    let (report, faults) = only_a_simulation_finds(async |cluster, is_planted| {
        cluster.run(move || operator::<Flustered>().given(Planted(is_planted))).await?;
        cluster.apply(&order("a", "")).await?;
        cluster.settle().await?;
        assert!(cluster.has::<ConfigMap>("a").await?, "a has no receipt");
        Ok(())
    })
    .await;
    assert!(
        faults.len() == 2 && report.contains("bugs.rs:") && report.contains("a has no receipt"),
        "{report}"
    );
}

/// The price of each item, in the memory of one replica.
type Prices = Arc<Mutex<BTreeMap<String, usize>>>;

#[derive(Controller)]
struct Pricer(Given<Prices>);

#[hooks]
impl Pricer {
    #[reconcile]
    async fn price(&self, _: &Cx, order: &Order) -> Result<()> {
        self.0.lock().insert(order.spec.item.clone(), order.spec.item.len());
        Ok(())
    }
}

/// Has the bug of counting on the [`Pricer`] to have run, which it nearly always has after a request to the API server.
#[derive(Controller)]
struct Biller(Cache<ConfigMap>, StatusWriter<Order>, Given<Prices>, Given<Planted>);

#[hooks]
impl Biller {
    #[reconcile]
    async fn bill(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() {
            self.0.get_live(cx, Key::beside(order, "discounts")).await?;
            let price = self.2.lock().get(&order.spec.item).copied().or(self.3.0.then_some(0));
            self.1.set(cx, order, answer(price.ok_or("there is no price yet")?)).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_bug_that_takes_an_order_of_hooks() {
    let (report, _) = only_a_simulation_finds(async |cluster, is_planted| {
        let shop = move || {
            operator::<Pricer>().controller::<Biller>().given(Prices::default()).given(Planted(is_planted))
        };
        cluster.run(shop).await?;
        cluster.settle().await?;
        cluster.apply(&order("a", "tea")).await?;
        cluster.settle().await?;
        assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("3"));
        Ok(())
    })
    .await;
    // An earlier fault can stay in the shrunk case, because it changes the order in which the later tasks run.
    let (_, story) = report.split_once("the test creates Order").unwrap();
    assert!(!story.contains("FAULT") && story.contains(r#"status.answer = "0""#), "{report}");
}

/// An outside system that shows one item. Each of its clones that a hook holds stands for a call that is being
/// prepared.
#[derive(Clone, Default)]
struct Sign {
    item: Arc<Mutex<String>>,
    calls: Arc<()>,
}

/// Has the bug of calling the outside system without checking that it still leads.
#[derive(Controller)]
struct Painter(Given<Arc<Sign>>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Painter {
    #[reconcile]
    async fn paint(&self, cx: &Cx, order: &Order) -> Result<()> {
        self.1.set(cx, order, answer(&order.spec.item)).await?;
        let sign = Sign::clone(&self.0);
        sleep(Duration::from_millis(100)).await;
        let paint = async {
            sign.item.lock().clone_from(&order.spec.item);
            Ok(())
        };
        if self.2.0 { paint.await } else { cx.outside("paint", paint).await }
    }
}

pub(super) async fn paint_twice(cluster: &Cluster, is_planted: bool) -> Outcome {
    let sign = Arc::<Sign>::default();
    let theirs = sign.clone();
    cluster.run(move || operator::<Painter>().given(theirs.clone()).given(Planted(is_planted))).await?;
    for item in ["old", "new"] {
        cluster.apply(&order("a", item)).await?;
        cluster.settle().await?;
    }
    until("no call is being prepared", async || Arc::strong_count(&sign.calls) == 1).await;
    assert_eq!(*sign.item.lock(), "new");
    Ok(())
}

#[tokio::test]
async fn a_bug_that_takes_a_deposed_leader_that_still_runs() {
    let (report, faults) = only_a_simulation_finds(paint_twice).await;
    assert!(faults == ["freeze"] && report.contains("takes the lock"), "{report}");
}

/// A warehouse, in which a reservation lasts for ten seconds.
#[derive(Default)]
struct Warehouse {
    reserved_until: Option<Instant>,
    has_shipped: bool,
}

/// Has the bug of assuming that a reservation from its last call still holds in its next.
#[derive(Controller)]
struct Dispatcher(Given<Arc<Mutex<Warehouse>>>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Dispatcher {
    #[reconcile]
    async fn dispatch(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() {
            let reserve = async {
                Ok::<_, Error>(self.0.lock().reserved_until.replace(Instant::now() + Duration::from_secs(10)))
            };
            cx.outside("reserve", reserve).await?;
            let ship = async {
                let warehouse = &mut *self.0.lock();
                warehouse.has_shipped |= warehouse.reserved_until > Some(Instant::now());
                Ok::<_, Error>(warehouse.has_shipped)
            };
            if !cx.outside("ship", ship).await? && !self.2.0 {
                return Err("the reservation has run out".into());
            }
        }
        Ok(self.1.set(cx, order, answer("shipped")).await?)
    }
}

#[tokio::test]
async fn a_bug_between_two_outside_calls() {
    let (report, faults) = only_a_simulation_finds(async |cluster, is_planted| {
        let warehouse = Arc::<Mutex<Warehouse>>::default();
        let theirs = warehouse.clone();
        cluster
            .run(move || operator::<Dispatcher>().given(theirs.clone()).given(Planted(is_planted)))
            .await?;
        cluster.apply(&order("a", "")).await?;
        cluster.settle().await?;
        assert!(warehouse.lock().has_shipped, "nothing was shipped");
        Ok(())
    })
    .await;
    assert!(
        faults == ["late-reply"] && report.contains("FAULT: the reply to `call outside: reserve`"),
        "{report}"
    );
}
