//! Talking to one replica's webhooks directly.

use std::{io, sync::Arc};

use k8s_openapi::api::core::v1::Secret;
use rustls::{
    ClientConfig, RootCertStore,
    pki_types::{CertificateDer, pem::PemObject},
};
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};
use tokio_rustls::{TlsConnector, client::TlsStream};

use super::*;

pub const CERTIFICATE: &str = "test-webhook-cert";

/// Returns one value from the Secret in which the operator `test` keeps its certificate.
pub async fn stored(site: &Site, key: &str) -> Option<String> {
    String::from_utf8(site.api::<Secret>().get_opt(CERTIFICATE).await.unwrap()?.data?.remove(key)?.0).ok()
}

/// Opens a TLS connection to the replica's webhook server. Fails unless an authority in `bundle` signed the server's
/// certificate.
#[allow(deprecated, reason = "it takes the provider that the cluster's client has installed")]
pub async fn connect(replica: &Process, bundle: &str) -> io::Result<TlsStream<TcpStream>> {
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(CertificateDer::pem_slice_iter(bundle.as_bytes()).flatten());
    let connector = TlsConnector::from(Arc::new(
        ClientConfig::builder().with_root_certificates(roots).with_no_client_auth(),
    ));
    connector
        .connect(
            "127.0.0.1".try_into().unwrap(),
            TcpStream::connect(address_of(replica, "webhook").await).await?,
        )
        .await
}

/// Sends `request` as it is, and returns the status code and the body.
pub async fn send(site: &Site, replica: &Process, request: &[u8]) -> (u16, String) {
    let (mut stream, mut reply) =
        (connect(replica, &stored(site, "ca.crt").await.unwrap()).await.unwrap(), Vec::new());
    let _ = stream.write_all(request).await;
    let _ = stream.flush().await;
    until("the server hangs up", async || !matches!(stream.read_buf(&mut reply).await, Ok(1..))).await;
    let reply = String::from_utf8(reply).unwrap();
    (reply.split(' ').nth(1).unwrap().parse().unwrap(), reply.split_once("\r\n\r\n").unwrap().1.to_owned())
}

pub fn post(path: &str, body: &str) -> String {
    format!(
        "POST {path} HTTP/1.1\r\nconnection: close\r\ncontent-type: application/json\r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    )
}

/// Posts `review` to a webhook, and returns the `response` field of the reply.
pub async fn ask(site: &Site, replica: &Process, path: &str, review: &Value) -> Value {
    let (code, body) = send(site, replica, post(path, &review.to_string()).as_bytes()).await;
    assert_eq!(code, 200, "{body}");
    serde_json::from_str::<Value>(&body).unwrap()["response"].take()
}
