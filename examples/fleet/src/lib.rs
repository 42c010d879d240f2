//! Keeps a copy of each Broadcast's data in the member clusters that the Broadcast selects.

pub mod api;

use k8s_openapi::api::core::v1::ConfigMap;
use operator_core::prelude::*;

use crate::api::{Broadcast, BroadcastStatus};

#[derive(Controller)]
#[controller(plannable)]
struct Broadcaster {
    members: Members,
    #[handle(in_members)]
    copies: Owned<ConfigMap>,
    status: StatusWriter<Broadcast>,
}

#[hooks]
impl Broadcaster {
    #[reconcile(ready_condition = "Ready")]
    async fn broadcast(&self, cx: &Cx, broadcast: &Broadcast) -> Result<()> {
        let chosen = self.members.select(cx, broadcast.selector()?)?;
        let copy = async |cx| Ok(self.copies.apply(&cx, broadcast, broadcast.copy()).await?);
        let copies = self.members.only_in(cx, broadcast, chosen, copy).await?;
        self.status.set(cx, broadcast, BroadcastStatus::of(&copies)).await?;
        copies.all().map(drop)
    }
}

/// The operator, for `main` and for tests.
pub fn operator() -> Operator {
    Operator::new("fleet").crd::<Broadcast>().controller::<Broadcaster>()
}
