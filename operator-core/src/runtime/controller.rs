//! Drives one controller through one term: runs init and then the keys, and pauses while a required kind is absent.

use std::{
    pin::pin,
    sync::{
        Arc,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
    time::Duration,
};

use futures::future::{FutureExt, select_all};
use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    dispatch::dispatch,
    failure::{Caller, HookFailure, Response, attempt, attempt_in},
    health::Health,
    run::{RunReport, log_failure},
    supervisor::Timeouts,
    task::keep_running,
};
use crate::{
    cache::{Informer, Presence},
    context::{Cx, LiveCx, RunKind},
    controller::{ControllerSpec, QueuePlan},
    queue::{Pass, QueueId, QueueKey, ReadScope, Scheduler},
    telemetry::{RunResult, Subject, Trace},
    term::{ControllerCx, EndReason, Term},
    types::{Cause, ClusterError, ObjectKey},
    write::children::prune,
};

pub(crate) struct ControllerDriver {
    pub(crate) cx: ControllerCx,
    pub(crate) spec: Arc<ControllerSpec>,
    pub(crate) queues: Vec<(QueueId, Arc<QueuePlan>)>,
    /// The informers that the controller cannot work without.
    pub(crate) informers: Vec<Arc<Informer>>,
    pub(crate) phase: Mutex<ControllerPhase>,
    /// Whether every key that gates readiness has succeeded once. A later init does not reset this.
    pub(crate) has_passed_first_pass: AtomicBool,
    /// The generation of the selected namespaces that the controller's state and queues reflect.
    pub(super) namespaces_seen: AtomicU64,
    /// Notified when one of the controller's queues changes, or a run ends.
    pub(super) has_work: Arc<Notify>,
    pub(super) timeouts: Timeouts,
    pub(super) health: Arc<Health>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum ControllerPhase {
    /// The controller is running init, or stopping its hooks.
    #[default]
    Changing,
    WaitingForKinds,
    Serving,
}

#[derive(Clone, Copy)]
pub(super) enum InitStage {
    Elected,
    Init,
}

/// The presence of each required informer when init began. If a presence changes, the state from init is out of date.
pub(super) type Presences = Vec<Presence>;

impl ControllerDriver {
    pub(crate) fn term(&self) -> &Term {
        &self.cx.term
    }

    /// Runs `#[on_init]`. Returns `None` if a required kind is absent or disappears meanwhile, or if the term ends.
    pub(super) async fn init(&self) -> Option<Presences> {
        let presences = self.presences();
        let selected = self.term().caches().selected_namespaces();
        self.namespaces_seen.store(selected.map_or(0, |selected| selected.generation()), Ordering::Relaxed);
        let is_complete = self.can_work_with(&presences);
        self.set_paused(!is_complete);
        (is_complete && self.run_init_hook(InitStage::Init, self.presence_changed(&presences)).await)
            .then_some(presences)
    }

    /// Serves the controller until the term ends. `presences` is the result of its first [`init`](Self::init).
    pub(super) async fn serve(self: Arc<Self>, mut presences: Option<Presences>) {
        let closing = self.term().closing();
        loop {
            if let Some(presences) = presences {
                self.work(&presences).await;
            }
            let all_present = async {
                while let Some(lacking) =
                    Some(self.presences()).filter(|presences| !self.can_work_with(presences))
                {
                    self.set_paused(true);
                    self.presence_changed(&lacking).await;
                }
            };
            *self.phase.lock() = ControllerPhase::WaitingForKinds;
            if closing.is_cancelled() || closing.run_until_cancelled(all_present).await.is_none() {
                return;
            }
            *self.phase.lock() = ControllerPhase::Changing;
            presences = self.init().await;
        }
    }

