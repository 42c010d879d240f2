//! Tests the `ipam` operator with no cluster, on a real cluster, and under faults.

mod cluster;
mod faults;
mod harness;
#[path = "../../../plan_check.rs"]
mod plan_check;
mod upgrade;

use std::net::Ipv4Addr;

use ipam::api::{Claim, ClaimSpec, Pool, PoolSpec};

fn pool(name: &str, cidr: &str) -> Pool {
    Pool::new(name, PoolSpec { cidr: cidr.into() })
}

fn claim(name: &str, pool: &str) -> Claim {
    Claim::new(name, ClaimSpec { pool: pool.into() })
}

fn host(last: u8) -> Option<Ipv4Addr> {
    Some(Ipv4Addr::new(192, 0, 2, last))
}

/// Returns the reason of the Claim's `Ready` condition.
fn reason(claim: &Claim) -> &str {
    claim.status.as_ref().and_then(|status| status.conditions.get("Ready")).map_or("", |ready| &ready.reason)
}
