//! The cryptography behind every TLS client of this crate.

/// Installs ring as rustls's provider, unless a provider is installed already. Without an installed provider, rustls
/// panics if two providers are compiled in, or none.
pub(crate) fn ensure_provider() {
    #[allow(deprecated, reason = "ring is kube's default, and a test can install another first")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}
