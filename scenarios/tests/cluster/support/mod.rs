//! A cluster with Widgets and Shelves, and operators on it: in this process, or as `subject`.

mod journal;
mod loan;
mod log;

use std::process::Command;

pub use k8s_openapi::api::{
    coordination::v1::Lease,
    core::v1::{ConfigMap, Event},
};
pub use kube::Api;
use kube::api::{Patch, PatchParams};
pub use operator_core::prelude::*;
use operator_core::{Hooks, RunError};
pub use operator_scenarios::*;
pub use operator_testing::{ControlPlane, Fault, Process, Proxy, Requests, Signal, Verb, eventually, until};
use serde_json::Value;
pub use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::{journal::Journal, loan::Loan, log::Log};

pub const SUBJECT: &str = env!("CARGO_BIN_EXE_subject");

/// A lease that a successor need not wait long for.
pub const SHORT_LEASE: [&str; 3] = [
    "--leader-elect-lease-duration=6s",
    "--leader-elect-renew-deadline=4s",
    "--leader-elect-retry-period=500ms",
];

/// So many renewals take longer than [`SHORT_LEASE`] lasts.
pub const RENEWALS_IN_A_LEASE: usize = 15;

pub fn renewals() -> Requests {
    Requests::verb(Verb::Update).to("leases")
}

/// Every write but those of the election.
pub fn work() -> Requests {
    Requests::writes().except("leases")
}

/// Waits until `count` more such requests have passed.
pub async fn more(proxy: &Proxy, requests: Requests, count: usize) {
    let goal = proxy.count(requests.clone()) + count;
    until(&format!("{count} more of {requests:?} are sent"), async || proxy.count(requests.clone()) >= goal)
        .await;
}

pub fn watches_of(resource: &str) -> Requests {
    Requests::verb(Verb::Watch).to(resource)
}

/// The watches that go on from a list, as against the tries at a streaming list.
pub fn resumed_watches_of(resource: &str) -> Requests {
    watches_of(resource).with("resourceVersion")
}

/// The status code and the text of a page that `subject` serves on the address of `flag`.
pub async fn fetch(subject: &Process, flag: &str, path: &str) -> (u16, String) {
    let announcement = format!("serving {flag} on ");
    subject.logged(&announcement).await;
    let address =
        subject.log().lines().find_map(|line| Some(line.split_once(&announcement)?.1.to_owned())).unwrap();
    let (mut stream, mut reply) = (tokio::net::TcpStream::connect(&address).await.unwrap(), String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes()).await.unwrap();
    stream.read_to_string(&mut reply).await.unwrap();
    (reply.split(' ').nth(1).unwrap().parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

pub const SERVING: [&str; 2] =
    ["--health-probe-bind-address=127.0.0.1:0", "--metrics-bind-address=127.0.0.1:0"];

pub async fn probe(subject: &Process, path: &str) -> (u16, String) {
    fetch(subject, "--health-probe-bind-address", path).await
}

/// The value of a metric for the watch of Widgets.
pub async fn metric(subject: &Process, name: &str) -> Option<f64> {
    let (_, metrics) = fetch(subject, "--metrics-bind-address", "/metrics").await;
    let series = format!(r#"{name}{{watch="widgets.test.example.com"}} "#);
    metrics.lines().find_map(|line| line.strip_prefix(&series)?.parse().ok())
}

pub struct Site {
    pub log: Log,
    pub journal: Journal,
    pub proxy: Proxy,
    pub widgets: Api<Widget>,
    pub shelves: Api<Shelf>,
    pub configs: Api<ConfigMap>,
    pub leases: Api<Lease>,
    pub cluster: ControlPlane,
}

impl Site {
    pub async fn new() -> Self {
        Self::on(ControlPlane::builder().crd::<Widget>().crd::<Shelf>().start().await.unwrap()).await
    }

    pub async fn on(cluster: ControlPlane) -> Self {
        Self {
            log: Log::of_this_thread(),
            journal: Journal::default(),
            proxy: cluster.proxy().await.unwrap(),
            widgets: Api::default_namespaced(cluster.client()),
            shelves: Api::all(cluster.client()),
            configs: Api::default_namespaced(cluster.client()),
            leases: Api::default_namespaced(cluster.client()),
            cluster,
        }
    }

    /// An operator called `test`, whose controllers get the journal.
    pub fn operator<C: Controller + Hooks>(&self) -> Operator {
        Operator::new("test").given(self.journal.clone()).controller::<C>()
    }

    pub fn start<C: Controller + Hooks>(&self) -> Running {
        self.run(self.operator::<C>())
    }

    pub fn run(&self, operator: Operator) -> Running {
        Running::new(operator, self.proxy.config())
    }

    /// Starts `subject` behind a proxy of its own.
    pub async fn replica(&self, prepare: impl FnOnce(&mut Command) -> &mut Command) -> (Process, Proxy) {
        let proxy = self.cluster.proxy().await.unwrap();
        let mut command = Command::new(SUBJECT);
        prepare(command.env("KUBECONFIG", proxy.kubeconfig()));
        (self.cluster.spawn(command).unwrap(), proxy)
    }

    pub async fn put(&self, object: impl serde::Serialize) -> Value {
        self.cluster.apply(&object).await.unwrap()
    }

    pub async fn widget(&self, name: &str, value: &str) {
        self.put(Widget::with(name, value)).await;
    }

    pub async fn patch(&self, name: &str, patch: Value) {
        self.widgets.patch(name, &PatchParams::default(), &Patch::Merge(patch)).await.unwrap();
    }

    pub async fn delete(&self, name: &str) {
        self.widgets.delete(name, &Default::default()).await.unwrap();
    }

    /// Waits until the Widget's `status.seen` is that.
    pub async fn shows(&self, name: &str, seen: &str) -> Widget {
        let found = async || self.widgets.get(name).await.ok().filter(|widget| widget.seen() == Some(seen));
        eventually(&format!("{name} shows {seen:?}"), found).await
    }

    /// Waits for an Event with that reason.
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
        self.cluster.kubeconfig_with_token(reply["status"]["token"].as_str().unwrap()).unwrap()
    }

    /// The holder of the Lease, or nothing once it is released.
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

/// An operator in this process.
pub struct Running {
    shutdown: CancellationToken,
    task: AbortOnDropHandle<Result<(), RunError>>,
}

impl Running {
    pub fn new(operator: Operator, config: kube::Config) -> Self {
        let shutdown = CancellationToken::new();
        let task = tokio::spawn(operator.run(config, shutdown.clone().cancelled_owned()));
        Self { shutdown, task: AbortOnDropHandle::new(task) }
    }

    pub async fn stop(self) {
        self.shutdown.cancel();
        self.ended().await.unwrap();
    }

    pub async fn ended(self) -> Result<(), RunError> {
        until("the operator ends", async || self.task.is_finished()).await;
        self.task.await.unwrap()
    }
}
