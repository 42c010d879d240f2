//! What shards gain and cost, beside one unsharded replica, and how soon a namespace is served once it has its label.

use std::{
    collections::BTreeMap,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, ensure};
use futures::future::try_join_all;
use operator_bench::{
    kinds::{Route, Router, RouterSpec},
    work,
};
use operator_testing::{Cluster, Signal};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    Settings, data,
    report::{Column, Measure, Report, Target, percentile},
    stage,
    subject::{Subject, sum},
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Scaling out", name, unit, target }
}

const THROUGHPUT: Measure =
    measure_of("Throughput of four replicas, against one", "runs a second", Target::AtLeast(3.5));
const MEMORY: Measure = measure_of(
    "Memory for keys and children in one of four replicas, against one alone",
    "MiB",
    Target::Ratio(0.4),
);
const PAUSE: Measure =
    measure_of("A shard's pause in a clean move, against an unsharded hand-over", "ms", Target::Ratio(1.0));
const WRITES: Measure = measure_of(
    "Writes to Leases by four replicas with 1,000 shards, against 16 shards",
    "a second",
    Target::Ratio(1.1),
);
const LABEL: Measure = measure_of(
    "From a namespace's label to its first run, against a start with that namespace alone",
    "ms",
    Target::Ratio(1.0),
);

const REPLICAS: usize = 4;
const SHARDS: usize = 16;
const MOVES_IN_A_ROUND: usize = 5;
const LABELS_IN_A_ROUND: usize = 7;
const AT_REST: Duration = Duration::from_secs(10);

/// The replicas of the program `sharded`.
struct Fleet<'a> {
    cluster: &'a Cluster,
    shards: usize,
    keys: usize,
    replicas: Vec<Subject>,
}

impl<'a> Fleet<'a> {
    /// Starts the replicas together, and waits until they have run `keys` keys.
    async fn start(cluster: &'a Cluster, replicas: usize, shards: usize, keys: usize) -> Result<Self> {
        let mut fleet = Self { cluster, shards, keys, replicas: Vec::new() };
        (0..replicas).try_for_each(|_| fleet.add())?;
        fleet.until_runs(keys).await?;
        fleet.settle().await.map(|()| fleet)
    }

    fn add(&mut self) -> Result<()> {
        self.replicas.push(Subject::example(
            self.cluster,
            "sharded",
            &[&format!("--shards={}", self.shards)],
        )?);
        Ok(())
    }

    fn each(&self, parts: &[&str]) -> Vec<usize> {
        let value = |replica: &Subject| sum(&replica.page("/metrics").unwrap_or_default(), parts);
        self.replicas.iter().map(value).collect()
    }

    fn runs(&self) -> usize {
        self.each(&["controller_runtime_reconcile_total", "success"]).iter().sum()
    }

    async fn until_runs(&self, runs: usize) -> Result<()> {
        self.replicas[0].until("the end of a pass", || (self.runs() >= runs).then_some(())).await
    }

    /// Waits until the shards are spread, and every replica has its caches and rests.
    async fn settle(&self) -> Result<()> {
        let is_spread = || {
            let (held, watches) =
                (self.each(&["operator_shards_held"]), self.each(&["operator_watches", "routes"]));
            let is_cached =
                |kind| self.each(&["operator_cache_objects", kind]).iter().all(|count| *count >= self.keys);
            let is_even = held.iter().all(|held| *held >= self.shards / self.replicas.len());
            !watches.contains(&0)
                && ["routes", "configmaps"].into_iter().all(is_cached)
                && (self.shards == 1 || (is_even && held.iter().sum::<usize>() == self.shards))
        };
        self.replicas[0].until("an even spread", || is_spread().then_some(())).await?;
        sleep(Duration::from_secs(2)).await;
        try_join_all(self.replicas.iter().map(Subject::rest)).await.map(drop)
    }

    fn largest_rss(&self) -> Result<f64> {
        self.replicas.iter().map(Subject::rss).try_fold(0.0, |largest, rss| Ok(rss?.max(largest)))
    }

    async fn throughput(&self, keys: usize) -> Result<f64> {
        let (before, began) = (self.runs(), Instant::now());
        self.cluster.apply(&Router::new(work::PACE, RouterSpec { listen: 80 })).await?;
        self.until_runs(before + keys).await?;
        let took = began.elapsed();
        self.cluster.delete::<Router>(work::PACE).await?;
        self.until_runs(before + 2 * keys).await?;
        Ok(keys as f64 / took.as_secs_f64())
    }

