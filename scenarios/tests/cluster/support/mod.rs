//! A cluster with Widgets and Shelves, and operators on it: in this process, or as `subject`.

mod journal;
mod log;

use std::process::Command;

pub use k8s_openapi::api::{coordination::v1::Lease, core::v1::ConfigMap};
pub use kube::Api;
use kube::api::{Patch, PatchParams};
pub use operator_core::prelude::*;
use operator_core::{Hooks, RunError};
pub use operator_scenarios::*;
pub use operator_testing::{ControlPlane, Fault, Process, Proxy, Requests, Signal, Verb, eventually, until};
use serde_json::Value;
pub use serde_json::json;
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::{journal::Journal, log::Log};

pub const SUBJECT: &str = env!("CARGO_BIN_EXE_subject");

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
    pub fn operator<C: Hooks>(&self) -> Operator {
        Operator::new("test").given(self.journal.clone()).controller::<C>()
    }

    pub fn start<C: Hooks>(&self) -> Running {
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
