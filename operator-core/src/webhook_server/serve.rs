//! Starting a process's webhooks, with their caches and their certificate.

use std::{collections::HashMap, sync::Arc, time::Duration};

use prometheus_client::registry::Registry;
use tokio_util::task::AbortOnDropHandle;

use super::{
    Settings,
    admit::{Admitter, Shared},
    admitted::Admitted,
    certificate::{Holding, files::Files, keeper::Keeper},
    convert::{self, Converter},
    meters::Meters,
    request::{Answer, Route, Routes},
    server::Server,
};
use crate::{
    cache::feed::{Feed, FeedHold},
    client::pacer::Pacer,
    install::webhooks::{CONVERSION_PATH, Wiring},
    runtime::supervisor::Process,
    telemetry::serving::Serving,
    webhook::declared::Webhooks,
};

/// How long before the API server's deadline a webhook gives up.
const TIME_TO_SAY_SO: Duration = Duration::from_millis(250);

/// They are served until this is dropped.
pub(crate) struct Served {
    server: Server,
    _certificate: AbortOnDropHandle<()>,
    _holds: Vec<FeedHold>,
}

impl Served {
    /// Answers the requests that have come already.
    pub(crate) async fn finish(self) {
        self.server.finish().await;
    }
}

/// `None` if there are no webhooks, or no address for them.
pub(crate) fn start(
    webhooks: Webhooks,
    settings: Settings,
    wiring: Wiring,
    process: &Process,
    registry: &mut Registry,
) -> Result<Option<Served>, String> {
    let listener = (!webhooks.is_empty()).then(|| settings.address.listen()).transpose();
    let Some(listener) =
        listener.map_err(|problem| format!("{problem}. Change --webhook-bind-address"))?.flatten()
    else {
        return Ok(None);
    };
    let cannot_start = |error| format!("cannot start the webhooks' server: {error}");
    let serving = Arc::new(Serving {
        address: listener.local_addr().map_err(cannot_start)?,
        requests: process.connector.meter.clone(),
        feeds: process
            .caches
            .feeds_of(webhooks.admissions.iter().flat_map(|admission| admission.stores.keys())),
        certificate: Default::default(),
    });
    let _ = serving
        .requests
        .own_webhooks
        .set(wiring.url.clone().unwrap_or_else(|| format!("https://{}", wiring.service_host())));
    let meters = Meters::new(registry);
    let holding = Holding::new(serving.clone(), meters.clone());
    let (tls, prefix) = (holding.subscribe(), path_of(wiring.url.as_deref()));
    let certificate = match settings.cert_dir {
        Some(folder) => tokio::spawn(
            process
                .supervision
                .guard("reloads the certificate", Files::load(folder, holding)?.keep_reloading()),
        ),
        None => {
            let (holders, api) =
                (webhooks.bundle_holders(&wiring), process.connector.paced_by(Pacer::default()).client()?);
            let keeper =
                Keeper::new(wiring, holders, settings.cert_lifetime, process.caches.clone(), api, holding);
            tokio::spawn(process.supervision.guard("keeps the certificate", keeper.keep()))
        }
    };
    let _certificate = AbortOnDropHandle::new(certificate);
    let server = Server::start(
        listener,
        Routes::new(routes(webhooks, process, &meters)?, prefix),
        tls,
        process.supervision.clone(),
    )
    .map_err(cannot_start)?;
    tracing::info!("serving --webhook-bind-address on {}", serving.address);
    let _holds = serving.feeds.iter().map(Feed::hold).collect();
    let _ = process.activity.webhooks.set(serving);
    Ok(Some(Served { server, _certificate, _holds }))
}

fn routes(
    webhooks: Webhooks,
    process: &Process,
    meters: &Meters,
) -> Result<HashMap<String, Arc<Route>>, String> {
    let paths =
        Vec::from_iter(webhooks.admissions.iter().map(|admission| webhooks.paths_of(&admission.rule)));
    let Webhooks { admissions, conversions } = webhooks;
    let shared = Arc::new(Shared {
        admitted: Admitted::among(&process.caches, admissions.iter()),
        caches: process.caches.clone(),
        // A hook must not wait in line behind the writes that it is asked about.
        api: Arc::new(process.connector.paced_by(Pacer::default()).client()?),
        telemetry: process.telemetry.clone(),
        panics: meters.admission_panics.clone(),
    });
    let mut routes = HashMap::new();
    let mut add = |paths: Vec<String>, timeout, answer: Answer| {
        let route =
            Arc::new(Route { answer, timeout, meters: meters.of(paths.first().map_or("", String::as_str)) });
        routes.extend(paths.into_iter().map(|path| (path, route.clone())));
    };
    for (paths, admission) in paths.into_iter().zip(admissions) {
        let timeout = admission.rule.timeout.saturating_sub(TIME_TO_SAY_SO);
        let admitter = Arc::new(Admitter {
            admission,
            time_for_caches: timeout.saturating_sub(TIME_TO_SAY_SO),
            shared: shared.clone(),
        });
        add(
            paths,
            timeout,
            Arc::new(move |body| {
                let admitter = admitter.clone();
                Box::pin(async move { admitter.answer(&body).await })
            }),
        );
    }
    if !conversions.is_empty() {
        let converter = Arc::new(Converter {
            conversions,
            panics: meters.conversion_panics.clone(),
            telemetry: process.telemetry.clone(),
        });
        add(
            vec![CONVERSION_PATH.into()],
            convert::TIMEOUT,
            Arc::new(move |body| {
                let converter = converter.clone();
                Box::pin(async move { converter.answer(&body).await })
            }),
        );
    }
    Ok(routes)
}

fn path_of(url: Option<&str>) -> String {
    let uri = url.and_then(|url| url.parse::<http::Uri>().ok());
    uri.map(|uri| uri.path().trim_end_matches('/').to_owned()).unwrap_or_default()
}
