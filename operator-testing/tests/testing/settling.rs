//! `settle`, the waits, and faults on a real cluster.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use kube::api::DeleteParams;
use operator_core::election::{Lock, LockType};

use crate::kinds::*;

const LAG: Fault = Fault::DelayReply(Duration::from_millis(400));

#[derive(Controller)]
struct Mourner(Given<Arc<AtomicU32>>);

#[hooks]
impl Mourner {
    #[on_gone]
    async fn mourn(&self, _: &Cx, _: &Gone<Order>) -> Result<()> {
        tokio::time::sleep(Duration::from_millis(100)).await;
        self.0.fetch_add(1, SeqCst);
        Ok(())
    }
}

#[tokio::test]
async fn it_waits_for_a_late_watch_whoever_wrote_and_even_if_the_object_has_come_and_gone() -> Outcome {
    let mourned = Arc::new(AtomicU32::new(0));
    let cluster = Cluster::start(operator::<Clerk>().controller::<Mourner>().given(mourned.clone())).await?;
    cluster.settle().await?;
    let _lag = cluster.inject(Requests::watches(), LAG);

    // This client is not created by the `Cluster`, so the `Cluster` does not track its writes.
    let stranger = kube::Api::default_namespaced(kube::Client::try_from(cluster.config())?);
    stranger.create(&Default::default(), &order("a", "apple")).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("apple"));

    cluster.apply(&order("fleeting", "")).await?;
    cluster.delete::<Order>("fleeting").await?;
    cluster.settle().await?;
    assert_eq!(mourned.load(SeqCst), 1);
    Ok(())
}

#[tokio::test]
async fn with_garbage_collection_it_waits_until_the_children_have_gone() -> Outcome {
    let cluster = cluster().operator(operator::<Clerk>).garbage_collection(true).start().await?;

    for policy in [DeleteParams::background(), DeleteParams::foreground()] {
        cluster.apply(&order("a", "")).await?;
        cluster.settle().await?;
        assert!(cluster.has::<ConfigMap>("a").await?);
        cluster.api::<Order>().delete("a", &policy).await?;
        cluster.settle().await?;
        assert!(!cluster.has::<ConfigMap>("a").await? && !cluster.has::<Order>("a").await?);
    }
    Ok(())
}

#[tokio::test]
async fn it_cuts_backoffs_short_and_fails_for_a_loop_a_needless_write_or_a_lasting_error() -> Outcome {
    let settled = async |item: &str, second_pass: bool| {
        let setup = cluster().operator(operator::<Rogue>).second_pass(second_pass).object(&order("a", item));
        setup.start().await?.settle().await
    };
    settled("hiccup", true).await?;
    settled("dice", false).await?;
    assert_has(settled("dice", true).await, &["a second pass wrote", "- apply ConfigMap default/dice"]);
    assert_has(settled("echo", true).await, &["loops", "`rogue` ran 100 times for Order default/a"]);
    assert_has(
        settled("failure", true).await,
        &["does not settle", "- rogue, Order default/a: `reconcile` failed: the warehouse"],
    );
    assert_has(settled("fatal", true).await, &["replica 1 of shop has stopped", "the licence has run out"]);
    assert_has(cluster().start().await?.settle().await, &["no operator is running"]);
    Ok(())
}

