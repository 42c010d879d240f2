//! Tracks which Claim holds which address. The Claims' statuses are the lasting record, and the ledger is an in-memory
//! index of them that is rebuilt in each term.
//!
//! One ledger covers all Pools, so that overlapping Pools cannot give out the same address twice.

use std::{collections::HashMap, net::Ipv4Addr, ops::RangeInclusive};

use ipnet::Ipv4Net;
use operator_core::{Listing, prelude::*};
use rangemap::RangeInclusiveSet;

use crate::api::{Claim, ClaimStatus, Pool};

/// The finalizer that blocks a Pool's deletion while Claims hold its addresses.
pub const IN_USE: &str = "ipam.example.com/in-use";

#[derive(Default)]
pub struct Ledger {
    /// The address of each Claim, keyed by the Claim's UID.
    addresses: HashMap<String, Ipv4Addr>,
    taken: RangeInclusiveSet<u32>,
}

/// The outcome of a Claim's request for an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Answer {
    Assigned(Ipv4Addr),
    OutsidePool(Ipv4Addr),
    PoolNotFound,
    PoolInvalid,
    PoolDeleting,
    PoolFull,
}

impl Ledger {
    /// Builds the ledger from the Claims' statuses. A Claim that does not decode still holds the address in its status.
    /// If two Claims that decode have the same address, the older Claim keeps it.
    pub fn of(claims: Listing<Claim>) -> Self {
        let (mut claims, undecodable) = claims.with_undecodable();
        claims.sort_by_key(|claim| claim.creation_timestamp());
        let mut ledger = Self::default();
        for claim in &undecodable {
            ledger.hold(claim.uid(), claim.field(&["status", "address"]));
        }
        for claim in &claims {
            ledger.hold(&claim.uid().unwrap_or_default(), claim.address());
        }
        ledger
    }

    /// Returns the Claim's address, and reserves a free address if the Claim has none. A later call returns the same
    /// address, so no address is lost if a status write fails or gets no reply.
    ///
    /// Returns `None` while the Pool lacks its finalizer, because the Pool could then still be deleted immediately.
    pub fn reserve(&mut self, claim: &Claim, pool: Option<&Pool>) -> Option<Answer> {
        let uid = claim.uid().unwrap_or_default();
        if let Some(address) = self.addresses.get(&uid).copied().or_else(|| self.hold(&uid, claim.address()))
        {
            let is_outside = pool.is_some_and(|pool| !pool.contains(address));
            return Some(if is_outside { Answer::OutsidePool(address) } else { Answer::Assigned(address) });
        }
        let Some(pool) = pool else { return Some(Answer::PoolNotFound) };
        let Some(hosts) = pool.hosts() else { return Some(Answer::PoolInvalid) };
        if pool.metadata.deletion_timestamp.is_some() {
            return Some(Answer::PoolDeleting);
        }
        pool.finalizers().iter().any(|finalizer| finalizer == IN_USE).then(|| {
            let free = self.taken.gaps(&hosts).next().map(|gap| Ipv4Addr::from(*gap.start()));
            self.hold(&uid, free).map_or(Answer::PoolFull, Answer::Assigned)
        })
    }

    /// Handles a Claim that is restored from a backup. A restore creates the Claim first and sets its status
    /// afterwards, by which time the Claim may have been given a different address. If the restored address is free,
    /// the Claim takes it, and this returns the address that the Claim gives up.
    pub fn follow_restore(&mut self, claim: &Claim) -> Option<Ipv4Addr> {
        let (uid, restored) =
            (claim.uid()?, claim.address().filter(|shown| !self.taken.contains(&shown.to_bits()))?);
        let given_up = self.release(&uid);
        self.hold(&uid, Some(restored));
        given_up
    }

    /// Frees the address of the Claim with that UID, and returns it.
    pub fn release(&mut self, uid: &str) -> Option<Ipv4Addr> {
        let address = self.addresses.remove(uid)?;
        self.taken.remove(address.into()..=address.into());
        Some(address)
    }

    /// Whether any Claim holds an address of `pool`.
    pub fn draws_on(&self, pool: &Pool) -> bool {
        pool.hosts().is_some_and(|hosts| self.taken.overlaps(&hosts))
    }

    fn hold(&mut self, uid: &str, address: Option<Ipv4Addr>) -> Option<Ipv4Addr> {
        let address = address.filter(|address| !self.taken.contains(&address.to_bits()))?;
        self.taken.insert(address.into()..=address.into());
        self.addresses.insert(uid.to_owned(), address);
        Some(address)
    }
}

impl Pool {
    pub(crate) fn contains(&self, address: Ipv4Addr) -> bool {
        self.hosts().is_some_and(|hosts| hosts.contains(&address.to_bits()))
    }

    /// A /31 or a /32 has no network or broadcast address, so all of its addresses are hosts.
    fn hosts(&self) -> Option<RangeInclusive<u32>> {
        let hosts = self.spec.cidr.parse::<Ipv4Net>().ok()?.hosts();
        Some(Iterator::min(hosts)?.into()..=Iterator::max(hosts)?.into())
    }
}

impl From<Answer> for ClaimStatus {
    fn from(answer: Answer) -> Self {
        let (address, reason, message) = match answer {
            Answer::Assigned(address) => (Some(address), "Assigned", "The Claim has its address."),
            Answer::OutsidePool(address) => (
                Some(address),
                "OutsidePool",
                "An address never moves. For one of this Pool, make the Claim anew.",
            ),
            Answer::PoolNotFound => {
                (None, "PoolNotFound", "There is no such Pool. Create it, or name another.")
            }
            Answer::PoolInvalid => (None, "PoolInvalid", "The Pool's cidr is not an IPv4 range. Correct it."),
            Answer::PoolDeleting => (None, "PoolDeleting", "The Pool is being deleted. Name another."),
            Answer::PoolFull => {
                (None, "PoolFull", "The Pool has no free address. The Claim gets the next one.")
            }
        };
        let is_ready = matches!(answer, Answer::Assigned(_));
        Self { address, conditions: Conditions::new().with("Ready", is_ready, reason, message) }
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};

    use super::*;
    use crate::api::{ClaimSpec, PoolSpec};

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

        #[test]
        fn overlapping_pools_give_each_claim_the_lowest_free_host(
            steps in proptest::collection::vec((0..12u8, proptest::option::weighted(0.7, 0..3usize)), 0..80),
        ) {
            let pools = [("192.0.2.0/29", 1..=6), ("192.0.2.5/30", 5..=6), ("192.0.2.7/32", 7..=7)];
            let (mut ledger, mut model) = (Ledger::default(), HashMap::<u8, Ipv4Addr>::new());
            for (uid, pool) in steps {
                let Some((cidr, hosts)) = pool.map(|pool| pools[pool].clone()) else {
                    prop_assert_eq!(ledger.release(&uid.to_string()), model.remove(&uid));
                    continue;
                };
                let mut pool = Pool::new("pool", PoolSpec { cidr: cidr.into() });
                pool.metadata.finalizers = Some(vec![IN_USE.into()]);
                let mut claim = Claim::new("claim", ClaimSpec { pool: "pool".into() });
                claim.metadata.uid = Some(uid.to_string());

                let free = hosts.map(|host| Ipv4Addr::new(192, 0, 2, host)).find(|host| model.values().all(|held| held != host));
                let expected = model.get(&uid).copied().or(free);
                prop_assert_eq!(ClaimStatus::from(ledger.reserve(&claim, Some(&pool)).unwrap()).address, expected);
                model.extend(expected.map(|address| (uid, address)));
            }
        }
    }
}
