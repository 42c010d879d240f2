//! Drives one term, from its first hook until none of its hooks or writes can have any further effect.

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

use super::{
    controller::{ControllerDriver, InitStage},
    health::{Health, Stage},
    old_managers,
    supervisor::Supervisor,
};
use crate::{
    cache::{Handover, Informer, InformerHold, Subscriber},
    controller::{ControllerSpec, QueuePlan},
    election::StoredGroups,
    env::TaskGroup,
    fence::Fence,
    term::{ControllerCx, EndReason, PendingWrites, Queues, Term, TermController},
    types::ClusterError,
};

/// An aborted task ends at its next `.await`. A task that takes longer than this is blocking its thread.
const ABORT_TIME: Duration = Duration::from_secs(3);

/// How long a release may be delayed by sending the last Events, and again by the reads for the hand-over note.
const FLUSH_TIME: Duration = Duration::from_secs(1);

/// How a term ended.
pub(super) struct TermResult {
    pub(super) reason: EndReason,
    /// Whether all the term's work has stopped. If not, the lock must not be released.
    pub(super) has_stopped: bool,
    /// Present if the caches are known to hold all that this and every earlier term wrote.
    pub(super) handover: Option<Handover>,
}

pub(super) struct TermDriver {
    term: Arc<Term>,
    drivers: Vec<Arc<ControllerDriver>>,
    holds: Mutex<Vec<InformerHold>>,
    /// Whether the caches have been proved current in this term.
    was_current: AtomicBool,
    /// Present only for the main term, because probes and metrics show that term's stage.
    health: Option<Arc<Health>>,
}

impl TermDriver {
    pub(super) fn new(
        supervisor: &Supervisor,
        specs: &[Arc<ControllerSpec>],
        fence: Arc<Fence>,
        groups: Option<Arc<StoredGroups>>,
    ) -> Result<Arc<Self>, String> {
        let Supervisor { replica, health, timeouts, needs_a_leader, .. } = supervisor;
        let (caches, mut queues) = (&replica.cluster.caches, Queues::default());
        let queues_of_each = Vec::from_iter(specs.iter().map(|spec| {
            let has_work = Arc::new(Notify::new());
            let add = |plan: &Arc<QueuePlan>| {
                let id = queues.add(plan.address, plan.trigger.clone(), plan.settings, has_work.clone());
                (id, plan.clone())
            };
            (Vec::from_iter(spec.queues.iter().map(add)), has_work)
        }));
        if let Some(groups) = &groups {
            let plans = specs.iter().flat_map(|spec| &spec.queues);
            groups.keep_only(&Vec::from_iter(plans.map(|plan| plan.stored_name(caches))));
        }
        let controllers = specs.iter().map(|spec| TermController {
            manager: spec.manager(&caches.operator),
            meters: spec.meters.clone(),
            stores: spec.stores.keys().copied().collect(),
            every_replica: spec.every_replica,
            pending_writes: PendingWrites::default(),
            state: Mutex::new(Some((spec.new_state)())),
            task_failures: Mutex::default(),
        });
        let is_main = !needs_a_leader || specs.iter().any(|spec| !spec.every_replica);
        let term = Term::new(replica, controllers.collect(), queues, fence, groups, is_main)?;
        let drivers =
            specs.iter().zip(queues_of_each).enumerate().map(|(position, (spec, (queues, has_work)))| {
                let required =
                    spec.stores.iter().filter(|(_, is_required)| **is_required).map(|(store, _)| store);
                Arc::new(ControllerDriver {
                    cx: ControllerCx { term: term.clone(), position },
                    spec: spec.clone(),
                    queues,
                    informers: caches.informers_of(required),
                    phase: Mutex::default(),
                    has_passed_first_pass: AtomicBool::new(false),
                    has_work,
                    timeouts: *timeouts,
                    health: health.clone(),
                })
            });
        let drivers = Vec::from_iter(drivers);
        health.term_began(&drivers, is_main);
        let (holds, was_current) = Default::default();
        Ok(Arc::new(Self { term, drivers, holds, was_current, health: is_main.then(|| health.clone()) }))
    }

