//! A small HTTP server, for the probes and the metrics.

use std::{
    convert::Infallible,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr, ToSocketAddrs},
    str::FromStr,
    sync::Arc,
    time::Duration,
};

use http::{Response, StatusCode, header};
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

/// What a path gets.
pub(super) struct Page {
    pub(super) is_success: bool,
    pub(super) content_type: &'static str,
    pub(super) text: String,
}

type Pages = Arc<dyn Fn(&str) -> Option<Page> + Send + Sync>;

/// A client that says nothing for this long is dropped.
const PATIENCE: Duration = Duration::from_secs(10);

/// The addresses to try in turn. With none, nothing is served.
#[derive(Clone, Debug, Default)]
pub(super) struct BindAddress(Vec<SocketAddr>);

impl BindAddress {
    /// The port, if it is a fixed one that another machine can reach.
    pub(super) fn public_port(&self) -> Option<u16> {
        self.0
            .iter()
            .find(|address| !address.ip().is_loopback())
            .map(SocketAddr::port)
            .filter(|port| *port != 0)
    }
}

impl FromStr for BindAddress {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let addresses = match text.strip_prefix(':').map(u16::from_str) {
            _ if matches!(text, "" | "0") => Some(Vec::new()),
            // The first takes IPv4 too, and the second is for a machine with no IPv6.
            Some(Ok(port)) => {
                Some(vec![(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()])
            }
            _ => text.to_socket_addrs().ok().map(Iterator::collect),
        };
        addresses.map(Self).ok_or("Write an address as in :8081 or 127.0.0.1:8081")
    }
}

/// Serves until the result is dropped. `flag` is where the address came from.
pub(super) fn serve(
    BindAddress(addresses): &BindAddress,
    flag: &str,
    pages: impl Fn(&str) -> Option<Page> + Send + Sync + 'static,
) -> Result<Option<AbortOnDropHandle<Infallible>>, String> {
    let Some(last) = addresses.last() else { return Ok(None) };
    let listener = std::net::TcpListener::bind(addresses.as_slice())
        .and_then(|listener| listener.set_nonblocking(true).and_then(|()| TcpListener::from_std(listener)))
        .map_err(|error| format!("cannot listen on {last}: {error}. Change {flag}"))?;
    tracing::info!("serving {flag} on {}", listener.local_addr().unwrap_or(*last));
    Ok(Some(AbortOnDropHandle::new(tokio::spawn(accept(listener, Arc::new(pages))))))
}

async fn accept(listener: TcpListener, pages: Pages) -> Infallible {
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        let pages = pages.clone();
        let service = service_fn(move |request| std::future::ready(answer(pages(request.uri().path()))));
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(PATIENCE);
        connections.spawn(server.serve_connection(TokioIo::new(stream), service));
    }
}

fn answer(page: Option<Page>) -> http::Result<Response<String>> {
    let Some(Page { is_success, content_type, text }) = page else {
        return Response::builder().status(StatusCode::NOT_FOUND).body("not found\n".into());
    };
    let status = if is_success { StatusCode::OK } else { StatusCode::INTERNAL_SERVER_ERROR };
    Response::builder().status(status).header(header::CONTENT_TYPE, content_type).body(text)
}
