//! The state of a process's webhook server, for the probes, the status page and tests.

use std::{net::SocketAddr, sync::Arc};

use parking_lot::Mutex;

use super::meters::RequestMeter;
use crate::cache::Informer;

pub(crate) struct Serving {
    pub(crate) address: SocketAddr,
    pub(crate) requests: Arc<RequestMeter>,
    /// The informers whose caches the admission hooks read.
    pub(crate) informers: Vec<Arc<Informer>>,
    pub(crate) certificate: Mutex<CertificateState>,
    /// On a simulated machine there is no server, and a test sends its reviews here.
    #[cfg(feature = "simulation")]
    pub(crate) in_memory: std::sync::OnceLock<InMemoryWebhooks>,
}

/// Answers the review that is sent to a path. The error is what the server would send in place of a review.
#[cfg(feature = "simulation")]
pub(crate) type InMemoryWebhooks = Box<
    dyn Fn(&str, Vec<u8>) -> futures::future::BoxFuture<'static, Result<serde_json::Value, String>>
        + Send
        + Sync,
>;

#[derive(Clone, Default)]
pub(crate) struct CertificateState {
    pub(crate) is_loaded: bool,
    /// Whether each `caBundle` that the operator maintains was current at the last check.
    pub(crate) is_published: bool,
    pub(crate) last_error: Option<String>,
}
