//! The context for live reads and writes, which every hook has.

mod lookup;
mod notes;
mod unseen;

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use k8s_openapi::jiff::Timestamp;
use parking_lot::{Mutex, MutexGuard};
use tokio_util::sync::CancellationToken;

use super::{
    child_log::{ChildLog, Unseen},
    reader::{AnyCx, Reader},
    visit::Visit,
};
use crate::{
    cache::{NamespaceStanding, Record},
    client::ApiClient,
    env::Env,
    member::Member,
    queue::{ActiveRun, RunId, Scheduler, WorkItem, WriteTarget},
    telemetry::{ControllerMeters, Trace},
    term::{AnyState, ControllerCx, EndReason, PendingWrite, PendingWrites, Term, TermRole},
    types::{HashMap, KindInfo, ObjectKey, Shard},
};

/// What kind of run a context belongs to.
#[derive(Clone)]
pub(crate) enum RunKind {
    /// `#[on_elected]`, when the caches may be empty or behind.
    Elected,
    Init,
    /// A task, or the runtime's own work.
    Keyless,
    Keyed(RunId, WorkItem),
}

struct RunState {
    controller: ControllerCx,
    run_kind: RunKind,
    trace: Arc<Trace>,
    cancel: CancellationToken,
    stale: AtomicBool,
    /// Whether the run's object is being deleted.
    is_finalizing: AtomicBool,
    /// Whether the namespace of the run's key had already stopped matching the selector when the run began.
    began_retired: bool,
    /// Whether a read has left out an object, because its namespace no longer matches the selector.
    has_missed_retired: AtomicBool,
    /// By UID, the replies to this run's status writes.
    statuses: Mutex<HashMap<Box<str>, Arc<Record>>>,
    /// The children that the current hook has written. Present only while a hook runs whose pruning is deferred until
    /// the hook returns.
    children: Mutex<Option<ChildLog>>,
    unseen: Mutex<Vec<Unseen>>,
    /// The first child that the run wanted to write and had to leave as it was, with the reason.
    unwritten: Mutex<Option<String>>,
    /// What the hook has set in its own object's status. Present only for a hook with `ready_condition`.
    own_status: Mutex<Option<StatusParts>>,
    /// Whether the hook that runs is the key's last, so that nothing would undo a write that lands after it.
    is_last_hook: AtomicBool,
    keeps_data: AtomicBool,
    /// Present in the context that a closure gets for a member cluster.
    visit: Option<Box<Visit>>,
}

/// The parts of one object's status that both a hook and `ready_condition` can set.
pub(crate) struct StatusParts {
    pub(crate) uid: Box<str>,
    pub(crate) condition_types: Vec<String>,
    pub(crate) has_observed_generation: bool,
}

/// The context of one run of a hook. It allows live reads and writes, but no cached reads.
///
/// `#[on_elected]` gets a `LiveCx`, because that hook runs before the caches are current. The other hooks of a term get
/// a [`Cx`](crate::Cx), which can be used wherever a `LiveCx` is expected.
///
/// A clone can be moved into a spawned task, and can write for as long as its term lasts.
///
/// ```
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_core::prelude::*;
///
/// #[derive(Controller)]
/// struct Defaults {
///     #[handle(verbs = [get, create], own_namespace)]
///     configs: Writer<ConfigMap>,
/// }
///
/// #[hooks]
/// impl Defaults {
///     #[on_elected]
///     async fn install(&self, cx: &LiveCx) -> Result<()> {
///         let mut settings = ConfigMap::default();
///         settings.metadata.name = Some("settings".into());
///         settings.metadata.namespace = Some(cx.operator_namespace().into());
///         self.configs.create_if_absent(cx, settings).await?;
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone)]
pub struct LiveCx(Arc<RunState>);

impl LiveCx {
    /// The number of this attempt: 1, plus the failures since the hook last succeeded.
    pub fn attempt(&self) -> u32 {
        self.0.trace.attempt
    }

