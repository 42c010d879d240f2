//! A term: one unbroken period in which a replica runs a set of controllers, for all their keys or for one shard.
//!
//! A [`Term`] owns its controllers' state, its [`queues`], its tasks, and the fence that gives it the right to write.
//! [`controller`] has the part that belongs to one controller, and [`keys`] lists the keys of a queue. [`changes`]
//! connects the term to the caches. [`active`] lets code outside any term reach the running terms.
//!
//! [`writes`] tracks the writes that could still land. [`write_memory`] has what the term has learned from its writes,
//! including the [`fights`] with other writers. All terms share what is known of paced [`restarts`].
//!
//! A term at home can have [`members`], each with terms of its own. Its runs take [`turns`] to wait for a slow member.

pub(crate) mod active;
mod changes;
pub(crate) mod controller;
pub(crate) mod fights;
mod keys;
pub(crate) mod members;
pub(crate) mod queues;
pub(crate) mod restarts;
pub(crate) mod turns;
pub(crate) mod write_memory;
pub(crate) mod writes;

use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;
use tokio_util::sync::CancellationToken;

use self::write_memory::WriteMemory;
use crate::{
    cache::{Caches, Informer, StoreId},
    client::ApiClient,
    cluster::Cluster,
    election::LeaseAnnotations,
    env::{Env, TaskGroup},
    events::Recorder,
    fence::Fence,
    member::MemberCluster,
    queue::KeyFilter,
    telemetry::{Telemetry, meters::Partition},
    types::{ChangedObject, KindInfo, ObjectKey, Shard},
};

pub(crate) use self::{
    active::ActiveTerms,
    controller::{AnyState, ControllerCx, TermController},
    fights::{RepeatedWrites, WriteType},
    members::{Hindrance, ListedMember, ListedMembers, MemberStanding, MemberTable, Whereabouts},
    queues::{QueueAddress, Queues},
    write_memory::{LastWrite, Notes},
    writes::{PendingWrite, PendingWrites},
};

/// What all the terms of one process share, for one cluster.
pub(crate) struct Replica {
    pub(crate) cluster: Cluster,
    pub(crate) telemetry: Arc<Telemetry>,
    pub(crate) active_terms: Arc<ActiveTerms>,
    /// The field managers of all the operator's controllers.
    pub(crate) managers: Vec<Arc<str>>,
    /// The names of the CRDs that the operator defines.
    pub(crate) own_crds: Vec<String>,
    /// Whether `--shards` is above 1.
    pub(crate) is_sharded: bool,
    pub(crate) restart_limit: Option<Arc<restarts::RestartLimit>>,
    /// The runtime on which hooks run. In `Operator::main` the supervisor has another runtime, so that no hook can
    /// block the supervisor.
    pub(crate) hook_runtime: Handle,
    /// Present if the cluster is a member, and not the operator's own.
    pub(crate) member: Option<MemberSite>,
}

/// A member cluster, and the term at home that works in it.
pub(crate) struct MemberSite {
    pub(crate) cluster: Arc<MemberCluster>,
    pub(crate) home: Arc<Term>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum EndReason {
    Shutdown,
    Lost,
    StepDown,
    /// The term's shard goes to another replica.
    Moved,
    Fatal(String),
}

/// Which of a replica's terms a term is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum TermRole {
    /// The leader's term, or the only term of an operator that needs no leader.
    Main,
    EveryReplica,
    Shard(Shard),
    /// The term of the controllers that run in each member cluster, for one member.
    Member,
    /// The term through which the hooks at home reach one member. It has no keys, and wakes those at home.
    Remote,
}

impl TermRole {
    pub(crate) fn shard(self) -> Shard {
        if let Self::Shard(shard) = self { shard } else { Shard::default() }
    }
}

/// What gives a term the right to work.
pub(crate) struct Mandate {
    pub(crate) role: TermRole,
    pub(crate) fence: Arc<Fence>,
    /// The annotations of the Lease that the fence follows. `None` without an election.
    pub(crate) annotations: Option<Arc<LeaseAnnotations>>,
    /// A client that sends nothing once that Lease may have expired. The shards of one replica share it.
    pub(crate) api: ApiClient,
}

impl Replica {
    /// Whether the operator's own CRDs have this kind.
    pub(crate) fn defines(&self, kind: &KindInfo) -> bool {
        self.own_crds.iter().any(|name| name.split_once('.') == Some((&kind.plural, &kind.group)))
    }

    /// The same process, as it works in a member cluster.
    pub(crate) fn in_member(&self, cluster: Cluster, site: MemberSite) -> Self {
        Self {
            cluster,
            telemetry: self.telemetry.clone(),
            active_terms: self.active_terms.clone(),
            managers: self.managers.clone(),
            own_crds: self.own_crds.clone(),
            is_sharded: self.is_sharded,
            restart_limit: None,
            hook_runtime: self.hook_runtime.clone(),
            member: Some(site),
        }
    }

    /// Returns the mandate of a term that has a client of its own.
    pub(crate) fn mandate(
        &self,
        role: TermRole,
        fence: Arc<Fence>,
        annotations: Option<Arc<LeaseAnnotations>>,
    ) -> Result<Mandate, String> {
        Ok(Mandate { role, api: self.client_for_hooks(fence.clone())?, fence, annotations })
    }

