//! The certificate of the metrics: either the user's files, or one that is made at the start and kept only in memory.

use std::{
    path::{Path, PathBuf},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::net::TcpStream;
use tokio_rustls::{TlsAcceptor, server::TlsStream};

use crate::{
    env::Env,
    tls::{Pair, expect_handshake},
};

/// The files are read again for a connection that comes this long after the last read.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

pub(in crate::observe) struct MetricsCertificate {
    env: Env,
    folder: Option<PathBuf>,
    loaded: Mutex<LoadedCertificate>,
}

struct LoadedCertificate {
    config: Arc<ServerConfig>,
    read_at: Instant,
    last_error: Option<String>,
}

impl MetricsCertificate {
    pub(in crate::observe) fn new(
        env: &Env,
        operator: &str,
        folder: Option<PathBuf>,
    ) -> Result<Arc<Self>, String> {
        let config = match &folder {
            Some(folder) => {
                load(folder).map_err(|problem| format!("{problem}. Mend that, or change --metrics-cert-dir"))
            }
            None => self_signed(operator)
                .map_err(|problem| format!("cannot make a certificate for the metrics: {problem}")),
        };
        let loaded = LoadedCertificate { config: config?.into(), read_at: env.now(), last_error: None };
        Ok(Arc::new(Self { env: env.clone(), folder, loaded: loaded.into() }))
    }

    pub(in crate::observe) async fn accept(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let stream = expect_handshake(stream).await?;
        let secured = TlsAcceptor::from(self.current()).accept(stream).await;
        secured.inspect_err(|error| tracing::debug!("a TLS handshake with the metrics failed: {error}")).ok()
    }

    fn current(&self) -> Arc<ServerConfig> {
        let (mut loaded, now) = (self.loaded.lock(), self.env.now());
        if let Some(folder) = self.folder.as_ref().filter(|_| now - loaded.read_at >= RELOAD_INTERVAL) {
            let error = load(folder).map(|config| loaded.config = config.into()).err();
            if let Some(error) = error.as_ref().filter(|_| loaded.last_error != error) {
                tracing::error!("{error}. The metrics are still served with the last good pair");
            }
            (loaded.read_at, loaded.last_error) = (now, error);
        }
        loaded.config.clone()
    }
}

fn load(folder: &Path) -> Result<ServerConfig, String> {
    Pair::read_from(folder)?.for_serving().map_err(|problem| format!("in {}, {problem}", folder.display()))
}

fn self_signed(operator: &str) -> Result<ServerConfig, String> {
    let made = rcgen::generate_simple_self_signed([operator.to_owned(), "localhost".to_owned()])
        .map_err(|error| error.to_string())?;
    Ok(Pair { certificate: made.cert.pem(), key: made.signing_key.serialize_pem() }.for_serving()?)
}
