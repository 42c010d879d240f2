//! The machine that a harness's operator runs on. Its tasks run in tokio's own order, and its clock is the harness's.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll},
    time::Duration,
};

use futures::future::BoxFuture;
use k8s_openapi::jiff::Timestamp;
use operator_core::inspection::{Machine, TaskSlot};
use tokio::{task::AbortHandle, time::Instant};
use tokio_util::sync::CancellationToken;

pub(super) struct PlainMachine {
    /// When the replica started, on tokio's clock and on the harness's.
    pub(super) started: (Instant, Timestamp),
    /// Cancelled by the first step. Until then the replica only answers its webhooks.
    pub(super) may_lead: CancellationToken,
    /// The last fencing token. A harness has no election, whose renewals would make `advance` slow.
    pub(super) tokens: Arc<AtomicU64>,
}

struct AnyTime;

impl TaskSlot for AnyTime {
    fn poll_turn(&mut self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }
}

impl Machine for PlainMachine {
    fn wall_time(&self) -> Timestamp {
        self.started.1.checked_add(self.boot_time()).unwrap_or(Timestamp::MAX)
    }

    fn boot_time(&self) -> Duration {
        self.started.0.elapsed()
    }

    fn new_task(&self) -> Box<dyn TaskSlot> {
        Box::new(AnyTime)
    }

    /// A crash drops the whole runtime, so no handle is needed.
    fn adopt(&self, _: AbortHandle) {}

    fn was_slow(&self) -> bool {
        false
    }

    fn freezes_before_call(&self) -> bool {
        false
    }

    fn renews_when_idle(&self) -> bool {
        false
    }

    fn term_without_lock(&self) -> BoxFuture<'static, Option<u64>> {
        let (may_lead, tokens) = (self.may_lead.clone(), self.tokens.clone());
        Box::pin(async move {
            may_lead.cancelled().await;
            Some(tokens.fetch_add(1, Ordering::Relaxed) + 1)
        })
    }
}
