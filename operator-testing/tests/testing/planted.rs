//! Bugs that pass a plain test, but that a `Sweep` finds by injecting each fault at each write. A `Simulation` finds
//! each of them too.
//!
//! Each operator has its bug only if it is given `Planted(true)`. Without it, the same case passes.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use operator_core::Hooks;
use operator_testing::Simulation;
use parking_lot::Mutex;

use crate::kinds::*;

pub struct Planted(pub bool);

/// Asserts that a sweep fails in `case` with the bug planted and passes without the bug, and returns the failure
/// report. A sweep's first run injects no fault, so that run serves as the plain test.
async fn is_found<C: Controller + Hooks>(
    case: &str,
    invariant: fn(&State),
    scenario: impl AsyncFn(&Cluster) -> Outcome + Sync,
) -> String {
    let setup = |is_planted| Cluster::builder().operator(move || operator::<C>().given(Planted(is_planted)));
    is_simulated(setup, invariant, &scenario).await;
    let sweep = |is_planted| Sweep::on(setup(is_planted));
    let report =
        assert_has(sweep(true).run(invariant, &scenario).await, &[&format!("fails in the case `{case}`")]);
    sweep(false).only(case).run(invariant, &scenario).await.unwrap();
    report
}

/// Asserts that a simulation with the default sample fails with the bug planted, and passes without the bug.
async fn is_simulated(
    setup: impl Fn(bool) -> ClusterBuilder,
    invariant: fn(&State),
    scenario: impl AsyncFn(&Cluster) -> Outcome + Sync,
) {
    assert_has(Simulation::on(setup(true)).run(invariant, &scenario).await, &["OPERATOR_SIMULATION_CASE="]);
    Simulation::on(setup(false)).sample(20, 0).run(invariant, &scenario).await.unwrap();
}

pub async fn two_orders(cluster: &Cluster) -> Outcome {
    for name in ["b", "a"] {
        cluster.apply(&order(name, "")).await?;
        cluster.settle().await?;
        assert!(cluster.get::<Order>(name).await?.answer().is_some(), "{name} has no answer");
    }
    Ok(())
}

fn no_address_shows_twice(state: &State) {
    let mut shown = BTreeSet::new();
    for order in state.list::<Order>() {
        assert!(
            order.answer().is_none_or(|address| shown.insert(address.to_owned())),
            "an address shows twice"
        );
    }
}

pub fn anything_goes(_: &State) {}

type Taken = BTreeSet<String>;

fn taken_by(orders: &Cache<Order>, cx: &Cx) -> Result<Taken> {
    Ok(orders.list(cx).all()?.iter().filter_map(|order| Some(order.answer()?.to_owned())).collect())
}

fn take_next(taken: &mut Taken) -> String {
    let free = (1..).map(|host| format!("192.0.2.{host}")).find(|address| !taken.contains(address)).unwrap();
    taken.insert(free.clone());
    free
}

