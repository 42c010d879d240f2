//! Creates API clients from a kube `Config`.

use std::{future::poll_fn, pin::Pin, sync::Arc, task::Poll};

use http::{HeaderValue, Response, header::USER_AGENT};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper_timeout::TimeoutConnector;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::TokioTimer,
};
use kube::{
    Config,
    client::{ClientBuilder, ConfigExt},
};
use tokio::sync::watch;
use tower::{BoxError, ServiceBuilder};

use super::{
    credential::{Credential, Credentials},
    http::ApiClient,
    overlay::Overlay,
    rate_limiter::RateLimiter,
    transport::{Following, HttpClient, ReplyBody, Transport},
    warnings::Warnings,
};
use crate::{env::Env, fence::Fence, telemetry::RequestMeter, types::error::describe};

/// A factory for API clients. Each client has its own connections.
#[derive(Clone)]
pub(crate) struct Connector {
    pub(crate) env: Env,
    /// The configuration, with the token file or exec plugin moved out into `credentials`.
    config: Config,
    credentials: Option<Arc<Credentials>>,
    rate_limiter: Arc<RateLimiter>,
    pub(crate) meter: Arc<RequestMeter>,
    warnings: Arc<Warnings>,
    /// Present during `plan`.
    pub(crate) overlay: Option<Arc<Overlay>>,
    /// If present, the clients use the address and the credentials of whichever connector this holds at the time.
    followed: Option<watch::Receiver<Arc<Self>>>,
    /// The in-memory client that answers instead of a server, in a test with no cluster.
    #[cfg(feature = "simulation")]
    stand_in: Option<kube::Client>,
}

impl Connector {
    /// Sets a User-Agent that names `program`, unless `config` already has a User-Agent.
    pub(crate) fn new(env: Env, mut config: Config, program: &str) -> Self {
        ensure_provider();
        config.default_retry = false;
        let (os, arch) = (std::env::consts::OS, std::env::consts::ARCH);
        let agent = format!("{program} ({os}/{arch}) operator-core/{}", env!("CARGO_PKG_VERSION"));
        if !config.headers.iter().any(|(name, _)| name == USER_AGENT) {
            config.headers.extend(HeaderValue::try_from(agent).map(|agent| (USER_AGENT, agent)));
        }
        Self {
            meter: Arc::new(RequestMeter::new(&config.cluster_url)),
            credentials: Credentials::take_from(&env, &mut config.auth_info),
            env,
            config,
            rate_limiter: Arc::default(),
            warnings: Arc::default(),
            overlay: None,
            followed: None,
            #[cfg(feature = "simulation")]
            stand_in: None,
        }
    }

    #[cfg(feature = "simulation")]
    pub(crate) fn in_memory(env: Env, stand_in: kube::Client) -> Self {
        let mut config = Config::new(http::Uri::default());
        config.default_namespace = stand_in.default_namespace().into();
        Self { stand_in: Some(stand_in), ..Self::new(env, config, "test") }
    }

    /// Returns a connector for a member cluster. Its requests are counted in the same metric as this one's.
    pub(crate) fn to_member(&self, config: Config, program: &str) -> Self {
        Self {
            meter: Arc::new(self.meter.for_server(&config.cluster_url)),
            #[cfg(feature = "simulation")]
            stand_in: self.stand_in.clone(),
            ..Self::new(self.env.clone(), config, program)
        }
    }

    /// Returns a connector whose clients switch to each new value of `current`. Open watches go on undisturbed.
    pub(crate) fn following(current: watch::Receiver<Arc<Self>>) -> Self {
        let first = Self::clone(&current.borrow());
        Self { followed: Some(current), ..first }
    }

    /// Returns a connector whose clients share `rate_limiter` instead of this connector's rate limiter.
    pub(crate) fn limited_by(&self, rate_limiter: RateLimiter) -> Self {
        Self { rate_limiter: Arc::new(rate_limiter), ..self.clone() }
    }

    pub(crate) fn server(&self) -> &http::Uri {
        &self.config.cluster_url
    }

    pub(crate) fn default_namespace(&self) -> &str {
        &self.config.default_namespace
    }

    /// A client to be used on the current tokio runtime.
    pub(crate) fn client(&self) -> Result<ApiClient, String> {
        self.fenced_client(Fence::without_lock(&self.env, None))
    }

    /// Like [`client`](Self::client), but with no limit on the rate, for requests that must not wait behind the hooks'
    /// requests.
    pub(crate) fn unlimited_client(&self) -> Result<ApiClient, String> {
        self.limited_by(RateLimiter::default()).client()
    }

    /// A client that sends nothing once `fence` has closed.
    pub(crate) fn fenced_client(&self, fence: Arc<Fence>) -> Result<ApiClient, String> {
        let Self { env, rate_limiter, meter, warnings, overlay, .. } = self.clone();
        let transport = self.transport(fence)?.into();
        Ok(ApiClient {
            env,
            transport,
            rate_limiter,
            meter,
            warnings,
            overlay,
            responsiveness: None,
            admits: None,
        })
    }

