//! The life of a process: it alternates between standby and terms until it is told to stop.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use tokio_util::sync::CancellationToken;

use super::{
    health::Health,
    members::MemberSetup,
    term::{TermDriver, TermResult, TermStart},
};
use crate::{
    cache::Informer,
    controller::ControllerSpec,
    election::{Lock, Timings},
    env::Env,
    fence::Fence,
    term::{EndReason, Replica, TermRole},
};

/// How long the runtime waits for hooks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Timeouts {
    /// The time from cancelling a hook to aborting it.
    pub(crate) grace_period: Duration,
    /// The time from the first attempt of an init hook to stepping down, if the hook keeps failing.
    pub(crate) init_deadline: Duration,
}

/// How a process competes for its lock.
pub(crate) struct Candidacy {
    pub(crate) lock: Lock,
    pub(crate) warm_standby: bool,
    pub(crate) exit_on_loss: bool,
    /// Into how many shards this replica wants the sharded controllers to be divided.
    pub(crate) shards: u32,
}

/// Decides when terms begin. The supervisor lasts as long as the process.
pub(crate) struct Supervisor {
    pub(crate) replica: Arc<Replica>,
    pub(crate) timeouts: Timeouts,
    pub(crate) health: Arc<Health>,
    /// Whether any controller runs only on the leader.
    pub(crate) needs_a_leader: bool,
    /// Present if any controller uses member clusters.
    pub(crate) members: Option<Arc<MemberSetup>>,
    /// Cancelled when the process is told to stop.
    pub(crate) leaving: CancellationToken,
    /// Cancelled when every term is to end. A replica that has shards first hands them over. In any other this is the
    /// same token as `leaving`.
    pub(crate) shutdown: CancellationToken,
}

impl Supervisor {
    pub(crate) fn env(&self) -> &Env {
        &self.replica.cluster.connector.env
    }

    pub(super) fn informers_of(&self, specs: &[Arc<ControllerSpec>]) -> Vec<Arc<Informer>> {
        self.replica.cluster.caches.informers_for_hooks(specs.iter().flat_map(|spec| spec.stores.keys()))
    }

    pub(super) fn stop_at_once(&self) {
        self.leaving.cancel();
        self.shutdown.cancel();
    }

    /// Runs the controllers until shutdown, a fatal error or the failure of one of the runtime's own tasks. With no
    /// `candidacy`, this replica always leads.
    pub(crate) async fn supervise(
        &self,
        specs: Vec<Arc<ControllerSpec>>,
        candidacy: Option<Candidacy>,
    ) -> Result<(), String> {
        let stop_on_failure = async {
            self.env().failed().await;
            self.stop_at_once();
            std::future::pending().await
        };
        let result = tokio::select! {
            biased;
            never = stop_on_failure => never,
            result = self.serve(specs, candidacy) => result,
        };
        self.env().failure().map_or(result, Err)
    }

    async fn serve(
        &self,
        specs: Vec<Arc<ControllerSpec>>,
        candidacy: Option<Candidacy>,
    ) -> Result<(), String> {
        // An operator with no controllers only serves conversion webhooks.
        if specs.is_empty() {
            self.health.mark_role_known();
            self.shutdown.cancelled().await;
        }
        let (everywhere, leading): (Vec<_>, Vec<_>) = specs.into_iter().partition(|spec| spec.every_replica);
        let leading = async {
            match candidacy.filter(|_| !leading.is_empty()) {
                Some(candidacy) => self.compete(&leading, &candidacy).await,
                None => self.serve_without_lock(&leading).await,
            }
        };
        let stop_all = |_: &String| self.stop_at_once();
        let (everywhere, leading) = tokio::join!(
            self.serve_without_lock(&everywhere).inspect_err(stop_all),
            leading.inspect_err(stop_all)
        );
        leading.and(everywhere)
    }

    async fn serve_without_lock(&self, specs: &[Arc<ControllerSpec>]) -> Result<(), String> {
        while !specs.is_empty() && !self.shutdown.is_cancelled() {
            let fence = Fence::without_lock(self.env(), self.env().term_without_lock().await);
            let is_main = !self.needs_a_leader || specs.iter().any(|spec| !spec.every_replica);
            let role = if is_main { TermRole::Main } else { TermRole::EveryReplica };
            let term = TermDriver::new(self, specs, self.replica.mandate(role, fence.clone(), None)?);
            let ended = term.run(self, TermStart::default()).await;
            drop(term);
            fence.close();
            self.conclude(ended, specs, Timings::default()).await?;
        }
        Ok(())
    }

    /// Cleans up after a term, and returns when the next term may begin. Returns an error if the process must exit.
    pub(super) async fn conclude(
        &self,
        ended: TermResult,
        specs: &[Arc<ControllerSpec>],
        timings: Timings,
    ) -> Result<(), String> {
        // Each term reads every object once. Without this eviction, a few terms would make every object look frequently
        // read, and so keep it decoded.
        if !self.shutdown.is_cancelled() {
            self.informers_of(specs).iter().for_each(|informer| informer.evict_unread());
        }
        match ended.reason {
            EndReason::Fatal(problem) => return Err(problem),
            _ if !ended.has_stopped => {
                return Err("a hook did not stop, so the lock is left to expire".into());
            }
            // Wait long enough for a rival that only polls, with client-go's jitter, to see the release.
            EndReason::StepDown => {
                self.leaving
                    .run_until_cancelled(tokio::time::sleep(timings.retry_period().mul_f64(2.5)))
                    .await;
            }
            EndReason::Shutdown | EndReason::Lost | EndReason::Moved => {}
        }
        Ok(())
    }
}
