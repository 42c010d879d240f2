//! Tests the `inventory` operator with no cluster, on a real cluster, and under faults.

mod cluster;
mod faults;
mod fruit;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;