#[derive(Controller)]
struct Forgetful(Cache<Order>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Forgetful {
    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<Taken> {
        if self.2.0 { Ok(Taken::new()) } else { taken_by(&self.0, cx) }
    }

    #[reconcile]
    async fn assign(&self, cx: &Cx, order: &Order, taken: &mut Taken) -> Result<()> {
        if order.answer().is_none() {
            self.1.set(cx, order, answer(take_next(taken))).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn state_that_is_not_rebuilt_in_init() {
    let scenario = async |cluster: &Cluster| {
        cluster.apply(&page("bystander", "")).await?;
        two_orders(cluster).await
    };
    let invariant = |state: &State| {
        assert!(state.list::<ConfigMap>().len() <= 1);
        no_address_shows_twice(state);
    };
    let report = is_found::<Forgetful>("crash-after patch orders/status b 1", invariant, scenario).await;
    let story = r#"an address shows twice

What happened:
  1. the test creates Order default/b: spec.item = ""
  2. replica 1 changes Order default/b: status.answer = "192.0.2.1"
  3. FAULT: replica 1 crashes just after `patch orders/status default/b`, and a new one starts
  4. the test creates Order default/a: spec.item = ""
  5. replica 2 changes Order default/a: status.answer = "192.0.2.1"
     (Changes to other objects, left out: 1)

To replay just this case, with the operator's log:

    OPERATOR_SWEEP_CASE='crash-after patch orders/status b 1' cargo test"#;
    assert!(report.contains(story) && report.contains("planted.rs:"), "{report}");
}

/// Has the bug of assuming that a write which returned an error did not happen.
#[derive(Controller)]
struct Hasty(Cache<Order>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Hasty {
    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<Taken> {
        taken_by(&self.0, cx)
    }

    #[reconcile]
    async fn assign(&self, cx: &Cx, order: &Order, taken: &mut Taken) -> Result<()> {
        if order.answer().is_none() {
            let address = take_next(taken);
            let written = self.1.set(cx, order, answer(&address)).await;
            if written.is_err() && self.2.0 {
                taken.remove(&address);
            }
            written?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn an_address_that_is_freed_while_its_claim_still_shows_it() {
    let report =
        is_found::<Hasty>("lost-reply patch orders/status b 1", no_address_shows_twice, two_orders).await;
    assert!(report.contains("FAULT: the reply to `patch orders/status default/b` is lost"), "{report}");
}

/// Has the bug of remembering its child only in the Order's status, which it writes after creating the child.
#[derive(Controller)]
struct Prolific(Cache<ConfigMap>, Writer<ConfigMap>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Prolific {
    #[reconcile]
    async fn bear(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_some() {
            return Ok(());
        }
        let (mut child, prefix) = (page("", &order.name_any()), format!("{}-", order.name_any()));
        (child.metadata.name, child.metadata.generate_name, child.metadata.namespace) =
            (None, Some(prefix.clone()), order.namespace());
        let born = self.0.list(cx).all()?.into_iter().find(|child| child.name_any().starts_with(&prefix));
        let child = match born.filter(|_| !self.3.0) {
            Some(born) => born,
            None => self.1.create(cx, child).await?,
        };
        Ok(self.2.set(cx, order, answer(child.name_any())).await?)
    }
}

#[tokio::test]
async fn a_child_with_a_generated_name_that_is_made_twice() {
    let one_child_each = |state: &State| {
        let children =
            state.list::<ConfigMap>().into_iter().filter(|child| child.metadata.generate_name.is_some());
        let mut parents = BTreeSet::new();
        assert!(
            children.into_iter().all(|child| parents.insert(text_of(&child).to_owned())),
            "an Order has two children"
        );
    };
    let report = is_found::<Prolific>("crash-after create configmaps * 1", one_child_each, two_orders).await;
    assert!(report.contains("replica 2 creates ConfigMap default/b-"), "{report}");
}

/// Has the bug of marking an Order as done before creating the child, and never checking a done Order again.
#[derive(Controller)]
struct Boastful(Owned<ConfigMap>, StatusWriter<Order>, Given<Planted>);

#[hooks]
impl Boastful {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() || !self.2.0 {
            self.1.set(cx, order, answer("done")).await?;
            self.0.apply(cx, order, page(&order.name_any(), "")).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn work_that_is_marked_done_before_it_is() {
    let scenario = async |cluster: &Cluster| {
        two_orders(cluster).await?;
        assert!(cluster.has::<ConfigMap>("b").await?, "b has no receipt");
        Ok(())
    };
    let report = is_found::<Boastful>("crash-after patch orders/status b 1", anything_goes, scenario).await;
    assert!(report.contains("the scenario panicked: b has no receipt"), "{report}");
}

/// Has the bug of rebuilding its list of Orders one reconcile at a time instead of in init, while every reconcile
/// publishes the list.
#[derive(Controller)]
struct Piecemeal(Cache<Order>, Writer<ConfigMap>, Given<Planted>);

#[hooks]
impl Piecemeal {
    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<BTreeSet<String>> {
        let orders = self.0.list(cx).all()?.into_iter().filter(|_| !self.2.0);
        Ok(orders.map(|order| order.name_any()).collect())
    }

    #[reconcile]
    async fn publish(&self, cx: &Cx, order: &Order, known: &mut BTreeSet<String>) -> Result<()> {
        known.insert(order.name_any());
        let mut menu = page("menu", &String::from_iter(known.clone()));
        menu.metadata.namespace = order.namespace();
        self.1.apply(cx, menu).await?;
        Ok(())
    }
}

/// The final state is correct in every case, so only a check of every intermediate state finds this bug.
#[tokio::test]
async fn half_a_config_that_is_published_for_a_moment() {
    let never_shrinks = |state: &State| {
        let [before, now] = [state.before().get::<ConfigMap>("menu"), state.get("menu")]
            .map(|menu| menu.map(|menu| text_of(&menu).len()));
        assert!(now >= before, "the menu has lost an Order");
    };
    let scenario = async |cluster: &Cluster| {
        for name in ["a", "b"] {
            cluster.apply(&order(name, "")).await?;
            cluster.settle().await?;
        }
        assert_eq!(text_of(&cluster.get("menu").await?), "ab");
        Ok(())
    };
    let setup = |is_planted| {
        cluster().second_pass(false).operator(move || operator::<Piecemeal>().given(Planted(is_planted)))
    };
    is_simulated(setup, never_shrinks, scenario).await;
    let sweep = |is_planted| Sweep::on(setup(is_planted));
    let case = "crash-after patch configmaps menu 2";
    assert_has(
        sweep(true).run(never_shrinks, scenario).await,
        &[case, r#"replica 2 changes ConfigMap default/menu: data.text = "a""#],
    );
    sweep(false).only(case).run(never_shrinks, scenario).await.unwrap();
}

/// Loads the taken addresses once, when its process starts. A restarted process loads fresh data, but a standby that
/// takes over still has the old data.
#[derive(Controller)]
#[controller(every_replica)]
struct Loader(Cache<Order>, Given<Arc<Mutex<Option<Taken>>>>);

#[hooks]
impl Loader {
    #[on_init]
    async fn load(&self, cx: &Cx) -> Result<()> {
        *self.1.lock() = Some(taken_by(&self.0, cx)?);
        Ok(())
    }
}

#[derive(Controller)]
struct Stale(Cache<Order>, StatusWriter<Order>, Given<Arc<Mutex<Option<Taken>>>>, Given<Planted>);

#[hooks]
impl Stale {
    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<Taken> {
        if self.3.0 {
            self.2.lock().clone().ok_or("it is still loading".into())
        } else {
            taken_by(&self.0, cx)
        }
    }

    #[reconcile]
    async fn assign(&self, cx: &Cx, order: &Order, taken: &mut Taken) -> Result<()> {
        if order.answer().is_none() {
            self.1.set(cx, order, answer(take_next(taken))).await?;
        }
        Ok(())
    }
}

#[tokio::test]
async fn state_that_a_standby_loaded_long_before_it_leads() {
    let setup = |is_planted| {
        // With an Order already present, the first write comes as soon as the operator starts. The standby's watches
        // must lag behind that write too.
        cluster().object(&order("b", "")).operator(move || {
            operator::<Loader>()
                .controller::<Stale>()
                .given(Planted(is_planted))
                .given(Arc::<Mutex<Option<Taken>>>::default())
        })
    };
    is_simulated(setup, no_address_shows_twice, two_orders).await;
    let sweep = |is_planted| Sweep::on(setup(is_planted));
    let case = "failover patch orders/status b 1";
    assert_has(
        sweep(true).run(no_address_shows_twice, two_orders).await,
        &[case, "a standby whose watches lag takes over"],
    );
    sweep(false).only(case).run(no_address_shows_twice, two_orders).await.unwrap();
}

/// How often each Order has been charged, in an outside system.
type Bank = Arc<Mutex<BTreeMap<String, u32>>>;

#[derive(Controller)]
struct Cashier(StatusWriter<Order>, Given<Bank>, Given<Planted>);

#[hooks]
impl Cashier {
    #[reconcile]
    async fn charge(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() && (self.2.0 || !self.1.lock().contains_key(&order.name_any())) {
            *self.1.lock().entry(order.name_any()).or_default() += 1;
        }
        Ok(self.0.set(cx, order, answer("paid")).await?)
    }
}

#[tokio::test]
async fn a_charge_in_an_outside_system_that_is_made_twice() {
    let scenario = |is_planted| {
        async move |cluster: &Cluster| {
            let bank = Bank::default();
            let theirs = bank.clone();
            cluster
                .run(move || operator::<Cashier>().given(theirs.clone()).given(Planted(is_planted)))
                .await?;
            two_orders(cluster).await?;
            assert!(bank.lock().values().all(|charges| *charges == 1), "{:?}", bank.lock());
            Ok(())
        }
    };
    assert_has(
        Simulation::on(cluster()).run(anything_goes, scenario(true)).await,
        &["OPERATOR_SIMULATION_CASE="],
    );
    Simulation::on(cluster()).sample(20, 0).run(anything_goes, scenario(false)).await.unwrap();
    assert_has(
        Sweep::on(cluster()).run(anything_goes, scenario(true)).await,
        &["`crash-before patch orders/status b 1`", r#""b": 2"#],
    );
    assert_eq!(Sweep::on(cluster()).run(anything_goes, scenario(false)).await.unwrap().cases().len(), 8);
}
