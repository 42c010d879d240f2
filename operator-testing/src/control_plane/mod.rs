//! etcd and kube-apiserver, on loopback, for one test.

mod credentials;
mod objects;
pub(crate) mod servers;

use std::{
    fmt,
    path::{Path, PathBuf},
    process::Command,
};

use futures::{StreamExt, TryStreamExt};
use kube::{Client, Config, CustomResourceExt};
use serde::Serialize;
use serde_json::{Value, json};

use self::{
    credentials::Credentials,
    objects::Objects,
    servers::{Choices, Servers},
};
use crate::{
    error::{Context, Error, Result},
    manifests,
    process::Process,
    proxy::Proxy,
    sandbox::{Sandbox, random_hex},
};

/// How a [`ControlPlane`] is to be started.
#[derive(Debug, Default)]
#[must_use]
pub struct ControlPlaneBuilder {
    crds: Vec<Value>,
    operators: Vec<PathBuf>,
    garbage_collection: bool,
    choices: Choices,
}

impl ControlPlaneBuilder {
    /// Installs the CRD of `K`.
    pub fn crd<K: CustomResourceExt>(mut self) -> Self {
        self.crds.push(json!(K::crd()));
        self
    }

    /// Installs the CRDs that an operator's binary prints for `crds`.
    pub fn crds_of(mut self, binary: impl Into<PathBuf>) -> Self {
        self.operators.push(binary.into());
        self
    }

    /// Also runs the garbage collector and the namespace controller. Without them, no child goes with
    /// its owner, and a deleted namespace stays.
    pub fn garbage_collection(self, garbage_collection: bool) -> Self {
        Self { garbage_collection, ..self }
    }

    /// Passes kube-apiserver one more flag, such as `--feature-gates=...`.
    pub fn apiserver_flag(mut self, flag: impl Into<String>) -> Self {
        self.choices.apiserver_flags.push(flag.into());
        self
    }

    /// Runs this etcd, and not the one that would be found.
    pub fn etcd(mut self, program: impl Into<PathBuf>) -> Self {
        self.choices.etcd = Some(program.into());
        self
    }

    /// Starts it, which takes a few seconds.
    pub async fn start(mut self) -> Result<ControlPlane> {
        for binary in &self.operators {
            self.crds.extend(crds_of(binary).await?);
        }
        let sandbox = Sandbox::new()?;
        let credentials = Credentials::generate(&sandbox)?;
        let servers = Servers::start(&sandbox, &credentials, &self.choices).await?;
        let kubeconfig = sandbox
            .write("kubeconfig", credentials.kubeconfig(&servers.url, &credentials.token).to_string())?;
        let mut cluster = ControlPlane {
            objects: Objects::new(servers.client.clone()),
            collector: None,
            servers,
            credentials,
            kubeconfig,
            sandbox,
        };
        for crd in &self.crds {
            cluster.objects.install_crd(crd).await?;
        }
        if self.garbage_collection {
            let collector = servers::start_garbage_collector(&cluster.sandbox, &cluster.kubeconfig).await?;
            cluster.collector = Some(collector);
        }
        Ok(cluster)
    }
}

async fn crds_of(binary: &Path) -> Result<Vec<Value>> {
    let origin = format!("`{} crds`", binary.display());
    let output = tokio::process::Command::new(binary)
        .arg("crds")
        .kill_on_drop(true)
        .output()
        .await
        .cannot(format_args!("run {origin}"))?;
    if !output.status.success() {
        return Err(Error(format!(
            "{origin} failed ({}): {}",
            output.status,
            String::from_utf8_lossy(&output.stderr).trim()
        )));
    }
    manifests::parse(&String::from_utf8_lossy(&output.stdout), &format!("the output of {origin}"))
}

fn copy_folder(from: &Path, to: &Path) -> Result<()> {
    let status = Command::new("cp").arg("-Rp").args([from, to]).status().cannot("run cp")?;
    status.success().then_some(()).ok_or(status).cannot("copy etcd's data")
}

/// etcd's data at one moment. It goes with its control plane.
#[derive(Debug)]
pub struct Backup(PathBuf);

/// A running etcd and kube-apiserver. There are no nodes, so no pod ever runs.
///
/// It listens only on loopback, and the API server wants a random token that only this user can read.
/// Its processes and its folder go when it is dropped, or when this process dies in any way.
pub struct ControlPlane {
    objects: Objects,
    collector: Option<Process>,
    servers: Servers,
    credentials: Credentials,
    kubeconfig: PathBuf,
    /// Dropped last, since the processes live in it.
    sandbox: Sandbox,
}

impl ControlPlane {
    /// Starts one with no CRDs and no garbage collection.
    pub async fn start() -> Result<Self> {
        Self::builder().start().await
    }

    /// For one with CRDs or garbage collection.
    pub fn builder() -> ControlPlaneBuilder {
        ControlPlaneBuilder::default()
    }

