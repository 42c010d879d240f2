//! The HTTPS server of the webhooks. It has a thread of its own, so that no reconcile can keep it from answering.

use std::{
    collections::VecDeque,
    convert::Infallible,
    sync::{Arc, atomic::Ordering},
    time::Duration,
};

use futures::FutureExt;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use rustls::ServerConfig;
use tokio::{
    net::{TcpListener, TcpStream},
    sync::watch,
    time::{sleep, sleep_until, timeout, timeout_at},
};
use tokio_rustls::{TlsAcceptor, server::TlsStream};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};
use tracing::instrument::WithSubscriber;

use super::request::Routes;
use crate::{
    env::{Env, Thread},
    tls::{expect_handshake, refuse},
};

/// The size limit for the request line and headers.
const LARGEST_HEAD: usize = 64 << 10;
/// The time limit from accepting a connection to the end of its first request's headers.
const HEADER_TIMEOUT: Duration = Duration::from_secs(5);
/// Longer than the 90 s after which the API server closes an idle connection. If this server closed the connection
/// first, a request already on its way would be lost.
const IDLE_TIMEOUT: Duration = Duration::from_secs(120);
/// Beyond this limit an existing connection is closed, so that idle clients cannot lock the API server out.
const MAX_CONNECTIONS: usize = 900;
/// Up to this many connections without a request are assumed to be in their TLS handshakes, and are closed last.
const MAX_NEW: usize = 100;
/// At shutdown, how long the server keeps answering with `Connection: close` before it closes connections itself.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(1);
/// How long a shutdown waits for the requests in flight.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(5);
/// The TLS configuration, which is `None` until a certificate is loaded.
pub(super) type Tls = Option<Arc<ServerConfig>>;

/// Dropping this stops the server and frees its address.
pub(super) struct WebhookServer {
    shared: Arc<ServerState>,
    _thread: Thread,
}

struct ServerState {
    env: Env,
    routes: Routes,
    tls: watch::Receiver<Tls>,
    closing: CancellationToken,
    connections: TaskTracker,
}

#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
enum ConnectionState {
    #[default]
    New,
    Idle,
    Answering,
}

impl WebhookServer {
    pub(super) fn start(
        listener: std::net::TcpListener,
        routes: Routes,
        tls: watch::Receiver<Tls>,
        env: &Env,
    ) -> Result<Self, String> {
        let (closing, connections) = Default::default();
        let shared = Arc::new(ServerState { env: env.clone(), routes, tls, closing, connections });
        let serving = shared.clone();
        let _thread = env.spawn_thread("webhooks", "serves the webhooks", || {
            let listener = TcpListener::from_std(listener)
                .map_err(|error| format!("cannot serve the webhooks: {error}"))?;
            // The thread outlasts the listener, so that open connections can finish.
            Ok(async move { (serving.accept(listener).await, std::future::pending::<()>().await) })
        })?;
        Ok(Self { shared, _thread })
    }

    /// Stops accepting requests, and waits for those in flight.
    pub(super) async fn finish(&self) {
        self.shared.routes.is_draining.store(true, Ordering::Relaxed);
        self.shared.connections.close();
        let _ = timeout(DRAIN_TIMEOUT, self.shared.connections.wait()).await;
        self.shared.closing.cancel();
        let _ = timeout(SHUTDOWN_TIMEOUT, self.shared.connections.wait()).await;
    }
}

impl ServerState {
    async fn accept(self: &Arc<Self>, listener: TcpListener) {
        let mut open = VecDeque::<(AbortOnDropHandle<()>, Arc<Mutex<ConnectionState>>)>::new();
        while let Some(accepted) = self.closing.run_until_cancelled(listener.accept()).await {
            let Ok((stream, _)) = accepted else {
                // Out of file descriptors, most likely.
                sleep(Duration::from_millis(100)).await;
                continue;
            };
            open.retain(|(connection, _)| !connection.is_finished());
            if open.len() >= MAX_CONNECTIONS {
                let states = Vec::from_iter(open.iter().map(|(_, state)| *state.lock()));
                let are_many_new =
                    states.iter().filter(|state| **state == ConnectionState::New).count() > MAX_NEW;
                let spared = |state: ConnectionState| (state == ConnectionState::New && !are_many_new, state);
                open.remove((0..states.len()).min_by_key(|at| spared(states[*at])).unwrap_or(0));
            }
            let state = Arc::<Mutex<ConnectionState>>::default();
            let connection = self.clone().serve_connection(stream, state.clone()).with_current_subscriber();
            open.push_back((
                AbortOnDropHandle::new(self.env.spawn(self.connections.track_future(connection))),
                state,
            ));
        }
        open.into_iter().for_each(|(connection, _)| drop(connection.detach()));
    }

    async fn serve_connection(self: Arc<Self>, stream: TcpStream, state: Arc<Mutex<ConnectionState>>) {
        let deadline = (self.env.now() + HEADER_TIMEOUT).into();
        let Ok(Some(stream)) = timeout_at(deadline, self.handshake(stream)).await else { return };
        let service = service_fn(|request| {
            *state.lock() = ConnectionState::Answering;
            self.routes
                .respond(&self.env, request)
                .inspect(|_| *state.lock() = ConnectionState::Idle)
                .map(Ok::<_, Infallible>)
                .boxed()
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(IDLE_TIMEOUT).max_buf_size(LARGEST_HEAD);
        let mut connection = server.serve_connection(TokioIo::new(stream), service);
        let is_too_slow = async {
            sleep_until(deadline).await;
            if *state.lock() != ConnectionState::New {
                std::future::pending().await
            }
        };
        tokio::select! {
            biased;
            _ = &mut connection => {}
            () = is_too_slow => {
                let reason = format!("the headers did not arrive within {HEADER_TIMEOUT:?}");
                refuse(connection.into_parts().io.into_inner(), "408 Request Timeout", &reason).await;
            }
            () = self.closing.cancelled() => {
                std::pin::Pin::new(&mut connection).graceful_shutdown();
                let _ = connection.await;
            }
        }
    }

    async fn handshake(&self, stream: TcpStream) -> Option<TlsStream<TcpStream>> {
        let stream = expect_handshake(stream).await?;
        let config = self.tls.clone().wait_for(Option::is_some).await.ok()?.clone()?;
        let secured = TlsAcceptor::from(config).accept(stream).await;
        secured.inspect_err(|error| tracing::debug!("a TLS handshake with the webhooks failed: {error}")).ok()
    }
}
