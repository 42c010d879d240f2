//! What an operator costs while its owners wait for their children, and while a large set stays the same.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use futures::{StreamExt, TryStreamExt};
use kube::api::Patch;
use operator_bench::{
    kinds::{Router, RouterSpec},
    work,
};
use operator_testing::{Binary, Cluster};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    Settings,
    report::{Column, Measure, Report, Target},
    stage,
    subject::{Subject, program, sum},
    upgrades,
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Children", name, unit, target }
}

const NONE: Target = Target::Value(0.0);
const WAITING_REQUESTS: Measure = measure_of("5,000 Databases that wait", "requests", NONE);
const WAITING_CPU: Measure = measure_of("The same: CPU", "ms a second", Target::Value(0.1));
const RESTART_WRITES: Measure = measure_of("A restart over them", "writes", NONE);
const RESTART_CPU: Measure = measure_of("The restart: CPU", "s", Target::None);
const RESTART_PEAK: Measure = measure_of("The restart: peak RSS", "MiB", Target::None);
const SET_REQUESTS: Measure = measure_of("20 runs over an unchanged set of 500 objects", "requests", NONE);
const SET_CPU: Measure = measure_of("One such run, with parsing the YAML: CPU", "ms", Target::None);
const SET_RESTART_WRITES: Measure = measure_of("A restart over that set", "writes", NONE);

const IDLE: Duration = Duration::from_secs(20);
const RUNS: usize = 20;

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    for (measure, sample) in [waiting(settings, report).await?, unchanged_set(settings).await?].concat() {
        report.add(measure, Column::Framework, sample);
    }
    Ok(())
}

/// No StatefulSet controller runs, so each Database of the example waits for its StatefulSet.
async fn waiting(settings: &Settings, report: &mut Report) -> Result<Vec<(Measure, f64)>> {
    let count = settings.objects(5000);
    eprintln!("making {count} Databases");
    let cluster = stage::setup(settings).crds_of(Binary::new(program("database")?)).start().await?;
    let create = async |number| {
        let (metadata, spec) = (json!({"name": format!("db-{number}")}), json!({"version": "16.4"}));
        let database = json!({"apiVersion": "database.example.com/v1", "kind": "Database", "metadata": metadata, "spec": spec});
        cluster.apply(&database).await.map(drop)
    };
    futures::stream::iter(0..count).map(create).buffer_unordered(8).try_collect::<()>().await?;
    let all_wait = |metrics: &str| sum(metrics, &["operator_waiting_keys"]) == count;
    drop(at_rest(&cluster, "database", all_wait).await?);

    let began = Instant::now();
    let subject = Subject::example(&cluster, "database", &["--leader-elect=false"])?;
    subject.until("its first pass", || subject.page("/metrics").filter(|metrics| all_wait(metrics))).await?;
    upgrades::measure_plan(&cluster, began.elapsed(), count, report).await?;
    subject.rest().await?;
    let (restart_cpu, before) = (subject.cpu()?, subject.metrics()?);
    subject.rest().await?;
    let cpu_before = subject.cpu()?;
    sleep(IDLE).await;
    let cpu = subject.cpu()? - cpu_before;
    Ok(vec![
        (WAITING_REQUESTS, requests(&subject.metrics()?) - requests(&before)),
        (WAITING_CPU, cpu.as_secs_f64() * 1e3 / IDLE.as_secs_f64()),
        (RESTART_WRITES, writes(&before)),
        (RESTART_CPU, restart_cpu.as_secs_f64()),
        (RESTART_PEAK, subject.peak()?),
    ])
}

async fn unchanged_set(settings: &Settings) -> Result<Vec<(Measure, f64)>> {
    let cluster = stage::setup(settings).crd::<Router>().start().await?;
    cluster.apply(&Router::new("edge", RouterSpec { listen: 8080 })).await?;
    let successes = |metrics: &str| sum(metrics, &["controller_runtime_reconcile_total", "success"]);
    let first = at_rest(&cluster, "installer", |metrics| successes(metrics) > 0).await?;
    ensure!(writes(&first.metrics()?) >= work::IN_A_SET as f64, "the set was not applied");
    drop(first);

    let subject = at_rest(&cluster, "installer", |metrics| successes(metrics) > 0).await?;
    let (before, cpu_before) = (subject.metrics()?, subject.cpu()?);
    for run in 1..=RUNS {
        let change = Patch::Merge(json!({"spec": {"listen": run}}));
        cluster.api::<Router>().patch("edge", &Default::default(), &change).await?;
        subject.rest().await?;
    }
    let (cpu, after) = (subject.cpu()? - cpu_before, subject.metrics()?);
    ensure!(successes(&after) - successes(&before) == RUNS, "not every change caused one run");
    Ok(vec![
        (SET_REQUESTS, requests(&after) - requests(&before)),
        (SET_CPU, cpu.as_secs_f64() * 1e3 / RUNS as f64),
        (SET_RESTART_WRITES, writes(&before)),
    ])
}

/// Starts a program, and waits until its metrics say that it `is_done` and it uses no more CPU. It runs with no
/// election, so that no renewal of the lock counts as a request.
async fn at_rest(cluster: &Cluster, name: &str, is_done: impl Fn(&str) -> bool) -> Result<Subject> {
    let subject = Subject::example(cluster, name, &["--leader-elect=false"])?;
    subject.until("its end", || subject.page("/metrics").filter(|metrics| is_done(metrics))).await?;
    subject.rest().await.map(|()| subject)
}

fn requests(metrics: &str) -> f64 {
    sum(metrics, &["rest_client_requests_total"]) as f64
}

/// A dry run counts as a write here. The reviews with which an operator checks its rights at start-up do not.
fn writes(metrics: &str) -> f64 {
    let edits =
        ["PATCH", "PUT", "DELETE"].map(|method| sum(metrics, &["rest_client_requests_total", method]));
    edits.iter().sum::<usize>().max(sum(metrics, &["operator_writes_total", "result=\"sent\""])) as f64
}
