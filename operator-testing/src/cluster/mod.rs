//! A real cluster for one test, and the operator on it.
//!
//! The [`builder`] gets a control plane or an [`existing`] cluster. The [`fleet`] is the operator's
//! replicas, each under an [`account`] and with its [`webhooks`]. [`objects`], [`waiting`] and [`settle`] are what a test then does.

mod account;
pub(crate) mod builder;
mod existing;
mod fleet;
mod foreign;
mod garbage;
mod objects;
mod settle;
mod waiting;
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
    webhooks::Webhooks,
    writes::WriteLog,
};
use crate::{
    control_plane::{Backup, ControlPlane, pool::Loan},
    error::{Error, Result},
    kubeconfig::Access,
    naming::Territory,
    objects::Objects,
    process::Process,
    proxy::{
        Traffic,
        faults::{ActiveFault, Fault, Faults},
        requests::{Request, Requests},
    },
    replica::subject::{Subject, aim},
    sandbox::Sandbox,
};

/// A real etcd and kube-apiserver that one test has to itself, and the operator on them.
///
/// There are no nodes, so no pod ever runs. The operator holds only the rights that its declarations
/// imply, and using another fails the test. Its requests pass through a proxy, which counts them and
/// injects faults.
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
/// Nothing is left behind, even if the test process is killed, except on an existing cluster.
pub struct Cluster {
    /// Dropped first, so that nothing writes to the host once that is given back.
    fleet: Fleet,
    webhooks: Webhooks,
    pub(crate) rules: Rules,
    pub(crate) traffic: Arc<Traffic>,
    pub(crate) objects: Objects,
    writes: Arc<WriteLog>,
    collects_garbage: bool,
    pub(crate) territory: Territory,
    /// The names of the CRDs that this test has installed.
    installed: Mutex<Vec<String>>,
    /// On an existing cluster, those of them that were not there before.
    created_crds: Mutex<Vec<String>>,
    /// For each set of roles, as JSON, the token of its account.
    accounts: tokio::sync::Mutex<HashMap<String, String>>,
    has_shown_logs: AtomicBool,
    access: Access,
    config: Config,
    client: Client,
    kubeconfig: PathBuf,
    sandbox: Sandbox,
    host: Host,
}

enum Host {
    Local(Loan),
    Existing { _visit: Visit },
    AsFound,
}

impl Cluster {
    /// A cluster with the CRDs of `operator`, and one replica of it running.
    pub async fn start(operator: impl Into<Subject>) -> Result<Self> {
        Self::builder().operator(operator).start().await
    }

    /// For one with other options, or with no operator yet.
    pub fn builder() -> ClusterBuilder {
        ClusterBuilder::default()
    }

    /// Where objects that name no namespace go: `default`, or on an existing cluster a new one.
    pub fn namespace(&self) -> &str {
        &self.access.namespace
    }

    /// A client that may do anything. Its requests are neither counted nor faulted.
    pub fn client(&self) -> Client {
        self.client.clone()
    }

    /// The configuration of that client.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// A file with that configuration, for `KUBECONFIG`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A private folder that goes with the cluster.
    pub fn folder(&self) -> &Path {
        self.sandbox.folder()
    }

    /// Starts another program, such as kubectl, which cannot outlive the cluster. Its output is kept as its
    /// log. `KUBECONFIG` names this cluster, unless `command` sets it.
    pub fn spawn(&self, mut command: Command) -> Result<Process> {
        aim(&mut command, Some(&self.kubeconfig));
        self.sandbox.spawn(command)
    }

    /// The operator's requests so far that `requests` picks out, oldest first.
    pub fn requests(&self, requests: Requests) -> Vec<Request> {
        self.traffic.requests(&requests)
    }

    /// How many there are of those.
    pub fn count(&self, requests: Requests) -> usize {
        self.traffic.count(&requests)
    }

    /// How many of those are watches that the server has accepted, and that are still open.
    pub fn open_watches(&self, requests: Requests) -> usize {
        self.traffic.open_watches(&requests)
    }

    /// Does `fault` to every request that `requests` picks out, for as long as the result is kept.
    pub fn inject(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.traffic.faults.inject(requests, fault, Faults::EVERY)
    }

    /// As [`inject`](Self::inject), for the next such request only. It too is lifted when the result is dropped.
    pub fn inject_once(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.traffic.faults.inject(requests, fault, 0..1)
    }

    /// Ends each open watch that `requests` picks out with a 410, as when its version has become too
    /// old. Events that a fault holds back are lost.
    pub fn expire_watches(&self, requests: Requests) {
        self.traffic.expire_watches(&requests);
    }

    /// Kills etcd and the API server, and starts them again on the same ports and data.
    pub async fn restart_servers(&self) -> Result {
        self.through_outage(self.plane()?.restart()).await
    }

    /// Copies etcd's data, for which the servers are restarted.
    pub async fn back_up(&self) -> Result<Backup> {
        self.through_outage(self.plane()?.back_up()).await
    }

    /// Restarts the servers on older data, so that resource versions go backwards.
    pub async fn restore(&self, backup: &Backup) -> Result {
        self.through_outage(self.plane()?.restore(backup)).await?;
        self.writes.forget_marks();
        Ok(())
    }

    /// For measuring: writes whole objects straight into etcd, which is many times quicker. `resource` is their
    /// `group/plural`, or only the plural of a core kind.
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

    fn plane(&self) -> Result<&ControlPlane> {
        match &self.host {
            Host::Local(loan) => Ok(loan.plane()),
            Host::Existing { .. } | Host::AsFound => Err(Error(
                "the servers of an existing cluster cannot be restarted. Ask for a `local` one".into(),
            )),
        }
    }
}

/// The test runner shows what is printed here only if the test has failed.
impl Drop for Cluster {
    fn drop(&mut self) {
        if !self.has_shown_logs.load(Relaxed) {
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
        f.debug_struct("Cluster").field("server", &self.access.server()).finish_non_exhaustive()
    }
}
