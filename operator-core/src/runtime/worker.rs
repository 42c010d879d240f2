//! One controller in one term: it works, pauses, and inits again.

use std::{
    sync::{Arc, atomic::AtomicBool},
    time::Instant,
};

use futures::future::{FutureExt, select_all};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::{
    activity::Activity, attempt::attempt, crew::Crew, dispatch::dispatch, init::InitStage,
    supervisor::Patience, task::keep_running,
};
use crate::{
    cache::feed::{Feed, Presence},
    clock::now,
    context::live::Author,
    controller::blueprint::{Blueprint, LanePlan},
    queue::{
        LaneId,
        lane::Lane,
        scheduler::Scheduler,
        triggers::{Keys, Standing},
    },
    vocabulary::key::ObjectKey,
};

pub(crate) struct Worker {
    pub(crate) author: Author,
    pub(crate) blueprint: Arc<Blueprint>,
    pub(crate) lanes: Vec<(LaneId, Arc<LanePlan>)>,
    /// The feeds that the controller cannot work without.
    pub(crate) feeds: Vec<Arc<Feed>>,
    pub(crate) phase: Mutex<Phase>,
    /// Whether the hooks that gate readiness have been through a first pass. A later init does not undo that.
    pub(crate) has_proved_itself: AtomicBool,
    /// Rung when one of its lanes gets work, or a run ends.
    pub(super) bell: Arc<Notify>,
    pub(super) crew: Crew,
    pub(super) patience: Patience,
    pub(super) activity: Arc<Activity>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    /// On its way into or out of one of the others.
    #[default]
    Changing,
    WaitingForKinds,
    Serving,
}

/// Which installation of each kind a controller's state was built from.
pub(super) type Installs = Vec<Presence>;

impl Worker {
    /// `None` if a kind is absent or goes meanwhile, or if the term ends.
    pub(super) async fn init(&self) -> Option<Installs> {
        let installs = self.installs();
        let is_complete = self.can_work_with(&installs);
        self.set_paused(!is_complete);
        (is_complete && self.run_init_hook(InitStage::Init, self.kind_gone(&installs)).await)
            .then_some(installs)
    }

    fn installs(&self) -> Installs {
        self.feeds.iter().map(|feed| feed.presence()).collect()
    }

    /// Each kind must be listed, in at least one namespace and in all that are not denied.
    fn can_work_with(&self, installs: &Installs) -> bool {
        let all = || self.feeds.iter().zip(installs);
        let is_listed_somewhere = |denied: &Feed| {
            all().any(|(feed, presence)| {
                feed.source == denied.source && matches!(presence, Presence::Present(_))
            })
        };
        all().all(|(feed, presence)| match presence {
            Presence::Present(_) => true,
            Presence::Denied => is_listed_somewhere(feed),
            Presence::Unknown | Presence::Absent => false,
        })
    }

    fn set_paused(&self, is_paused: bool) {
        self.author.term.schedule(|scheduler| {
            self.lanes.iter().for_each(|(lane, _)| scheduler.set_paused(*lane, is_paused))
        });
    }

    /// Serves the controller until the term ends. `installs` is what its first init gave.
    pub(super) async fn serve(self: Arc<Self>, mut installs: Option<Installs>) {
        let closing = &self.author.term.closing;
        loop {
            if let Some(installs) = installs {
                self.work(&installs).await;
            }
            let all_present = async {
                while let Some(lacking) =
                    Some(self.installs()).filter(|installs| !self.can_work_with(installs))
                {
                    self.set_paused(true);
                    self.kind_gone(&lacking).await;
                }
            };
            *self.phase.lock() = Phase::WaitingForKinds;
            if closing.is_cancelled() || closing.run_until_cancelled(all_present).await.is_none() {
                return;
            }
            *self.phase.lock() = Phase::Changing;
            installs = self.init().await;
        }
    }

