//! A test cluster with the custom kinds Widget and Shelf. Operators run against it either in this process or as the
//! `subject` binary.

pub mod browser;
mod front;
mod gadget;
mod journal;
mod loan;
mod makers;
mod pages;
pub mod tls;

use std::ops::Deref;

pub use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Event},
};
pub use kube::Api;
use kube::api::PatchParams;
use operator_core::Hooks;
pub use operator_core::prelude::*;
pub use operator_scenarios::*;
pub use operator_testing::{
    Binary, Cluster, ClusterBuilder, Fault, Process, Replica, Requests, Signal, Verb, eventually, until,
};
use parking_lot::Mutex;
pub use serde_json::json;

pub use self::{front::*, gadget::*, journal::Journal, loan::Loan, makers::*, pages::*};

pub const SUBJECT: &str = env!("CARGO_BIN_EXE_subject");

/// Flags for a short lease, so that a successor does not wait long for the lease to expire.
pub const SHORT_LEASE: [&str; 3] = [
    "--leader-elect-lease-duration=6s",
    "--leader-elect-renew-deadline=4s",
    "--leader-elect-retry-period=500ms",
];

/// This many renewals take longer than a [`SHORT_LEASE`] lasts.
pub const RENEWALS_IN_A_LEASE: usize = 15;

pub fn renewals() -> Requests {
    Requests::verb(Verb::Update).to("leases")
}

pub fn subject() -> Binary {
    Binary::new(SUBJECT)
}

pub fn watches_of(resource: &str) -> Requests {
    Requests::verb(Verb::Watch).to(resource)
}

/// Matches the watches that resume from a resource version, and not the attempts at a streaming list.
pub fn resumed_watches_of(resource: &str) -> Requests {
    watches_of(resource).with_parameter("resourceVersion")
}

pub struct Site {
    pub journal: Journal,
    pub widgets: Api<Widget>,
    pub shelves: Api<Shelf>,
    pub configs: Api<ConfigMap>,
    pub leases: Api<Lease>,
    /// Every replica that was started, including replicas that have stopped.
    replicas: Mutex<Vec<Replica>>,
    cluster: Cluster,
}

impl Deref for Site {
    type Target = Cluster;

    fn deref(&self) -> &Cluster {
        &self.cluster
    }
}

/// Always uses a local control plane, because the tests name the namespace `default` and need the cluster to
/// themselves.
pub fn local() -> ClusterBuilder {
    Cluster::builder().local()
}

/// Uses a recent Kubernetes release whichever release the other tests run on, for a test of a feature that older
/// releases lack.
pub fn recent() -> ClusterBuilder {
    local().kubernetes("1.34")
}

impl Site {
    pub async fn new() -> Self {
        Self::with_kinds(local()).await
    }

    /// Starts a cluster from `setup`, with the CRDs of Widget and Shelf installed.
    pub async fn with_kinds(setup: ClusterBuilder) -> Self {
        Self::on(setup.object(&<Widget as kube::CustomResourceExt>::crd()).crd::<Shelf>()).await
    }

    pub async fn on(setup: ClusterBuilder) -> Self {
        let cluster = setup.start().await.unwrap();
        let (widgets, shelves, configs, leases) =
            (cluster.api(), cluster.api(), cluster.api(), cluster.api());
        Self {
            journal: Journal::default(),
            widgets,
            shelves,
            configs,
            leases,
            replicas: Mutex::default(),
            cluster,
        }
    }

    /// An operator called `test`, whose controllers get the journal.
    pub fn operator<C: Controller + Hooks>(&self) -> Operator {
        operator_core::inspection::offer(Operator::new("test"), self.journal.clone()).controller::<C>()
    }

    pub async fn start<C: Controller + Hooks>(&self) -> Replica {
        self.run(self.operator::<C>()).await
    }

    pub async fn run(&self, operator: impl Into<operator_testing::Subject>) -> Replica {
        let replica = self.cluster.run(operator).await.unwrap();
        self.replicas.lock().push(replica.clone());
        replica
    }

    /// Returns the lines that contain `text`, from the logs of all replicas.
    pub fn lines_with(&self, text: &str) -> Vec<String> {
        let logs: String = self.replicas.lock().iter().map(|replica| replica.log()).collect();
        logs.lines().filter(|line| line.contains(text)).map(str::to_owned).collect()
    }

