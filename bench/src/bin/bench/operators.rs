//! Whole operators that write: the examples `router` and `webapp`, beside the same operators on kube-rs, and beside
//! the first release's `router`. No operator here runs an election.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use futures::{StreamExt, TryStreamExt};
use k8s_openapi::api::core::v1::ConfigMap;
use kube::Api;
use operator_bench::work::{Orders, PASSED, Work};
use operator_testing::Cluster;
use router::api::Route;
use serde_json::{Value, json};

use crate::{
    Settings,
    builds::RELEASED_ROUTER,
    data::{self, IN_A_GROUP},
    example::Example,
    report::{Column, Measure, Report, Target},
    stage,
    subject::{Subject, sum},
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Whole operators", name, unit, target }
}

const STATUSES_TIME: Measure = measure_of("First statuses for 3,000 Routes: time", "s", Target::Ratio(1.0));
const STATUSES_CPU: Measure = measure_of("First statuses: the operator's CPU", "s", Target::Ratio(1.0));
const SERVER_CPU: Measure = measure_of("First statuses: the API server's CPU", "s", Target::Ratio(1.0));
const STATUSES_WRITES: Measure = measure_of("First statuses: requests", "writes", Target::None);
const RESTART_CPU: Measure = measure_of("A restart over 5,000 WebApps: CPU", "s", Target::OfTuned(0.5));
const RESTART_PEAK: Measure =
    measure_of("A restart over 5,000 WebApps: peak RSS", "MiB", Target::OfTuned(0.5));
const RESTART_WRITES: Measure =
    measure_of("A restart over 5,000 WebApps: requests", "writes", Target::Value(0.0));
const RENDER_WRITES: Measure = measure_of("Rendering 20,000 Routes: requests", "writes", Target::None);
const RENDER_CPU: Measure = measure_of("Rendering 20,000 Routes: CPU", "s", Target::Ratio(0.6));
const RENDER_PEAK: Measure = measure_of("Rendering 20,000 Routes: peak RSS", "MiB", Target::Ratio(0.68));

/// An operator that is idle for longer than this has finished.
const LONGEST_PAUSE: Duration = Duration::from_secs(2);

const NO_ELECTION: &str = "--leader-elect=false";

/// The framework and its rival for each round. They take turns at going first.
fn turns(settings: &Settings, rival: Column) -> impl Iterator<Item = Column> {
    [Column::Framework, rival, rival, Column::Framework]
        .into_iter()
        .cycle()
        .take(usize::from(settings.rounds) * 2)
}

/// Each run gets a namespace of its own, whose Routes have no status yet.
pub async fn measure_first_statuses(settings: &Settings, report: &mut Report) -> Result<()> {
    let (example, count) = (Example::start(settings, "router").await?, settings.objects(3000));
    let cluster = &example.cluster;
    let model =
        cluster.apply(&example.object("Route", "model", data::spec_for_router(0, IN_A_GROUP))).await?;
    for (run, column) in turns(settings, Column::Kube).enumerate() {
        let namespace = format!("run-{run}");
        cluster
            .apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": namespace}}))
            .await?;
        add_routers(&example, &namespace, count).await?;
        stage::multiply(cluster, "routes", &model, run * count..(run + 1) * count, |number, copy| {
            copy["metadata"]["name"] = json!(format!("route-{number:06}"));
            copy["metadata"]["namespace"] = json!(namespace);
            copy["spec"] = data::spec_for_router(number % count, IN_A_GROUP);
        })
        .await?;
        let routes = Api::<Route>::namespaced(cluster.client(), &namespace);

        let before = ServerLoad::of(cluster).await?;
        let subject = match column {
            Column::Framework => {
                Subject::example(cluster, "router", &[NO_ELECTION, "--watch-namespace", &namespace])
            }
            _ => Subject::example_on_kube(cluster, "router", &orders(count, Some(namespace), false)),
        }?;
        let took = subject.idle_since(LONGEST_PAUSE).await? - subject.started;
        let after = ServerLoad::of(cluster).await?;
        let is_accepted =
            |route: &Route| route.status.as_ref().is_some_and(|status| status.conditions.is_true("Accepted"));
        let has_all = routes.list(&Default::default()).await?.iter().all(is_accepted);
        ensure!(has_all, "the operator rests, and a Route is not accepted:\n{}", subject.process.log());
        report.add(STATUSES_TIME, column, took.as_secs_f64());
        report.add(STATUSES_CPU, column, subject.cpu()?.as_secs_f64());
        report.add(SERVER_CPU, column, after.cpu - before.cpu);
        report.add(STATUSES_WRITES, column, (after.writes - before.writes) as f64);
    }
    Ok(())
}

