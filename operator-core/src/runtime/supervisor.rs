//! The life of a process: standby, term, standby, until it is told to stop.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;

use super::{
    activity::{Activity, Stage},
    spell::{Ended, Spell, feeds_of},
};
use crate::{
    cache::{
        catalog::Caches,
        feed::{Feed, FeedHold},
        handover::Handover,
    },
    client::connect::Connector,
    context::{switchboard::Switchboard, term::Ending},
    controller::blueprint::Blueprint,
    election::{Elector, Lock, Timings},
    fence::Fence,
    supervision::Supervision,
    telemetry::Telemetry,
};

/// How long the runtime bears with hooks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Patience {
    /// From cancelling a hook to aborting it.
    pub(crate) grace_period: Duration,
    /// From the first try of an init hook to stepping down.
    pub(crate) init_deadline: Duration,
}

/// How a process competes for its lock.
pub(crate) struct Candidacy {
    pub(crate) lock: Lock,
    pub(crate) warm_standby: bool,
    pub(crate) exit_on_loss: bool,
}

/// What outlives every term.
pub(crate) struct Process {
    pub(crate) caches: Arc<Caches>,
    pub(crate) connector: Connector,
    pub(crate) switchboard: Arc<Switchboard>,
    pub(crate) managers: Vec<Arc<str>>,
    pub(crate) own_crds: Arc<[String]>,
    pub(crate) patience: Patience,
    pub(crate) activity: Arc<Activity>,
    pub(crate) telemetry: Arc<Telemetry>,
    /// Whether any controller runs only on the leader.
    pub(crate) needs_a_leader: bool,
    pub(crate) shutdown: CancellationToken,
    pub(crate) supervision: Supervision,
    /// Where hooks run. If that is not where the supervisor does, no hook can hold the supervisor up.
    pub(crate) hook_runtime: tokio::runtime::Handle,
}

impl Process {
    /// Runs the controllers until shutdown, a fatal error or the failure of a task. With no `candidacy`, it always leads.
    pub(crate) async fn supervise(
        &self,
        blueprints: Vec<Arc<Blueprint>>,
        candidacy: Option<Candidacy>,
    ) -> Result<(), String> {
        let stop_on_failure = async {
            self.supervision.failed().await;
            self.shutdown.cancel();
            std::future::pending().await
        };
        let result = tokio::select! { result = self.serve(blueprints, candidacy) => result, never = stop_on_failure => never };
        self.supervision.failure().map_or(result, Err)
    }

    async fn serve(
        &self,
        blueprints: Vec<Arc<Blueprint>>,
        candidacy: Option<Candidacy>,
    ) -> Result<(), String> {
        // Then it only converts.
        if blueprints.is_empty() {
            self.activity.found_its_role();
            self.shutdown.cancelled().await;
        }
        let (everywhere, leading): (Vec<_>, Vec<_>) =
            blueprints.into_iter().partition(|blueprint| blueprint.every_replica);
        let leading = async {
            match candidacy.filter(|_| !leading.is_empty()) {
                Some(candidacy) => self.campaign(&leading, candidacy).await,
                None => self.serve_without_lock(&leading).await,
            }
        };
        let stop_all = |_: &String| self.shutdown.cancel();
        let (everywhere, leading) =
            tokio::join!(async { self.serve_without_lock(&everywhere).await.inspect_err(stop_all) }, async {
                leading.await.inspect_err(stop_all)
            },);
        leading.and(everywhere)
    }

    async fn serve_without_lock(&self, blueprints: &[Arc<Blueprint>]) -> Result<(), String> {
        while !blueprints.is_empty() && !self.shutdown.is_cancelled() {
            let fence = Fence::lasting(self.activity.made_up_token());
            let ended =
                Spell::new(self, blueprints, fence.clone(), None)?.run(self, Handover::default()).await;
            fence.close();
            self.conclude(ended, blueprints, Timings::default()).await?;
        }
        Ok(())
    }

    async fn campaign(&self, blueprints: &[Arc<Blueprint>], candidacy: Candidacy) -> Result<(), String> {
        let mut elector = Elector::start_with(&self.connector, &candidacy.lock, self.supervision.clone())
            .map_err(|error| error.to_string())?;
        let _ = self.activity.standing.set(elector.standing(&candidacy.lock));
        let feeds = feeds_of(&self.caches, blueprints);
        // Nothing is listed until the first round is decided, since a leader lists anyway.
        let mut warmth: Vec<FeedHold> = Vec::new();
        let mut keep_warm = || {
            if candidacy.warm_standby && warmth.is_empty() {
                warmth.extend(feeds.iter().map(Feed::hold));
            }
            self.activity.found_its_role();
            self.activity.enter(Stage::Standby);
        };
        while let Some(won) = self.shutdown.run_until_cancelled(elector.campaign_with(&mut keep_warm)).await {
            let mut leadership = won.map_err(|error| error.to_string())?;
            let handover = leadership.handover.take().and_then(|note| serde_json::from_value(note).ok());
            let spell =
                match Spell::new(self, blueprints, leadership.fence.clone(), Some(leadership.groups.clone()))
                {
                    Ok(spell) => spell,
                    Err(problem) => {
                        leadership.release().await;
                        return Err(problem);
                    }
                };
            let mut ended = spell.run(self, handover.unwrap_or_default()).await;
            if !self.shutdown.is_cancelled() {
                keep_warm();
            }
            if ended.is_quiet {
                // After a loss the lock may still name us. If it does not, it is left alone.
                let note = ended.handover.take().and_then(|handover| serde_json::to_value(handover).ok());
                leadership.release_with(note).await;
                tracing::info!("the term is over");
            }
            drop(spell);
            if ended.reason == Ending::Lost && candidacy.exit_on_loss {
                return Err("the lock was lost, and the operator is set to exit when that happens".into());
            }
            self.conclude(ended, blueprints, candidacy.lock.timings).await?;
        }
        elector.stop().await;
        Ok(())
    }

    /// Returns when the next term may be sought.
    async fn conclude(
        &self,
        ended: Ended,
        blueprints: &[Arc<Blueprint>],
        timings: Timings,
    ) -> Result<(), String> {
        // Each term reads every object. Added up over a few terms, that would pass for reading them often.
        if !self.shutdown.is_cancelled() {
            feeds_of(&self.caches, blueprints).iter().for_each(|feed| feed.cool());
        }
        match ended.reason {
            Ending::Fatal(problem) => return Err(problem),
            _ if !ended.is_quiet => return Err("a hook did not stop, so the lock is left to expire".into()),
            // Long enough for a rival that only polls, with client-go's jitter, to see the release.
            Ending::StepDown => {
                self.shutdown
                    .run_until_cancelled(tokio::time::sleep(timings.retry_period().mul_f64(2.5)))
                    .await;
            }
            Ending::Shutdown | Ending::Lost => {}
        }
        Ok(())
    }
}
