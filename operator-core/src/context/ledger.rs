//! The writes of one controller that have not settled. While there is one, the lock is not released
//! and the controller does not init.

use std::time::Duration;

use tokio::{sync::watch, time::Instant};

use crate::queue::scheduler::WriteTarget;

/// Past this many objects in doubt, their whole kinds are.
const MOST_DOUBTS: usize = 64;

#[derive(Debug, Default)]
struct State {
    closed: bool,
    in_flight: usize,
    /// The last deadline among the writes whose outcome is unknown.
    may_land_until: Option<Instant>,
    /// What those writes were for, until the caches are known to show it.
    doubts: Vec<WriteTarget>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WriteLedger(watch::Sender<State>);

impl WriteLedger {
    /// Enters a write that the server gives up on after `timeout`, unless the ledger is closed.
    pub(crate) fn begin(&self, target: &WriteTarget, timeout: Duration) -> Option<PendingWrite> {
        let admitted = self.0.send_if_modified(|state| {
            state.in_flight += usize::from(!state.closed);
            !state.closed
        });
        admitted.then(|| PendingWrite {
            ledger: self.clone(),
            doubt: Some((target.clone(), Instant::now() + timeout)),
        })
    }

    pub(crate) fn close(&self) {
        self.0.send_modify(|state| state.closed = true);
    }

    pub(crate) fn has_writes_in_flight(&self) -> bool {
        self.0.borrow().in_flight > 0
    }

    /// Waits until no write so far can land any more. Returns those that the caches may be missing.
    pub(crate) async fn come_to_rest(&self) -> Vec<WriteTarget> {
        let mut state = self.0.subscribe();
        let idle = state.wait_for(|state| state.in_flight == 0).await;
        let (deadline, doubts) =
            idle.map(|state| (state.may_land_until, state.doubts.clone())).unwrap_or_default();
        if let Some(deadline) = deadline.filter(|deadline| *deadline > Instant::now()) {
            tracing::info!("waiting until a write of unknown outcome can no longer land");
            tokio::time::sleep_until(deadline).await;
        }
        doubts
    }

    /// The caches have been brought up to `target`. A write that has been left in doubt since still counts.
    pub(crate) fn resolve(&self, target: &WriteTarget) {
        self.0.send_modify(|state| {
            if state.may_land_until <= Some(Instant::now()) {
                state.doubts.retain(|doubt| doubt != target);
            }
        });
    }
}

/// A write whose outcome counts as unknown, unless it is [`concluded`](Self::conclude).
pub(crate) struct PendingWrite {
    ledger: WriteLedger,
    doubt: Option<(WriteTarget, Instant)>,
}

impl PendingWrite {
    pub(crate) fn conclude(mut self) {
        self.doubt = None;
    }
}

impl Drop for PendingWrite {
    fn drop(&mut self) {
        self.ledger.0.send_modify(|state| {
            state.in_flight -= 1;
            let Some((mut target, deadline)) = self.doubt.take() else { return };
            state.may_land_until = state.may_land_until.max(Some(deadline));
            target.key = target.key.filter(|_| state.doubts.len() < MOST_DOUBTS);
            if !state.doubts.contains(&target) {
                state.doubts.push(target);
            }
        });
    }
}
