//! The model of the API server behind a port, for benchmarks that need more clusters than one machine can run.

use std::sync::Arc;

use k8s_openapi::jiff::Timestamp;

use crate::{
    error::Result,
    model::{Model, request::User},
    proxy::{gateway::Gateway, relay::Relay},
};

/// Serves plain HTTP on loopback until it is dropped, and lets anyone do anything.
#[doc(hidden)]
pub struct ModelledServer(Gateway);

impl ModelledServer {
    /// Servers with different numbers never give out the same UID.
    pub async fn start(number: usize) -> Result<Self> {
        let model = Arc::new(Model::new(Timestamp::now(), false).another(number));
        let client = kube::Client::new(
            tower::service_fn(move |request| model.clone().serve(User::test(), request)),
            "default",
        );
        Gateway::open(Relay::new(Arc::default(), client, None)).await.map(Self)
    }

    /// The address, as in `127.0.0.1:4000`.
    pub fn address(&self) -> &str {
        self.0.url.trim_start_matches("http://")
    }
}

impl std::fmt::Debug for ModelledServer {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("ModelledServer").field(&self.address()).finish()
    }
}
