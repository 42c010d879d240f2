//! A small read-only HTTP server. It has a thread of its own, so that no hook can keep it from answering.

use std::{collections::VecDeque, convert::Infallible, net::IpAddr, sync::Arc, time::Duration};

use futures::future::{BoxFuture, join_all};
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::TcpListener,
    time::timeout,
};
use tokio_util::task::AbortOnDropHandle;
use tracing::instrument::WithSubscriber;

use super::address::BindAddress;
use crate::env::{Env, Thread};

/// The size limit for the request line and headers. Requests have no body.
const LARGEST_REQUEST: usize = 32 << 10;
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// Each connection carries one request, and is closed after this long in any case.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
/// Beyond this limit the oldest connection is closed, so that idle clients cannot lock the kubelet out.
const MAX_CONNECTIONS: usize = 128;

const TEXT: &str = "text/plain; charset=utf-8";

pub(super) struct PageRequest {
    pub(super) head: Parts,
    /// The address that the client connected to.
    pub(super) local: Option<IpAddr>,
}

impl PageRequest {
    pub(super) fn parameters(&self, name: &str) -> impl Iterator<Item = String> {
        let query = form_urlencoded::parse(self.head.uri.query().unwrap_or_default().as_bytes());
        query.filter(move |(found, _)| found == name).map(|(_, value)| value.into_owned())
    }
}

pub(super) struct Page {
    pub(super) status: StatusCode,
    pub(super) content_type: &'static str,
    pub(super) text: String,
}

impl Page {
    pub(super) fn ok(content_type: &'static str, text: impl Into<String>) -> Self {
        Self { status: StatusCode::OK, content_type, text: text.into() }
    }

    pub(super) fn plain(status: StatusCode, text: impl Into<String>) -> Self {
        Self { status, content_type: TEXT, text: text.into() }
    }

    pub(super) fn not_found(paths: &str) -> Self {
        Self::plain(StatusCode::NOT_FOUND, format!("not found. This address has {paths}\n"))
    }
}

pub(super) type PageHandler = Arc<dyn Fn(PageRequest) -> BoxFuture<'static, Page> + Send + Sync>;

/// Wraps a handler that takes locks, or whose cost grows with the number of objects. The handler runs on a blocking
/// thread, for one request at a time.
pub(super) fn slow_pages(
    env: Env,
    page: impl Fn(&PageRequest) -> Page + Send + Sync + 'static,
) -> PageHandler {
    let page = Arc::new(tokio::sync::Mutex::new(page));
    Arc::new(move |request| {
        let (lock, env) = (page.clone().lock_owned(), env.clone());
        Box::pin(async move {
            let page = lock.await;
            let made = env.spawn_blocking(move || page(&request)).await;
            made.unwrap_or_else(|_| {
                Page::plain(StatusCode::INTERNAL_SERVER_ERROR, "making this page panicked\n")
            })
        })
    })
}

pub(super) struct Endpoint {
    listener: std::net::TcpListener,
    pages: PageHandler,
    /// Present if the endpoint speaks HTTPS.
    #[cfg(feature = "secure-metrics")]
    pub(super) certificate: Option<Arc<super::secure::MetricsCertificate>>,
}

impl Endpoint {
    /// Binds `address`, or returns `None` if it is disabled. `flag` names the setting in messages.
    pub(super) fn open(
        address: &BindAddress,
        flag: &str,
        pages: PageHandler,
    ) -> Result<Option<Self>, String> {
        let Some(listener) = address.listen().map_err(|problem| format!("{problem}. Change {flag}"))? else {
            return Ok(None);
        };
        listener.local_addr().iter().for_each(|address| tracing::info!("serving {flag} on {address}"));
        Ok(Some(Self {
            listener,
            pages,
            #[cfg(feature = "secure-metrics")]
            certificate: None,
        }))
    }

    async fn serve(self, env: Env) {
        let Ok(listener) = TcpListener::from_std(self.listener) else { return };
        let mut connections = VecDeque::<AbortOnDropHandle<_>>::new();
        loop {
            let Ok((stream, _)) = listener.accept().await else {
                // Out of file descriptors, most likely.
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let (pages, local) =
                (self.pages.clone(), stream.local_addr().ok().map(|address| address.ip().to_canonical()));
            #[cfg(feature = "secure-metrics")]
            let certificate = self.certificate.clone();
            let connection = async move {
                #[cfg(feature = "secure-metrics")]
                if let Some(certificate) = certificate {
                    if let Ok(Some(stream)) = timeout(HEADER_TIMEOUT, certificate.accept(stream)).await {
                        serve_connection(stream, pages, local).await;
                    }
                    return;
                }
                serve_connection(stream, pages, local).await;
            };
            connections.retain(|connection| !connection.is_finished());
            connections.push_front(AbortOnDropHandle::new(
                env.spawn(timeout(CONNECTION_TIMEOUT, connection).with_current_subscriber()),
            ));
            connections.truncate(MAX_CONNECTIONS);
        }
    }
}

async fn serve_connection(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    pages: PageHandler,
    local: Option<IpAddr>,
) {
    let service = service_fn(move |request| answer(pages.clone(), request, local));
    let mut server = http1::Builder::new();
    server.timer(TokioTimer::new()).header_read_timeout(HEADER_TIMEOUT).max_buf_size(LARGEST_REQUEST);
    let _ = server.keep_alive(false).half_close(true).serve_connection(TokioIo::new(stream), service).await;
}

async fn answer(
    pages: PageHandler,
    request: Request<Incoming>,
    local: Option<IpAddr>,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let Page { status, content_type, text } = match head.method {
        Method::GET | Method::HEAD if body.is_end_stream() => pages(PageRequest { head, local }).await,
        Method::GET | Method::HEAD => {
            Page::plain(StatusCode::PAYLOAD_TOO_LARGE, "a request must have no body\n")
        }
        _ => Page::plain(StatusCode::METHOD_NOT_ALLOWED, "this is read-only. Use GET\n"),
    };
    let headers = [
        (header::CONTENT_TYPE, content_type),
        (header::ALLOW, "GET, HEAD"),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
        (
            header::CONTENT_SECURITY_POLICY,
            "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; frame-ancestors 'none'",
        ),
    ];
    let mut response = Response::new(text);
    if status == StatusCode::UNAUTHORIZED {
        response.headers_mut().insert(header::WWW_AUTHENTICATE, header::HeaderValue::from_static("Bearer"));
    }
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, header::HeaderValue::from_static(value))));
    Ok(response)
}

/// Serves `endpoints` until the result is dropped, which also frees their addresses.
pub(super) fn start(env: &Env, endpoints: Vec<Endpoint>) -> Result<Option<Thread>, String> {
    let is_any = !endpoints.is_empty();
    let serve = join_all(endpoints.into_iter().map(|endpoint| endpoint.serve(env.clone())));
    is_any.then(|| env.spawn_thread("http", "serves the probes and pages", || Ok(serve))).transpose()
}
