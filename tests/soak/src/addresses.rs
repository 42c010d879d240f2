//! The workload for ipam: Claims are created and deleted while their Pool is nearly full. The invariant is that no two
//! Claims ever have the same address, and that a Claim's address never changes.

use std::{
    collections::{HashMap, HashSet},
    fmt,
    net::Ipv4Addr,
};

use anyhow::{Result, ensure};
use fastrand::Rng;
use ipam::api::{Claim, ClaimSpec, Pool, PoolSpec};
use kube::ResourceExt;
use operator_testing::Cluster;

use crate::observe::{Invariant, retry};

const POOL: &str = "main";
const HOSTS: usize = 126;
/// How many Claim names are used. About half of them exist at any time.
const NAMES: usize = HOSTS * 2;

fn claim(number: usize) -> Claim {
    Claim::new(&format!("claim-{number}"), ClaimSpec { pool: POOL.into() })
}

pub async fn prepare(cluster: &Cluster) -> Result<()> {
    cluster.apply(&Pool::new(POOL, PoolSpec { cidr: "192.0.2.0/25".into() })).await?;
    Ok(cluster.apply_all((0..HOSTS).map(claim)).await?)
}

pub async fn change(cluster: &Cluster, rng: &mut Rng) -> Result<()> {
    let claim = claim(rng.usize(..NAMES));
    retry(async || match cluster.has::<Claim>(&claim.name_any()).await? {
        true => Ok(cluster.delete::<Claim>(&claim.name_any()).await?),
        false => Ok(cluster.apply(&claim).await.map(drop)?),
    })
    .await
}

/// Checks that every Claim has a status, and that no Claim is waiting while an address is free.
pub async fn check_converged(cluster: &Cluster) -> Result<()> {
    let claims = cluster.list::<Claim>().await?;
    let held = HashSet::<_>::from_iter(claims.iter().filter_map(Claim::address)).len();
    ensure!(held == claims.len().min(HOSTS), "{} Claims hold {held} of {HOSTS} addresses", claims.len());
    ensure!(claims.iter().all(|claim| claim.status.is_some()), "a Claim has no status");
    Ok(())
}

#[derive(Default)]
pub struct Addresses {
    /// The address and the name of each Claim, keyed by its UID.
    held: HashMap<String, (Ipv4Addr, String)>,
    given: usize,
}

impl Invariant for Addresses {
    type Object = Claim;

    fn saw(&mut self, claim: &Claim) -> Result<()> {
        let (uid, name, shown) = (claim.uid().unwrap_or_default(), claim.name_any(), claim.address());
        if let Some((known, _)) = self.held.get(&uid) {
            ensure!(shown == Some(*known), "{name} had {known}, and now shows {shown:?}");
        } else if let Some(address) = shown {
            for (other, holder) in self.held.values() {
                ensure!(*other != address, "{holder} and {name} both show {address}");
            }
            self.held.insert(uid, (address, name));
            self.given += 1;
        }
        Ok(())
    }

    fn lost(&mut self, claim: &Claim) -> Result<()> {
        self.held.remove(&claim.uid().unwrap_or_default());
        Ok(())
    }

    fn keep_only(&mut self, claims: &[Claim]) -> Result<()> {
        let uids = HashSet::<_>::from_iter(claims.iter().filter_map(ResourceExt::uid));
        self.held.retain(|uid, _| uids.contains(uid));
        Ok(())
    }
}

impl fmt::Display for Addresses {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} addresses were given, and none was shown twice", self.given)
    }
}

#[cfg(test)]
mod tests {
    use ipam::api::ClaimStatus;

    use super::*;

    fn holder(number: usize, host: u8) -> Claim {
        let status = Some(ClaimStatus { address: Some([192, 0, 2, host].into()), ..Default::default() });
        let mut claim = Claim { status, ..claim(number) };
        claim.metadata.uid = Some(number.to_string());
        claim
    }

    #[test]
    fn an_address_is_free_only_once_its_holder_has_gone() -> Result<()> {
        let mut addresses = Addresses::default();
        addresses.saw(&holder(1, 7))?;
        assert_eq!(
            addresses.saw(&holder(2, 7)).unwrap_err().to_string(),
            "claim-1 and claim-2 both show 192.0.2.7"
        );
        assert!(addresses.saw(&holder(1, 8)).is_err());
        addresses.lost(&holder(1, 7))?;
        addresses.saw(&holder(2, 7))?;
        addresses.keep_only(&[holder(3, 7)])?;
        addresses.saw(&holder(3, 7))
    }
}