    /// Adds a replica and stops the oldest, as a rollout does. Returns the median time from the end of a shard's last
    /// run on the oldest replica to its first run on another.
    async fn pause(&mut self) -> Result<f64> {
        self.add()?;
        self.settle().await?;
        let (oldest, signalled) = (self.replicas.remove(0), work::now());
        oldest.process.signal(Signal::Terminate);
        oldest.process.exited().await;
        let stopped = said_since(&oldest, work::STOPPED, signalled);
        ensure!(!stopped.is_empty(), "no shard has stopped: {}", oldest.process.log());
        let pauses = || {
            let started = BTreeMap::from_iter(
                self.replicas.iter().flat_map(|replica| said_since(replica, work::FIRST, signalled)),
            );
            let pause = |(shard, at): &(u32, Duration)| {
                Some(started.get(shard)?.saturating_sub(*at).as_secs_f64() * 1e3)
            };
            stopped.iter().map(pause).collect::<Option<Vec<_>>>()
        };
        // Looking at the logs often would take time from the replicas.
        sleep(Duration::from_secs(2)).await;
        let pauses = self.replicas[0].until("the move of every shard", pauses).await?;
        self.settle().await?;
        percentile(&pauses, 50).context("no shard has moved")
    }

    async fn lease_writes(&self) -> f64 {
        let writes = || self.each(&["rest_client_requests_total", "PUT"]).iter().sum::<usize>();
        let (before, began) = (writes(), Instant::now());
        sleep(AT_REST).await;
        (writes() - before) as f64 / began.elapsed().as_secs_f64()
    }

    /// Stops the replicas one by one, so that the last releases the lock for anyone.
    async fn stop(self) {
        for replica in self.replicas {
            replica.process.signal(Signal::Terminate);
            replica.process.exited().await;
        }
    }
}

/// The shards for which `replica` has printed `what` after `since`, each with the time.
fn said_since(replica: &Subject, what: &str, since: Duration) -> Vec<(u32, Duration)> {
    let parse = |line: &str| {
        let (shard, time) = line.strip_prefix(what)?.trim_start().split_once(" at ")?;
        Some((shard.parse().ok()?, Duration::from_micros(time.parse().ok()?)))
    };
    replica.process.log().lines().filter_map(parse).filter(|(_, time)| *time > since).collect()
}

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    let setups = [(Column::Baseline, 1, 1), (Column::Framework, REPLICAS, SHARDS)];
    let (empty, mut idle_rss) =
        (stage::setup(settings).crd::<Route>().crd::<Router>().start().await?, BTreeMap::new());
    for (column, replicas, shards) in setups {
        let fleet = Fleet::start(&empty, replicas, shards, 0).await?;
        idle_rss.insert(column, fleet.largest_rss()?);
        fleet.stop().await;
    }
    drop(empty);

    let keys = settings.objects(20_000);
    let cluster = stage::with_routes(settings, keys, |_| {}).await?;
    eprintln!("making their children");
    Fleet::start(&cluster, 1, 1, keys).await?.stop().await;
    for round in 0..usize::from(settings.rounds) {
        for (column, replicas, shards) in setups {
            let mut fleet = Fleet::start(&cluster, replicas, shards, keys).await?;
            report.add(MEMORY, column, fleet.largest_rss()? - idle_rss[&column]);
            // These take long, and barely vary.
            if round == 0 {
                report.add(THROUGHPUT, column, fleet.throughput(keys).await?);
                if shards > 1 {
                    report.add(WRITES, Column::Baseline, fleet.lease_writes().await);
                }
            }
            for _ in 0..MOVES_IN_A_ROUND {
                report.add(PAUSE, column, fleet.pause().await?);
            }
            fleet.stop().await;
        }
        for _ in 0..LABELS_IN_A_ROUND {
            let [from_a_start, from_a_label] = label(&cluster).await?;
            report.add(LABEL, Column::Baseline, from_a_start.as_secs_f64() * 1e3);
            report.add(LABEL, Column::Framework, from_a_label.as_secs_f64() * 1e3);
        }
    }
    let fleet = Fleet::start(&cluster, REPLICAS, 1000, keys).await?;
    report.add(WRITES, Column::Framework, fleet.lease_writes().await);
    Ok(())
}

/// Returns the times to the first run from a start with one namespace, and from labelling that namespace. Neither
/// process holds an election, which would slow only the start.
async fn label(cluster: &Cluster) -> Result<[Duration; 2]> {
    let (namespace, first) = (data::namespace_of(0), format!("{} 0", work::FIRST));
    let start = |flag: &str| Subject::example(cluster, "sharded", &["--leader-elect=false", flag]);
    let alone = start(&format!("--watch-namespace={namespace}"))?;
    let from_a_start = alone.said(&first).await? - alone.started;
    drop(alone);

    let set = async |is_served: bool| {
        let metadata = json!({"name": namespace, "labels": {"served": is_served.to_string()}});
        cluster.apply(&json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata})).await
    };
    let selecting = start("--watch-namespace-selector=served=true")?;
    selecting.until("its caches", || selecting.process.log().contains("init is done").then_some(())).await?;
    selecting.rest().await?;
    ensure!(!selecting.process.log().contains(&first), "a namespace is served without its label");
    let labelled = work::now();
    set(true).await?;
    let from_a_label = selecting.said(&first).await? - labelled;
    set(false).await?;
    Ok([from_a_start, from_a_label])
}
