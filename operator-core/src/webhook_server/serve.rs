//! Starting a process's webhooks, with their caches and their certificate.

use std::{net::SocketAddr, sync::Arc, time::Duration};

use prometheus_client::registry::Registry;
use tokio_util::task::AbortOnDropHandle;

use super::{
    WebhookSettings,
    admit::{AdmissionHandler, AdmissionShared},
    admitted::AdmittedWrites,
    certificate::{ServedCertificate, files::Files, rotator::Rotator},
    convert::{self, Converter},
    meters::Meters,
    request::{ReviewHandler, Route, Routes},
    server::WebhookServer,
};
use crate::{
    cache::{Informer, InformerHold},
    cluster::Cluster,
    install::{CONVERSION_PATH, WebhookEndpoint},
    telemetry::{Serving, Telemetry},
    term::Replica,
    types::HashMap,
    webhook::Webhooks,
};

/// How long before the API server's deadline a webhook gives up.
const REPLY_MARGIN: Duration = Duration::from_millis(250);

/// The running webhooks, which are served until this is dropped.
pub(crate) struct Served {
    pub(crate) serving: Arc<Serving>,
    /// The server, and the task that keeps its certificate. A simulated machine has neither.
    server: Option<(WebhookServer, AbortOnDropHandle<()>)>,
    _holds: Vec<InformerHold>,
}

impl Served {
    /// Stops accepting requests, and waits for those in flight.
    pub(crate) async fn finish(self) {
        if let Some((server, _)) = &self.server {
            server.finish().await;
        }
    }
}

/// `None` if there are no webhooks, or no address for them.
pub(crate) fn start(
    webhooks: Webhooks,
    settings: WebhookSettings,
    endpoint: WebhookEndpoint,
    Replica { cluster, telemetry, .. }: &Replica,
    registry: &mut Registry,
) -> Result<Option<Served>, String> {
    #[cfg(feature = "simulation")]
    if cluster.connector.env.machine().is_some() {
        let is_served = !webhooks.is_empty() && settings.address.is_enabled();
        return is_served.then(|| start_in_memory(webhooks, cluster, telemetry, registry)).transpose();
    }
    let listener = (!webhooks.is_empty()).then(|| settings.address.listen()).transpose();
    let Some(listener) =
        listener.map_err(|problem| format!("{problem}. Change --webhook-bind-address"))?.flatten()
    else {
        return Ok(None);
    };
    let cannot_start = |error| format!("cannot start the webhooks' server: {error}");
    let serving = serving_at(listener.local_addr().map_err(cannot_start)?, &webhooks, cluster);
    let _ = serving
        .requests
        .own_webhooks
        .set(endpoint.url.clone().unwrap_or_else(|| format!("https://{}", endpoint.service_host())));
    let meters = Meters::new(registry);
    let certificate = ServedCertificate::new(cluster.connector.env.clone(), serving.clone(), meters.clone());
    let (tls, prefix) = (certificate.subscribe(), path_of(endpoint.url.as_deref()));
    let env = &cluster.connector.env;
    let certificate = match settings.cert_dir {
        Some(folder) => env
            .spawn_supervised("reloads the certificate", Files::load(folder, certificate)?.keep_reloading()),
        None => {
            let targets = webhooks.bundle_targets(&endpoint);
            let rotator = Rotator::new(endpoint, targets, settings.cert_lifetime, cluster, certificate)?;
            env.spawn_supervised("keeps the certificate", rotator.keep())
        }
    };
    let routes = Routes::new(routes(webhooks, cluster, telemetry, &meters)?, prefix);
    let server = WebhookServer::start(listener, routes, tls, env)?;
    tracing::info!("serving --webhook-bind-address on {}", serving.address);
    let _holds = serving.informers.iter().map(Informer::hold).collect();

    Ok(Some(Served { serving, server: Some((server, certificate)), _holds }))
}

