//! Wraps the HTTP client, and rebuilds it whenever the credential or the address changes.

use std::sync::Arc;

use bytes::Bytes;
use http::{Request, Response, StatusCode};
use http_body_util::combinators::UnsyncBoxBody;
use kube::client::Body;
use parking_lot::Mutex;
use tokio::{runtime::Handle, sync::watch};
use tower::{ServiceExt, util::BoxCloneSyncService};

use super::{
    connect::Connector,
    credential::{Credential, Credentials},
};
use crate::fence::Fence;

/// The request was not sent, because no usable credential could be obtained.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoCredential(String);

pub(crate) type ReplyBody = UnsyncBoxBody<Bytes, kube::Error>;

/// Without a proxy, it sends each request from the caller's task, whereas `kube::Client` hands it to another task.
pub(super) type HttpClient = BoxCloneSyncService<Request<Body>, Response<ReplyBody>, kube::Error>;

pub(super) type MakeClient = Box<dyn Fn(&Credential) -> Result<HttpClient, String> + Send + Sync>;

pub(super) enum Transport {
    Fixed(HttpClient),
    /// A client with no connections. Its requests break off when the fence closes, as those on a connection do.
    #[cfg(feature = "simulation")]
    InMemory {
        client: kube::Client,
        fence: Arc<Fence>,
        headers: http::HeaderMap,
    },
    Renewed {
        credentials: Arc<Credentials>,
        make: MakeClient,
        last: Mutex<Option<(Arc<Credential>, HttpClient)>>,
    },
    Following(Following),
}

/// A transport that is replaced whenever a member cluster gets another kubeconfig.
pub(super) struct Following {
    pub(super) connector: watch::Receiver<Arc<Connector>>,
    pub(super) fence: Arc<Fence>,
    /// Where a client's own task runs. Only a client with a proxy has one.
    pub(super) runtime: Handle,
    pub(super) last: Mutex<Option<(Arc<Connector>, Arc<Transport>)>>,
}

impl Following {
    fn current(&self) -> Result<Arc<Transport>, String> {
        let (connector, mut last) = (self.connector.borrow().clone(), self.last.lock());
        if let Some((_, transport)) = last.as_ref().filter(|(made_by, _)| Arc::ptr_eq(made_by, &connector)) {
            return Ok(transport.clone());
        }
        let _entered = self.runtime.enter();
        let transport = Arc::new(connector.transport(self.fence.clone())?);
        *last = Some((connector, transport.clone()));
        Ok(transport)
    }
}

impl Transport {
    pub(super) async fn redirected(&self) {
        if let Self::Following(Following { connector, .. }) = self {
            let mut connector = connector.clone();
            connector.mark_unchanged();
            if connector.changed().await.is_ok() {
                return;
            }
        }
        std::future::pending().await
    }

    /// Renews the credential if that is due, so that the next request need not wait for it.
    pub(super) async fn prepare(&self) {
        if let Self::Renewed { credentials, .. } = self {
            let _ = credentials.current().await;
        } else if let Self::Following(following) = self
            && let Ok(current) = following.current()
        {
            Box::pin(current.prepare()).await;
        }
    }

    pub(super) async fn send(&self, request: Request<Body>) -> kube::Result<Response<ReplyBody>> {
        let unsent = |problem| kube::Error::Service(NoCredential(problem).into());
        let (credentials, make, last) = match self {
            Self::Following(following) => {
                return Box::pin(following.current().map_err(unsent)?.send(request)).await;
            }
            Self::Fixed(client) => return client.clone().oneshot(request).await,
            #[cfg(feature = "simulation")]
            Self::InMemory { client, fence, headers } => {
                let mut request = request;
                request.headers_mut().extend(headers.clone());
                let mut reply = Box::pin(client.send(request));
                let fenced = std::future::poll_fn(|task| match fence.is_open() {
                    true => reply.as_mut().poll(task),
                    false => Err(kube::Error::Service("the connection was closed".into())).into(),
                });
                return Ok(fenced.await?.map(ReplyBody::new));
            }
            Self::Renewed { credentials, make, last } => (credentials, make, last),
        };
        let credential = credentials.current().await.map_err(unsent)?;
        let known = last.lock().clone().filter(|(made_with, _)| Arc::ptr_eq(made_with, &credential));
        let client = known.map_or_else(|| make(&credential).map_err(unsent), |(_, client)| Ok(client))?;
        *last.lock() = Some((credential.clone(), client.clone()));
        let reply = client.oneshot(request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            credentials.note_refusal(&credential);
        }
        Ok(reply)
    }
}
