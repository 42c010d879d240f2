//! A term: one unbroken period in which a replica runs a set of controllers.
//!
//! A [`Term`] owns its controllers' state, its [`queues`], its tasks, and the fence that gives it the right to write.
//! [`controller`] has the part that belongs to one controller, and [`keys`] lists the keys of a queue. [`changes`]
//! connects the term to the caches. [`active`] lets code outside any term reach the running terms.
//!
//! [`writes`] tracks the writes that could still land. [`write_memory`] has what the term has learned from its writes,
//! including the [`fights`] with other writers.

pub(crate) mod active;
mod changes;
pub(crate) mod controller;
pub(crate) mod fights;
mod keys;
pub(crate) mod queues;
pub(crate) mod write_memory;
pub(crate) mod writes;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::write_memory::WriteMemory;
use crate::{
    cache::{Caches, Informer},
    client::ApiClient,
    cluster::Cluster,
    election::StoredGroups,
    env::{Env, TaskGroup},
    events::Recorder,
    fence::Fence,
    queue::KeyFilter,
    telemetry::Telemetry,
};

pub(crate) use self::{
    active::ActiveTerms,
    controller::{AnyState, ControllerCx, TermController},
    fights::{RepeatedWrites, WriteType},
    queues::{QueueAddress, Queues},
    write_memory::{LastWrite, Notes},
    writes::{PendingWrite, PendingWrites},
};

/// What all the terms of one process share.
pub(crate) struct Replica {
    pub(crate) cluster: Cluster,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) active_terms: Arc<ActiveTerms>,
    /// The field managers of all the operator's controllers.
    pub(crate) managers: Vec<Arc<str>>,
    /// The names of the CRDs that the operator defines.
    pub(crate) own_crds: Vec<String>,
    /// The runtime on which hooks run. In `Operator::main` the supervisor has another runtime, so that no hook can
    /// block the supervisor.
    pub(crate) hook_runtime: Handle,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EndReason {
    Shutdown,
    Lost,
    StepDown,
    Fatal(String),
}

pub(crate) struct Term {
    replica: Arc<Replica>,
    /// A client that sends nothing once the fence has closed.
    api: ApiClient,
    fence: Arc<Fence>,
    /// The keys of groups that are stored on the Lease. `None` without an election.
    stored_groups: Option<Arc<StoredGroups>>,
    /// Whether this is the leader's term, or the only term of an operator that needs no leader.
    is_main: bool,
    controllers: Vec<TermController>,
    /// The informers that this term keeps running, and proves current before init.
    informers: Vec<Arc<Informer>>,
    filter: KeyFilter,
    queues: Queues,
    tasks: TaskGroup,
    recorder: Recorder,
    memory: Mutex<WriteMemory>,
    /// Cancelled when the term takes no new work.
    closing: CancellationToken,
    end_reason: Mutex<Option<EndReason>>,
}

impl Term {
    pub(crate) fn new(
        replica: &Arc<Replica>,
        controllers: Vec<TermController>,
        queues: Queues,
        fence: Arc<Fence>,
        stored_groups: Option<Arc<StoredGroups>>,
        is_main: bool,
    ) -> Result<Arc<Self>, String> {
        let Cluster { connector, caches, .. } = &replica.cluster;
        // The client's connections must run on the hooks' runtime, and not on the runtime of the watches.
        let _entered = replica.hook_runtime.enter();
        let term = Arc::new(Self {
            replica: replica.clone(),
            api: connector.fenced_client(fence.clone())?,
            fence,
            stored_groups,
            is_main,
            informers: caches.informers_of(controllers.iter().flat_map(|controller| &controller.stores)),
            controllers,
            filter: KeyFilter { watched: caches.namespaces.watched.clone() },
            queues,
            tasks: TaskGroup::new(&connector.env, replica.hook_runtime.clone(), "runs the controllers"),
            recorder: Recorder::new(connector.env.clone()),
            memory: Mutex::default(),
            closing: CancellationToken::new(),
            end_reason: Mutex::default(),
        });
        replica.cluster.forget_schemas();
        replica.active_terms.add(&term);
        Ok(term)
    }

    pub(crate) fn replica(&self) -> &Replica {
        &self.replica
    }

    pub(crate) fn cluster(&self) -> &Cluster {
        &self.replica.cluster
    }

    pub(crate) fn caches(&self) -> &Caches {
        &self.replica.cluster.caches
    }

    pub(crate) fn telemetry(&self) -> &Telemetry {
        &self.replica.telemetry
    }

    pub(crate) fn env(&self) -> &Env {
        &self.api.env
    }

    pub(crate) fn api(&self) -> &ApiClient {
        &self.api
    }

    pub(crate) fn fence(&self) -> &Fence {
        &self.fence
    }

    pub(crate) fn stored_groups(&self) -> Option<&StoredGroups> {
        self.stored_groups.as_deref()
    }

    pub(crate) fn informers(&self) -> &[Arc<Informer>] {
        &self.informers
    }

    pub(crate) fn queues(&self) -> &Queues {
        &self.queues
    }

    pub(crate) fn tasks(&self) -> &TaskGroup {
        &self.tasks
    }

    pub(crate) fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// Locks the write memory. No other lock may be taken while the guard is held.
    pub(crate) fn memory(&self) -> MutexGuard<'_, WriteMemory> {
        self.memory.lock()
    }

    pub(crate) fn closing(&self) -> &CancellationToken {
        &self.closing
    }

    /// Why the term is ending, if it is. The result is a lock guard, and [`end`](Self::end) blocks while it is held.
    pub(crate) fn end_reason(&self) -> impl std::ops::Deref<Target = Option<EndReason>> {
        self.end_reason.lock()
    }

    /// Begins to end the term. The first reason is kept, except that the first fatal error replaces any other reason.
    pub(crate) fn end(&self, reason: EndReason) {
        let is_fatal = |reason: &EndReason| matches!(reason, EndReason::Fatal(_));
        let mut current = self.end_reason.lock();
        if current.as_ref().is_none_or(|first| is_fatal(&reason) && !is_fatal(first)) {
            *current = Some(reason);
        }
        drop(current);
        self.closing.cancel();
    }

    /// Stops listening for changes, and frees what the term holds. Dropping the term would not be enough, because a
    /// context that a user has kept also keeps the term.
    pub(crate) fn retire(&self) {
        self.caches().unsubscribe(self);
        self.replica.active_terms.remove(self);

        self.queues.clear();
        self.controllers.iter().for_each(TermController::retire);
        let _dropped_after_the_lock = std::mem::take(&mut *self.memory());
    }
}
