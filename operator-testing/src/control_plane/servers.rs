//! Starting and stopping etcd, kube-apiserver and the garbage collector.

use std::{
    path::{Path, PathBuf},
    process::Command,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::credentials::Credentials;
use crate::{
    error::{Error, Result},
    kubeconfig::Access,
    process::{Process, Signal},
    programs::Program,
    sandbox::{Sandbox, free_port, random_hex},
    wait::{PATIENCE, pause},
};

/// How often to try starting the servers. Another process can take a free port before the server binds it.
const TRIES: usize = 3;

/// What a test has chosen about the servers.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(crate) struct Choices {
    /// The release, such as `1.33`.
    pub(crate) kubernetes: Option<String>,
    pub(crate) etcd: Option<PathBuf>,
    pub(crate) apiserver_flags: Vec<String>,
    pub(crate) garbage_collection: bool,
}

pub(super) struct Servers {
    processes: Mutex<Vec<Process>>,
    choices: Choices,
    /// etcd's client port, etcd's peer port, and the API server's port.
    ports: [u16; 3],
    /// A random prefix for the keys in etcd. If another test's etcd has taken the port, the prefix keeps the two tests'
    /// data apart.
    pub(super) prefix: String,
    pub(super) data: PathBuf,
    pub(super) access: Access,
}

impl Servers {
    pub(super) async fn start(
        sandbox: &Sandbox,
        credentials: &Credentials,
        choices: &Choices,
    ) -> Result<Self> {
        let mut tries = 1;
        loop {
            let (ports, prefix) = ([free_port()?, free_port()?, free_port()?], random_hex::<4>()?);
            let access = credentials.access_to(&format!("https://127.0.0.1:{}", ports[2]));
            let data = sandbox.folder().join(format!("etcd-{prefix}"));
            let servers =
                Self { processes: Mutex::default(), choices: choices.clone(), ports, prefix, data, access };
            match servers.launch(sandbox, credentials).await {
                Err(error) if tries < TRIES && error.0.contains("address already in use") => tries += 1,
                result => return result.map(|()| servers),
            }
        }
    }

    pub(super) fn etcd_url(&self) -> String {
        format!("http://127.0.0.1:{}", self.ports[0])
    }

    /// Kills both servers. Their data stays.
    pub(super) fn halt(&self) {
        self.processes.lock().clear();
    }

    pub(super) fn signal(&self, signal: Signal) {
        self.processes.lock().iter().for_each(|process| process.signal(signal));
    }

    pub(super) async fn launch(&self, sandbox: &Sandbox, credentials: &Credentials) -> Result<()> {
        let etcd = match &self.choices.etcd {
            Some(chosen) => chosen.clone(),
            None => Program::ETCD.find().await?,
        };
        let apiserver = Program::KUBE_APISERVER.find_in_release(self.choices.kubernetes.clone()).await?;
        let mut processes = vec![spawn(sandbox, self.etcd(&etcd))?];
        await_ready(&processes, async || {
            tokio::net::TcpStream::connect(("127.0.0.1", self.ports[0])).await.is_ok()
        })
        .await?;

        processes.push(spawn(sandbox, self.apiserver(&apiserver, credentials))?);
        let probe = self.access.plain_client().await?;
        let answers = async |path| match http::Request::get(path).body(Vec::new().into()) {
            Ok(request) => probe.send(request).await.is_ok_and(|reply| reply.status().is_success()),
            Err(_) => false,
        };
        await_ready(&processes, async || {
            answers("/readyz").await && answers("/api/v1/namespaces/default").await
        })
        .await?;
        *self.processes.lock() = processes;
        Ok(())
    }

    fn etcd(&self, program: &Path) -> Command {
        let [url, peer_url, _] = self.ports.map(|port| format!("http://127.0.0.1:{port}"));
        let mut command = server(program);
        command.env("ETCD_UNSUPPORTED_ARCH", "arm64").arg("--data-dir").arg(&self.data);
        command.args([
            "--listen-client-urls",
            &url,
            "--advertise-client-urls",
            &url,
            "--listen-peer-urls",
            &peer_url,
        ]);
        // A single etcd member elects itself only after one election timeout, so shorten that from its default of a
        // second.
        command.args(["--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=100"]);
        command
    }

    fn apiserver(&self, program: &Path, credentials: &Credentials) -> Command {
        let mut command = server(program);
        command.args([
            &format!("--etcd-servers={}", self.etcd_url()),
            &format!("--etcd-prefix=/{}", self.prefix),
            &format!("--secure-port={}", self.ports[2]),
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            "--endpoint-reconciler-type=none",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-cluster-ip-range=10.0.0.0/16",
            "--disable-admission-plugins=ServiceAccount",
            "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
        ]);
        for (flag, file) in &credentials.files {
            command.arg(flag).arg(file);
        }
        command.args(&self.choices.apiserver_flags);
        command
    }
}

/// Starts kube-controller-manager. Install CRDs before calling this, because the garbage collector takes 10 to 40 s to
/// notice a CRD that is installed later.
pub(super) async fn start_garbage_collector(
    sandbox: &Sandbox,
    access: &Access,
    choices: &Choices,
) -> Result<Process> {
    let kubeconfig = sandbox.write("kubeconfig", access.to_json().to_string())?;
    let mut command =
        server(&Program::KUBE_CONTROLLER_MANAGER.find_in_release(choices.kubernetes.clone()).await?);
    command.arg("--kubeconfig").arg(kubeconfig).args(["--secure-port=0", "--leader-elect=false"]);
    command.args([
        "--controllers=garbage-collector-controller,namespace-controller",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    ]);
    spawn(sandbox, command)
}

/// Returns the command for a server. The server inherits only the variable `GOGC`, with which a user can spend memory
/// to save CPU.
fn server(program: &Path) -> Command {
    let mut command = Command::new(program);
    command.env_clear().envs(std::env::var_os("GOGC").map(|percent| ("GOGC", percent)));
    command
}

fn spawn(sandbox: &Sandbox, command: Command) -> Result<Process> {
    let mut process = sandbox.spawn(command)?;
    process.shows_log_on_panic = false;
    Ok(process)
}

/// Waits until `is_ready` says that the last of `processes` is ready. Fails immediately if any of the processes ends.
async fn await_ready(processes: &[Process], is_ready: impl AsyncFn() -> bool) -> Result<()> {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        let ready = tokio::time::timeout(PATIENCE / 10, is_ready()).await.unwrap_or_default();
        if let Some(ended) = processes.iter().find(|process| process.status().is_some()) {
            return Err(Error(format!("the control plane did not start: {}", ended.log_tail())));
        } else if ready {
            return Ok(());
        } else if let Some(late) = processes.last().filter(|_| began.elapsed() > PATIENCE) {
            return Err(Error(format!(
                "the control plane was not ready within {PATIENCE:?}: {}",
                late.log_tail()
            )));
        }
        tokio::time::sleep(pause(began, asked)).await;
    }
}
