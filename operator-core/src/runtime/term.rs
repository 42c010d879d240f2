//! Drives one term, from its first hook until none of its hooks or writes can have any further effect.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64},
    },
    time::Duration,
};

use futures::future::{BoxFuture, FutureExt, OptionFuture, join_all};
use parking_lot::Mutex;
use tokio::{sync::Notify, time::sleep};
use tokio_util::sync::CancellationToken;

use super::{
    controller::{ControllerDriver, InitStage},
    health::{Health, Stage},
    members, old_managers,
    supervisor::Supervisor,
};
use crate::{
    cache::{Caches, Handover, Informer, InformerHold, Subscriber},
    context::patience::PATIENCE_INTERVAL,
    controller::{ControllerSpec, QueuePlan},
    env::TaskGroup,
    term::{ControllerCx, EndReason, Mandate, PendingWrites, Queues, Term, TermController, TermRole},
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
    /// Whether the caches are known to hold all that this and every earlier term wrote, so that a note can be left.
    pub(super) is_accounted_for: bool,
}

/// What has to happen before a term's init.
pub(super) struct TermStart {
    /// Completes when the term may run its first hook.
    pub(super) ready: BoxFuture<'static, ()>,
    /// The note that the last leader has left. `None` if the caches are current once `ready` has completed.
    pub(super) note: Option<Handover>,
    /// Whether to look for unknown field managers. Of the shards that arrive together, only one does.
    pub(super) reports_managers: bool,
}

impl TermStart {
    pub(super) fn with_note(note: Handover) -> Self {
        Self { ready: std::future::ready(()).boxed(), note: Some(note), reports_managers: true }
    }
}

impl Default for TermStart {
    fn default() -> Self {
        Self::with_note(Handover::default())
    }
}

/// Asks at once for the lists that `note` does not spare. The future completes when `informers` are current.
pub(super) fn make_current(
    caches: &Caches,
    informers: &[Arc<Informer>],
    note: &Handover,
) -> impl Future<Output = ()> {
    let current = note.catch_up(caches, informers);
    async move {
        // Another term of this replica may have kept a watch open. The new term's hooks would share that watch, so it
        // is relisted too.
        let mut opened = caches.opened_informers();
        opened.retain(|informer| !informers.iter().any(|ours| Arc::ptr_eq(ours, informer)));
        tokio::join!(current, join_all(opened.iter().map(|informer| informer.try_relist())));
        if let Some(selected) = caches.selected_namespaces() {
            selected.until_known(caches).await;
        }
    }
}

pub(super) struct TermDriver {
    term: Arc<Term>,
    drivers: Vec<Arc<ControllerDriver>>,
    holds: Mutex<Vec<InformerHold>>,
    /// Cancelled once the caches have been proved current in this term.
    was_current: CancellationToken,
    /// Present only for the main term, because probes and metrics show that term's stage.
    health: Option<Arc<Health>>,
}