    /// Runs keys and tasks with the state from one init, until the term ends or that state is out of
    /// date. Then drops the state.
    async fn work(self: &Arc<Self>, presences: &Presences) {
        let (term, name) = (self.term(), self.spec.name);
        let (tasks, stop, state_invalid) =
            (term.tasks().child(), term.closing().child_token(), CancellationToken::new());
        self.enqueue_pass(Pass::First);
        for task in &self.spec.tasks {
            tasks.spawn(keep_running(self.clone(), task.clone(), stop.clone()));
        }
        *self.phase.lock() = ControllerPhase::Serving;
        tokio::select! {
            biased;
            () = stop.cancelled() => {}
            () = state_invalid.cancelled() => {
                tracing::warn!("the controller `{name}` inits again, because a hook was stopped while it could change the state");
            }
            () = self.presence_changed(presences) => match presences.iter().chain(&self.presences()).any(|presence| *presence == Presence::Denied) {
                true => tracing::warn!("the controller `{name}` inits again, because the namespaces that it may list have changed"),
                false => tracing::warn!("the controller `{name}` pauses, because a kind that it needs is gone"),
            },
            () = self.follow_namespaces() => tracing::info!("the controller `{name}` inits again, because other namespaces match now"),
            () = dispatch(self, &tasks, &stop, &state_invalid) => {}
        }
        *self.phase.lock() = ControllerPhase::Changing;
        stop.cancel();
        // At the end of a term the `TermDriver` aborts the hooks, since it knows how much time the lock leaves.
        if tokio::time::timeout(self.timeouts.grace_period, tasks.join()).await.is_err()
            && !term.closing().is_cancelled()
        {
            tracing::warn!(
                "aborting the hooks of the controller `{name}` that did not stop when they were cancelled"
            );
            tasks.abort();
        }
        tasks.join().await;
        self.drop_state().await;
    }

    /// Whether a namespace has started or stopped being served, and the controller has yet to react.
    pub(crate) fn has_missed_namespaces(&self) -> bool {
        let selected = self.term().caches().selected_namespaces();
        selected.is_some_and(|selected| selected.generation() != self.namespaces_seen.load(Ordering::Relaxed))
    }

    /// Wakes the keys that a namespace touches when it starts or stops being served. Completes instead if the
    /// controller has an init, which has to see the new set of namespaces.
    async fn follow_namespaces(&self) {
        let (term, caches) = (self.term(), self.term().caches());
        let Some(selected) = caches.selected_namespaces() else { return std::future::pending().await };
        loop {
            selected.until(|| self.has_missed_namespaces()).await;
            let (generation, kind) = (selected.generation(), &caches.store(selected.store).kind);
            let changed = selected.changed_since(self.namespaces_seen.load(Ordering::Relaxed));
            term.report_undecodable(|namespace| changed.iter().any(|name| Some(&**name) == namespace));
            term.queues().schedule(|scheduler| {
                scheduler.kind_changed(term.env().now(), kind, selected.store, ReadScope::State)
            });
            for namespace in &changed {
                let cause = Cause::Change(term.changed_object(kind, ObjectKey::new(None, namespace)));
                for (queue, plan) in &self.queues {
                    let keys = term
                        .keys_touching(&plan.trigger, namespace)
                        .into_iter()
                        .map(|key| QueueKey { queue: *queue, key });
                    term.queues().schedule(|scheduler| {
                        keys.for_each(|key| scheduler.wake(term.env().now(), key, cause.clone()))
                    });
                }
            }
            if self.spec.has_init {
                return;
            }
            self.namespaces_seen.store(generation, Ordering::Relaxed);
        }
    }

    /// Drops the controller's state. Its `Drop` is user code, so panics and timeouts are handled as for a hook.
    pub(super) async fn drop_state(&self) {
        let dropped = self.spec.lifecycle.drop_state(self.cx.state()).map(Ok);
        if let Err(failure) = attempt(self.spec.on_init.timeout, dropped).await {
            tracing::error!("dropping the state of the controller `{}` {failure}", self.spec.name);
        }
    }

