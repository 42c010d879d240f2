//! Stands in for the Service in front of an operator's webhooks, with one loopback address for all the replicas.
//!
//! The service only forwards bytes and does not terminate TLS, so the API server checks the replica's own certificate.

use std::{net::SocketAddr, sync::Arc};

use parking_lot::Mutex;
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
};
use tokio_util::task::AbortOnDropHandle;

use crate::{
    error::{Context, Result},
    replica::Replica,
};

type Endpoints = Arc<Mutex<Vec<(Replica, SocketAddr)>>>;

pub(crate) struct Service {
    pub(crate) url: String,
    endpoints: Endpoints,
    _server: AbortOnDropHandle<()>,
}

impl Service {
    pub(crate) async fn open() -> Result<Self> {
        let listener = TcpListener::bind("127.0.0.1:0").await.cannot("listen on loopback")?;
        let (url, endpoints) = (format!("https://{}", listener.local_addr()?), Endpoints::default());
        Ok(Self {
            url,
            _server: AbortOnDropHandle::new(tokio::spawn(serve(listener, endpoints.clone()))),
            endpoints,
        })
    }

    pub(crate) fn add(&self, replica: Replica, address: SocketAddr) {
        self.endpoints.lock().push((replica, address));
    }
}

/// Forwards each connection to one of the running replicas, in round-robin order.
async fn serve(listener: TcpListener, endpoints: Endpoints) {
    let (mut connections, mut turn) = (JoinSet::new(), 0);
    while let Ok((mut client, _)) = listener.accept().await {
        let is_ready = |replica: &Replica| {
            replica.status().is_none() && !replica.is_frozen() && !replica.is_meant_to_end()
        };
        let ready = Vec::from_iter(
            endpoints.lock().iter().filter(|(replica, _)| is_ready(replica)).map(|(_, address)| *address),
        );
        turn += 1;
        let Some(&address) = ready.get(turn % ready.len().max(1)) else { continue };
        connections.spawn(async move {
            let mut server = TcpStream::connect(address).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut client, &mut server).await
        });
        while connections.try_join_next().is_some() {}
    }
}
