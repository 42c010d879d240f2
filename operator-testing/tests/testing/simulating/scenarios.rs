//! What a scenario can do in a simulated cluster, and what makes a case fail apart from the invariant.

use std::sync::Arc;

use k8s_openapi::api::rbac::v1::Role;
use operator_testing::{Binary, Simulation};
use parking_lot::Mutex;

use crate::{
    kinds::*,
    planted::{anything_goes, two_orders},
};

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