    /// A client that may do anything. Its namespace is `default`.
    pub fn client(&self) -> Client {
        self.servers.client.clone()
    }

    /// The configuration of that client, as `Operator::run` takes it.
    pub fn config(&self) -> Config {
        self.servers.config.clone()
    }

    /// A file with that configuration, for `KUBECONFIG`.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// A new kubeconfig file that authenticates with `token`, such as a ServiceAccount's.
    pub fn kubeconfig_with_token(&self, token: &str) -> Result<PathBuf> {
        self.write_kubeconfig(&self.credentials.kubeconfig(&self.servers.url, token))
    }

    /// A private folder that goes with the control plane.
    pub fn folder(&self) -> &Path {
        self.sandbox.folder()
    }

    /// Applies an object of any kind by server-side apply, and returns it as the server has it. For a
    /// CRD, it waits until the kind is served.
    pub async fn apply(&self, object: &impl Serialize) -> Result<Value> {
        let object = serde_json::to_value(object).cannot("write an object as JSON")?;
        if object["kind"] == "CustomResourceDefinition" {
            self.objects.install_crd(&object).await?;
        }
        self.objects.apply(&object).await
    }

    /// Applies many objects, several at a time.
    pub async fn apply_all<T: Serialize>(&self, objects: impl IntoIterator<Item = T>) -> Result<()> {
        let apply = async |object: T| self.apply(&object).await.map(drop);
        futures::stream::iter(objects).map(apply).buffer_unordered(8).try_collect().await
    }

    /// How many watches of the kinds of one API group are open, by the API server's own count.
    pub async fn open_watches(&self, group: &str) -> Result<usize> {
        let request = http::Request::get("/metrics").body(Vec::new()).cannot("make a request")?;
        let metrics = self.client().request_text(request).await.cannot("read the API server's metrics")?;
        let label = format!("group={group:?}");
        let series = metrics
            .lines()
            .filter(|line| line.starts_with("apiserver_longrunning_requests") && line.contains(&label));
        Ok(series.filter_map(|line| line.rsplit(' ').next()?.parse::<usize>().ok()).sum())
    }

    /// Kills etcd and the API server, and starts them again on the same ports and data.
    pub async fn restart(&self) -> Result<()> {
        self.servers.halt();
        self.servers.launch(&self.sandbox, &self.credentials).await
    }

    /// Copies etcd's data, for which the servers are restarted.
    pub async fn back_up(&self) -> Result<Backup> {
        let backup = self.folder().join(format!("backup-{}", random_hex::<4>()?));
        self.servers.halt();
        copy_folder(&self.servers.data, &backup)?;
        self.restart().await.map(|()| Backup(backup))
    }

    /// Restarts the servers on older data, so that resource versions go backwards.
    pub async fn restore(&self, Backup(backup): &Backup) -> Result<()> {
        self.servers.halt();
        std::fs::remove_dir_all(&self.servers.data).cannot("remove etcd's data")?;
        copy_folder(backup, &self.servers.data)?;
        self.restart().await
    }

    /// Starts a program that cannot outlive the control plane, and keeps its output as its log.
    /// `KUBECONFIG` names this cluster, unless `command` sets it.
    pub fn spawn(&self, command: Command) -> Result<Process> {
        self.sandbox.spawn(self.aim(command), true)
    }

    /// As [`spawn`](Self::spawn), but the output goes where `command` sends it.
    pub fn spawn_uncaptured(&self, command: Command) -> Result<Process> {
        self.sandbox.spawn(self.aim(command), false)
    }

    /// Starts a proxy to this cluster. Give each replica its own, to fault them one by one.
    pub async fn proxy(&self) -> Result<Proxy> {
        let kubeconfig_for = |url: &str| {
            let kubeconfig = self.credentials.kubeconfig(url, &self.credentials.token);
            Ok((self.write_kubeconfig(&kubeconfig)?, kubeconfig))
        };
        Proxy::start(&self.servers.config, kubeconfig_for).await
    }

    /// The variables that choose a context or a namespace were meant for another cluster.
    fn aim(&self, mut command: Command) -> Command {
        for name in ["KUBECONFIG", "KUBE_CONTEXT", "POD_NAMESPACE", "HTTPS_PROXY", "https_proxy"] {
            if !command.get_envs().any(|(set, _)| set == name) {
                match name {
                    "KUBECONFIG" => command.env(name, &self.kubeconfig),
                    _ => command.env_remove(name),
                };
            }
        }
        command
    }

    fn write_kubeconfig(&self, kubeconfig: &Value) -> Result<PathBuf> {
        self.sandbox.write(&format!("kubeconfig-{}", random_hex::<4>()?), kubeconfig.to_string())
    }
}

impl fmt::Debug for ControlPlane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ControlPlane").field("url", &self.servers.url).finish_non_exhaustive()
    }
}
