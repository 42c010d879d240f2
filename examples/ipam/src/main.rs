//! Hands out IPv4 addresses, and rebuilds who holds which before it hands out any.

mod api;
mod ledger;
mod legacy;

use operator_core::{
    Exclusive, Fields, Finalize, FinalizeHook, GoneHook, Hooks, OnGone, Reconcile, ReconcileHook, Registry,
    Shared, prelude::*,
};

use crate::{api::*, ledger::*};

struct Allocator {
    pools: Cache<Pool>,
    claims: Cache<Claim>,
    status: StatusWriter<Claim>,
    new_pools: Writer<Pool>,
    migration: Flags<legacy::Migration>,
}

impl Controller for Allocator {
    const NAME: &str = "allocator";
    const SPANS_NAMESPACES: bool = true;

    fn declare(fields: &mut Fields) -> Self {
        Self {
            pools: fields.handle(),
            claims: fields.handle(),
            status: fields.handle(),
            new_pools: fields.handle(),
            migration: fields.handle(),
        }
    }
}

impl Hooks for Allocator {
    type State = Ledger;

    fn register(hooks: &mut Registry<Self>) {
        hooks.reconcile(ReconcileHook::<Claim>::default());
        hooks.on_gone(GoneHook::<Claim>::default());
        hooks.finalize(FinalizeHook::<Pool>::new(IN_USE));
    }

    async fn on_elected(&self, cx: &LiveCx) -> Result<()> {
        for pool in self.migration.pools()? {
            self.new_pools.create_if_absent(cx, pool).await?;
        }
        Ok(())
    }

    async fn on_init(&self, cx: &Cx) -> Result<Ledger> {
        Ok(Ledger::of(self.claims.list(cx)))
    }
}

impl Reconcile<Claim> for Allocator {
    type Access = Exclusive<Ledger>;

    async fn reconcile(&self, cx: &Cx, claim: &Claim, ledger: &mut Exclusive<Ledger>) -> Result<()> {
        let pool = self.pools.get(cx, &claim.spec.pool)?;
        let Some(answer) = ledger.reserve(claim, pool.as_deref()) else { return Ok(()) };
        if answer == Answer::PoolFull {
            cx.wait_for(&claim.spec.pool);
        }
        Ok(self.status.set(cx, claim, answer.into()).await?)
    }
}

impl OnGone<Claim> for Allocator {
    type Access = Exclusive<Ledger>;

    async fn on_gone(&self, cx: &Cx, claim: &Gone<Claim>, ledger: &mut Exclusive<Ledger>) -> Result<()> {
        let Some(address) = ledger.release(claim.uid()) else { return Ok(()) };
        for pool in self.pools.list(cx).decoded().iter().filter(|pool| pool.contains(address)) {
            cx.notify_one(pool.name_any());
        }
        Ok(())
    }
}

impl Finalize<Pool> for Allocator {
    type Access = Shared<Ledger>;

    async fn finalize(&self, cx: &Cx, pool: &Pool, ledger: &mut Shared<Ledger>) -> Result<Cleanup> {
        if ledger.draws_on(pool) {
            cx.wait_for(pool.name_any());
            return Ok(Cleanup::Pending);
        }
        Ok(Cleanup::Done)
    }
}

fn main() -> ExitCode {
    Operator::new("ipam").crd::<Pool>().crd::<Claim>().controller::<Allocator>().main()
}