    /// Retries an init hook until it succeeds, and then returns true. Returns false if the term ends or `give_up`
    /// completes first.
    pub(super) async fn run_init_hook(&self, stage: InitStage, give_up: impl Future<Output = ()>) -> bool {
        let (term, controller, meters) = (self.term(), self.spec.name, &self.cx.meters);
        let (hook, limits, kind, time) = match stage {
            InitStage::Elected => {
                ("on_elected", self.spec.on_elected, RunKind::Elected, &meters.elected_time)
            }
            InitStage::Init => ("on_init", self.spec.on_init, RunKind::Init, &meters.init_time),
        };
        let (began, mut give_up) = (term.env().now(), pin!(give_up));
        for number in (1..=u32::MAX).take_while(|_| !term.closing().is_cancelled()) {
            let trace =
                Trace::keyless(term.env().now(), controller, hook, number).in_member(term.member_name());
            let cluster = trace.subject.member.as_deref();
            let span = tracing::error_span!(
                "init",
                controller,
                cluster,
                hook,
                attempt = number,
                run_id = trace.number
            );
            let mut report = RunReport::begin(&self.cx, kind.clone(), trace, span.clone(), term.closing());
            let cx = report.cx.clone();
            let Err(failure) = self.try_init_hook(stage, &cx, limits.timeout).instrument(span.clone()).await
            else {
                time.set((term.env().now() - began).as_secs_f64());
                report.result = RunResult::Succeeded;
                return true;
            };
            report.result = RunResult::Failed(format!("`{hook}` {failure}"));
            drop(report);
            let shard = Some(cx.shard()).filter(|shard| shard.count > 1);
            let shard = String::from_iter(shard.map(|shard| format!(", for shard {},", shard.index)));
            let problem = format!("`{hook}` of the controller `{controller}`{shard} {failure}");
            meters.init_failures.inc();
            let mut response = failure.response(Caller::Init, term.closing().is_cancelled(), limits.backoff);
            if let Some(cluster) = term.member_cluster() {
                cluster.init_failures.lock().insert(controller, problem.clone());
                // What is wrong in one member must not stop the work in the others.
                if matches!(response, Response::Exit) && !failure.is_fatal() {
                    response = Response::Retry(limits.backoff);
                }
            } else {
                self.health.init_failed(controller, &problem);
            }
            let time_left = self.timeouts.init_deadline.saturating_sub(term.env().now() - began);
            match response {
                Response::Exit | Response::GiveUp => term.end(EndReason::Fatal(problem)),
                Response::Ignore => failure.log_ignored(&problem),
                Response::Retry(_) if time_left.is_zero() => {
                    tracing::error!("{problem}. Stepping down, so that another replica can try");
                    term.end(EndReason::StepDown);
                }
                Response::Retry(backoff) => {
                    let delay = backoff.delay(number).min(time_left);
                    span.in_scope(|| log_failure(&cx, &problem, format_args!("Trying again in {delay:.1?}")));
                    tokio::select! {
                        biased;
                        () = &mut give_up => break,
                        () = term.closing().cancelled() => {}
                        () = tokio::time::sleep(delay) => {}
                    }
                }
            }
        }
        false
    }

    async fn try_init_hook(&self, stage: InitStage, cx: &Cx, timeout: Duration) -> Result<(), HookFailure> {
        let (closing, lifecycle, _cancel) =
            (self.term().closing(), &self.spec.lifecycle, cx.cancel_on_drop());
        match stage {
            InitStage::Elected => attempt_in(cx, timeout, lifecycle.on_elected(cx)).await?,
            InitStage::Init => {
                // Init must see the controller's own earlier writes, even the writes whose reply was lost.
                let confirmed = closing.run_until_cancelled(self.confirm_writes()).await.transpose();
                confirmed.map_err(|error| HookFailure::Error(error.into()))?;
                let _serial_group = closing.run_until_cancelled(self.spec.lock_serial_group()).await;
                if closing.is_cancelled() {
                    return Err(HookFailure::Error("the term is over".into()));
                }
                prune::defer(cx, None);
                let result = attempt_in(cx, timeout, lifecycle.on_init(cx)).await;
                let pruned = prune::finish(cx, result.is_ok()).await;
                result.and(pruned.map_err(|error| HookFailure::Error(error.into())))?;
            }
        }
        match self.term().member_cluster() {
            Some(cluster) => drop(cluster.init_failures.lock().remove(self.spec.name)),
            None => self.health.init_succeeded(self.spec.name),
        }
        Ok(())
    }

