//! Runs the hook step by step in a `Harness`, with no cluster.

use database::api::Database;
use k8s_openapi::api::{apps::v1::StatefulSet, batch::v1::Job, core::v1::ConfigMap};
use kube::ResourceExt;
use operator_testing::{Harness, Result};

use crate::{image, orders, ready};

/// Asks for `version`, and returns the name of the backup Job that this starts.
fn upgrade(harness: &mut Harness, version: &str) -> Result<String> {
    harness.apply(&orders(version, &[]))?;
    let jobs = harness.settle()?.written::<Job>();
    assert_eq!(jobs.len(), 1);
    Ok(jobs[0].name_any())
}

#[test]
fn each_upgrade_waits_for_a_backup_of_its_own() -> Result {
    let mut harness = Harness::new(database::operator)?;
    harness.apply(&orders("16.3", &[]))?;
    assert!(harness.settle()?.waiting()[0].starts_with("waiting for StatefulSet default/orders"));

    for (from, to) in [("16.3", "16.4"), ("16.4", "16.3"), ("16.3", "16.4")] {
        let backup = upgrade(&mut harness, to)?;
        harness.apply(&orders(to, &[("work_mem", "8MB")]))?;
        assert_eq!(
            harness.settle()?.waiting(),
            [format!("waiting for Job default/{backup}: it has not completed")]
        );
        assert_eq!(image(&harness.get("orders")?), format!("postgres:{from}"));

        harness.make_ready::<Job>(&backup)?;
        harness.settle()?;
        assert_eq!(image(&harness.get("orders")?), format!("postgres:{to}"));
    }
    harness.make_ready::<StatefulSet>("orders")?;
    harness.settle()?;
    assert_eq!(ready(&harness.get("orders")?).unwrap().status, "True");
    Ok(())
}

#[test]
fn a_failed_backup_stops_the_upgrade_until_its_job_is_deleted_or_the_upgrade_is_asked_for_anew() -> Result {
    let mut harness = Harness::new(database::operator)?;
    harness.apply(&orders("16.3", &[]))?;
    harness.settle()?;
    let backup = upgrade(&mut harness, "16.4")?;
    harness.make_failed::<Job>(&backup)?;
    assert!(harness.settle()?.timers().is_empty());
    let db = harness.get::<Database>("orders")?;
    let failed = ready(&db).unwrap();
    assert!(
        failed.reason == "ChildFailed"
            && failed.message.contains(&format!("Job default/{backup} has failed"))
    );
    assert_eq!(image(&harness.get("orders")?), "postgres:16.3");

    harness.delete::<Job>(&backup)?;
    assert!(harness.settle()?.writes().contains(&&*format!("create Job default/{backup}")));
    harness.apply(&orders("16.3", &[]))?;
    harness.settle()?;
    assert_ne!(upgrade(&mut harness, "16.4")?, backup);
    Ok(())
}

#[test]
fn a_refused_key_is_named_and_the_last_config_stays() -> Result {
    let mut harness = Harness::new(database::operator)?;
    harness.apply(&orders("16.3", &[("work_mem", "8MB")]))?;
    harness.settle()?;
    let before = harness.get::<ConfigMap>("orders")?;
    harness.apply(&orders("16.3", &[("Include_Dir", "/tmp")]))?;
    assert_eq!(harness.settle()?.writes(), ["set the status of Database default/orders"]);
    let db = harness.get::<Database>("orders")?;
    assert!(ready(&db).is_some_and(|ready| ready.reason == "InvalidConfig" && ready.message.contains("\"Include_Dir\"")));
    assert_eq!(harness.get::<ConfigMap>("orders")?, before);
    Ok(())
}
