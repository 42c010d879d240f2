//! What member clusters cost the `fleet` example, and what one that hangs costs the others.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use base64::{Engine, prelude::BASE64_STANDARD};
use fleet::api::Broadcast;
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::{ResourceExt, api::WatchEvent};
use operator_testing::{Cluster, ModelledServer};
use serde_json::{Value, json};
use tokio::{
    net::{TcpListener, TcpStream},
    task::JoinSet,
    time::sleep,
};
use tokio_rustls::{TlsAcceptor, rustls};

use crate::{
    Settings,
    report::{Column, Measure, Report, Target, percentile},
    stage,
    subject::{Subject, sum},
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Several clusters", name, unit, target }
}

const LATENCY: Measure = measure_of(
    "From an edit to its copy in a healthy member, p99, with another member hung, against none hung",
    "ms",
    Target::Ratio(1.25),
);
const IDLE: Measure = measure_of("Memory for each idle member", "MiB", Target::Value(1.0));
const TIME: Measure =
    measure_of("From a start until 10 or 100 members have every copy", "s", Target::Ratio(12.0));
const CPU: Measure = measure_of("CPU for that", "s", Target::Ratio(12.0));
const MEMORY: Measure = measure_of("Peak RSS for that", "MiB", Target::Ratio(12.0));

const BROADCASTS: usize = 50;
const EDITS: usize = 600;
const BETWEEN_EDITS: Duration = Duration::from_millis(50);

fn broadcast(number: usize, text: &str) -> Value {
    json!({"apiVersion": "fleet.example.com/v1", "kind": "Broadcast", "metadata": {"name": format!("b{number}")}, "spec": {"data": {"text": text}}})
}

fn secret(name: &str, kubeconfig: &str) -> Value {
    let metadata = json!({"name": name, "labels": {"sigs.k8s.io/multicluster-runtime-kubeconfig": "true"}});
    json!({"apiVersion": "v1", "kind": "Secret", "metadata": metadata, "stringData": {"kubeconfig": kubeconfig}})
}

async fn hub(settings: &Settings) -> Result<Cluster> {
    Ok(stage::setup(settings).crd::<Broadcast>().start().await?)
}

fn start(hub: &Cluster) -> Result<Subject> {
    Subject::example(hub, "fleet", &["--leader-elect=false", "--log-level=warn"])
}

async fn until_members(fleet: &Subject, metric: &str, count: usize) -> Result<()> {
    fleet.until(metric, || (sum(&fleet.page("/metrics")?, &[metric]) >= count).then_some(())).await
}

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    for _ in 0..settings.rounds {
        let mut idle = Vec::new();
        for (column, members) in [(Column::Small, 10), (Column::Large, 100)] {
            let (hub, _servers) = with_modelled_members(settings, members).await?;
            let fleet = start(&hub)?;
            until_members(&fleet, "operator_member_up", members).await?;
            fleet.rest().await?;
            idle.push(fleet.rss()?);
            drop(fleet);

            hub.apply_all((0..settings.objects(BROADCASTS)).map(|number| broadcast(number, "0"))).await?;
            let (began, fleet) = (Instant::now(), start(&hub)?);
            until_members(&fleet, "operator_member_cache_objects", members * settings.objects(BROADCASTS))
                .await?;
            report.add(TIME, column, began.elapsed().as_secs_f64());
            fleet.rest().await?;
            report.add(CPU, column, fleet.cpu()?.as_secs_f64());
            report.add(MEMORY, column, fleet.peak()?);
        }
        report.add(IDLE, Column::Framework, (idle[1] - idle[0]) / 90.0);
    }
    Ok(())
}

