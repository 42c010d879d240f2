//! Starting etcd, kube-apiserver and the garbage collector.

use std::{path::Path, process::Command, time::Instant};

use kube::{Client, Config, config::Kubeconfig};
use serde_json::Value;

use super::credentials::Credentials;
use crate::{
    error::{Context, Error, Result},
    process::Process,
    programs::Program,
    sandbox::{Sandbox, free_port, random_hex},
    wait::{PATIENCE, pause},
};

/// A port that was free can be taken before its server binds it.
const TRIES: usize = 3;

pub(super) struct Servers {
    pub(super) processes: Vec<Process>,
    pub(super) url: String,
    pub(super) config: Config,
    pub(super) client: Client,
}

pub(super) async fn start(sandbox: &Sandbox, credentials: &Credentials, flags: &[String]) -> Result<Servers> {
    let (etcd, apiserver) = (Program::ETCD.find().await?, Program::KUBE_APISERVER.find().await?);
    let mut tries = 1;
    loop {
        match try_start(sandbox, credentials, &etcd, &apiserver, flags).await {
            Err(error) if tries < TRIES && error.0.contains("address already in use") => tries += 1,
            result => return result,
        }
    }
}

async fn try_start(
    sandbox: &Sandbox,
    credentials: &Credentials,
    etcd: &Path,
    apiserver: &Path,
    flags: &[String],
) -> Result<Servers> {
    let (etcd_port, peer_port, port) = (free_port()?, free_port()?, free_port()?);
    let (etcd_url, peer_url) =
        (format!("http://127.0.0.1:{etcd_port}"), format!("http://127.0.0.1:{peer_port}"));
    let run = random_hex::<4>()?;

    let mut command = Command::new(etcd);
    command
        .env_clear()
        .env("ETCD_UNSUPPORTED_ARCH", "arm64")
        .arg("--data-dir")
        .arg(sandbox.folder().join(format!("etcd-{run}")));
    command.args([
        "--listen-client-urls",
        &etcd_url,
        "--advertise-client-urls",
        &etcd_url,
        "--listen-peer-urls",
        &peer_url,
    ]);
    // A lone member elects itself after one timeout, which is a second by default.
    command.args(["--unsafe-no-fsync", "--heartbeat-interval=10", "--election-timeout=100"]);
    let mut processes = vec![spawn(sandbox, command)?];
    let is_listening = async || tokio::net::TcpStream::connect(("127.0.0.1", etcd_port)).await.is_ok();
    await_ready(&processes, is_listening).await?;

    let mut command = Command::new(apiserver);
    command.env_clear().args(["--etcd-servers", &etcd_url, "--secure-port", &port.to_string()]);
    // Should another test's etcd have taken the port, its data stays apart.
    command.args(["--etcd-prefix", &format!("/{run}")]).args([
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--authorization-mode=RBAC",
        "--service-account-issuer=https://kubernetes.default.svc",
        "--service-cluster-ip-range=10.0.0.0/16",
        "--disable-admission-plugins=ServiceAccount",
        "--enable-admission-plugins=OwnerReferencesPermissionEnforcement",
    ]);
    command.args(flags);
    for (flag, file) in &credentials.files {
        command.arg(flag).arg(file);
    }
    processes.push(spawn(sandbox, command)?);

    let url = format!("https://127.0.0.1:{port}");
    let config = config_of(credentials.kubeconfig(&url, &credentials.token)).await?;
    let client = Client::try_from(config.clone()).cannot("make a client")?;
    let probe = Client::try_from(without_retries(&config)).cannot("make a client")?;
    let answers = async |path| match http::Request::get(path).body(Vec::new().into()) {
        Ok(request) => probe.send(request).await.is_ok_and(|reply| reply.status().is_success()),
        Err(_) => false,
    };
    await_ready(&processes, async || answers("/readyz").await && answers("/api/v1/namespaces/default").await)
        .await?;
    Ok(Servers { processes, url, config, client })
}

/// It notices a later CRD only after 10 to 40 s, so CRDs should be installed before this.
pub(super) async fn start_garbage_collector(sandbox: &Sandbox, kubeconfig: &Path) -> Result<Process> {
    let mut command = Command::new(Program::KUBE_CONTROLLER_MANAGER.find().await?);
    command.env_clear().arg("--kubeconfig").arg(kubeconfig).args(["--secure-port=0", "--leader-elect=false"]);
    command.args([
        "--controllers=garbage-collector-controller,namespace-controller",
        "--kube-api-qps=200",
        "--kube-api-burst=400",
    ]);
    spawn(sandbox, command)
}

/// A proxy from the environment must never get loopback traffic.
pub(crate) async fn config_of(kubeconfig: Value) -> Result<Config> {
    crate::tls::ensure_provider();
    let kubeconfig: Kubeconfig = serde_json::from_value(kubeconfig).cannot("make a kubeconfig")?;
    let mut config = Config::from_custom_kubeconfig(kubeconfig, &Default::default())
        .await
        .cannot("load the kubeconfig")?;
    config.proxy_url = None;
    Ok(config)
}

pub(crate) fn without_retries(config: &Config) -> Config {
    let mut config = config.clone();
    config.default_retry = false;
    config
}

fn spawn(sandbox: &Sandbox, command: Command) -> Result<Process> {
    let mut process = sandbox.spawn(command, true)?;
    process.shows_log_on_panic = false;
    Ok(process)
}

/// Waits for the last of `processes`, and fails at once if any of them ends.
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