#[cfg(feature = "simulation")]
fn start_in_memory(
    webhooks: Webhooks,
    cluster: &Cluster,
    telemetry: &Arc<Telemetry>,
    registry: &mut Registry,
) -> Result<Served, String> {
    let serving = serving_at(([127, 0, 0, 1], 0).into(), &webhooks, cluster);
    let (routes, env) =
        (routes(webhooks, cluster, telemetry, &Meters::new(registry))?, cluster.connector.env.clone());
    let _ = serving.in_memory.set(Box::new(move |path, body| {
        let (route, env) = (routes.get(path).cloned(), env.clone());
        Box::pin(async move {
            let route = route.ok_or("there is no webhook at this path")?;
            let answer = env.spawn(tokio::time::timeout(route.timeout, (route.answer)(body))).await;
            let answer = answer.map_err(|_| "the replica has ended")?;
            answer
                .map_err(|_| format!("the hook did not answer within {:?}", route.timeout))?
                .map_err(|error| error.1)
        })
    }));
    let _holds = serving.informers.iter().map(Informer::hold).collect();
    Ok(Served { serving, server: None, _holds })
}

fn serving_at(address: SocketAddr, webhooks: &Webhooks, cluster: &Cluster) -> Arc<Serving> {
    let stores = webhooks.admissions.iter().flat_map(|admission| admission.stores.keys());
    Arc::new(Serving {
        address,
        requests: cluster.connector.meter.clone(),
        informers: cluster.caches.informers_of(stores),
        certificate: Default::default(),
        #[cfg(feature = "simulation")]
        in_memory: Default::default(),
    })
}

fn routes(
    webhooks: Webhooks,
    cluster: &Cluster,
    telemetry: &Arc<Telemetry>,
    meters: &Meters,
) -> Result<HashMap<String, Arc<Route>>, String> {
    let paths =
        Vec::from_iter(webhooks.admissions.iter().map(|admission| webhooks.paths_of(&admission.rule)));
    let Webhooks { admissions, conversions } = webhooks;
    let shared = Arc::new(AdmissionShared {
        admitted: AdmittedWrites::among(&cluster.caches, admissions.iter()),
        caches: cluster.caches.clone(),
        // Bypass the rate limiter, or a hook's reads could queue behind the very writes that the hook is reviewing.
        api: cluster.connector.unlimited_client()?,
        telemetry: telemetry.clone(),
        panics: meters.admission_panics.clone(),
    });
    let mut routes = HashMap::default();
    let mut add = |paths: Vec<String>, timeout, answer: ReviewHandler| {
        let route =
            Arc::new(Route { answer, timeout, meters: meters.of(paths.first().map_or("", String::as_str)) });
        routes.extend(paths.into_iter().map(|path| (path, route.clone())));
    };
    for (paths, admission) in paths.into_iter().zip(admissions) {
        let timeout = admission.rule.timeout.saturating_sub(REPLY_MARGIN);
        let admitter = Arc::new(AdmissionHandler {
            admission,
            time_for_caches: timeout.saturating_sub(REPLY_MARGIN),
            shared: shared.clone(),
        });
        let answer: ReviewHandler = Arc::new(move |body| Box::pin(admitter.clone().answer(body)));
        add(paths, timeout, answer);
    }
    if !conversions.is_empty() {
        let converter = Arc::new(Converter {
            conversions,
            panics: meters.conversion_panics.clone(),
            telemetry: telemetry.clone(),
        });
        let answer: ReviewHandler = Arc::new(move |body| Box::pin(converter.clone().answer(body)));
        add(vec![CONVERSION_PATH.into()], convert::TIMEOUT, answer);
    }
    Ok(routes)
}

fn path_of(url: Option<&str>) -> String {
    let uri = url.and_then(|url| url.parse::<http::Uri>().ok());
    uri.map(|uri| uri.path().trim_end_matches('/').to_owned()).unwrap_or_default()
}
