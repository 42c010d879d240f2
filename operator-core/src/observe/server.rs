//! A small read-only HTTP server. It has a thread of its own, so that no hook can keep it from answering.

use std::{
    collections::VecDeque, convert::Infallible, net::IpAddr, sync::Arc, thread::JoinHandle, time::Duration,
};

use futures::future::{BoxFuture, join_all};
use http::{Method, Request, Response, StatusCode, header, request::Parts};
use hyper::{
    body::{Body, Incoming},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{net::TcpListener, time::timeout};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};
use tracing::instrument::WithSubscriber;

use super::address::BindAddress;
use crate::supervision::Supervision;

/// For the request's line and headers. There is no body.
const LARGEST_REQUEST: usize = 32 << 10;
const TIME_TO_ASK: Duration = Duration::from_secs(5);
/// Each connection carries one request, and is closed after this long in any case.
const TIME_TO_FINISH: Duration = Duration::from_secs(30);
/// One more closes the oldest, so that idle clients cannot lock the kubelet out.
const MOST_CONNECTIONS: usize = 128;

const TEXT: &str = "text/plain; charset=utf-8";

pub(super) struct Question {
    pub(super) head: Parts,
    /// The address that the client connected to.
    pub(super) local: Option<IpAddr>,
}

impl Question {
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

pub(super) type Pages = Arc<dyn Fn(Question) -> BoxFuture<'static, Page> + Send + Sync>;

/// Pages that take locks, or time that grows with the number of objects. They are made on another thread, one at a time.
pub(super) fn slow_pages(page: impl Fn(&Question) -> Page + Send + Sync + 'static) -> Pages {
    let page = Arc::new(tokio::sync::Mutex::new(page));
    Arc::new(move |question| {
        let turn = page.clone().lock_owned();
        Box::pin(async move {
            let page = turn.await;
            let made = tokio::task::spawn_blocking(move || page(&question)).await;
            made.unwrap_or_else(|_| {
                Page::plain(StatusCode::INTERNAL_SERVER_ERROR, "making this page panicked\n")
            })
        })
    })
}

pub(super) struct Door {
    listener: std::net::TcpListener,
    pages: Pages,
}

impl Door {
    /// `flag` is where the address came from.
    pub(super) fn open(address: &BindAddress, flag: &str, pages: Pages) -> Result<Option<Self>, String> {
        let Some(listener) = address.listen().map_err(|problem| format!("{problem}. Change {flag}"))? else {
            return Ok(None);
        };
        listener.local_addr().iter().for_each(|address| tracing::info!("serving {flag} on {address}"));
        Ok(Some(Self { listener, pages }))
    }

    async fn serve(self) {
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
            let service = service_fn(move |request| answer(pages.clone(), request, local));
            let mut server = http1::Builder::new();
            server.timer(TokioTimer::new()).header_read_timeout(TIME_TO_ASK).max_buf_size(LARGEST_REQUEST);
            let connection =
                server.keep_alive(false).half_close(true).serve_connection(TokioIo::new(stream), service);
            connections.retain(|connection| !connection.is_finished());
            connections.push_front(AbortOnDropHandle::new(tokio::spawn(
                timeout(TIME_TO_FINISH, connection).with_current_subscriber(),
            )));
            connections.truncate(MOST_CONNECTIONS);
        }
    }
}

async fn answer(
    pages: Pages,
    request: Request<Incoming>,
    local: Option<IpAddr>,
) -> Result<Response<String>, Infallible> {
    let (head, body) = request.into_parts();
    let Page { status, content_type, text } = match head.method {
        Method::GET | Method::HEAD if body.is_end_stream() => pages(Question { head, local }).await,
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
    *response.status_mut() = status;
    response
        .headers_mut()
        .extend(headers.map(|(name, value)| (name, header::HeaderValue::from_static(value))));
    Ok(response)
}

/// Its addresses are free again once it is dropped.
pub(crate) struct Server(CancellationToken, Option<JoinHandle<()>>);

impl Server {
    pub(super) fn start(doors: Vec<Door>, supervision: &Supervision) -> Result<Option<Self>, String> {
        if doors.is_empty() {
            return Ok(None);
        }
        let stop = CancellationToken::new();
        let work = stop
            .clone()
            .run_until_cancelled_owned(
                supervision
                    .guard("serves the probes and pages", join_all(doors.into_iter().map(Door::serve))),
            )
            .with_current_subscriber();
        let supervision = supervision.clone();
        let serve = move || match tokio::runtime::Builder::new_current_thread().enable_all().build() {
            Ok(runtime) => {
                runtime.block_on(work);
                // A user's check may never end.
                runtime.shutdown_background();
            }
            Err(error) => supervision.fail(format!("cannot start the HTTP server: {error}")),
        };
        let thread = std::thread::Builder::new().name("http".into()).spawn(serve);
        Ok(Some(Self(stop, Some(thread.map_err(|error| format!("cannot start the HTTP server: {error}"))?))))
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.0.cancel();
        self.1.take().map(JoinHandle::join);
    }
}