impl TermDriver {
    pub(super) fn new(supervisor: &Supervisor, specs: &[Arc<ControllerSpec>], mandate: Mandate) -> Arc<Self> {
        let Supervisor { replica, health, timeouts, .. } = supervisor;
        let (caches, mut queues) = (&replica.cluster.caches, Queues::of(mandate.role.shard()));
        let queues_of_each = Vec::from_iter(specs.iter().map(|spec| {
            let has_work = Arc::new(Notify::new());
            let add = |plan: &Arc<QueuePlan>| {
                let id = queues.add(plan.address, plan.trigger.clone(), plan.settings, has_work.clone());
                (id, plan.clone())
            };
            (Vec::from_iter(spec.queues.iter().map(add)), has_work)
        }));
        let member_secrets = supervisor.members.as_ref().and_then(|setup| setup.secrets());
        let controllers = specs.iter().map(|spec| TermController {
            manager: spec.manager(&caches.operator),
            meters: spec.meters.clone(),
            stores: spec.stores.keys().copied().chain(member_secrets.filter(|_| spec.uses_members)).collect(),
            uses_members: spec.uses_members,
            every_replica: spec.every_replica,
            pending_writes: PendingWrites::default(),
            state: Mutex::new(Some((spec.new_state)())),
            task_failures: Mutex::default(),
        });
        let is_main = mandate.role == TermRole::Main;
        let term = Term::new(replica, controllers.collect(), queues, mandate);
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
                    namespaces_seen: AtomicU64::new(0),
                    has_work,
                    timeouts: *timeouts,
                    health: health.clone(),
                })
            });
        let drivers = Vec::from_iter(drivers);
        health.term_began(&drivers, is_main);
        let (holds, was_current) = Default::default();
        Arc::new(Self { term, drivers, holds, was_current, health: is_main.then(|| health.clone()) })
    }

    pub(super) fn term(&self) -> &Arc<Term> {
        &self.term
    }

    pub(super) fn informers(&self) -> &[Arc<Informer>] {
        self.term.informers()
    }

    pub(super) fn end(&self, reason: EndReason) {
        self.term.end(reason);
    }

    /// Logs `message`, and for the main term records `stage` in the process's health.
    fn enter(&self, stage: Stage, message: impl std::fmt::Display) {
        let Some(health) = &self.health else {
            return match self.term.role() {
                TermRole::Shard(shard) => tracing::debug!(shard = shard.index, "{message}"),
                TermRole::Member => {
                    tracing::debug!(cluster = self.term.member_name().as_deref(), "{message}")
                }
                _ => tracing::info!(controllers = "those of every replica", "{message}"),
            };
        };
        // `start` runs on another thread than `run`. Hold the lock, so that `start` cannot overwrite `Stopping`.
        let end_reason = self.term.end_reason();
        if end_reason.is_none() || stage == Stage::Stopping {
            health.enter(stage, self.term.env().now());
        }
        drop(end_reason);
        tracing::info!("{message}");
    }

    /// Runs the term, with its work in member clusters.
    pub(super) async fn run(self: &Arc<Self>, supervisor: &Supervisor, start: TermStart) -> TermResult {
        let hooks_stopped = CancellationToken::new();
        let in_members = async {
            let setup = supervisor.members.as_ref().filter(|_| self.term.members().is_some())?;
            self.term.closing().run_until_cancelled(self.was_current.cancelled()).await?;
            let specs = Vec::from_iter(self.drivers.iter().map(|driver| driver.spec.clone()));
            Some(Box::pin(members::serve(supervisor, setup, &self.term, &specs, &hooks_stopped)).await)
        };
        let (mut ended, have_members_stopped) =
            tokio::join!(self.run_in_one_cluster(supervisor, start, &hooks_stopped), in_members);
        ended.has_stopped &= have_members_stopped != Some(false);
        // A hook in a member may have had a fatal error while it stopped.
        TermResult { reason: self.term.end_reason().clone().unwrap_or(ended.reason), ..ended }
    }

    pub(super) async fn run_in_one_cluster(
        self: &Arc<Self>,
        supervisor: &Supervisor,
        start: TermStart,
        hooks_stopped: &CancellationToken,
    ) -> TermResult {
        let _abort = (self.term.tasks().abort_on_drop(), self.term.closing().clone().drop_guard());
        let term = self.term.clone();
        // The recorder is not among the term's tasks, because it must keep sending Events while those tasks stop.
        let recorder = TaskGroup::new(term.env(), supervisor.replica.hook_runtime.clone(), "records Events");
        let _stop_recorder = recorder.abort_on_drop();
        recorder.spawn(async move { match term.recorder().publish(term.api(), term.fence()).await {} });
        self.term.tasks().spawn(self.clone().start(start, supervisor.timeouts.init_deadline));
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
            Some(EndReason::Moved) => "the shard goes to another replica",
            Some(EndReason::Fatal(_)) => "an error is fatal",
            Some(EndReason::Lost) | None => "the lock is lost",
        };
        self.enter(Stage::Stopping, format_args!("stopping the hooks, since {reason}"));
        let has_stopped = self.stop_work(supervisor).await;
        self.drivers.iter().for_each(|driver| driver.cx.pending_writes.close());
        hooks_stopped.cancel();
        let mut is_accounted_for =
            has_stopped && self.was_current.is_cancelled() && self.term.env().failure().is_none();
        if has_stopped {
            flush_events(&self.term).await;
            join_all(self.drivers.iter().map(|driver| driver.drop_state())).await;
            join_all(self.drivers.iter().map(|driver| driver.cx.pending_writes.wait_out(self.term.env())))
                .await;
            // No note is left for a member, whose caches the next leader lists anew.
            is_accounted_for &= self.term.role() != TermRole::Member
                && tokio::time::timeout(FLUSH_TIME, self.confirm_writes()).await.is_ok_and(|settled| settled);
        }
        let partition = self.term.partition().map(|partition| partition.number);
        self.drivers.iter().flat_map(|driver| &driver.spec.gauges).for_each(|gauge| gauge.clear(partition));
        TermResult {
            reason: self.term.end_reason().clone().unwrap_or(EndReason::Lost),
            has_stopped,
            is_accounted_for,
        }
    }

    /// Runs every `#[on_elected]`, makes the caches current, runs every `#[on_init]`, and only then
    /// starts keys and tasks.
    async fn start(
        self: Arc<Self>,
        TermStart { ready, note, reports_managers }: TermStart,
        deadline: Duration,
    ) {
        let (caches, informers, closing) = (self.term.caches(), self.term.informers(), self.term.closing());
        if !self.await_caches(ready, deadline).await {
            return;
        }
        let elected = Vec::from_iter(
            self.drivers.iter().filter(|driver| !driver.spec.every_replica && !driver.spec.sharded),
        );
        if self.drivers.iter().all(|driver| !driver.spec.every_replica) {
            self.enter(Stage::Elected, "a term begins");
        }
        for driver in elected {
            if !driver.run_init_hook(InitStage::Elected, std::future::pending()).await {
                return;
            }
        }
        self.enter(Stage::Syncing, "syncing the caches");
        let catch_up = async {
            let note = if self.confirm_writes().await { note } else { Some(Handover::default()) };
            let current = note.as_ref().map(|note| make_current(caches, informers, note));
            self.holds.lock().extend(informers.iter().map(Informer::hold));
            OptionFuture::from(current).await;
            let stores = self.drivers.iter().flat_map(|driver| driver.spec.stores.keys());
            join_all(Vec::from_iter(stores.map(|id| caches.store(*id).until_some_namespace_is_allowed())))
                .await;
        };
        if !self.await_caches(catch_up, deadline).await {
            return;
        }
        self.was_current.cancel();
        self.health.iter().for_each(|health| health.mark_role_known());
        self.enter(Stage::Initializing, "the caches are current, running init");
        // Subscribe before init, so that `#[on_gone]` misses no deletion that happens after init's reads.
        caches.subscribe(Arc::downgrade(&self.term) as std::sync::Weak<dyn Subscriber>);
        self.term.report_undecodable(|_| true);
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
        if reports_managers {
            old_managers::report(&self.term);
        }
    }

    /// Returns whether `step` has completed. If the watches keep failing meanwhile, this replica steps down.
    async fn await_caches(&self, step: impl Future<Output = ()>, deadline: Duration) -> bool {
        tokio::select! {
            biased;
            () = self.term.closing().cancelled() => false,
            () = step => true,
            last_error = self.lasting_error(deadline) => {
                tracing::error!("the caches are not current: {last_error}. Stepping down, so that another replica can try");
                self.term.end(EndReason::StepDown);
                false
            }
        }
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
            () = until_unresponsive(&self.term) => {}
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

/// Gives the last Events a moment to be sent.
pub(super) async fn flush_events(term: &Term) {
    tokio::select! {
        biased;
        _ = tokio::time::timeout(FLUSH_TIME, term.recorder().drained()) => {}
        () = until_unresponsive(term) => {}
    }
}

/// Completes if the term works in a member cluster that is down or slow. The term's end must not wait for that.
async fn until_unresponsive(term: &Term) {
    let Some(cluster) = term.member_cluster() else { return std::future::pending().await };
    while !cluster.is_unresponsive(term.env().now()) {
        sleep(PATIENCE_INTERVAL).await;
    }
}

impl Drop for TermDriver {
    fn drop(&mut self) {
        self.term.retire();
    }
}
