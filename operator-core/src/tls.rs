//! What the HTTPS servers of the webhooks and of the metrics share. No error here quotes a key.

use std::{path::Path, time::Duration};

use rustls::{
    ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
};
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// A certificate, perhaps with its chain, and its key. Both are PEM.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Pair {
    pub(crate) certificate: String,
    pub(crate) key: String,
}

impl Pair {
    /// Reads the files of a mounted Secret of the type `kubernetes.io/tls`.
    pub(crate) fn read_from(folder: &Path) -> Result<Self, String> {
        let read = |name| {
            let path = folder.join(name);
            let bytes =
                std::fs::read(&path).map_err(|error| format!("cannot read {}: {error}", path.display()))?;
            Ok::<_, String>(String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').to_owned())
        };
        Ok(Self { certificate: read("tls.crt")?, key: read("tls.key")? })
    }

    pub(crate) fn for_serving(&self) -> Result<ServerConfig, &'static str> {
        let chain =
            CertificateDer::pem_slice_iter(self.certificate.as_bytes()).collect::<Result<Vec<_>, _>>();
        let chain =
            chain.ok().filter(|chain| !chain.is_empty()).ok_or("tls.crt holds no certificate in PEM")?;
        let key = PrivateKeyDer::from_pem_slice(self.key.as_bytes())
            .map_err(|_| "tls.key holds no unencrypted key in PEM")?;
        #[allow(deprecated, reason = "it takes the provider that the client uses too")]
        let mut config =
            ServerConfig::builder().with_no_client_auth().with_single_cert(chain, key).map_err(|error| {
                match error {
                    rustls::Error::InconsistentKeys(_) => {
                        "tls.key is not the key of the first certificate in tls.crt"
                    }
                    _ => "tls.crt or tls.key is damaged, or of a type that rustls does not support",
                }
            })?;
        (config.alpn_protocols, config.send_tls13_tickets) = (vec![b"http/1.1".into()], 0);
        Ok(config)
    }
}

/// Returns the stream if the client begins a TLS handshake. A client that speaks plain HTTP is told to use HTTPS.
pub(crate) async fn expect_handshake(stream: TcpStream) -> Option<TcpStream> {
    let (_, mut first) = (stream.set_nodelay(true), [HANDSHAKE]);
    if stream.peek(&mut first).await.is_err() || first != [HANDSHAKE] {
        refuse(stream, "400 Bad Request", "this address speaks only HTTPS").await;
        return None;
    }
    Some(stream)
}

/// Writes an HTTP error directly to the stream, for a client whose request has not reached hyper.
pub(crate) async fn refuse(mut stream: impl AsyncRead + AsyncWrite + Unpin, status: &str, reason: &str) {
    let reply = format!(
        "HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: {}\r\n\r\n{reason}\n",
        reason.len() + 1
    );
    let part = async {
        stream.write_all(reply.as_bytes()).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream, &mut tokio::io::sink()).await
    };
    let _ = timeout(Duration::from_secs(1), part).await;
}
