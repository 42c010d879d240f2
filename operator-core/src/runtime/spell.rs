//! One term, from its first hook to the moment when nothing of it can act any more.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{
    activity::{Activity, Stage},
    crew::Crew,
    init::InitStage,
    old_managers,
    supervisor::Process,
    worker::Worker,
};
use crate::{
    cache::{
        catalog::Caches,
        feed::{Feed, FeedHold},
        handover::Handover,
        shared::Subscriber,
    },
    context::{
        ledger::WriteLedger,
        live::Author,
        recorder::Recorder,
        term::{Ending, Term},
    },
    controller::blueprint::Blueprint,
    election::StoredGroups,
    fence::Fence,
    queue::scheduler::{Gate, Scheduler},
    vocabulary::cluster_error::ClusterError,
};

/// An aborted task ends at its next `.await`. One that takes longer than this is blocking its thread.
const ABORT_TIME: Duration = Duration::from_secs(3);

/// How long each of the last Events, and the reads for the hand-over note, may hold up a release.
const PARTING_TIME: Duration = Duration::from_secs(1);

/// How a term ended.
pub(super) struct Ended {
    pub(super) reason: Ending,
    /// Whether all its work has stopped. If not, the lock must not be released.
    pub(super) is_quiet: bool,
    /// Present if the caches are known to hold all that this and every earlier term wrote.
    pub(super) handover: Option<Handover>,
}

pub(super) struct Spell {
    term: Arc<Term>,
    workers: Vec<Arc<Worker>>,
    crew: Crew,
    holds: Mutex<Vec<FeedHold>>,
    was_current: AtomicBool,
    /// Where it shows its stage, unless it is the term of every replica and the leader's goes on beside it.
    activity: Option<Arc<Activity>>,
}

pub(super) fn feeds_of(caches: &Caches, blueprints: &[Arc<Blueprint>]) -> Vec<Arc<Feed>> {
    caches.feeds_of(blueprints.iter().flat_map(|blueprint| blueprint.stores.keys()))
}

impl Spell {
    pub(super) fn new(
        process: &Process,
        blueprints: &[Arc<Blueprint>],
        fence: Arc<Fence>,
        groups: Option<Arc<StoredGroups>>,
    ) -> Result<Arc<Self>, String> {
        let (mut scheduler, mut addresses) = (Scheduler::default(), Vec::new());
        let mut queues = Vec::new();
        for blueprint in blueprints {
            let bell = Arc::new(Notify::new());
            let lanes = blueprint
                .lanes
                .iter()
                .map(|plan| (scheduler.add_lane(plan.trigger.clone(), plan.pacing), plan.clone()));
            queues.push((lanes.collect::<Vec<_>>(), bell.clone()));
            addresses.extend(blueprint.lanes.iter().map(|plan| (plan.address, bell.clone())));
        }
        if process.activity.is_stepping.load(Ordering::Relaxed) {
            scheduler.set_gate(Gate::Only(Vec::new()));
        }
        let leading = blueprints.iter().filter(|blueprint| !blueprint.every_replica);
        if let Some(groups) = &groups {
            let lanes = blueprints.iter().flat_map(|blueprint| &blueprint.lanes);
            groups.keep_only(&Vec::from_iter(lanes.map(|plan| plan.stored_name(&process.caches))));
        }
        let is_main = !process.needs_a_leader || blueprints.iter().any(|blueprint| !blueprint.every_replica);
        let _hooks_drive_their_own_connections = process.hook_runtime.enter();
        let term = Arc::new(Term {
            caches: process.caches.clone(),
            feeds: feeds_of(&process.caches, blueprints),
            api: Arc::new(process.connector.fenced_client(fence.clone())?),
            fence,
            groups,
            is_main,
            switchboard: process.switchboard.clone(),
            calendar: process.activity.calendar(),
            recorder: Recorder::default(),
            telemetry: process.telemetry.clone(),
            witness: process.activity.witness.get().cloned(),
            reported: leading.flat_map(|blueprint| blueprint.stores.keys().copied()).collect(),
            managers: process.managers.clone(),
            own_crds: process.own_crds.clone(),
            memory: Mutex::default(),
            reading_schema: Default::default(),
            watches: Mutex::default(),
            scheduler: Mutex::new(scheduler),
            task_failures: Mutex::default(),
            lanes: addresses,
            rings: 0.into(),
            closing: CancellationToken::new(),
            ending: Mutex::new(None),
        });
        process.switchboard.connect(&term);
        let crew = Crew::on(process.hook_runtime.clone(), process.supervision.clone());
        let workers = blueprints.iter().zip(queues).map(|(blueprint, (lanes, bell))| {
            let manager = blueprint.manager(&process.caches.operator);
            let required =
                blueprint.stores.iter().filter(|(_, is_required)| **is_required).map(|(store, _)| store);
            Arc::new(Worker {
                author: Author {
                    term: term.clone(),
                    manager,
                    ledger: WriteLedger::default(),
                    meters: blueprint.meters.clone(),
                },
                blueprint: blueprint.clone(),
                lanes,
                feeds: process.caches.feeds_of(required),
                phase: Mutex::default(),
                has_proved_itself: AtomicBool::new(false),
                bell,
                crew: crew.clone(),
                patience: process.patience,
                activity: process.activity.clone(),
            })
        });
        let workers: Vec<_> = workers.collect();
        process.activity.follow(&workers);
        process.activity.terms.fetch_add(is_main.into(), Ordering::Relaxed);
        Ok(Arc::new(Self {
            term,
            workers,
            crew,
            holds: Mutex::default(),
            was_current: AtomicBool::new(false),
            activity: is_main.then(|| process.activity.clone()),
        }))
    }