    /// Returns a client for the work under a Lease that has just been acquired.
    pub(crate) fn client_for_hooks(&self, fence: Arc<Fence>) -> Result<ApiClient, String> {
        // With a proxy the client has a task, which must not run on the runtime of the watches.
        let _entered = self.hook_runtime.enter();
        self.cluster.forget_schemas();
        let mut api = self.cluster.connector.fenced_client(fence)?;
        api.responsiveness = self.member.as_ref().map(|site| site.cluster.responsiveness.clone());
        Ok(api)
    }
}

pub(crate) struct Term {
    replica: Arc<Replica>,
    mandate: Mandate,
    controllers: Vec<TermController>,
    /// The informers that this term keeps running, and proves current before init.
    informers: Vec<Arc<Informer>>,
    filter: KeyFilter,
    queues: Queues,
    tasks: TaskGroup,
    recorder: Recorder,
    memory: Mutex<WriteMemory>,
    /// Present if a controller of this term uses member clusters.
    members: Option<MemberTable>,
    /// Cancelled when the term takes no new work.
    closing: CancellationToken,
    end_reason: Mutex<Option<EndReason>>,
}

impl Term {
    pub(crate) fn new(
        replica: &Arc<Replica>,
        controllers: Vec<TermController>,
        queues: Queues,
        mandate: Mandate,
    ) -> Arc<Self> {
        let Cluster { connector, caches, .. } = &replica.cluster;
        let selected = caches.selected_namespaces().cloned();
        let stores = controllers.iter().flat_map(|controller| &controller.stores);
        let term = Arc::new(Self {
            members: controllers.iter().any(|controller| controller.uses_members).then(MemberTable::default),
            replica: replica.clone(),
            informers: caches.informers_for_hooks(stores),
            controllers,
            filter: KeyFilter {
                shard: mandate.role.shard(),
                watched: caches.namespaces.watched.clone(),
                selected,
            },
            mandate,
            queues,
            tasks: TaskGroup::new(&connector.env, replica.hook_runtime.clone(), "runs the controllers"),
            recorder: Recorder::new(connector.env.clone()),
            memory: Mutex::default(),
            closing: CancellationToken::new(),
            end_reason: Mutex::default(),
        });
        if term.role() != TermRole::Remote {
            replica.active_terms.add(&term);
        }
        term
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
        &self.mandate.api.env
    }

    pub(crate) fn api(&self) -> &ApiClient {
        &self.mandate.api
    }

    pub(crate) fn fence(&self) -> &Fence {
        &self.mandate.fence
    }

    pub(crate) fn role(&self) -> TermRole {
        self.mandate.role
    }

    pub(crate) fn annotations(&self) -> Option<&LeaseAnnotations> {
        self.mandate.annotations.as_deref()
    }

    pub(crate) fn shared_annotations(&self) -> Option<Arc<LeaseAnnotations>> {
        self.mandate.annotations.clone()
    }

    pub(crate) fn filter(&self) -> &KeyFilter {
        &self.filter
    }

    pub(crate) fn informers(&self) -> &[Arc<Informer>] {
        &self.informers
    }

    /// The queues of the keys that work through this term.
    pub(crate) fn queues(&self) -> &Queues {
        if self.role() == TermRole::Remote { &self.home().queues } else { &self.queues }
    }

    pub(crate) fn stores_of(&self, position: usize) -> &[StoreId] {
        &self.controllers[position].stores
    }

    pub(crate) fn controllers(&self) -> &[TermController] {
        &self.controllers
    }

    pub(crate) fn members(&self) -> Option<&MemberTable> {
        self.members.as_ref()
    }

    /// The member cluster that this term works in, or `None` at home.
    pub(crate) fn member_cluster(&self) -> Option<&Arc<MemberCluster>> {
        self.replica.member.as_ref().map(|site| &site.cluster)
    }

    pub(crate) fn member_name(&self) -> Option<Arc<str>> {
        self.member_cluster().map(|cluster| cluster.name())
    }

    /// The term in the operator's own cluster that this term belongs to, which may be this term itself.
    pub(crate) fn home(&self) -> &Self {
        self.replica.member.as_ref().map_or(self, |site| &site.home)
    }

    /// The member cluster, if the keys that work through this term are in another cluster.
    pub(crate) fn remote_cluster(&self) -> Option<&Arc<MemberCluster>> {
        self.member_cluster().filter(|_| self.role() == TermRole::Remote)
    }

    /// The ID by which the scheduler knows one of this term's stores.
    pub(crate) fn scheduled_id(&self, store: StoreId) -> StoreId {
        self.remote_cluster().map_or(store, |cluster| store.in_member(cluster.number))
    }

    /// Names one of this term's objects as the cause of a run.
    pub(crate) fn changed_object(&self, kind: &Arc<KindInfo>, key: ObjectKey) -> ChangedObject {
        ChangedObject {
            kind: kind.clone(),
            key,
            member: self.remote_cluster().map(|cluster| cluster.name()),
            is_gone: false,
        }
    }

    pub(crate) fn partition(&self) -> Option<Partition> {
        match self.role() {
            TermRole::Shard(shard) if shard.count > 1 => {
                Some(Partition { number: shard.index, member: None })
            }
            TermRole::Member => self
                .member_cluster()
                .map(|cluster| Partition { number: cluster.number, member: Some(cluster.name()) }),
            _ => None,
        }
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
        self.members.iter().for_each(|table| drop(table.replace(None)));
        self.controllers.iter().for_each(TermController::retire);
        let _dropped_after_the_lock = std::mem::take(&mut *self.memory());
    }
}
