//! The cryptography behind every TLS client of this crate.

/// rustls panics if it finds two providers compiled in, or none, and none installed.
pub(crate) fn ensure_provider() {
    #[allow(deprecated, reason = "ring is kube's default, and a test can install another first")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
