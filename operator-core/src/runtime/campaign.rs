//! Competes for the lock, and runs a term each time that this replica wins it.

use std::{convert::Infallible, future::pending, sync::Arc, time::Duration};

use futures::{FutureExt, TryFutureExt};
use tokio::{sync::watch, time::timeout};

use super::{
    groups::IN_MEMBER,
    health::Stage,
    namespaces,
    supervisor::{Candidacy, Supervisor},
    term::{TermDriver, TermResult, TermStart},
};
use crate::{
    cache::{Handover, Informer, InformerHold},
    controller::ControllerSpec,
    election::{Elector, Leadership, Lock, LockUse, annotations::NAMESPACES},
    sharding::{Assignment, Coordinator, Layout},
    term::{EndReason, TermRole},
};

/// How long a leader that shuts down stays on after its own shards have stopped, to record that they and those of other
/// departing replicas are free.
const LAST_MOVES: Duration = Duration::from_secs(3);

impl Supervisor {
    /// Runs `specs`, which are all the controllers that must not run on every replica.
    pub(super) async fn compete(
        &self,
        specs: &[Arc<ControllerSpec>],
        candidacy: &Candidacy,
    ) -> Result<(), String> {
        let (cluster, is_sharded) = (&self.replica.cluster, self.replica.is_sharded);
        let usage = if is_sharded { LockUse::ShardedLeader } else { LockUse::Leader };
        let lock = Lock { usage, ..candidacy.lock.clone() };
        let elector = Elector::start_with(&cluster.connector, &lock).map_err(|error| error.to_string())?;
        let status = self.health.election.get_or_init(|| elector.status.clone());
        let work = async {
            if !is_sharded {
                return self.campaign(elector, specs, candidacy, None).await;
            }
            let sharded = Vec::from_iter(specs.iter().filter(|spec| spec.sharded).cloned());
            let mut controllers = Vec::from_iter(sharded.iter().map(|spec| spec.name.to_owned()));
            controllers.sort();
            let layout = Layout { count: candidacy.shards, controllers };
            let namespace = lock.namespace.as_deref().unwrap_or(cluster.connector.default_namespace()).into();
            let coordinator =
                Coordinator::new(cluster.connector.unlimited_client()?, &lock, namespace, layout.clone());
            let stop_all = |_: &String| self.stop_at_once();
            let (shards, terms) = tokio::join!(
                self.work_on_shards(&sharded, candidacy, layout, status.view.subscribe())
                    .inspect_err(stop_all),
                self.campaign(elector, specs, candidacy, Some(coordinator)).inspect_err(stop_all),
            );
            terms.and(shards)
        };
        tokio::select! {
            biased;
            never = namespaces::follow_the_lock(&cluster.caches, &status.view) => match never {},
            result = work => result,
        }
    }

