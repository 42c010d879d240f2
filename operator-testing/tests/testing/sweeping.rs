//! Tests `Sweep` itself: its cases, sampling, replay and progress.

use std::process::Command;

use crate::kinds::*;

const REPLAY: &str = "OPERATOR_TESTING_REPLAY";

async fn one_order(cluster: &Cluster) -> Outcome {
    cluster.apply(&order("a", "apple")).await?;
    cluster.settle().await?;
    assert_eq!(cluster.get::<Order>("a").await?.answer(), Some("apple"));
    Ok(())
}

/// Asserts that each answered Order has its ConfigMap. Reads no ConfigMap until some Order has an answer.
fn an_answer_has_its_receipt(state: &State) {
    for order in state.list::<Order>().iter().filter(|order| order.answer().is_some()) {
        assert!(state.get::<ConfigMap>(&order.name_any()).is_some());
    }
}

#[tokio::test]
async fn every_write_meets_every_fault_and_every_state_is_checked() -> Outcome {
    let scenario = async |cluster: &Cluster| {
        cluster.run(operator::<Clerk>).await?;
        one_order(cluster).await
    };
    let coverage = Sweep::on(cluster()).run(an_answer_has_its_receipt, scenario).await?;
    let faults = ["crash-before", "crash-after", "lost-reply", "failover"];
    let cases = ["configmaps", "orders/status"]
        .map(|resource| faults.map(|fault| format!("{fault} patch {resource} a 1")));
    assert_eq!((coverage.cases(), coverage.missed()), (&cases.concat()[..], &[][..]));
    assert_eq!(coverage.states(), 9 * 4, "the start, the Order, its receipt and its answer");
    Ok(())
}

#[tokio::test]
async fn a_seed_chooses_the_same_sample_each_time() -> Outcome {
    let sample = async |seed| {
        let coverage =
            Sweep::new(operator::<Clerk>).sample(2, seed).run(an_answer_has_its_receipt, one_order).await;
        coverage.map(|coverage| coverage.cases().to_vec())
    };
    let (first, again, other) = (sample(1).await?, sample(1).await?, sample(2).await?);
    assert!(first.len() == 2 && first == again && first != other, "{first:?} {again:?} {other:?}");
    Ok(())
}

#[tokio::test]
async fn the_variable_that_a_failure_names_replays_just_that_case() -> Outcome {
    if std::env::var_os(REPLAY).is_some() {
        let never_answered =
            |state: &State| assert!(state.list::<Order>().iter().all(|order| order.answer().is_none()));
        return Sweep::new(operator::<Clerk>).run(never_answered, one_order).await.map(drop);
    }
    let mut replay = Command::new(std::env::current_exe().unwrap());
    replay.args(["--exact", "sweeping::the_variable_that_a_failure_names_replays_just_that_case"]);
    replay.env(REPLAY, "1").env("OPERATOR_SWEEP_CASE", "crash-before patch configmaps a 1");
    let said =
        String::from_utf8(tokio::process::Command::from(replay).output().await.unwrap().stdout).unwrap();
    assert!(!said.contains("To replay"), "{said}");
    for part in
        ["FAULT: replica 1 crashes just before `patch configmaps default/a`", "The log of replica 2 of shop"]
    {
        assert!(said.contains(part), "{part:?} is not in:\n{said}");
    }
    Ok(())
}

/// Chooses a random name for its child at each init, and prunes every other child.
#[derive(Controller)]
struct Whimsical(Owned<ConfigMap>);

#[hooks]
impl Whimsical {
    #[on_init]
    async fn choose(&self, _: &Cx) -> Result<u64> {
        Ok(fastrand::u64(..))
    }

    #[reconcile]
    async fn serve(&self, cx: &Cx, order: &Order, name: &u64) -> Result<()> {
        self.0.apply_only(cx, order, [page(&name.to_string(), "")]).await?;
        Ok(())
    }
}

#[tokio::test]
async fn a_restart_must_write_nothing_and_a_name_that_is_new_in_each_run_is_still_struck() -> Outcome {
    let setup = cluster().operator(operator::<Whimsical>).object(&order("a", ""));
    let sweep = async |sweep: Sweep| sweep.run(|_| {}, async |_: &Cluster| Ok(())).await;
    assert_has(
        sweep(Sweep::on(setup.clone())).await,
        &["`no-fault`: a restart wrote", "- delete configmaps default/"],
    );
    let coverage = sweep(Sweep::on(setup.second_pass(false)).sample(1, 0)).await?;
    assert!(matches!(coverage.cases(), [case] if case.ends_with(" patch configmaps * 1")), "{coverage:?}");
    Ok(())
}

#[tokio::test]
async fn a_sweep_that_would_prove_nothing_is_an_error() {
    let idle = async |sweep: Sweep| sweep.run(|_| {}, async |_: &Cluster| Ok(())).await;
    let sweep = || Sweep::new(operator::<Clerk>);
    assert_has(idle(sweep()).await, &["nothing to sweep"]);
    assert_has(idle(sweep().sample(0, 0)).await, &["a sample of 0"]);
    assert_has(idle(sweep().only("lost-reply patch configmaps a 1")).await, &["made no write that"]);
    assert_has(idle(sweep().only("crash after a")).await, &["is not a case of a sweep"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_scenario_can_fail_over_by_itself_before_the_fault() -> Outcome {
    let scenario = async |cluster: &Cluster| {
        cluster.fail_over().await?;
        cluster.settle().await?;
        one_order(cluster).await
    };
    let case = "failover patch configmaps a 1";
    assert_eq!(
        Sweep::new(operator::<Clerk>).only(case).run(an_answer_has_its_receipt, scenario).await?.cases(),
        [case]
    );
    Ok(())
}
