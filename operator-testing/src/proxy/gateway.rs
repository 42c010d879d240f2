//! A relay's door on loopback.
//!
//! It adds no credentials: the client's own token passes through, so it lets nobody else in.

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

    /// From now on no request passes. The connections stay open, since a client that is being killed must
    /// not get to act on an error.
    pub(crate) fn sever(&self) {
        self.relay.severed.cancel();
    }

    /// Closes the connections, and waits until the server has answered every write that has passed.
    pub(crate) async fn close(&self) {
        self.server.abort();
        self.relay.writes.close();
        self.relay.writes.wait().await;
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