    async fn campaign(
        &self,
        mut elector: Elector,
        specs: &[Arc<ControllerSpec>],
        candidacy: &Candidacy,
        mut coordinator: Option<Coordinator>,
    ) -> Result<(), String> {
        let leading =
            Vec::from_iter(specs.iter().filter(|spec| !spec.sharded || coordinator.is_none()).cloned());
        let (informers, view) = (self.informers_of(&leading), elector.status.view.clone());
        // A standby starts its informers only after the first attempt at the lock, since a new leader lists anyway.
        let mut holds: Vec<InformerHold> = Vec::new();
        let mut keep_warm = || {
            if candidacy.warm_standby && holds.is_empty() {
                holds.extend(informers.iter().map(Informer::hold));
            }
            self.health.mark_role_known();
            self.health.enter(Stage::Standby, self.env().now());
        };
        loop {
            let standing_by = coordinator.as_mut().map(|coordinator| coordinator.stand_by(view.subscribe()));
            let mut leadership = tokio::select! {
                biased;
                () = self.shutdown.cancelled() => break,
                won = elector.campaign_with(&mut keep_warm) => won.map_err(|error| error.to_string())?,
                never = if_any(standing_by) => match never {},
            };
            let (fence, annotations) = (leadership.fence.clone(), leadership.annotations.clone());
            let term = match self.replica.mandate(TermRole::Main, fence, Some(annotations.clone())) {
                Ok(mandate) => TermDriver::new(self, &leading, mandate),
                Err(problem) => {
                    leadership.release().await;
                    return Err(problem);
                }
            };
            let caches = &self.replica.cluster.caches;
            let hooks = Vec::from_iter(
                specs.iter().flat_map(|spec| &spec.queues).map(|plan| plan.stored_name(caches)),
            );
            // The groups in a member cluster are dropped when that member is given up.
            let is_of_a_member = |hook: &str| hook.contains(IN_MEMBER) && self.members.is_some();
            annotations.edit_groups(|groups| {
                groups.retain(|hook, _| is_of_a_member(hook) || hooks.iter().any(|known| known == hook))
            });
            namespaces::recall(caches, annotations.get(NAMESPACES).as_deref());
            let ended = tokio::select! {
                biased;
                ended = self.lead(&term, &mut leadership, coordinator.as_mut()) => ended,
                never = namespaces::record(caches, &annotations) => match never {},
            };
            if !self.shutdown.is_cancelled() {
                keep_warm();
            }
            if ended.has_stopped {
                // Release even after a loss, since the lock may still name us. A lock that names another is left alone.
                let note = ended.is_accounted_for.then(|| Handover::of(caches, term.informers()));
                leadership.release_with(note.and_then(|note| serde_json::to_value(note).ok())).await;
                tracing::info!("the term is over");
            }
            drop(term);
            if ended.reason == EndReason::Lost && candidacy.exit_on_loss {
                return Err("the lock was lost, and the operator is set to exit when that happens".into());
            }
            self.conclude(ended, &leading, candidacy.lock.timings).await?;
        }
        elector.stop().await;
        Ok(())
    }

    /// Runs the leader's term, and meanwhile assigns the shards.
    async fn lead(
        &self,
        term: &Arc<TermDriver>,
        leadership: &mut Leadership<'_>,
        coordinator: Option<&mut Coordinator>,
    ) -> TermResult {
        let note = leadership.handover.take().and_then(|note| serde_json::from_value(note).ok());
        let mut start = TermStart::with_note(note.unwrap_or_default());
        let Some(coordinator) = coordinator else { return term.run(self, start).await };
        let (ours, mut assignment) =
            (coordinator.wants().controllers.clone(), coordinator.begin_term(&leadership.annotations));
        // The last leader may have sharded a controller that this replica runs as a whole.
        let is_ours = move |assignment: &Assignment| {
            assignment.members.is_empty() || assignment.layout.controllers == ours
        };
        if !is_ours(&assignment.borrow()) {
            let mut assignment = assignment.clone();
            start = TermStart {
                ready: async move { _ = assignment.wait_for(is_ours).await }.boxed(),
                ..TermStart::default()
            };
        }
        let work = async {
            let ended = term.run(self, start).await;
            if self.shutdown.is_cancelled() {
                tokio::select! { biased; () = leadership.lost() => {}, () = self.see_shards_off(&mut assignment) => {} }
            }
            ended
        };
        tokio::select! { biased; ended = work => ended, never = coordinator.lead(&leadership.annotations) => match never {} }
    }

    /// Waits until the assignment no longer names this replica. If no replica stays, waits until it names none, because
    /// only then can an unsharded replica take the lock at once.
    async fn see_shards_off(&self, assignment: &mut watch::Receiver<Assignment>) {
        let mut status = self.health.shards.subscribe();
        let own =
            status.wait_for(|status| status.has_left).await.ok().and_then(|status| status.member.clone());
        let is_done = |assignment: &Assignment| {
            own.as_ref().is_none_or(|own| !assignment.members.contains_key(own))
                && (assignment.has_a_taker() || assignment.members.is_empty())
        };
        let _ = timeout(LAST_MOVES, assignment.wait_for(is_done)).await;
    }
}

async fn if_any(work: Option<impl Future<Output = Infallible>>) -> Infallible {
    match work {
        Some(work) => work.await,
        None => pending().await,
    }
}
