//! One term, from its first hook to the moment when nothing of it can act any more.

use std::{
    collections::BTreeSet,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use futures::future::join_all;
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{crew::Crew, init::InitStage, supervisor::Process, worker::Worker};
use crate::{
    cache::{
        feed::{Feed, FeedHold},
        handover::Handover,
        shared::{Caches, Subscriber},
    },
    context::{
        live::Author,
        term::{Ending, Term},
    },
    controller::blueprint::Blueprint,
    election::fence::Fence,
    queue::scheduler::Scheduler,
    write::ledger::WriteLedger,
};

/// An aborted task ends at its next `.await`. One that takes longer than this is blocking its thread.
const ABORT_TIME: Duration = Duration::from_secs(3);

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
}

pub(super) fn feeds_of(caches: &Caches, blueprints: &[Arc<Blueprint>]) -> Vec<Arc<Feed>> {
    caches.feeds_of(&BTreeSet::from_iter(blueprints.iter().flat_map(|blueprint| &blueprint.stores).copied()))
}

impl Spell {
    pub(super) fn new(
        process: &Process,
        blueprints: &[Arc<Blueprint>],
        fence: Arc<Fence>,
    ) -> Result<Arc<Self>, String> {
        let (mut scheduler, mut bells) = (Scheduler::default(), Vec::new());
        let mut queues = Vec::new();
        for blueprint in blueprints {
            let bell = Arc::new(Notify::new());
            let lanes = blueprint
                .lanes
                .iter()
                .map(|plan| (scheduler.add_lane(plan.trigger.clone(), plan.pacing), plan.clone()));
            queues.push((lanes.collect::<Vec<_>>(), bell.clone()));
            bells.extend(blueprint.lanes.iter().map(|_| bell.clone()));
        }
        let _hooks_drive_their_own_connections = process.hook_runtime.enter();
        let term = Arc::new(Term {
            caches: process.caches.clone(),
            feeds: feeds_of(&process.caches, blueprints),
            api: Arc::new(process.connector.fenced_client(fence.clone())?),
            fence,
            namespace: process.namespace.clone(),
            scheduler: Mutex::new(scheduler),
            bells,
            closing: CancellationToken::new(),
            ending: Mutex::new(None),
        });
        let crew = Crew::on(process.hook_runtime.clone());
        let workers = blueprints.iter().zip(queues).map(|(blueprint, (lanes, bell))| {
            let manager = format!("{}/{}", process.caches.operator, blueprint.name).into();
            Arc::new(Worker {
                author: Author { term: term.clone(), manager, ledger: WriteLedger::default() },
                blueprint: blueprint.clone(),
                lanes,
                feeds: process.caches.feeds_of(&blueprint.stores),
                bell,
                crew: crew.clone(),
                patience: process.patience,
                activity: process.activity.clone(),
            })
        });
        let workers: Vec<_> = workers.collect();
        process.activity.follow(&workers);
        Ok(Arc::new(Self {
            term,
            workers,
            crew,
            holds: Mutex::default(),
            was_current: AtomicBool::new(false),
        }))
    }

    /// Runs the term. `handover` is what the last leader left.
    pub(super) async fn run(self: &Arc<Self>, process: &Process, handover: Handover) -> Ended {
        let _abort = (self.crew.abort_on_drop(), self.term.closing.clone().drop_guard());
        self.crew.spawn(self.clone().start(handover));
        tokio::select! {
            () = process.shutdown.cancelled() => self.term.end(Ending::Shutdown),
            () = self.term.fence.closed() => self.term.end(Ending::Lost),
            () = self.term.closing.cancelled() => {}
        }
        let is_quiet = self.stop_work(process).await;
        self.workers.iter().for_each(|worker| worker.author.ledger.close());
        let mut is_accounted_for = is_quiet && self.was_current.load(Ordering::Relaxed);
        if is_quiet {
            join_all(self.workers.iter().map(|worker| worker.drop_state())).await;
            let settled = join_all(self.workers.iter().map(|worker| worker.author.ledger.settle())).await;
            is_accounted_for &= settled.iter().all(|every_reply_came| *every_reply_came);
        }
        let handover = is_accounted_for.then(|| Handover::of(&self.term.caches, &self.term.feeds));
        Ended { reason: self.term.ending.lock().clone().unwrap_or(Ending::Lost), is_quiet, handover }
    }

    /// Every `#[on_elected]`, then the caches, then every `#[on_init]`, and only then any work.
    async fn start(self: Arc<Self>, handover: Handover) {
        let Term { caches, feeds, closing, .. } = &*self.term;
        for worker in self.workers.iter().filter(|worker| !worker.blueprint.every_replica) {
            if !worker.run_init_hook(InitStage::Elected, std::future::pending()).await {
                return;
            }
        }
        let catch_up = async {
            let settled = join_all(self.workers.iter().map(|worker| worker.author.ledger.settle())).await;
            let handover = if settled.contains(&false) { Handover::default() } else { handover };
            let current = handover.catch_up(caches, feeds);
            self.holds.lock().extend(feeds.iter().map(Feed::hold));
            current.await;
        };
        if closing.run_until_cancelled(catch_up).await.is_none() {
            return;
        }
        self.was_current.store(true, Ordering::Relaxed);
        tracing::info!("the caches are current");
        // Before init, so that nothing can vanish between init's reads and the first `#[on_gone]`.
        caches.subscribe(Arc::downgrade(&self.term) as std::sync::Weak<dyn Subscriber>);
        let mut installs = Vec::new();
        for worker in &self.workers {
            installs.push(worker.init().await);
        }
        if closing.is_cancelled() {
            return;
        }
        tracing::info!("init is done, reconciling");
        for (worker, installs) in self.workers.iter().zip(installs) {
            self.crew.spawn(worker.clone().serve(installs));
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
