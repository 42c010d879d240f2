//! The writes of one controller that have not settled. While there is one, the lock is not released
//! and the controller does not init.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

#[derive(Debug, Default)]
struct State {
    closed: bool,
    sent: u64,
    in_flight: usize,
    /// The last deadline among the writes whose outcome is unknown.
    may_land_until: Option<Instant>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WriteLedger(watch::Sender<State>);

impl WriteLedger {
    /// Enters a write that the server gives up on after `timeout`, unless the ledger is closed.
    pub(crate) fn begin(&self, timeout: Duration) -> Option<PendingWrite> {
        let admitted = self.0.send_if_modified(|state| {
            if !state.closed {
                state.sent += 1;
                state.in_flight += 1;
            }
            !state.closed
        });
        admitted
            .then(|| PendingWrite { ledger: self.clone(), may_land_until: Some(Instant::now() + timeout) })
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|state| state.closed = true);
    }

    pub(crate) fn sent(&self) -> u64 {
        self.0.borrow().sent
    }

    /// Waits until no write so far can land any more. Returns whether every reply since the
    /// last call arrived. If not, the caches may be missing a write.
    pub(crate) async fn settle(&self) -> bool {
        let mut state = self.0.subscribe();
        let deadline =
            state.wait_for(|state| state.in_flight == 0).await.ok().and_then(|state| state.may_land_until);
        let Some(deadline) = deadline else { return true };
        if deadline > Instant::now() {
            tracing::info!("waiting until a write of unknown outcome can no longer land");
        }
        tokio::time::sleep_until(deadline).await;
        self.0.send_modify(|state| state.may_land_until.take_if(|last| *last == deadline).map_or((), drop));
        false
    }
}

/// A write whose outcome counts as unknown, unless it is [`concluded`](Self::conclude).
pub(crate) struct PendingWrite {
    ledger: WriteLedger,
    may_land_until: Option<Instant>,
}

impl PendingWrite {
    pub(crate) fn conclude(mut self) {
        self.may_land_until = None;
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.ledger.0.send_modify(|state| {
            state.in_flight -= 1;
            state.may_land_until = state.may_land_until.max(self.may_land_until);
        });
    }
}
