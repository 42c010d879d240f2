//! Runs the hooks step by step in a `Harness`, with no cluster.

use ipam::api::{Claim, Pool};
use operator_testing::{Harness, Result};

use crate::{claim, host, pool, reason};

#[test]
fn a_claim_waits_for_its_pool_and_then_for_the_pools_finalizer() -> Result {
    let mut harness = Harness::new(ipam::operator)?;
    harness.apply(&claim("a", "office"))?;
    let run = harness.reconcile::<Claim>("a")?;
    assert_eq!((run.reads(), reason(&run.written()[0])), (vec!["Pool office"], "PoolNotFound"));

    harness.apply(&pool("office", "192.0.2.0/30"))?;
    assert!(harness.reconcile::<Claim>("a")?.writes().is_empty());
    assert_eq!(harness.reconcile::<Pool>("office")?.writes(), ["set the finalizers of Pool office"]);
    assert_eq!(harness.reconcile::<Claim>("a")?.written::<Claim>()[0].address(), host(1));
    Ok(())
}

#[test]
fn a_freed_address_wakes_one_waiter_and_nothing_polls() -> Result {
    let mut harness = Harness::new(ipam::operator)?;
    harness.apply(&pool("single", "192.0.2.7/32"))?;
    harness.apply_all(["a", "b", "c"].map(|name| claim(name, "single")))?;
    let runs = harness.settle()?;
    assert_eq!((runs.waits(), runs.timers()), (vec!["single"; 2], vec![]));

    harness.delete::<Claim>("a")?;
    assert_eq!(harness.settle()?.keys(), ["Claim default/a", "Claim default/b"]);
    assert_eq!(harness.get::<Claim>("b")?.address(), host(7));
    Ok(())
}

#[test]
fn after_a_failover_an_address_stays_with_its_holder_though_a_waiter_runs_first() -> Result {
    let mut harness = Harness::new(ipam::operator)?;
    harness.apply(&pool("single", "192.0.2.7/32"))?;
    harness.apply(&claim("z-holder", "single"))?;
    harness.settle()?;

    harness.apply(&claim("a-waiter", "single"))?;
    assert_eq!(harness.fail_over()?.reads(), ["Claim *"]);
    assert_eq!(reason(&harness.reconcile::<Claim>("a-waiter")?.written()[0]), "PoolFull");
    assert!(harness.settle()?.writes().is_empty());
    Ok(())
}
