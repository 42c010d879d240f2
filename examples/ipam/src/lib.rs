//! Hands out IPv4 addresses. In each term, the operator rebuilds its record of which Claim holds which address before
//! it hands out any.

pub mod api;
mod ledger;
mod legacy;

use operator_core::prelude::*;

use crate::{api::*, ledger::*};

#[derive(Controller)]
#[controller(plannable, spans_namespaces)]
struct Allocator {
    pools: Cache<Pool>,
    claims: Cache<Claim>,
    status: StatusWriter<Claim>,
    #[handle(verbs = [get, create])]
    new_pools: Writer<Pool>,
    migration: Flags<legacy::Migration>,
}

#[hooks]
impl Allocator {
    #[on_elected]
    async fn migrate(&self, cx: &LiveCx) -> Result<()> {
        for pool in self.migration.pools()? {
            self.new_pools.create_if_absent(cx, pool).await?;
        }
        Ok(())
    }

    #[on_init]
    async fn rebuild(&self, cx: &Cx) -> Result<Ledger> {
        Ok(Ledger::of(self.claims.list(cx)))
    }

    #[reconcile]
    async fn assign(&self, cx: &Cx, claim: &Claim, ledger: &mut Ledger) -> Result<()> {
        let pool = self.pools.get(cx, &claim.spec.pool)?;
        self.offer(cx, ledger.follow_restore(claim));
        let Some(answer) = ledger.reserve(claim, pool.as_deref()) else { return Ok(()) };
        if answer == Answer::PoolFull {
            cx.wait_for(&claim.spec.pool);
        }
        Ok(self.status.set(cx, claim, answer.into()).await?)
    }

    #[on_gone]
    async fn release(&self, cx: &Cx, claim: &Gone<Claim>, ledger: &mut Ledger) -> Result<()> {
        self.offer(cx, ledger.release(claim.uid()));
        Ok(())
    }

    #[finalize(IN_USE)]
    async fn drain(&self, cx: &Cx, pool: &Pool, ledger: &Ledger) -> Result<Cleanup> {
        if ledger.draws_on(pool) {
            cx.wait_for(pool.name_any());
            return Ok(Cleanup::Pending);
        }
        Ok(Cleanup::Done)
    }

    /// Wakes one waiting key for each Pool that contains the freed address.
    fn offer(&self, cx: &Cx, freed: Option<std::net::Ipv4Addr>) {
        let Some(address) = freed else { return };
        for pool in self.pools.list(cx).decoded().iter().filter(|pool| pool.contains(address)) {
            cx.notify_one(pool.name_any());
        }
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("ipam").crd::<Pool>().crd::<Claim>().controller::<Allocator>()
}
