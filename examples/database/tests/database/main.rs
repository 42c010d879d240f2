//! Tests the `database` operator with no cluster, on a real cluster, under faults, and with PostgreSQL.

mod cluster;
mod faults;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod postgres;
mod upgrade;

use database::api::{Database, DatabaseSpec};
use k8s_openapi::{api::apps::v1::StatefulSet, apimachinery::pkg::apis::meta::v1::Condition};

fn orders(version: &str, config: &[(&str, &str)]) -> Database {
    let config = config.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    Database::new(
        "orders",
        DatabaseSpec { version: version.into(), replicas: 1, storage: "1Gi".into(), config },
    )
}

/// Returns the Database's `Ready` condition, if the condition describes the current generation.
fn ready(db: &Database) -> Option<&Condition> {
    db.status
        .as_ref()?
        .conditions
        .get("Ready")
        .filter(|ready| ready.observed_generation == db.metadata.generation)
}

fn image(set: &StatefulSet) -> &str {
    set.spec.as_ref().unwrap().template.spec.as_ref().unwrap().containers[0].image.as_ref().unwrap()
}