    /// `news` is the line for the log.
    fn enter(&self, stage: Stage, news: impl std::fmt::Display) {
        let Some(activity) = &self.activity else {
            return tracing::info!(controllers = "those of every replica", "{news}");
        };
        // The term's start runs on another thread than its end.
        let ending = self.term.ending.lock();
        if ending.is_none() || stage == Stage::Stopping {
            activity.enter(stage);
        }
        drop(ending);
        tracing::info!("{news}");
    }

    /// Runs the term. `handover` is what the last leader left.
    pub(super) async fn run(self: &Arc<Self>, process: &Process, handover: Handover) -> Ended {
        let _abort = (self.crew.abort_on_drop(), self.term.closing.clone().drop_guard());
        let term = self.term.clone();
        let publish = async move { term.recorder.publish(&*term.api, &term.fence).await };
        let _publisher = AbortOnDropHandle::new(
            process.hook_runtime.spawn(process.supervision.guard("records Events", publish)),
        );
        self.crew.spawn(self.clone().start(handover, process.patience.init_deadline));
        tokio::select! {
            () = process.shutdown.cancelled() => {
                // The caches may have stopped, or another copy may lead, so no further write may start.
                let failure = process.supervision.failure().inspect(|_| self.term.fence.close());
                self.term.end(failure.map_or(Ending::Shutdown, Ending::Fatal))
            }
            () = self.term.fence.closed() => self.term.end(Ending::Lost),
            () = self.term.closing.cancelled() => {}
        }
        let reason = match *self.term.ending.lock() {
            Some(Ending::Shutdown) => "the process shuts down",
            Some(Ending::StepDown) => "this replica steps down",
            Some(Ending::Fatal(_)) => "an error is fatal",
            Some(Ending::Lost) | None => "the lock is lost",
        };
        self.enter(Stage::Stopping, format_args!("stopping the hooks, since {reason}"));
        let is_quiet = self.stop_work(process).await;
        self.workers.iter().for_each(|worker| worker.author.ledger.close());
        let mut is_accounted_for =
            is_quiet && self.was_current.load(Ordering::Relaxed) && process.supervision.failure().is_none();
        if is_quiet {
            let _ = tokio::time::timeout(PARTING_TIME, self.term.recorder.drained()).await;
            join_all(self.workers.iter().map(|worker| worker.drop_state())).await;
            join_all(self.workers.iter().map(|worker| worker.author.ledger.come_to_rest())).await;
            let settled = tokio::time::timeout(PARTING_TIME, self.settle()).await;
            is_accounted_for &= settled.is_ok_and(|settled| settled);
        }
        self.workers
            .iter()
            .flat_map(|worker| &worker.blueprint.gauges)
            .for_each(|gauge| gauge.lock().clear());
        let handover = is_accounted_for.then(|| Handover::of(&self.term.caches, &self.term.feeds));
        Ended { reason: self.term.ending.lock().clone().unwrap_or(Ending::Lost), is_quiet, handover }
    }

