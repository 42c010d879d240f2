//! A real cluster for one test, and the operator on it.
//!
//! The [`builder`] gets a local control plane or an [`existing`] cluster. The [`fleet`] holds the operator's replicas,
//! each of which runs under a service [`account`] and has its [`webhooks`] set up. The methods that a test then calls
//! are in [`objects`], [`waiting`] and [`settle`]. A cluster can have [`members`]. In a simulation, a [`World`] takes
//! the place of the servers.

mod account;
pub(crate) mod builder;
mod existing;
pub(crate) mod fleet;
mod foreign;
mod garbage;
pub(crate) mod members;
mod objects;
mod settle;
pub(crate) mod waiting;
mod webhooks;
pub(crate) mod writes;

use std::{
    collections::HashMap,
    fmt,
    path::{Path, PathBuf},
    process::Command,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use kube::{Client, Config};
use parking_lot::Mutex;

use self::{
    builder::{ClusterBuilder, Rules},
    existing::Visit,
    fleet::Fleet,
    members::MemberCluster,
    webhooks::Webhooks,
    writes::WriteLog,
};
use crate::{
    control_plane::{Backup, ControlPlane, pool::Loan},
    error::{Error, Result},
    kubeconfig::Access,
    naming::Territory,
    objects::Objects,
    process::{Process, Signal},
    proxy::{
        Traffic,
        faults::{ActiveFault, Fault, Faults},
        requests::{Request, Requests},
    },
    replica::subject::{Subject, aim},
    sandbox::Sandbox,
    simulation::world::World,
};

/// A real etcd and kube-apiserver that one test has to itself, and the operator on them.
///
/// The cluster has no nodes, so no pod ever runs. The operator has only the RBAC rights that its fields and hooks
/// imply, and the test fails if a request needs any other right. The operator's requests pass through a proxy, which
/// counts them and injects faults.
///
/// ```no_run
/// use k8s_openapi::api::core::v1::ConfigMap;
/// use operator_testing::{Cluster, Fault, Requests};
///
/// # fn operator() -> operator_core::Operator { operator_core::Operator::new("directory") }
/// # async fn example() -> operator_testing::Result {
/// let cluster = Cluster::start(operator).await?;
/// let _lost = cluster.inject_once(Requests::writes().of::<ConfigMap>(), Fault::LoseReply);
/// cluster.settle().await?;
/// assert!(cluster.has::<ConfigMap>("directory").await?);
/// # Ok(())
/// # }
/// ```
///
/// A local cluster leaves no process or file behind, even if the test process is killed. On an existing cluster, a
/// killed test leaves its objects behind.
///
/// The cluster that a [`Simulation`](crate::Simulation) passes to its scenario is a model in memory. It has no address
/// and no files, so the methods that need those fail.
pub struct Cluster {
    /// Dropped first, so that no replica writes to the control plane after another test may have taken it over.
    fleet: Arc<Fleet>,
    members: Mutex<Vec<MemberCluster>>,
    /// The options that the members get too.
    setup: ClusterBuilder,
    webhooks: Webhooks,
    pub(crate) rules: Rules,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) objects: Objects,
    writes: Arc<WriteLog>,
    collects_garbage: bool,
    pub(crate) territory: Territory,
    /// The names of the CRDs that this test has installed.
    installed: Mutex<Vec<String>>,
    /// On an existing cluster, the names of the CRDs that did not exist before this test installed them.
    created_crds: Mutex<Vec<String>>,
    /// The ServiceAccount token for each set of roles. The key is the roles as JSON.
    accounts: tokio::sync::Mutex<HashMap<String, String>>,
    has_shown_logs: AtomicBool,
    are_servers_frozen: AtomicBool,
    client: Client,
    /// `None` in a simulation.
    endpoint: Option<Endpoint>,
    host: Host,
}

/// How programs reach a real API server, and where they keep their files.
struct Endpoint {
    access: Access,
    config: Config,
    kubeconfig: PathBuf,
    sandbox: Sandbox,
}

enum Host {
    Local(Loan),
    Existing { _visit: Visit },
    AsFound,
    InMemory(Arc<World>),
}

impl Cluster {
    /// Starts a cluster, installs the CRDs of `operator`, and starts one replica of the operator.
    pub async fn start(operator: impl Into<Subject>) -> Result<Self> {
        Self::builder().operator(operator).start().await
    }

    /// Returns a builder, for a cluster with other options or with no operator running yet.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// The namespace for objects that do not name one. It is `default`, or on an existing cluster a new namespace.
    pub fn namespace(&self) -> &str {
        &self.territory.own
    }

    /// Returns a client with full permissions. Its requests bypass the proxy, so they are not counted and get no
    /// faults.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// Returns the configuration of [`client`](Self::client).
    #[track_caller]
    pub fn config(&self) -> Config {
        self.endpoint_or_panic().config.clone()
    }

    /// The path of a kubeconfig file with the configuration of [`client`](Self::client), for use as `KUBECONFIG`.
    #[track_caller]
    pub fn kubeconfig(&self) -> &Path {
        &self.endpoint_or_panic().kubeconfig
    }

    /// A private folder that is removed when the cluster is dropped.
    #[track_caller]
    pub fn folder(&self) -> &Path {
        self.endpoint_or_panic().sandbox.folder()
    }

    /// Starts another program, such as kubectl, which is killed at the latest when the cluster is dropped. The
    /// program's output is kept as its log. `KUBECONFIG` points to this cluster, unless `command` sets that variable.
    pub fn spawn(&self, mut command: Command) -> Result<Process> {
        let Endpoint { kubeconfig, sandbox, .. } = self.endpoint()?;
        aim(&mut command, Some(kubeconfig));
        sandbox.spawn(command)
    }

