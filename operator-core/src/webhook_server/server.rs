//! The HTTPS server of the webhooks. It has a thread of its own, so that no reconcile can keep it from answering.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    thread::JoinHandle,
    time::Duration,
};

use futures::FutureExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{Instant, sleep, sleep_until, timeout, timeout_at},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use tracing::instrument::WithSubscriber;

use super::request::Routes;
use crate::supervision::Supervision;

/// For the request's line and headers.
const LARGEST_HEAD: usize = 64 << 10;
/// From connecting to the end of the first request's headers.
const TIME_TO_ASK: Duration = Duration::from_secs(5);
/// The API server closes an idle connection after 90 s. If we did so first, a request could be on its way.
const LONGEST_SILENCE: Duration = Duration::from_secs(120);
/// One more closes another, so that clients which do nothing cannot lock the API server out.
const MOST_CONNECTIONS: usize = 900;
/// Up to this many that have asked nothing yet are taken to be in their handshakes.
const MOST_NEW: usize = 100;
/// At shutdown, a connection that is in use gets this long to carry the request to close it.
const TIME_TO_PART: Duration = Duration::from_secs(1);
/// For the requests that are being answered at shutdown.
const TIME_TO_FINISH: Duration = Duration::from_secs(5);
/// The first byte of a TLS handshake.
const HANDSHAKE: u8 = 0x16;

/// There is none until there is a certificate.
pub(super) type Tls = Option<Arc<ServerConfig>>;

/// Its address is free again once it is dropped.
pub(super) struct Server {
    shared: Arc<Shared>,
    abort: CancellationToken,
    thread: Option<JoinHandle<()>>,
}

struct Shared {
    routes: Routes,
    tls: watch::Receiver<Tls>,
    closing: CancellationToken,
    connections: TaskTracker,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum Usage {
    #[default]
    New,
    Idle,
    Answering,
}

impl Server {
    pub(super) fn start(
        listener: std::net::TcpListener,
        routes: Routes,
        tls: watch::Receiver<Tls>,
        supervision: Supervision,
    ) -> std::io::Result<Self> {
        let (closing, connections, abort): (_, _, CancellationToken) = Default::default();
        let shared = Arc::new(Shared { routes, tls, closing, connections });
        let (serving, aborted) = (shared.clone(), abort.clone());
        let guard = supervision.clone();
        let work = async move {
            let listener = TcpListener::from_std(listener)?;
            guard.guard("serves the webhooks", serving.accept(listener)).await;
            std::future::pending::<std::io::Result<()>>().await
        };
        let work = aborted.run_until_cancelled_owned(work).with_current_subscriber();
        let serve = move || {
            let result = tokio::runtime::Builder::new_current_thread()
                .thread_name("webhook")
                .enable_all()
                .build()
                .and_then(|runtime| {
                    let result = runtime.block_on(work);
                    // A hook may block for ever.
                    runtime.shutdown_background();
                    result.unwrap_or(Ok(()))
                });
            if let Err(error) = result {
                supervision.fail(format!("cannot start the webhooks' server: {error}"));
            }
        };
        Ok(Self {
            shared,
            abort,
            thread: Some(std::thread::Builder::new().name("webhooks".into()).spawn(serve)?),
        })
    }

    /// Takes no more requests, and waits for those that it has.
    pub(super) async fn finish(&self) {
        self.shared.routes.is_parting.store(true, Ordering::Relaxed);
        self.shared.connections.close();
        let _ = timeout(TIME_TO_PART, self.shared.connections.wait()).await;
        self.shared.closing.cancel();
        let _ = timeout(TIME_TO_FINISH, self.shared.connections.wait()).await;
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        self.abort.cancel();
        self.thread.take().map(JoinHandle::join);
    }
}

impl Shared {
    async fn accept(self: &Arc<Self>, listener: TcpListener) {
        let mut open = VecDeque::<(AbortOnDropHandle<()>, Arc<Mutex<Usage>>)>::new();
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _)) = accepted else {
                // Out of file descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|(connection, _)| !connection.is_finished());
            if open.len() >= MOST_CONNECTIONS {
                let usages = Vec::from_iter(open.iter().map(|(_, usage)| *usage.lock()));
                let are_many_new = usages.iter().filter(|usage| **usage == Usage::New).count() > MOST_NEW;
                let spared = |usage: Usage| (usage == Usage::New && !are_many_new, usage);
                open.remove((0..usages.len()).min_by_key(|at| spared(usages[*at])).unwrap_or(0));
            }
            let usage = Arc::<Mutex<Usage>>::default();
            let connection = self.clone().converse(stream, usage.clone()).with_current_subscriber();
            open.push_back((AbortOnDropHandle::new(self.connections.spawn(connection)), usage));
        }
        open.into_iter().for_each(|(connection, _)| drop(connection.detach()));
    }

    async fn converse(self: Arc<Self>, stream: TcpStream, usage: Arc<Mutex<Usage>>) {
        let deadline = Instant::now() + TIME_TO_ASK;
        let Ok(Some(stream)) = timeout_at(deadline, self.secure(stream)).await else { return };
        let service = service_fn(|request| {
            *usage.lock() = Usage::Answering;
            self.routes
                .respond(request)
                .inspect(|_| *usage.lock() = Usage::Idle)
                .map(Ok::<_, Infallible>)
                .boxed()
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(LONGEST_SILENCE).max_buf_size(LARGEST_HEAD);
        let mut connection = server.serve_connection(TokioIo::new(stream), service);
        let is_too_slow = async {
            sleep_until(deadline).await;
            if *usage.lock() != Usage::New {
                std::future::pending().await
            }
        };
        tokio::select! {
            _ = &mut connection => {}
            () = is_too_slow => {
                let reason = format!("the headers did not arrive within {TIME_TO_ASK:?}");
                refuse(connection.into_parts().io.into_inner(), "408 Request Timeout", &reason).await;
            }
            () = self.closing.cancelled() => {
                std::pin::Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
            }
        }
    }

    async fn secure(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let (_, mut first) = (stream.set_nodelay(true), [HANDSHAKE]);
        if stream.peek(&mut first).await.is_err() || first != [HANDSHAKE] {
            refuse(stream, "400 Bad Request", "this address speaks only HTTPS").await;
            return None;
        }
        let config = self.tls.clone().wait_for(Option::is_some).await.ok()?.clone()?;
        let secured = TlsAcceptor::from(config).accept(stream).await;
        secured.inspect_err(|error| tracing::debug!("a TLS handshake with the webhooks failed: {error}")).ok()
    }
}

/// For a client whose request hyper has not seen.
async fn refuse(mut stream: impl AsyncRead + AsyncWrite + Unpin, status: &str, reason: &str) {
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