/// Every WebApp has its Deployment, its Service and its status already.
pub async fn measure_restart(settings: &Settings, report: &mut Report) -> Result<()> {
    let (example, count) = (Example::start(settings, "webapp").await?, settings.objects(5000));
    let cluster = &example.cluster;
    eprintln!("making {count} WebApps and their children");
    let app = |number: usize| {
        let spec =
            json!({"image": format!("registry.example.com/app-{number}:1.0"), "replicas": 2, "port": 8080});
        example.object("WebApp", &format!("app-{number:05}"), spec)
    };
    let make = async |number| cluster.apply(&app(number)).await;
    let _: Vec<_> = futures::stream::iter(0..count).map(make).buffer_unordered(8).try_collect().await?;
    after_runs(Subject::example(cluster, "webapp", &[NO_ELECTION])?, count).await?;

    for column in turns(settings, Column::Tuned) {
        let before = ServerLoad::of(cluster).await?;
        let subject = if column == Column::Framework {
            after_runs(Subject::example(cluster, "webapp", &[NO_ELECTION])?, count).await?
        } else {
            let subject = Subject::example_on_kube(cluster, "webapp", &orders(count, None, true))?;
            subject.said(PASSED).await?;
            subject.rest().await.map(|()| subject)?
        };
        report.add(RESTART_CPU, column, subject.cpu()?.as_secs_f64());
        report.add(RESTART_PEAK, column, subject.peak()?);
        report.add(RESTART_WRITES, column, (ServerLoad::of(cluster).await?.writes - before.writes) as f64);
    }
    Ok(())
}

/// Every Route has its status already, and the ConfigMaps are deleted before each run.
pub async fn measure_rendering(settings: &Settings, report: &mut Report) -> Result<()> {
    let (example, count) = (Example::start(settings, "router").await?, settings.objects(20_000));
    let (cluster, spec) = (&example.cluster, |number| data::spec_for_router(number, IN_A_GROUP));
    add_routers(&example, "default", count).await?;
    let [model] = example.settled([example.object("Route", "route-000000", spec(0))]).await?;
    stage::multiply(cluster, "routes", &model, 1..count, |number, copy: &mut Value| {
        (copy["metadata"]["name"], copy["spec"]) = (json!(format!("route-{number:06}")), spec(number));
    })
    .await?;
    for column in turns(settings, Column::Baseline) {
        let configs = Api::<ConfigMap>::default_namespaced(cluster.client());
        configs.delete_collection(&Default::default(), &Default::default()).await?;
        let before = ServerLoad::of(cluster).await?;
        let program = if column == Column::Framework { "router" } else { RELEASED_ROUTER };
        let subject =
            after_runs(Subject::example(cluster, program, &[NO_ELECTION])?, count / IN_A_GROUP).await?;
        let rendered = configs.list_metadata(&Default::default()).await?.items.len();
        ensure!(rendered == count / IN_A_GROUP, "{program} has rendered only {rendered} ConfigMaps");
        report.add(RENDER_WRITES, column, (ServerLoad::of(cluster).await?.writes - before.writes) as f64);
        report.add(RENDER_CPU, column, subject.cpu()?.as_secs_f64());
        report.add(RENDER_PEAK, column, subject.peak()?);
    }
    Ok(())
}

fn orders(keys: usize, namespace: Option<String>, is_tuned: bool) -> Orders {
    Orders { work: Work::Statuses, keys, serial: 0, namespace, elects: false, is_variant: is_tuned }
}

async fn add_routers(example: &Example, namespace: &str, routes: usize) -> Result<()> {
    let router = |group: usize| {
        let mut router = example.object("RouterConfig", &format!("edge-{group}"), json!({"listen": 8080}));
        router["metadata"]["namespace"] = json!(namespace);
        router
    };
    Ok(example.cluster.apply_all((0..routes.div_ceil(IN_A_GROUP)).map(router)).await?)
}

/// Waits until an example has made so many runs and is idle. Its metrics are read only while it rests, because serving
/// them would count towards its CPU.
async fn after_runs(subject: Subject, runs: usize) -> Result<Subject> {
    loop {
        subject.idle_since(LONGEST_PAUSE).await?;
        let metrics = subject.metrics().with_context(|| subject.process.log())?;
        let is_busy =
            ["workqueue_depth", "controller_runtime_active_workers"].map(|name| sum(&metrics, &[name]) > 0);
        if sum(&metrics, &["controller_runtime_reconcile_total"]) >= runs && !is_busy.contains(&true) {
            return Ok(subject);
        }
        subject.check_in_time("rest")?;
    }
}

/// What the API server has done since it started, by its own metrics.
struct ServerLoad {
    /// In seconds.
    cpu: f64,
    /// The patches and applies, whether they succeeded or not.
    writes: usize,
}

impl ServerLoad {
    async fn of(cluster: &Cluster) -> Result<Self> {
        let metrics = cluster.client().request_text(http::Request::get("/metrics").body(Vec::new())?).await?;
        let cpu =
            metrics.lines().find_map(|line| line.strip_prefix("process_cpu_seconds_total ")?.parse().ok());
        let writes = [r#"verb="PATCH""#, r#"verb="APPLY""#]
            .map(|verb| sum(&metrics, &["apiserver_request_total{", verb]));
        ensure!(writes != [0; 2], "the API server does not count the writes that have set it up");
        Ok(Self { cpu: cpu.context("the API server does not report its CPU")?, writes: writes.iter().sum() })
    }
}