    /// Returns the operator's requests so far that match `requests`, oldest first.
    pub fn requests(&self, requests: Requests) -> Vec<Request> {
        self.traffic.requests(&requests)
    }

    /// Counts the operator's requests so far that match `requests`.
    pub fn count(&self, requests: Requests) -> usize {
        self.traffic.count(&requests)
    }

    /// Counts the watches that match `requests`, that the API server has accepted, and that are still open.
    pub fn open_watches(&self, requests: Requests) -> usize {
        self.traffic.open_watches(&requests)
    }

    /// Applies `fault` to every request that matches `requests`, until the returned guard is dropped.
    pub fn inject(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.traffic.faults.inject(requests, fault, Faults::EVERY)
    }

    /// Applies `fault` only to the next request that matches `requests`. As with [`inject`](Self::inject), dropping the
    /// returned guard ends the fault.
    pub fn inject_once(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.traffic.faults.inject(requests, fault, 0..1)
    }

    /// Ends each open watch that matches `requests` with a 410, as if its resource version had become too old. Any
    /// events that a fault is holding back are lost.
    pub fn expire_watches(&self, requests: Requests) {
        self.traffic.expire_watches(&requests);
    }

    /// Kills etcd and the API server, and starts them again on the same ports and data.
    pub async fn restart_servers(&self) -> Result {
        match self.world() {
            Some(world) => world.model.compact(true),
            None => self.through_outage(self.plane()?.restart()).await?,
        }
        Ok(())
    }

    /// Stops etcd and the API server with SIGSTOP, until [`thaw_servers`](Self::thaw_servers). They still accept
    /// connections, and work off the requests when they are thawed. The test's own requests hang too.
    pub fn freeze_servers(&self) -> Result {
        self.signal_servers(Signal::Freeze)
    }

    /// Ends [`freeze_servers`](Self::freeze_servers).
    pub fn thaw_servers(&self) -> Result {
        self.signal_servers(Signal::Thaw)
    }

    fn signal_servers(&self, signal: Signal) -> Result {
        match self.world() {
            Some(world) => world.set_frozen(signal == Signal::Freeze),
            None => self.plane()?.signal(signal),
        }
        self.are_servers_frozen.store(signal == Signal::Freeze, Relaxed);
        Ok(())
    }

    /// Whether the test has frozen the servers, or has a fault in force that affects more than one request.
    fn has_a_lasting_fault(&self) -> bool {
        self.are_servers_frozen.load(Relaxed) || !self.traffic.faults.describe().is_empty()
    }

    /// Copies etcd's data. The servers are stopped for the copy, and then restarted.
    pub async fn back_up(&self) -> Result<Backup> {
        self.through_outage(self.plane()?.back_up()).await
    }

    /// Restarts the servers on the data in `backup`, so that resource versions go backwards.
    pub async fn restore(&self, backup: &Backup) -> Result {
        self.through_outage(self.plane()?.restore(backup)).await?;
        self.writes.forget_marks();
        Ok(())
    }

    /// For benchmarks: writes complete objects directly into etcd, which is many times quicker than using the API
    /// server. `resource` is the objects' `group/plural`, or only the plural for a core kind.
    #[doc(hidden)]
    pub async fn plant(&self, resource: &str, objects: impl Iterator<Item = serde_json::Value>) -> Result {
        self.plane()?.plant(resource, objects).await
    }

    async fn through_outage<T>(&self, outage: impl Future<Output = Result<T>>) -> Result<T> {
        *self.traffic.trusted_from.lock() = Some(Instant::now() + Duration::from_hours(24));
        let result = outage.await;
        *self.traffic.trusted_from.lock() = Some(Instant::now());
        result
    }

    fn world(&self) -> Option<&Arc<World>> {
        if let Host::InMemory(world) = &self.host { Some(world) } else { None }
    }

    fn endpoint(&self) -> Result<&Endpoint> {
        self.endpoint.as_ref().ok_or_else(|| {
            Error(
                "a simulated cluster has no servers, no address and no files. Use its `client()`, or run this scenario \
                 in a `Sweep` or on a `Cluster`"
                    .into(),
            )
        })
    }

    #[track_caller]
    fn endpoint_or_panic(&self) -> &Endpoint {
        match self.endpoint() {
            Ok(endpoint) => endpoint,
            Err(error) => panic!("{error}"),
        }
    }

    fn plane(&self) -> Result<&ControlPlane> {
        self.endpoint()?;
        match &self.host {
            Host::Local(loan) => Ok(loan.plane()),
            Host::Existing { .. } | Host::AsFound | Host::InMemory(_) => Err(Error(
                "the servers of an existing cluster cannot be restarted. Ask for a `local` one".into(),
            )),
        }
    }
}

/// Prints the replicas' logs, which the test runner shows only if the test has failed. Panics if the operator lacked an
/// RBAC right and no wait has reported that yet.
impl Drop for Cluster {
    fn drop(&mut self) {
        if self.world().is_some() {
            return self.fleet.kill_all();
        } else if !self.has_shown_logs.load(Relaxed) {
            self.logs_to_show().lines().skip(2).for_each(|line| eprintln!("{line}"));
        }
        if let Err(error) = self.check_rights() {
            assert!(std::thread::panicking(), "{error}");
            eprintln!("{error}");
        }
    }
}

impl fmt::Debug for Cluster {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let server = self.endpoint.as_ref().map_or("in memory", |endpoint| endpoint.access.server());
        f.debug_struct("Cluster").field("server", &server).finish_non_exhaustive()
    }
}
