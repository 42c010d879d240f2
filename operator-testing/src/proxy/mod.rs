//! A proxy on loopback between one client and the API server.
//!
//! It adds no credentials: the client's own token passes through, so the proxy lets nobody else in.

pub(crate) mod faults;
mod relay;
pub(crate) mod requests;

use std::{
    fmt,
    path::{Path, PathBuf},
    sync::Arc,
};

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use kube::{Client, Config};
use serde_json::Value;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use self::{
    faults::{ActiveFault, Fault},
    relay::Relay,
    requests::{Request, Requests},
};
use crate::{
    control_plane::servers::{config_of, without_retries},
    error::{Context, Result},
};

/// Records the requests of one client, and injects faults into them.
///
/// ```no_run
/// use operator_testing::{ControlPlane, Fault, Requests};
///
/// # async fn example(cluster: ControlPlane) -> Result<(), operator_testing::Error> {
/// let proxy = cluster.proxy().await?;
/// let mut operator = std::process::Command::new("target/debug/ipam");
/// operator.env("KUBECONFIG", proxy.kubeconfig());
/// let _operator = cluster.spawn(operator)?;
///
/// let lost = proxy.inject_once(Requests::writes().to("claims"), Fault::LoseReply);
/// lost.struck().await;
/// # Ok(())
/// # }
/// ```
pub struct Proxy {
    relay: Arc<Relay>,
    config: Config,
    kubeconfig: PathBuf,
    _server: AbortOnDropHandle<()>,
}

impl Proxy {
    pub(crate) async fn start(
        upstream: &Config,
        kubeconfig_for: impl FnOnce(&str) -> Result<(PathBuf, Value)>,
    ) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.cannot("listen on loopback")?;
        let address = listener.local_addr().cannot("listen on loopback")?;
        let (kubeconfig, content) = kubeconfig_for(&format!("http://{address}"))?;
        let mut anonymous = without_retries(upstream);
        anonymous.auth_info = Default::default();
        let relay = Arc::new(Relay::new(Client::try_from(anonymous).cannot("make a client")?));
        let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, relay.clone())));
        Ok(Self { relay, config: config_of(content).await?, kubeconfig, _server: server })
    }

    /// The configuration of a client that goes through the proxy, and may do anything.
    pub fn config(&self) -> Config {
        self.config.clone()
    }

    /// A file with that configuration. kubectl cannot use it, since it sends no token over plain HTTP.
    pub fn kubeconfig(&self) -> &Path {
        &self.kubeconfig
    }

    /// The requests so far that `requests` picks out, oldest first.
    pub fn requests(&self, requests: Requests) -> Vec<Request> {
        self.relay.log.lock().iter().filter(|request| requests.include(request)).cloned().collect()
    }

    /// How many requests so far `requests` picks out.
    pub fn count(&self, requests: Requests) -> usize {
        self.relay.log.lock().iter().filter(|request| requests.include(request)).count()
    }

    /// Does `fault` to every request that `requests` picks out, for as long as the result is kept.
    pub fn inject(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.relay.faults.add(requests, fault, usize::MAX)
    }

    /// As [`inject`](Self::inject), for the next such request only.
    pub fn inject_once(&self, requests: Requests, fault: Fault) -> ActiveFault {
        self.relay.faults.add(requests, fault, 1)
    }

    /// Cuts the client off: its connections stay open, and carry nothing.
    pub fn cut_off(&self) -> ActiveFault {
        self.inject(Requests::all(), Fault::Stall)
    }

    /// Ends every open watch with a 410, as when its version has become too old. Events that a fault
    /// holds back are lost.
    pub fn expire_watches(&self) {
        self.relay.expiries.send_replace(());
    }
}

async fn serve(listener: TcpListener, relay: Arc<Relay>) {
    let mut connections = JoinSet::new();
    while let Ok((stream, _)) = listener.accept().await {
        let _ = stream.set_nodelay(true);
        let relay = relay.clone();
        let service = service_fn(move |request| relay.clone().pass(request));
        connections.spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
        while connections.try_join_next().is_some() {}
    }
}

impl fmt::Debug for Proxy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Proxy").field("url", &self.config.cluster_url).finish_non_exhaustive()
    }
}
