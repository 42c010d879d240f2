//! The webhooks' TLS certificate. Either it comes from [`files`], or the [`rotator`] keeps a [`keyring`] in a Secret
//! and publishes the CA [`bundle`] in the webhook configurations and the CRDs.
//!
//! No error here quotes a key.

mod bundle;
pub(super) mod files;
mod keyring;
pub(super) mod rotator;

use std::sync::Arc;

use rustls::pki_types::{CertificateDer, pem::PemObject};
use tokio::sync::watch;
use x509_parser::prelude::{FromDer, X509Certificate};

use super::{meters::Meters, server::Tls};
use crate::{env::Env, telemetry::Serving, tls::Pair};

impl Pair {
    fn read<T>(&self, read: impl FnOnce(&X509Certificate) -> T) -> Option<T> {
        let first = CertificateDer::from_pem_slice(self.certificate.as_bytes()).ok()?;
        Some(read(&X509Certificate::from_der(&first).ok()?.1))
    }

    /// Returns the start and the end of the validity period, in seconds since 1970.
    fn validity(&self) -> (i64, i64) {
        self.read(|certificate| {
            (certificate.validity.not_before.timestamp(), certificate.validity.not_after.timestamp())
        })
        .unwrap_or_default()
    }
}

/// The certificate that is being served. Changes are passed on to the TLS server, the readiness probe and the metrics.
pub(super) struct ServedCertificate {
    env: Env,
    pair: Option<Pair>,
    tls: watch::Sender<Tls>,
    serving: Arc<Serving>,
    meters: Meters,
}

impl ServedCertificate {
    pub(super) fn new(env: Env, serving: Arc<Serving>, meters: Meters) -> Self {
        Self { env, pair: None, tls: watch::Sender::default(), serving, meters }
    }

    /// The wall time, in seconds since 1970.
    fn now(&self) -> i64 {
        self.env.wall_time().as_second()
    }

    fn has_expired(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.validity().1 < self.now())
    }

    pub(super) fn subscribe(&self) -> watch::Receiver<Tls> {
        self.tls.subscribe()
    }

    /// Serves `pair` on new connections, unless it is invalid.
    fn serve(&mut self, pair: &Pair) -> Result<(), &'static str> {
        if self.pair.as_ref() != Some(pair) {
            self.tls.send_replace(Some(Arc::new(pair.for_serving()?)));
            let (_, expiry) = self.pair.insert(pair.clone()).validity();
            self.meters.certificate_reads.inc();
            self.meters.certificate_expiry.set(expiry);
            self.serving.certificate.lock().is_loaded = true;
            let expiry = k8s_openapi::jiff::Timestamp::from_second(expiry).unwrap_or_default();
            tracing::info!("the webhooks have a certificate that is valid until {expiry}");
        }
        Ok(())
    }

    /// Records the certificate's state. An error is logged and counted only if it differs from the previous error.
    fn report(&self, last_error: Option<String>, is_published: bool) {
        let mut state = self.serving.certificate.lock();
        if let Some(last_error) =
            last_error.as_ref().filter(|last_error| state.last_error.as_ref() != Some(last_error))
        {
            self.meters.certificate_errors.inc();
            tracing::error!("{last_error}");
        }
        (state.last_error, state.is_published) = (last_error, is_published);
    }
}