#[tokio::test]
async fn a_wait_that_times_out_shows_the_object_the_faults_the_last_errors_and_the_log() -> Outcome {
    let secret = json!({"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "key"}, "data": {"key": "c2VzYW1l"}});
    let setup = cluster().operator(operator::<Rogue>).patience(Duration::from_millis(200));
    let cluster = setup.object(&order("a", "failure")).object(&secret).start().await?;
    operator_testing::until("it has failed", async || !cluster.problems().await.is_empty()).await;
    let _stall = cluster.inject(Requests::watches().of::<Order>(), Fault::Stall);
    let expected = [
        "gave up after 200ms of waiting until Order a meets the condition",
        "item: failure",
        "Faults in force:\n- Stall of each watch to orders",
        "The last errors:\n- rogue, Order default/a: `reconcile` failed: the warehouse is on fire",
        "The log of replica 1 of shop ends with:",
        "took the lock",
    ];
    assert_has(cluster.wait_for::<Order>("a", |order| order.answer().is_some()).await, &expected);
    assert!(
        !assert_has(cluster.wait_until_gone::<Secret>("key").await, &["key: (hidden)"]).contains("c2VzYW1l")
    );

    cluster.apply(&order("a", "mended")).await?;
    assert_has(cluster.settle().await, &["until the operator settles"]);
    Ok(())
}

#[tokio::test]
async fn faults_and_counts_can_be_aimed_at_one_replica_one_kind_and_one_object() -> Outcome {
    let cluster = Cluster::start(operator::<Clerk>).await?;
    let leader = cluster.leader().await?;
    let standby = cluster.run(operator::<Clerk>).await?;
    let _elsewhere = cluster.inject(Requests::writes().by(&standby), Fault::Stall);
    let refusal = cluster.inject_once(Requests::writes().of::<ConfigMap>().named("b"), Fault::Refuse(503));
    cluster.apply_all([order("a", ""), order("b", "")]).await?;
    cluster.settle().await?;
    let receipts = |name| cluster.count(Requests::verb(Verb::Patch).of::<ConfigMap>().named(name));
    assert!(refusal.has_struck() && (receipts("default/a"), receipts("b")) == (1, 2));
    assert_eq!((cluster.count(Requests::writes()), cluster.count(Requests::writes().by(&standby))), (5, 0));

    let lists = |replica| cluster.count(Requests::verb(Verb::List).by(replica));
    let (of_leader, of_standby) = (lists(&leader), lists(&standby));
    let watches = || Requests::watches().of::<Order>().by(&leader);
    operator_testing::until("it watches", async || cluster.open_watches(watches()) == 1).await;
    cluster.expire_watches(watches());
    cluster.apply(&order("c", "")).await?;
    cluster.settle().await?;
    assert_eq!((lists(&leader), lists(&standby)), (of_leader + 1, of_standby));
    Ok(())
}

#[tokio::test]
async fn a_failover_does_not_wait_for_the_lease_and_a_standby_takes_over_if_there_is_one() -> Outcome {
    let hour = Duration::from_hours(1);
    let timings = operator_core::election::Timings::new(hour * 2, hour, Duration::from_secs(1)).unwrap();
    let shop = move || {
        operator::<Clerk>().lock(Lock::new("shop").timings(timings).lock_type(LockType::ConfigMapsLeases))
    };
    let cluster = Cluster::start(shop).await?;
    let first = cluster.leader().await?;
    cluster.fail_over().await?;
    cluster.settle().await?;
    assert!(first.status().is_some_and(|status| !status.success()) && cluster.replicas().len() == 1);

    let standby = cluster.run(shop).await?;
    cluster.settle().await?;
    assert!(!standby.leads().await);
    cluster.fail_over().await?;
    cluster.apply(&order("a", "")).await?;
    cluster.settle().await?;
    assert_eq!((cluster.replicas().len(), cluster.count(Requests::writes().by(&standby))), (1, 2));
    assert_eq!(cluster.count(Requests::writes()), 2, "the lock's ConfigMap is no work");

    standby.stop().await?;
    cluster.run(shop()).await?;
    assert_has(cluster.fail_over().await, &["an `Operator` runs only once"]);
    Ok(())
}

#[tokio::test]
async fn a_fault_that_can_never_strike_fails_the_next_wait() -> Outcome {
    let cluster = Cluster::start(operator::<Clerk>).await?;
    let _ = cluster.inject_once(Requests::writes(), Fault::LoseReply);
    assert_has(cluster.settle().await, &["`LoseReply of each write` was lifted before it could strike"]);
    let _typo = cluster.inject(Requests::writes().to("order/status"), Fault::Stall);
    assert_has(cluster.settle().await, &["can never strike", "orders/status"]);

    let mut harness = Harness::new(operator::<Clerk>)?;
    let _undeclared = harness.inject(Requests::writes().of::<Secret>(), Fault::Stall);
    assert_has(harness.settle(), &["can never strike"]);
    Ok(())
}

#[tokio::test]
async fn an_object_that_was_read_can_be_edited_and_applied() -> Outcome {
    let cluster = cluster().operator(operator::<Clerk>).object(&order("a", "apple")).start().await?;
    let mut order = cluster.get::<Order>("a").await?;
    cluster.settle().await?;
    order.spec.item = "pear".into();
    cluster.apply(&order).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("pear"));
    assert_has(cluster.get::<Order>("b").await, &["there is no Order default/b. There are: default/a"]);
    Ok(())
}

#[tokio::test]
async fn a_crd_whose_names_clash_is_an_error_that_says_so() -> Outcome {
    let (cluster, mut crd) = (cluster().start().await?, json!(<Order as kube::CustomResourceExt>::crd()));
    crd["metadata"]["name"] = json!("orderlists.test.example.com");
    crd["spec"]["names"] = json!({"kind": "OrderList", "plural": "orderlists"});
    assert_has(cluster.apply(&crd).await, &["is not served: \"OrderList\" is already in use"]);
    Ok(())
}

#[tokio::test]
async fn a_binary_of_a_release_that_speaks_differently_is_refused_with_both_versions() {
    let description = json!({"release": {"protocol": u32::MAX, "version": "9.0.0"}, "name": "later"});
    let later = operator_testing::Binary::new("echo").args([format!("\n{description}")]);
    assert_has(
        Cluster::start(later).await,
        &["operator-core 9.0.0", env!("CARGO_PKG_VERSION"), "operator-cli"],
    );
}
