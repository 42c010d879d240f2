//! The life of a process: it alternates between standby and terms until it is told to stop.

use std::{sync::Arc, time::Duration};

use futures::TryFutureExt;
use tokio_util::sync::CancellationToken;

use super::{
    health::{Health, Stage},
    term::{TermDriver, TermResult},
};
use crate::{
    cache::{Handover, Informer, InformerHold},
    controller::ControllerSpec,
    election::{Elector, Lock, Timings},
    env::Env,
    fence::Fence,
    term::{EndReason, Replica},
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
}

/// Decides when terms begin. The supervisor lasts as long as the process.
pub(crate) struct Supervisor {
    pub(crate) replica: Arc<Replica>,
    pub(crate) timeouts: Timeouts,
    pub(crate) health: Arc<Health>,
    /// Whether any controller runs only on the leader.
    pub(crate) needs_a_leader: bool,
    pub(crate) shutdown: CancellationToken,
}

impl Supervisor {
    pub(crate) fn env(&self) -> &Env {
        &self.replica.cluster.connector.env
    }

    fn informers_of(&self, specs: &[Arc<ControllerSpec>]) -> Vec<Arc<Informer>> {
        self.replica.cluster.caches.informers_of(specs.iter().flat_map(|spec| spec.stores.keys()))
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
            self.shutdown.cancel();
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
                Some(candidacy) => self.campaign(&leading, candidacy).await,
                None => self.serve_without_lock(&leading).await,
            }
        };
        let stop_all = |_: &String| self.shutdown.cancel();
        let (everywhere, leading) = tokio::join!(
            self.serve_without_lock(&everywhere).inspect_err(stop_all),
            leading.inspect_err(stop_all)
        );
        leading.and(everywhere)
    }

    async fn serve_without_lock(&self, specs: &[Arc<ControllerSpec>]) -> Result<(), String> {
        while !specs.is_empty() && !self.shutdown.is_cancelled() {
            let fence = Fence::without_lock(self.env(), self.env().term_without_lock().await);
            let ended =
                TermDriver::new(self, specs, fence.clone(), None)?.run(self, Handover::default()).await;
            fence.close();
            self.conclude(ended, specs, Timings::default()).await?;
        }
        Ok(())
    }

    async fn campaign(&self, specs: &[Arc<ControllerSpec>], candidacy: Candidacy) -> Result<(), String> {
        let mut elector = Elector::start_with(&self.replica.cluster.connector, &candidacy.lock)
            .map_err(|error| error.to_string())?;
        let _ = self.health.election.set(elector.status.clone());
        let informers = self.informers_of(specs);
        // A standby starts its informers only after the first attempt at the lock, since a new leader lists anyway.
        let mut holds: Vec<InformerHold> = Vec::new();
        let mut keep_warm = || {
            if candidacy.warm_standby && holds.is_empty() {
                holds.extend(informers.iter().map(Informer::hold));
            }
            self.health.mark_role_known();
            self.health.enter(Stage::Standby, self.env().now());
        };
        while let Some(won) = self.shutdown.run_until_cancelled(elector.campaign_with(&mut keep_warm)).await {
            let mut leadership = won.map_err(|error| error.to_string())?;
            let handover = leadership.handover.take().and_then(|note| serde_json::from_value(note).ok());
            let term =
                match TermDriver::new(self, specs, leadership.fence.clone(), Some(leadership.groups.clone()))
                {
                    Ok(term) => term,
                    Err(problem) => {
                        leadership.release().await;
                        return Err(problem);
                    }
                };
            let mut ended = term.run(self, handover.unwrap_or_default()).await;
            if !self.shutdown.is_cancelled() {
                keep_warm();
            }
            if ended.has_stopped {
                // Release even after a loss, since the lock may still name us. A lock that names another is left alone.
                let note = ended.handover.take().and_then(|handover| serde_json::to_value(handover).ok());
                leadership.release_with(note).await;
                tracing::info!("the term is over");
            }
            drop(term);
            if ended.reason == EndReason::Lost && candidacy.exit_on_loss {
                return Err("the lock was lost, and the operator is set to exit when that happens".into());
            }
            self.conclude(ended, specs, candidacy.lock.timings).await?;
        }
        elector.stop().await;
        Ok(())
    }

    /// Cleans up after a term, and returns when the next term may begin. Returns an error if the process must exit.
    async fn conclude(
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
                self.shutdown
                    .run_until_cancelled(tokio::time::sleep(timings.retry_period().mul_f64(2.5)))
                    .await;
            }
            EndReason::Shutdown | EndReason::Lost => {}
        }
        Ok(())
    }
}