    /// The state's `Drop` is user code, too.
    pub(super) async fn drop_state(&self) {
        let dropped = self.blueprint.lifecycle.drop_state().map(Ok);
        if let Err(failure) = attempt(self.blueprint.on_init.timeout, dropped).await {
            tracing::error!("dropping the state of the controller `{}` {failure}", self.blueprint.name);
        }
    }

    /// Works from one init until the state has to go.
    async fn work(self: &Arc<Self>, installs: &Installs) {
        let (term, name) = (&self.author.term, self.blueprint.name);
        let (crew, stop, spoiled) =
            (self.crew.subcrew(), term.closing.child_token(), CancellationToken::new());
        self.queue_every_key(Lane::seed);
        for (lane, plan) in &self.lanes {
            let (unseen, now) =
                (self.stored_groups(plan).into_iter().chain(self.uncached_owners(plan)), now());
            term.schedule(|scheduler| {
                scheduler.stir(*lane, |lane| unseen.for_each(|key| lane.seed(now, key)))
            });
        }
        for task in &self.blueprint.tasks {
            crew.spawn(keep_running(self.author.clone(), name, task.clone(), stop.clone()));
        }
        *self.phase.lock() = Phase::Serving;
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = spoiled.cancelled() => {
                tracing::warn!("the controller `{name}` inits again, because a hook was stopped while it could change the state");
            }
            () = self.kind_gone(installs) => match installs.iter().chain(&self.installs()).any(|presence| *presence == Presence::Denied) {
                true => tracing::warn!("the controller `{name}` inits again, because the namespaces that it may list have changed"),
                false => tracing::warn!("the controller `{name}` pauses, because a kind that it needs is gone"),
            },
            () = dispatch(self, &crew, &stop, &spoiled) => {}
        }
        *self.phase.lock() = Phase::Changing;
        stop.cancel();
        let patience = async {
            tokio::time::sleep(self.patience.grace_period).await;
            // At the end of a term it is the spell that aborts, and that knows how long the lock allows.
            if term.closing.is_cancelled() {
                std::future::pending::<()>().await;
            }
            tracing::warn!(
                "aborting the hooks of the controller `{name}` that did not stop when they were cancelled"
            );
        };
        crew.wind_down(patience).await;
        self.drop_state().await;
    }

    /// Queues a pass over everything.
    pub(crate) fn queue_every_key(&self, queue: fn(&mut Lane, Instant, ObjectKey)) {
        let term = &self.author.term;
        for (lane, plan) in &self.lanes {
            for id in plan.trigger.stores() {
                let keys = plan.trigger.keys_in(&term.caches, id);
                let now = now();
                term.schedule(|scheduler| {
                    scheduler.stir(*lane, |lane| keys.into_iter().for_each(|key| queue(lane, now, key)))
                });
            }
        }
    }

    /// Those of the first pass that gate readiness, and have yet to succeed.
    pub(crate) fn unproven_keys(&self, scheduler: &Scheduler) -> usize {
        let lanes = self.lanes.iter().filter(|(_, plan)| plan.gates_readiness);
        lanes.filter_map(|(lane, _)| Some(scheduler.queue(*lane)?.load().unproven)).sum()
    }

    /// What a key is called outside the process.
    pub(crate) fn title(&self, plan: &LanePlan, key: &ObjectKey) -> String {
        let kind = &self.author.term.caches.store(plan.trigger.store).kind.kind;
        match plan.trigger.keys {
            Keys::Objects { .. } => format!("{kind} {key}"),
            Keys::Groups { standing: Standing::One(_), .. } => format!("{kind} *"),
            Keys::Groups { .. } => format!("{kind} * by {key}"),
        }
    }

    async fn kind_gone(&self, installs: &Installs) {
        let changes = self
            .feeds
            .iter()
            .zip(installs)
            .map(|(feed, then)| feed.until(|state| state.presence != *then).boxed());
        select_all(changes.chain([std::future::pending().boxed()])).await;
    }
}
