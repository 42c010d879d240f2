//! Runs the hook step by step in a `Harness`, with no cluster.

use k8s_openapi::apiextensions_apiserver::pkg::apis::apiextensions::v1::CustomResourceDefinition as Crd;
use operator_testing::{Harness, Result};

use crate::fruit::*;

#[test]
fn a_kind_is_counted_for_as_long_as_its_crd_is_there() -> Result {
    let mut harness = Harness::new(inventory::operator)?;
    harness.apply_all([crd("apple", "v1"), crd("pear", "v1"), object("apple", "v1", "a")])?;
    harness.settle()?;
    assert!(has_counts(&harness.get("inventory")?, &[("apple", 1), ("pear", 0)]));

    harness.delete::<Crd>("apples.example.com")?;
    harness.apply(&object("pear", "v1", "a"))?;
    let runs = harness.settle()?;
    assert_eq!(runs.reads(), ["ConfigMap default/inventory", "PEAR *"]);
    assert!(has_counts(&runs.written()[0], &[("pear", 1)]));
    Ok(())
}

#[test]
fn a_new_leader_keeps_the_numbers_until_it_has_counted_for_itself() -> Result {
    let mut harness = Harness::new(inventory::operator)?;
    harness.apply_all([crd("apple", "v1"), object("apple", "v1", "a")])?;
    harness.settle()?;
    harness.fail_over()?;
    let runs = harness.settle()?;
    assert_eq!((runs.keys().len(), runs.writes()), (2, vec![]), "one run before the list, and one after");
    Ok(())
}