    /// Logs `message`, and for the main term records `stage` in the process's health.
    fn enter(&self, stage: Stage, message: impl std::fmt::Display) {
        let Some(health) = &self.health else {
            return tracing::info!(controllers = "those of every replica", "{message}");
        };
        // `start` runs on another thread than `run`. Hold the lock, so that `start` cannot overwrite `Stopping`.
        let end_reason = self.term.end_reason();
        if end_reason.is_none() || stage == Stage::Stopping {
            health.enter(stage, self.term.env().now());
        }
        drop(end_reason);
        tracing::info!("{message}");
    }

    /// Runs the term. `handover` is what the last leader left.
    pub(super) async fn run(self: &Arc<Self>, supervisor: &Supervisor, handover: Handover) -> TermResult {
        let _abort = (self.term.tasks().abort_on_drop(), self.term.closing().clone().drop_guard());
        let term = self.term.clone();
        // The recorder is not among the term's tasks, because it must keep sending Events while those tasks stop.
        let recorder = TaskGroup::new(term.env(), supervisor.replica.hook_runtime.clone(), "records Events");
        let _stop_recorder = recorder.abort_on_drop();
        recorder.spawn(async move { match term.recorder().publish(term.api(), term.fence()).await {} });
        self.term.tasks().spawn(self.clone().start(handover, supervisor.timeouts.init_deadline));
        tokio::select! {
            biased;
            () = supervisor.shutdown.cancelled() => {
                // After a failure of the runtime, the caches may have stopped or another copy may lead, so no further
                // write may start.
                let failure = self.term.env().failure().inspect(|_| self.term.fence().close());
                self.term.end(failure.map_or(EndReason::Shutdown, EndReason::Fatal))
            }
            () = self.term.fence().closed() => self.term.end(EndReason::Lost),
            () = self.term.closing().cancelled() => {}
        }
        let reason = match *self.term.end_reason() {
            Some(EndReason::Shutdown) => "the process shuts down",
            Some(EndReason::StepDown) => "this replica steps down",
            Some(EndReason::Fatal(_)) => "an error is fatal",
            Some(EndReason::Lost) | None => "the lock is lost",
        };
        self.enter(Stage::Stopping, format_args!("stopping the hooks, since {reason}"));
        let has_stopped = self.stop_work(supervisor).await;
        self.drivers.iter().for_each(|driver| driver.cx.pending_writes.close());
        let mut is_accounted_for =
            has_stopped && self.was_current.load(Ordering::Relaxed) && self.term.env().failure().is_none();
        if has_stopped {
            let _ = tokio::time::timeout(FLUSH_TIME, self.term.recorder().drained()).await;
            join_all(self.drivers.iter().map(|driver| driver.drop_state())).await;
            join_all(self.drivers.iter().map(|driver| driver.cx.pending_writes.wait_out(self.term.env())))
                .await;
            let settled = tokio::time::timeout(FLUSH_TIME, self.confirm_writes()).await;
            is_accounted_for &= settled.is_ok_and(|settled| settled);
        }
        self.drivers.iter().flat_map(|driver| &driver.spec.gauges).for_each(|gauge| gauge.lock().clear());
        let handover = is_accounted_for.then(|| Handover::of(self.term.caches(), self.term.informers()));
        TermResult {
            reason: self.term.end_reason().clone().unwrap_or(EndReason::Lost),
            has_stopped,
            handover,
        }
    }

