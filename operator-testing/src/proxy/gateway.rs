//! The HTTP server on loopback through which a client reaches its relay.
//!
//! The gateway adds no credentials, and only passes on the client's own token. Another process that connects to the
//! port therefore gains no access to the cluster.

use std::sync::Arc;

use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use tokio::{net::TcpListener, task::JoinSet};

use tokio_util::task::AbortOnDropHandle;

use super::relay::Relay;
use crate::error::{Context, Result};

pub(crate) struct Gateway {
    pub(crate) url: String,
    relay: Arc<Relay>,
    server: AbortOnDropHandle<()>,
}

impl Gateway {
    pub(crate) async fn open(relay: Relay) -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.cannot("listen on loopback")?;
        let url = format!("http://{}", listener.local_addr().cannot("listen on loopback")?);
        let relay = Arc::new(relay);
        let server = AbortOnDropHandle::new(tokio::spawn(serve(listener, relay.clone())));
        Ok(Self { url, relay, server })
    }

    /// Stops passing requests on. The connections stay open, because a client that is being killed must not get the
    /// chance to react to a connection error.
    pub(crate) fn sever(&self) {
        self.relay.severed.cancel();
    }

    pub(crate) async fn until_no_write_is_open(&self) {
        self.relay.writes.close();
        self.relay.writes.wait().await;
    }

    /// Closes the connections, and waits until the API server has answered every write that was already passed on.
    pub(crate) async fn close(&self) {
        self.server.abort();
        self.until_no_write_is_open().await;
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
