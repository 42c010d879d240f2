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
}

#[derive(Clone, Default)]
pub(crate) struct CertificateState {
    pub(crate) is_loaded: bool,
    /// Whether each `caBundle` that the operator maintains was current at the last check.
    pub(crate) is_published: bool,
    pub(crate) last_error: Option<String>,
}
