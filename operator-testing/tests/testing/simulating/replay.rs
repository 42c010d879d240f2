//! The same seed gives the same run.

use std::time::Duration;

use operator_testing::{Coverage, Simulation};
use tokio::time::sleep;

use crate::{
    kinds::*,
    planted::{anything_goes, two_orders},
};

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