/// The other member is frozen just before the first edit, so the time in which the operator finds that out counts too.
pub async fn measure_latency(settings: &Settings, report: &mut Report) -> Result<()> {
    let hub = hub(settings).await?;
    let (healthy, other) = (stage::setup(settings).start().await?, stage::setup(settings).start().await?);
    for (name, member) in [("healthy", &healthy), ("another", &other)] {
        hub.apply(&secret(name, &std::fs::read_to_string(member.kubeconfig())?)).await?;
    }
    hub.apply_all((0..BROADCASTS).map(|number| broadcast(number, "0"))).await?;
    for round in 0..settings.rounds {
        for column in [Column::Baseline, Column::Framework] {
            let fleet = start(&hub)?;
            until_members(&fleet, "operator_member_cache_objects", 2 * BROADCASTS).await?;
            let label = format!("{round} {column:?}");
            time_edits(&hub, &healthy, &format!("{label} warm-up"), BROADCASTS).await?;
            if column == Column::Framework {
                other.freeze_servers()?;
            }
            let times = time_edits(&hub, &healthy, &label, settings.objects(EDITS)).await?;
            report.add(LATENCY, column, percentile(&times, 99).context("there was no edit")?);
            other.thaw_servers()?;
        }
    }
    Ok(())
}

/// Returns the milliseconds from sending each edit until a watch of `member` shows its copy.
async fn time_edits(hub: &Cluster, member: &Cluster, label: &str, edits: usize) -> Result<Vec<f64>> {
    let (mut events, mut times) =
        (member.api::<ConfigMap>().watch(&Default::default(), "0").await?.boxed(), Vec::new());
    for number in 0..edits {
        let (text, began) = (format!("{label} {number}"), Instant::now());
        hub.apply(&broadcast(number % BROADCASTS, &text)).await?;
        let has_it = |copy: &ConfigMap| {
            copy.name_any().starts_with('b') && copy.data.iter().flatten().any(|(_, value)| *value == text)
        };
        while !matches!(events.try_next().await?.context("the watch has ended")?, WatchEvent::Modified(copy) if has_it(&copy))
        {
        }
        times.push(began.elapsed().as_secs_f64() * 1e3);
        sleep(BETWEEN_EDITS.saturating_sub(began.elapsed())).await;
    }
    Ok(times)
}

/// Each member is the model of the API server behind TLS, so that its connections cost what real ones do.
async fn with_modelled_members(settings: &Settings, count: usize) -> Result<(Cluster, JoinSet<()>)> {
    let (hub, mut servers) = (hub(settings).await?, JoinSet::new());
    let key = rcgen::KeyPair::generate_for(&rcgen::PKCS_ECDSA_P256_SHA256)?;
    let certificate = rcgen::CertificateParams::new(["127.0.0.1".into()])?.self_signed(&key)?;
    let key = rustls::pki_types::PrivatePkcs8KeyDer::from(key.serialize_der());
    #[allow(deprecated, reason = "the operator uses ring too")]
    let tls = rustls::ServerConfig::builder_with_provider(rustls::crypto::ring::default_provider().into())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(vec![certificate.der().clone()], key.into())?;
    let (acceptor, authority) = (TlsAcceptor::from(Arc::new(tls)), BASE64_STANDARD.encode(certificate.pem()));
    for number in 1..=count {
        let (model, listener) =
            (ModelledServer::start(number).await?, TcpListener::bind("127.0.0.1:0").await?);
        let cluster = json!({"server": format!("https://{}", listener.local_addr()?), "certificate-authority-data": authority});
        let kubeconfig = json!({
            "current-context": "a", "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
            "clusters": [{"name": "a", "cluster": cluster}], "users": [{"name": "a", "user": {"token": "any"}}],
        });
        hub.apply(&secret(&format!("member-{number}"), &kubeconfig.to_string())).await?;
        servers.spawn(serve(listener, acceptor.clone(), model));
    }
    Ok((hub, servers))
}

async fn serve(listener: TcpListener, acceptor: TlsAcceptor, model: ModelledServer) {
    let mut connections = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (acceptor, address) = (acceptor.clone(), model.address().to_owned());
        connections.spawn(async move {
            let mut server = TcpStream::connect(address).await?;
            client.set_nodelay(true).and(server.set_nodelay(true))?;
            tokio::io::copy_bidirectional(&mut acceptor.accept(client).await?, &mut server).await
        });
    }
}