    /// Waits until none of the controller's writes can land any more, and reads the objects of the unconfirmed writes.
    pub(super) async fn confirm_writes(&self) -> Result<(), ClusterError> {
        let env = self.term().env();
        for target in self.cx.pending_writes.wait_out(env).await {
            let unreported = Arc::new(Trace::keyless(env.now(), "", "", 1));
            LiveCx::new(self.cx.clone(), RunKind::Keyless, unreported, self.term().closing())
                .refresh(&target)
                .await?;
            self.cx.pending_writes.confirm(env.now(), &target);
        }
        Ok(())
    }

    /// Queues every key. The first pass also includes the groups and owners that left the caches while no replica led.
    pub(crate) fn enqueue_pass(&self, pass: Pass) {
        let term = self.term();
        for (queue, plan) in &self.queues {
            let mut keys = term.keys_of(&plan.trigger);
            if matches!(pass, Pass::First) {
                keys.extend(self.stored_groups(plan).into_iter().chain(self.uncached_owners(plan)));
            }
            term.queues().schedule(|scheduler| scheduler.enqueue_pass(term.env().now(), *queue, pass, keys));
        }
    }

    /// How many keys of the first pass gate readiness and have yet to succeed.
    pub(crate) fn unproven_keys(&self, scheduler: &Scheduler) -> usize {
        let gating = self.queues.iter().filter(|(_, plan)| plan.gates_readiness);
        gating.filter_map(|(queue, _)| Some(scheduler.queue(*queue)?.keys.load().unproven)).sum()
    }

    /// The name of a key in logs and on the status page.
    pub(crate) fn title(&self, plan: &QueuePlan, key: &ObjectKey) -> String {
        plan.title(
            &self.term().caches().store(plan.trigger.store).kind,
            key,
            self.term().member_name().as_deref(),
        )
    }

    /// The key as the history and the status page identify it. `queue` is a position among the controller's queues.
    pub(crate) fn subject(&self, queue: Option<usize>, key: ObjectKey) -> Subject {
        Subject { controller: self.spec.name, queue, key, member: self.term().member_name() }
    }

    /// A sentence for each kind that the controller is paused for.
    pub(crate) fn missing_kinds(&self) -> impl Iterator<Item = String> {
        let absent = self.informers.iter().filter(|informer| informer.presence() == Presence::Absent);
        absent.map(|informer| {
            format!("{} waits for {}, which the cluster does not serve", self.spec.name, informer.source.kind)
        })
    }

    fn presences(&self) -> Presences {
        self.informers.iter().map(|informer| informer.presence()).collect()
    }

    /// Each kind must be listed in at least one namespace, and in every namespace that is not denied.
    fn can_work_with(&self, presences: &Presences) -> bool {
        let all = || self.informers.iter().zip(presences);
        let is_listed_somewhere = |denied: &Informer| {
            all().any(|(informer, presence)| {
                informer.source == denied.source && matches!(presence, Presence::Present(_))
            })
        };
        all().all(|(informer, presence)| match presence {
            Presence::Present(_) => true,
            Presence::Denied => is_listed_somewhere(informer),
            Presence::Unknown | Presence::Absent => false,
        })
    }

    async fn presence_changed(&self, presences: &Presences) {
        let informers = self.informers.iter().zip(presences);
        let changes =
            informers.map(|(informer, then)| informer.until(|state| state.presence != *then).boxed());
        select_all(changes.chain([std::future::pending().boxed()])).await;
    }

    fn set_paused(&self, is_paused: bool) {
        for (id, _) in &self.queues {
            self.term().queues().schedule(|scheduler| scheduler.set_paused(*id, is_paused));
        }
    }
}