    pub(super) fn transport(&self, fence: Arc<Fence>) -> Result<Transport, String> {
        if let Some(connector) = self.followed.clone() {
            let runtime = tokio::runtime::Handle::current();
            return Ok(Transport::Following(Following {
                connector,
                fence,
                runtime,
                last: Default::default(),
            }));
        }
        #[cfg(feature = "simulation")]
        if let Some(client) = self.stand_in.clone() {
            // The stand-in answers for the member clusters too, and tells them apart by these headers.
            let token = serde_json::json!(self.config.auth_info)["token"]
                .as_str()
                .map(|token| format!("Bearer {token}"));
            let headers = [
                (http::header::HOST, self.server().host().map(str::to_owned)),
                (http::header::AUTHORIZATION, token),
            ];
            let headers = headers
                .into_iter()
                .filter_map(|(name, value)| Some((name, value?.try_into().ok()?)))
                .collect();
            return Ok(Transport::InMemory { client, fence, headers });
        }
        let executor = FencedExecutor(self.env.clone(), fence);
        let Some(credentials) = self.credentials.clone() else {
            return Ok(Transport::Fixed(build(self.config.clone(), executor)?));
        };
        let (config, runtime) = (self.config.clone(), tokio::runtime::Handle::current());
        let make = Box::new(move |credential: &Credential| {
            let (mut config, _entered) = (config.clone(), runtime.enter());
            credential.add_to(&mut config.auth_info);
            build(config, executor.clone())
        });
        Ok(Transport::Renewed { credentials, make, last: Default::default() })
    }
}

fn build(config: Config, executor: FencedExecutor) -> Result<HttpClient, String> {
    let server = config.cluster_url.clone();
    // kube would panic at such a token.
    if serde_json::json!(config.auth_info)["token"]
        .as_str()
        .is_some_and(|token| HeaderValue::try_from(token).is_err())
    {
        return Err(format!(
            "cannot make a client for {server}: the token has a line break or a control character. Remove it"
        ));
    }
    let client = match config.proxy_url {
        Some(_) => proxied_client(config, executor),
        None => direct_client(config, executor),
    };
    client.map_err(|error| format!("cannot make a client for {server}: {}", describe(&error)))
}

fn proxied_client(config: Config, executor: FencedExecutor) -> kube::Result<HttpClient> {
    let client = ClientBuilder::try_from((config, executor))?.build();
    Ok(HttpClient::new(tower::service_fn(move |request| {
        let client = client.clone();
        async move { Ok(client.send(request).await?.map(ReplyBody::new)) }
    })))
}

/// kube's own client has no way to set the options of [`tcp_connector`].
fn direct_client(config: Config, executor: FencedExecutor) -> kube::Result<HttpClient> {
    let mut connector = TimeoutConnector::new(config.rustls_https_connector_with_connector(tcp_connector())?);
    connector.set_connect_timeout(config.connect_timeout);
    connector.set_read_timeout(config.read_timeout);
    connector.set_write_timeout(config.write_timeout);
    connector.set_reset_reader_on_write(config.reset_reader_on_write);
    let service = ServiceBuilder::new()
        .map_err(|error: BoxError| error.downcast().map_or_else(kube::Error::Service, |of_kube| *of_kube))
        .map_response(|reply: Response<Incoming>| {
            reply.map(|body| body.map_err(|error| kube::Error::Service(error.into())).boxed_unsync())
        })
        .layer(config.base_uri_layer())
        .option_layer(config.auth_layer()?)
        .layer(config.extra_headers_layer()?)
        .map_err(BoxError::from)
        .service(legacy::Builder::new(executor).pool_timer(TokioTimer::new()).build(connector));
    Ok(HttpClient::new(service))
}

/// Turns Nagle's algorithm off. That algorithm would hold the first request on each connection for about 40 ms, until
/// the server has acknowledged the end of the TLS handshake.
fn tcp_connector() -> HttpConnector {
    let mut connector = HttpConnector::new();
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector
}

/// rustls panics if it finds two providers compiled in and none installed.
pub(crate) fn ensure_provider() {
    #[allow(deprecated, reason = "ring is kube's default, and a program can install another first")]
    let _ = rustls::crypto::ring::default_provider().install_default();
}

type Connection = Pin<Box<dyn Future<Output = ()> + Send>>;

/// Drives a client's connections only while the fence is open.
///
/// A request can wait in the client's buffers, or for a handshake, long after it passed the fence. If the process is
/// frozen during that wait, this executor stops the request from being sent when the process resumes.
#[derive(Clone)]
struct FencedExecutor(Env, Arc<Fence>);

impl hyper::rt::Executor<Connection> for FencedExecutor {
    fn execute(&self, mut connection: Connection) {
        let fence = self.1.clone();
        self.0.spawn(poll_fn(
            move |cx| if fence.is_open() { connection.as_mut().poll(cx) } else { Poll::Ready(()) },
        ));
    }
}

#[cfg(test)]
mod tests {
    use tower::ServiceExt;

    use super::*;

    #[tokio::test]
    async fn a_connection_does_not_use_nagles_algorithm() {
        let server = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("https://{}", server.local_addr().unwrap()).parse().unwrap();
        assert!(tcp_connector().oneshot(address).await.unwrap().inner().nodelay().unwrap());
    }
}