    /// Every `#[on_elected]`, then the caches, then every `#[on_init]`, and only then any work.
    async fn start(self: Arc<Self>, handover: Handover, patience: Duration) {
        let Term { caches, feeds, closing, .. } = &*self.term;
        if self.workers.iter().any(|worker| !worker.blueprint.every_replica) {
            self.enter(Stage::Elected, "a term begins");
        }
        for worker in self.workers.iter().filter(|worker| !worker.blueprint.every_replica) {
            if !worker.run_init_hook(InitStage::Elected, std::future::pending()).await {
                return;
            }
        }
        self.enter(Stage::Syncing, "syncing the caches");
        let catch_up = async {
            let handover = if self.settle().await { handover } else { Handover::default() };
            let current = handover.catch_up(caches, feeds);
            self.holds.lock().extend(feeds.iter().map(Feed::hold));
            // A task on every replica can have kept a watch open, which a hook of this term would then share.
            let mut opened = caches.opened_feeds();
            opened.retain(|feed| !feeds.iter().any(|ours| Arc::ptr_eq(ours, feed)));
            tokio::join!(current, join_all(opened.iter().map(|feed| feed.try_relist())));
            let stores = self.workers.iter().flat_map(|worker| worker.blueprint.stores.keys());
            join_all(Vec::from_iter(stores.map(|id| caches.store(*id).until_some_namespace_is_allowed())))
                .await;
        };
        tokio::select! {
            () = catch_up => {}
            () = closing.cancelled() => return,
            trouble = self.lasting_trouble(patience) => {
                tracing::error!("the caches are not current: {trouble}. Stepping down, so that another replica can try");
                return self.term.end(Ending::StepDown);
            }
        }
        self.was_current.store(true, Ordering::Relaxed);
        self.activity.iter().for_each(|activity| activity.found_its_role());
        self.enter(Stage::Initializing, "the caches are current, running init");
        // Before init, so that nothing can vanish between init's reads and the first `#[on_gone]`.
        caches.subscribe(Arc::downgrade(&self.term) as std::sync::Weak<dyn Subscriber>);
        for store in self.term.reported.iter().map(|id| caches.store(*id)) {
            store.read(|objects| {
                objects.undecodable().for_each(|entry| self.term.report_if_undecodable(store, entry))
            });
        }
        let mut installs = Vec::new();
        for worker in &self.workers {
            installs.push(worker.init().await);
        }
        if closing.is_cancelled() {
            return;
        }
        self.enter(Stage::Reconciling, "init is done, reconciling");
        for (worker, installs) in self.workers.iter().zip(installs) {
            self.crew.spawn(worker.clone().serve(installs));
        }
        old_managers::report(&self.term);
    }

    /// Returns whether the caches now show every write that the term has made.
    async fn settle(&self) -> bool {
        join_all(self.workers.iter().map(|worker| worker.author.settle())).await.iter().all(Result::is_ok)
    }

    /// A list that is only slow is waited for, since another replica's would be no quicker.
    async fn lasting_trouble(&self, patience: Duration) -> ClusterError {
        loop {
            sleep(patience.max(Duration::from_millis(100))).await;
            if let Some(trouble) = self.term.feeds.iter().find_map(|feed| feed.state.borrow().trouble.clone())
            {
                return trouble;
            }
        }
    }

    /// Lets the work finish, and aborts it after a grace period. Returns whether it has stopped.
    async fn stop_work(&self, process: &Process) -> bool {
        let fence = &self.term.fence;
        // Work must be over before the lock can expire, with time to spare for the abort.
        let lock_runs_out = async {
            fence.closed().await;
            sleep(fence.overhang().min(process.patience.grace_period) / 2).await;
        };
        tokio::select! {
            () = self.crew.join() => return true,
            () = sleep(process.patience.grace_period) => {}
            () = lock_runs_out => {}
        }
        tracing::warn!("aborting the hooks that did not stop when they were cancelled");
        self.crew.abort();
        if tokio::time::timeout(ABORT_TIME, self.crew.join()).await.is_ok() {
            return true;
        }
        tracing::error!(
            "a hook blocks its thread and cannot be aborted, so this replica neither releases the lock nor starts a \
             new term. Move blocking work to `tokio::task::spawn_blocking`"
        );
        let _hung = process.activity.hung();
        let is_fatal = matches!(*self.term.ending.lock(), Some(Ending::Fatal(_)));
        !is_fatal && process.shutdown.run_until_cancelled(self.crew.join()).await.is_some()
    }
}

impl Drop for Spell {
    fn drop(&mut self) {
        self.term.retire();
    }
}
