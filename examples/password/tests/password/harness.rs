//! Tests the password rotation schedule and the conversions between API versions, with no cluster.

use std::time::Duration;

use k8s_openapi::api::core::v1::Secret;
use operator_testing::{Fault, Harness, Requests, Result, check_conversions};
use password::api::{v1, v1alpha1};

use crate::password;

fn value(harness: &Harness, secret: &str) -> Result<Vec<u8>> {
    Ok(harness.get::<Secret>(secret)?.data.unwrap()["password"].0.clone())
}

#[test]
fn it_is_replaced_on_time_and_not_early_whatever_happens_in_between() -> Result {
    let mut harness = Harness::new(password::operator)?;
    harness.apply(&password("db", None, 3600))?;
    let _lost = harness.inject_once(Requests::writes().of::<Secret>(), Fault::LoseReply);
    harness.settle()?;
    for _ in 0..2 {
        let before = value(&harness, "db")?;
        harness.advance(Duration::from_secs(3000))?;
        harness.fail_over()?;
        harness.advance(Duration::from_secs(590))?;
        assert_eq!(value(&harness, "db")?, before);
        harness.advance(Duration::from_secs(11))?;
        assert_ne!(value(&harness, "db")?, before);
    }
    assert_eq!(harness.requests(Requests::writes().of::<Secret>()).len(), 3);
    Ok(())
}

#[test]
fn a_new_name_gets_a_new_secret_and_the_old_one_goes() -> Result {
    let mut harness = Harness::new(password::operator)?;
    for secret in ["one", "two"] {
        harness.apply(&password("db", Some(secret), 60))?;
        harness.settle()?;
    }
    assert!(value(&harness, "two")?.len() == 32 && !harness.has::<Secret>("one"));
    Ok(())
}

#[test]
fn no_field_is_lost_between_the_versions() -> Result {
    check_conversions::<v1alpha1::Password, v1::Password>()
}
