//! Wraps kube's client, and rebuilds it whenever the credential changes.

use std::sync::Arc;

use http::{Request, Response, StatusCode};
use kube::client::Body;
use parking_lot::Mutex;

use super::credential::{Credential, Credentials};

/// The request was not sent, because no usable credential could be obtained.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub(super) struct NoCredential(String);

pub(super) type MakeClient = Box<dyn Fn(&Credential) -> Result<kube::Client, String> + Send + Sync>;

pub(super) enum Transport {
    Fixed(kube::Client),
    /// A client with no connections. Its requests break off when the fence closes, as those on a connection do.
    #[cfg(feature = "simulation")]
    InMemory {
        client: kube::Client,
        fence: Arc<crate::fence::Fence>,
    },
    Renewed {
        credentials: Arc<Credentials>,
        make: MakeClient,
        last: Mutex<Option<(Arc<Credential>, kube::Client)>>,
    },
}

impl Transport {
    /// Renews the credential if that is due, so that the next request need not wait for it.
    pub(super) async fn prepare(&self) {
        if let Self::Renewed { credentials, .. } = self {
            let _ = credentials.current().await;
        }
    }

    pub(super) async fn send(&self, request: Request<Body>) -> kube::Result<Response<Body>> {
        let (credentials, make, last) = match self {
            Self::Fixed(client) => return client.send(request).await,
            #[cfg(feature = "simulation")]
            Self::InMemory { client, fence } => {
                let mut reply = Box::pin(client.send(request));
                let fenced = std::future::poll_fn(|task| match fence.is_open() {
                    true => reply.as_mut().poll(task),
                    false => Err(kube::Error::Service("the connection was closed".into())).into(),
                });
                return fenced.await;
            }
            Self::Renewed { credentials, make, last } => (credentials, make, last),
        };
        let unsent = |problem| kube::Error::Service(NoCredential(problem).into());
        let credential = credentials.current().await.map_err(unsent)?;
        let known = last.lock().clone().filter(|(made_with, _)| Arc::ptr_eq(made_with, &credential));
        let client = known.map_or_else(|| make(&credential).map_err(unsent), |(_, client)| Ok(client))?;
        *last.lock() = Some((credential.clone(), client.clone()));
        let reply = client.send(request).await?;
        if reply.status() == StatusCode::UNAUTHORIZED {
            credentials.note_refusal(&credential);
        }
        Ok(reply)
    }
}
