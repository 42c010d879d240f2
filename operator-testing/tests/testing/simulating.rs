//! What a `Simulation` finds that a `Sweep` cannot, how it tells of a failure, and that it repeats exactly.
//!
//! Each operator has its bug only if it is given `Planted(true)`.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use k8s_openapi::api::rbac::v1::Role;
use operator_testing::{Binary, Coverage, Simulation, until};
use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use crate::{
    kinds::*,
    planted::{Planted, anything_goes, two_orders},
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
        faults.len() == 2 && report.contains("simulating.rs:") && report.contains("a has no receipt"),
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

async fn paint_twice(cluster: &Cluster, is_planted: bool) -> Outcome {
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

async fn coverage_of(seed: u64, threads: usize) -> Coverage {
    let scenario = async |cluster: &Cluster| {
        cluster.apply_all(["a", "b", "c"].map(|name| order(name, "tea"))).await?;
        cluster.settle().await?;
        cluster.delete::<Order>("b").await
    };
    let setup = cluster().garbage_collection(true).operator(operator::<Clerk>);
    let simulation = Simulation::on(setup).replicas(3).sample(15, seed).threads(threads);
    let coverage = simulation.run(anything_goes, scenario).await.unwrap();
    assert!(coverage.cases().len() == 15 && coverage.faults() >= 30);
    coverage
}

async fn trace_of(seed: u64) -> u64 {
    coverage_of(seed, 1).await.trace()
}

#[tokio::test]
async fn threads_divide_the_seeds_among_them_in_the_same_way_each_time() {
    let (first, second) = (coverage_of(7, 4).await, coverage_of(7, 4).await);
    assert_eq!((first.cases(), first.trace()), (second.cases(), second.trace()));
    assert_eq!(std::collections::BTreeSet::from_iter(first.cases()).len(), 15, "{:?}", first.cases());
}

#[tokio::test]
async fn the_same_seed_gives_the_same_run_in_any_process() {
    let line = format!("the trace is {}", trace_of(7).await);
    if std::env::var_os("IS_SECOND_PROCESS").is_some() {
        return println!("{line}");
    }
    let mut second = tokio::process::Command::new(std::env::current_exe().unwrap());
    second
        .env("IS_SECOND_PROCESS", "1")
        .args(["--nocapture", "the_same_seed_gives_the_same_run_in_any_process"]);
    let printed = String::from_utf8(second.output().await.unwrap().stdout).unwrap();
    assert!(printed.contains(&line), "{line}, and in another process:\n{printed}");
    assert_ne!(line, format!("the trace is {}", trace_of(8).await));
}

/// Sleeps for a time that no seed controls, and writes that time.
#[derive(Controller)]
struct Gambler(StatusWriter<Order>);

#[hooks]
impl Gambler {
    #[reconcile]
    async fn gamble(&self, cx: &Cx, order: &Order) -> Result<()> {
        if order.answer().is_none() {
            let luck = fastrand::u64(..u64::MAX);
            self.0.set(cx, order, answer(luck)).await?;
            sleep(Duration::from_millis(luck % 100_000)).await;
        }
        Ok(())
    }
}

#[tokio::test]
async fn a_hook_with_its_own_randomness_is_named_when_a_replay_differs() {
    let scenario = async |cluster: &Cluster| {
        two_orders(cluster).await?;
        Err(operator_testing::Error::other("it always fails"))
    };
    let report = Simulation::new(operator::<Gambler>).run(anything_goes, scenario).await;
    assert_has(
        report,
        &[
            "it always fails",
            "cannot be replayed",
            "`status.answer`",
            "the controller `gambler`",
            "its own randomness",
        ],
    );
}

/// Writes each Order's item into a ConfigMap, with no guard against an older write that lands later.
#[derive(Controller)]
struct Scribe(#[handle(verbs = [create, patch])] Raw<ConfigMap>);

#[hooks]
impl Scribe {
    #[reconcile]
    async fn copy(&self, cx: &Cx, order: &Order) -> Result<()> {
        let text = format!("{:05}", cx.fencing_token().unwrap());
        let (pages, apply) =
            (self.0.namespaced(cx, "default"), kube::api::PatchParams::apply("scribe").force());
        pages
            .patch(&order.name_any(), &apply, &kube::api::Patch::Apply(page(&order.name_any(), &text)))
            .await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_write_lands_after_its_term_only_if_the_test_asks_for_that() {
    let tokens_never_fall = |state: &State| {
        let [before, now] =
            [state.before().get("a"), state.get("a")].map(|page| page.map(|page| text_of(&page).to_owned()));
        assert!(now >= before, "an older term has written");
    };
    let scenario = async |cluster: &Cluster| {
        cluster.apply(&order("a", "")).await?;
        cluster.settle().await
    };
    let simulation = Simulation::on(cluster().second_pass(false).operator(operator::<Scribe>));
    simulation.clone().sample(40, 0).run(tokens_never_fall, scenario).await.unwrap();
    let report = simulation.beyond_guarantees().sample(500, 0).run(tokens_never_fall, scenario).await;
    assert_has(report, &["an older term has written", "overdue-request@w"]);
}

#[tokio::test]
async fn a_wrapped_call_is_made_after_its_term_only_if_the_test_asks_for_that() {
    let scenario = async |cluster: &Cluster| paint_twice(cluster, false).await;
    let report =
        Simulation::on(cluster()).beyond_guarantees().sample(500, 0).run(anything_goes, scenario).await;
    assert_has(report, &["between its check of the lock and `call outside: paint`"]);
}

/// Has the bug of ending the process after any failed write.
#[derive(Controller)]
struct Quitter(StatusWriter<Order>);

#[hooks]
impl Quitter {
    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        if cx.attempt() > 1 {
            return Err(Error::fatal("something went wrong"));
        }
        Ok(self.0.set(cx, order, answer("done")).await?)
    }
}

#[tokio::test]
async fn a_fatal_error_that_a_fault_causes_fails_the_case() {
    let report = Simulation::new(operator::<Quitter>).run(anything_goes, two_orders).await;
    assert_has(report, &["has stopped", "something went wrong", "FAULT"]);
}

#[tokio::test]
async fn a_scenario_can_replace_its_operator_and_fail_over_whatever_the_faults_do() -> Outcome {
    let scenario = async |cluster: &Cluster| {
        let old = cluster.run(operator::<Clerk>).await?;
        cluster.apply(&order("a", "tea")).await?;
        cluster.fail_over().await?;
        cluster.settle().await?;
        old.stop().await?;
        assert!(cluster.replicas().is_empty());
        cluster.run(operator::<Rogue>).await?;
        cluster.settle().await?;
        assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("served"));
        Ok(())
    };
    Simulation::on(cluster()).sample(20, 0).run(anything_goes, scenario).await.map(drop)
}

/// Has the bug of relying on a default from a webhook that fails open.
#[derive(Controller)]
struct Trusting(StatusWriter<Order>);

#[hooks]
impl Trusting {
    #[mutate(operations = [create], fail_open)]
    async fn default_to_tea(&self, _: &AdmissionCx, order: &mut Order) -> Result<()> {
        order.spec.item = "tea".into();
        Ok(())
    }

    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order) -> Result<()> {
        Ok(self.0.set(cx, order, answer(&order.spec.item)).await?)
    }
}

#[tokio::test]
async fn a_webhook_that_fails_open_is_passed_over_while_no_replica_answers() {
    let scenario = async |cluster: &Cluster| {
        for name in ["a", "b", "c"] {
            cluster.apply(&order(name, "")).await?;
            assert_eq!(cluster.get::<Order>(name).await?.spec.item, "tea", "it has no default");
        }
        Ok(())
    };
    let report = Simulation::new(operator::<Trusting>).replicas(1).run(anything_goes, scenario).await;
    assert_has(report, &["it has no default", "FAULT"]);
}

#[tokio::test]
async fn a_replica_that_cannot_be_replaced_fails_the_case() {
    let scenario = async |cluster: &Cluster| {
        let is_broken = Arc::new(Mutex::new(false));
        let theirs = is_broken.clone();
        let make = move || {
            assert!(!*theirs.lock());
            operator::<Clerk>()
        };
        cluster.run(make).await?;
        *is_broken.lock() = true;
        two_orders(cluster).await
    };
    let report = Simulation::on(cluster()).only("1 crash@w1").run(anything_goes, scenario).await;
    assert_has(report, &["cannot be replaced"]);
}

/// Gives each Order a Role for the resource that its item names.
#[derive(Controller)]
struct Granter(Owned<Role>, Cache<ConfigMap>);

#[hooks]
impl Granter {
    #[reconcile]
    async fn grant(&self, cx: &Cx, order: &Order) -> Result<()> {
        self.1.get(cx, Key::beside(order, "settings"))?;
        let rules = json!([{"apiGroups": [""], "resources": [order.spec.item], "verbs": ["list"]}]);
        let role: Role = serde_json::from_value(json!({"metadata": {"name": "reader"}, "rules": rules}))?;
        Ok(self.0.apply(cx, order, role).await.map(drop)?)
    }
}

#[tokio::test]
async fn a_role_grants_only_what_the_operator_holds_as_on_a_cluster() -> Outcome {
    let scenario = async |cluster: &Cluster| {
        cluster.apply(&order("a", "configmaps")).await?;
        cluster.settle().await?;
        cluster.apply(&order("a", "secrets")).await?;
        cluster.settle().await
    };
    let refusal = ["attempting to grant RBAC permissions not currently held", "secrets"];
    assert_has(Simulation::new(operator::<Granter>).only("0").run(anything_goes, scenario).await, &refusal);
    assert_has(scenario(&Cluster::start(operator::<Granter>).await?).await, &refusal);
    Ok(())
}

#[tokio::test]
async fn a_scenario_can_end_the_faults_and_then_look_at_what_they_did() -> Outcome {
    let replaced = Mutex::new(0);
    let scenario = async |cluster: &Cluster| {
        let starts = Arc::new(Mutex::new(0));
        let theirs = starts.clone();
        let make = move || {
            *theirs.lock() += 1;
            operator::<Clerk>()
        };
        cluster.run(make).await?;
        two_orders(cluster).await?;
        let before = *starts.lock();
        cluster.end_faults().await?;
        *replaced.lock() += *starts.lock() - before;
        Ok(())
    };
    Simulation::on(cluster()).sample(15, 0).run(anything_goes, scenario).await?;
    assert!(*replaced.lock() > 0, "no replica was replaced during `end_faults`");
    Ok(())
}

#[tokio::test]
async fn a_mistake_in_a_simulation_is_named_with_its_remedy() {
    let run = async |simulation: Simulation| simulation.sample(1, 0).run(anything_goes, two_orders).await;
    assert_has(
        run(Simulation::new(Binary::new("shop"))).await,
        &["Pass a function that makes the `Operator`"],
    );
    assert_has(
        run(Simulation::new(operator::<Clerk>())).await,
        &["Pass a function that makes the `Operator`"],
    );
    assert_has(
        run(Simulation::on(cluster().kubernetes("1.33"))).await,
        &["Remove the option, or use a `Sweep`"],
    );
    assert_has(run(Simulation::on(cluster())).await, &["no operator is running"]);
    let clerk = || Simulation::new(operator::<Clerk>);
    assert_has(run(clerk().replicas(0)).await, &["0 replicas"]);
    assert_has(
        run(clerk().only("crash-after patch orders/status b 1")).await,
        &["is not a case of a simulation"],
    );
    for case in ["1 lost-reply@w99", "1 crash@w400"] {
        assert_has(run(clerk().only(case)).await, &["Is the case from another test"]);
    }
    assert_has(clerk().run(anything_goes, async |_: &Cluster| Ok(())).await, &["wrote nothing"]);
    let needs_a_server = async |cluster: &Cluster| cluster.back_up().await.map(drop);
    assert_has(clerk().run(anything_goes, needs_a_server).await, &["a simulated cluster has no servers"]);
    for (item, words) in [
        ("failure", "the warehouse is on fire"),
        ("spin", "letting time pass"),
        ("fatal", "the licence has run out"),
    ] {
        let scenario = async |cluster: &Cluster| cluster.apply(&order("a", item)).await.map(drop);
        assert_has(Simulation::new(operator::<Rogue>).run(anything_goes, scenario).await, &[words]);
    }
}