    /// Runs every `#[on_elected]`, makes the caches current, runs every `#[on_init]`, and only then
    /// starts keys and tasks.
    async fn start(self: Arc<Self>, handover: Handover, deadline: Duration) {
        let (caches, informers, closing) = (self.term.caches(), self.term.informers(), self.term.closing());
        if self.drivers.iter().any(|driver| !driver.spec.every_replica) {
            self.enter(Stage::Elected, "a term begins");
        }
        for driver in self.drivers.iter().filter(|driver| !driver.spec.every_replica) {
            if !driver.run_init_hook(InitStage::Elected, std::future::pending()).await {
                return;
            }
        }
        self.enter(Stage::Syncing, "syncing the caches");
        let catch_up = async {
            let handover = if self.confirm_writes().await { handover } else { Handover::default() };
            let current = handover.catch_up(caches, informers);
            self.holds.lock().extend(informers.iter().map(Informer::hold));
            // A task that runs on every replica may have kept a watch open. This term's hooks would share that watch,
            // so it is relisted too.
            let mut opened = caches.opened_informers();
            opened.retain(|informer| !informers.iter().any(|ours| Arc::ptr_eq(ours, informer)));
            tokio::join!(current, join_all(opened.iter().map(|informer| informer.try_relist())));
            let stores = self.drivers.iter().flat_map(|driver| driver.spec.stores.keys());
            join_all(Vec::from_iter(stores.map(|id| caches.store(*id).until_some_namespace_is_allowed())))
                .await;
        };
        tokio::select! {
            biased;
            () = closing.cancelled() => return,
            () = catch_up => {}
            last_error = self.lasting_error(deadline) => {
                tracing::error!("the caches are not current: {last_error}. Stepping down, so that another replica can try");
                return self.term.end(EndReason::StepDown);
            }
        }
        self.was_current.store(true, Ordering::Relaxed);
        self.health.iter().for_each(|health| health.mark_role_known());
        self.enter(Stage::Initializing, "the caches are current, running init");
        // Subscribe before init, so that `#[on_gone]` misses no deletion that happens after init's reads.
        caches.subscribe(Arc::downgrade(&self.term) as std::sync::Weak<dyn Subscriber>);
        for store in self.term.reported_stores().into_iter().map(|id| caches.store(id)) {
            store.read(|objects| {
                objects.undecodable().for_each(|entry| self.term.report_if_undecodable(store, entry))
            });
        }
        let mut presences = Vec::new();
        for driver in &self.drivers {
            presences.push(driver.init().await);
        }
        if closing.is_cancelled() {
            return;
        }
        self.enter(Stage::Reconciling, "init is done, reconciling");
        for (driver, presences) in self.drivers.iter().zip(presences) {
            self.term.tasks().spawn(driver.clone().serve(presences));
        }
        old_managers::report(&self.term);
    }

    /// Returns whether the caches now show every write that the term has made.
    async fn confirm_writes(&self) -> bool {
        join_all(self.drivers.iter().map(|driver| driver.confirm_writes())).await.iter().all(Result::is_ok)
    }

    /// Completes when an informer has an error at one of the checks, which are `deadline` apart. A list that is only
    /// slow is not an error, since another replica's list would be no quicker.
    async fn lasting_error(&self, deadline: Duration) -> ClusterError {
        loop {
            sleep(deadline.max(Duration::from_millis(100))).await;
            if let Some(last_error) =
                self.term.informers().iter().find_map(|informer| informer.state.borrow().last_error.clone())
            {
                return last_error;
            }
        }
    }

    /// Lets the hooks finish, and aborts them after a grace period. Returns whether they have all stopped.
    async fn stop_work(&self, supervisor: &Supervisor) -> bool {
        let fence = self.term.fence();
        // Work must be over before the lock can expire, with time to spare for the abort.
        let lock_runs_out = async {
            fence.closed().await;
            sleep(fence.overhang().min(supervisor.timeouts.grace_period) / 2).await;
        };
        tokio::select! {
            biased;
            () = self.term.tasks().join() => return true,
            () = sleep(supervisor.timeouts.grace_period) => {}
            () = lock_runs_out => {}
        }
        tracing::warn!("aborting the hooks that did not stop when they were cancelled");
        self.term.tasks().abort();
        if tokio::time::timeout(ABORT_TIME, self.term.tasks().join()).await.is_ok() {
            return true;
        }
        tracing::error!(
            "a hook blocks its thread and cannot be aborted, so this replica neither releases the lock nor starts a \
             new term. Move blocking work to `tokio::task::spawn_blocking`"
        );
        let _hung = supervisor.health.hung();
        let is_fatal = matches!(*self.term.end_reason(), Some(EndReason::Fatal(_)));
        !is_fatal && supervisor.shutdown.run_until_cancelled(self.term.tasks().join()).await.is_some()
    }
}

impl Drop for TermDriver {
    fn drop(&mut self) {
        self.term.retire();
    }
}