    pub async fn logged(&self, text: &str) {
        until(&format!("a log has {text:?}"), async || !self.lines_with(text).is_empty()).await;
    }

    /// Waits until `count` more requests that match `requests` have been sent.
    pub async fn more(&self, requests: Requests, count: usize) {
        let goal = self.count(requests.clone()) + count;
        until(&format!("{count} more of {requests} are sent"), async || self.count(requests.clone()) >= goal)
            .await;
    }

    pub async fn put(&self, object: impl serde::Serialize) -> Value {
        self.cluster.apply(&object).await.unwrap()
    }

    pub async fn widget(&self, name: &str, value: &str) {
        self.put(Widget::with(name, value)).await;
    }

    pub async fn patch(&self, name: &str, patch: Value) {
        self.untyped::<Widget>().patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.widgets.delete(name, &Default::default()).await.unwrap();
    }

    /// Waits until the Widget's `status.seen` equals `seen`.
    pub async fn shows(&self, name: &str, seen: &str) -> Widget {
        self.wait_for(name, |widget: &Widget| widget.seen() == Some(seen)).await.unwrap()
    }

    /// Waits for an Event with the given reason.
    pub async fn event(&self, reason: &str) -> Event {
        eventually(&format!("there is an Event {reason}"), async || self.events(reason).await.pop()).await
    }

    pub async fn events(&self, reason: &str) -> Vec<Event> {
        let with_reason = kube::api::ListParams::default().fields(&format!("reason={reason}"));
        Api::<Event>::all(self.cluster.client()).list(&with_reason).await.unwrap().items
    }

    /// Writes another holder into a Lease, as an administrator might.
    pub async fn usurp(&self, lock: &str, holder: &str) {
        let patch = Patch::Merge(json!({"spec": {"holderIdentity": holder}}));
        self.leases.patch(lock, &PatchParams::default(), &patch).await.unwrap();
    }

    /// Gives the ServiceAccount `limited` these rights and no others, and returns its kubeconfig.
    pub async fn grant(&self, rules: Value) -> std::path::PathBuf {
        let (rbac, metadata) = ("rbac.authorization.k8s.io/v1", json!({"name": "limited"}));
        self.put(json!({"apiVersion": "v1", "kind": "ServiceAccount", "metadata": metadata})).await;
        self.put(json!({"apiVersion": rbac, "kind": "ClusterRole", "metadata": metadata, "rules": rules}))
            .await;
        let subjects = json!([{"kind": "ServiceAccount", "name": "limited", "namespace": "default"}]);
        let role = json!({"kind": "ClusterRole", "name": "limited", "apiGroup": "rbac.authorization.k8s.io"});
        self.put(json!({"apiVersion": rbac, "kind": "ClusterRoleBinding", "metadata": metadata, "subjects": subjects, "roleRef": role})).await;
        let accounts =
            Api::<k8s_openapi::api::core::v1::ServiceAccount>::default_namespaced(self.cluster.client());
        let reply: Value = accounts
            .create_subresource("token", "limited", &Default::default(), &json!({"spec": {}}))
            .await
            .unwrap();
        let mut kubeconfig: Value =
            serde_json::from_slice(&std::fs::read(self.kubeconfig()).unwrap()).unwrap();
        kubeconfig["users"][0]["user"]["token"] = reply["status"]["token"].clone();
        let file = self.folder().join(format!("limited-{}", fastrand::u64(..)));
        std::fs::write(&file, kubeconfig.to_string()).unwrap();
        file
    }

    /// Returns the holder of the Lease, or an empty string if the Lease is released or missing.
    pub async fn holder(&self, lock: &str) -> String {
        let lease = self.leases.get_opt(lock).await.unwrap();
        lease.and_then(|lease| lease.spec?.holder_identity).unwrap_or_default()
    }
}

pub fn config_map(name: &str, data: &[(&str, &str)]) -> ConfigMap {
    let data = data.iter().map(|&(key, value)| (key.into(), value.into())).collect();
    let mut config_map = ConfigMap { data: Some(data), ..ConfigMap::default() };
    (config_map.metadata.name, config_map.metadata.namespace) = (Some(name.into()), Some("default".into()));
    config_map
}

/// Waits until `replica` has stopped by itself, with a failure, and returns its last error.
pub async fn last_words(replica: &Replica) -> String {
    assert_eq!(replica.exited().await.code(), Some(1));
    replica.log().rsplit_once(" ERROR ").unwrap().1.trim_end().to_owned()
}