    /// Completes when this run should stop: the term is ending, the controller pauses, or the run is over.
    ///
    /// A hook that ignores this is dropped at its next `.await` once the grace period has passed.
    pub fn cancelled(&self) -> impl Future<Output = ()> + Send + 'static + use<> {
        self.0.cancel.clone().cancelled_owned()
    }

    /// Whether [`cancelled`](Self::cancelled) has completed.
    pub fn is_cancelled(&self) -> bool {
        self.0.cancel.is_cancelled()
    }

    /// Whether this replica certainly still holds the lock. The same check is made before every write.
    ///
    /// Call this just before acting on an outside system. Without leader election, the result is true for as long as
    /// the term lasts.
    pub fn holds_lock(&self) -> bool {
        self.term().fence().is_open()
    }

    /// A number that is larger in each term than in every earlier term, on any replica.
    ///
    /// An outside system is safe from a deposed leader if it refuses tokens below the largest token that it has seen.
    /// Returns `None` without leader election. In a `sharded` controller, only the tokens for one key are in order.
    pub fn fencing_token(&self) -> Option<u64> {
        self.term().fence().token()
    }

    /// Ends the term: running hooks finish, the lock is released, and another replica may take it.
    ///
    /// When called from work that runs on every replica, this ends the leader's term if this replica leads, and
    /// otherwise does nothing. When called for a shard, the replica gives up all its shards, and then joins again.
    pub fn step_down(&self) {
        match self.term().role() {
            _ if self.term().closing().is_cancelled() => {}
            TermRole::Shard(_) => self.term().end(EndReason::StepDown),
            _ => self.term().replica().active_terms.step_down(),
        }
    }

    /// The shard that this hook runs for. Init uses it to build the state of only that shard's keys.
    ///
    /// If the controller is not `sharded`, or `--shards` is 1, there is one shard, which contains every key.
    pub fn shard(&self) -> Shard {
        self.term().role().shard()
    }

    /// The member cluster that this context reaches, or `None` for the operator's own cluster.
    ///
    /// In a controller with `each_member`, a change to the member's labels runs the key again.
    pub fn member(&self) -> Option<Member> {
        if let Some(visit) = self.visit() {
            return Some(visit.member.clone());
        }
        let cluster = self.term().member_cluster()?;
        self.depend_on_member(&cluster.uid);
        Some(cluster.member())
    }

    /// The time of day. Unlike the system's clock, it follows a test that advances time.
    pub fn now(&self) -> Timestamp {
        self.env().wall_time()
    }

    /// The operator's own namespace, where its lock lives.
    pub fn operator_namespace(&self) -> &str {
        &self.term().caches().namespaces.own
    }

    pub(crate) fn new(
        controller: ControllerCx,
        run_kind: RunKind,
        trace: Arc<Trace>,
        parent: &CancellationToken,
    ) -> Self {
        let (stale, statuses, children, unseen, unwritten, own_status) = Default::default();
        let cancel = parent.child_token();
        let began_retired = match (&run_kind, controller.term.caches().selected_namespaces()) {
            (RunKind::Keyed(run, _), Some(selected)) => {
                run.queue_key.key.namespace().map(|name| selected.standing(name))
                    == Some(NamespaceStanding::Retired)
            }
            _ => false,
        };
        Self(Arc::new(RunState {
            began_retired,
            controller,
            run_kind,
            trace,
            cancel,
            stale,
            is_finalizing: AtomicBool::new(false),
            has_missed_retired: AtomicBool::new(false),
            statuses,
            children,
            unseen,
            unwritten,
            own_status,
            is_last_hook: AtomicBool::new(false),
            keeps_data: AtomicBool::new(false),
            visit: None,
        }))
    }

    /// Returns the context with which this run works in a member cluster, through `term`.
    pub(super) fn visiting(&self, term: Arc<Term>, visit: Visit) -> Self {
        let controller = ControllerCx { term, position: self.position() };
        let mut cx = Self::new(controller, self.0.run_kind.clone(), self.0.trace.clone(), &self.0.cancel);
        Arc::get_mut(&mut cx.0)
            .into_iter()
            .zip([visit])
            .for_each(|(state, visit)| state.visit = Some(Box::new(visit)));
        cx
    }

    pub(crate) fn visit(&self) -> Option<&Visit> {
        self.0.visit.as_deref()
    }

    /// The context of the hook itself, even inside a closure that works in a member cluster.
    pub(crate) fn home(&self) -> &Self {
        self.visit().map_or(self, |visit| &visit.home)
    }

    pub(super) fn position(&self) -> usize {
        self.0.controller.position
    }

    /// The client for the cluster that this context reaches.
    pub(crate) fn api(&self) -> &ApiClient {
        self.visit().map_or(self.term().api(), |visit| &visit.api)
    }

    /// Makes a teardown through this context spare the children that hold data.
    pub(crate) fn keep_data(&self) {
        self.0.keeps_data.store(true, Ordering::Relaxed);
    }

    pub(crate) fn keeps_data(&self) -> bool {
        self.0.keeps_data.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_last_hook(&self) {
        self.0.is_last_hook.store(true, Ordering::Relaxed);
    }

    pub(super) fn is_last_hook(&self) -> bool {
        self.0.is_last_hook.load(Ordering::Relaxed)
    }

    pub(crate) fn trace(&self) -> &Trace {
        &self.0.trace
    }

    pub(crate) fn meters(&self) -> &ControllerMeters {
        &self.0.controller.meters
    }

    pub(crate) fn term(&self) -> &Term {
        &self.0.controller.term
    }

    pub(crate) fn env(&self) -> &Env {
        self.term().env()
    }

    pub(crate) fn state(&self) -> Option<AnyState> {
        self.0.controller.state()
    }

    pub(crate) fn manager(&self) -> &Arc<str> {
        &self.0.controller.manager
    }

    pub(crate) fn pending_writes(&self) -> &PendingWrites {
        &self.0.controller.pending_writes
    }

    /// Counts a write of this run as [in flight](PendingWrites::begin).
    pub(crate) fn begin_write(&self, kind: &Arc<KindInfo>, key: &ObjectKey) -> PendingWrite {
        let queue_key = self.keyed().map(|(run, _)| &run.queue_key);
        self.pending_writes().begin(queue_key, self.visit().map(Visit::end), WriteTarget::new(kind, key))
    }

    pub(crate) fn children(&self) -> MutexGuard<'_, Option<ChildLog>> {
        self.visit().map_or(&self.0.children, |visit| &visit.children).lock()
    }

    pub(crate) fn unwritten(&self) -> MutexGuard<'_, Option<String>> {
        self.0.unwritten.lock()
    }

    pub(crate) fn own_status(&self) -> MutexGuard<'_, Option<StatusParts>> {
        self.0.own_status.lock()
    }

    pub(super) fn is_init(&self) -> bool {
        matches!(self.0.run_kind, RunKind::Init)
    }

    pub(crate) fn keyed(&self) -> Option<(&RunId, &WorkItem)> {
        match &self.0.run_kind {
            RunKind::Keyed(run, item) => Some((run, item)),
            RunKind::Elected | RunKind::Init | RunKind::Keyless => None,
        }
    }

    /// Calls `act` with the scheduler locked. Does nothing in a run that has no key.
    pub(crate) fn schedule(&self, act: impl FnOnce(&mut Scheduler, &RunId)) {
        if let Some((run, _)) = self.keyed() {
            self.term().queues().schedule(|scheduler| act(scheduler, run));
        }
    }

    /// Calls `act` with the scheduler's state of this run. Does nothing if the run has no key or has finished.
    pub(crate) fn with_run<T>(&self, act: impl FnOnce(&mut ActiveRun) -> T) -> Option<T> {
        let (id, _) = self.keyed()?;
        self.term().queues().schedule(|scheduler| scheduler.run(id).map(act))
    }

    pub(crate) async fn unless_cancelled<T>(&self, work: impl Future<Output = T>) -> Option<T> {
        self.0.cancel.run_until_cancelled(work).await
    }

    /// Returns a guard that cancels the run when the guard is dropped.
    pub(crate) fn cancel_on_drop(&self) -> tokio_util::sync::DropGuard {
        self.0.cancel.clone().drop_guard()
    }

    pub(crate) fn has_postponed_a_write(&self) -> bool {
        self.with_run(|run| run.has_postponed()) == Some(true)
    }

    pub(crate) fn mark_stale(&self) {
        self.home().0.stale.store(true, Ordering::Relaxed);
    }

    pub(crate) fn is_stale(&self) -> bool {
        self.home().0.stale.load(Ordering::Relaxed)
    }

    pub(crate) fn mark_finalizing(&self) {
        self.0.is_finalizing.store(true, Ordering::Relaxed);
    }

    /// Whether the run may read and write in a namespace that is not served. A finalizer must see every object that it
    /// may have to clean up or wait for. A run that is under way when its own namespace leaves may finish.
    pub(super) fn reaches_into(&self, namespace: &str, standing: NamespaceStanding) -> bool {
        let is_own = || self.keyed().is_some_and(|(run, _)| run.queue_key.key.namespace() == Some(namespace));
        match standing {
            NamespaceStanding::Served => true,
            NamespaceStanding::Retired if self.0.is_finalizing.load(Ordering::Relaxed) => true,
            NamespaceStanding::Retired => is_own() && !self.0.began_retired,
            NamespaceStanding::Missing => is_own(),
            NamespaceStanding::Foreign => false,
        }
    }

    pub(super) fn note_missed_retired(&self) {
        self.0.has_missed_retired.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_missed_retired(&self) -> bool {
        self.home().0.has_missed_retired.load(Ordering::Relaxed)
    }

    pub(crate) fn note_status(&self, reply: Arc<Record>) {
        if self.keyed().is_some() {
            self.0.statuses.lock().insert(reply.uid.clone(), reply);
        }
    }

    pub(crate) fn status_written(&self, uid: &str) -> Option<Arc<Record>> {
        self.0.statuses.lock().get(uid).cloned()
    }
}

impl AnyCx for LiveCx {
    fn reader(&self) -> Reader<'_> {
        Reader { caches: self.term().caches(), api: self.api(), run: Some(self) }
    }
}

impl fmt::Debug for LiveCx {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("LiveCx").field("manager", self.manager()).finish_non_exhaustive()
    }
}
