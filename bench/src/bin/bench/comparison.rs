//! Compares the framework with default kube-rs and with tuned kube-rs. In each round the three run each case one after
//! another, and the order rotates from round to round.

use std::{
    cell::Cell,
    future::ready,
    path::{Path, PathBuf},
    pin::pin,
    time::Duration,
};

use anyhow::{Context, Result};
use futures::{AsyncBufReadExt, TryStreamExt};
use kube::{
    Resource, ResourceExt,
    api::{Patch, WatchParams},
};
use operator_bench::{
    kinds::Route,
    work::{self, FIRST, Orders, PASSED, STANDING_BY, Work},
};
use operator_testing::{Cluster, Requests, Signal, until};
use serde_json::json;
use tokio::time::sleep;

use crate::{
    Part, Settings, data,
    report::{Column, Measure, Report, Target, percentile},
    stage,
    subject::{Subject, sum},
    tap::Tap,
};

const fn measure_of(name: &'static str, unit: &'static str, target: Target) -> Measure {
    Measure { table: "Comparison", name, unit, target }
}

const ROUTES_RSS: Measure = measure_of("Routes: RSS after sync and a first pass", "MiB", Target::Ratio(0.25));
const ROUTES_CPU: Measure = measure_of("Routes: CPU for sync and a first pass", "s", Target::Ratio(0.3));
const ROUTES_START: Measure =
    measure_of("Routes: from start to the first reconcile", "s", Target::Ratio(1.05));
const ONE_LIST: Measure =
    measure_of("Routes: the API server alone, to send one unpaged list", "s", Target::None);
const PODS_RSS: Measure = measure_of("Pods: RSS", "MiB", Target::Ratio(0.2));
const PODS_CPU: Measure = measure_of("Pods: CPU to sync", "s", Target::Ratio(0.4));
const READ_PODS: [(usize, Measure, Measure); 2] = [
    (
        4,
        measure_of("Pods, each read 4 times: RSS", "MiB", Target::OfTuned(0.7)),
        measure_of("Pods, each read 4 times: CPU", "s", Target::OfTuned(1.0)),
    ),
    (
        100,
        measure_of("Pods, each read 100 times: RSS", "MiB", Target::OfTuned(0.7)),
        measure_of("Pods, each read 100 times: CPU", "s", Target::OfTuned(1.0)),
    ),
];
const SLIM_RSS: Measure = measure_of("Pods as a slim struct: RSS", "MiB", Target::None);
const SLIM_OF_FULL: Measure =
    measure_of("Slim Pods, with kube-rs on whole ones: RSS", "MiB", Target::Ratio(0.08));
const EVENT_CPU: Measure = measure_of("CPU for each event under steady churn", "µs", Target::Ratio(0.7));
const IDLE_LATENCY: Measure =
    measure_of("From an event to its reconcile, p99, when idle", "ms", Target::Ratio(1.0));
const BUSY_LATENCY: Measure =
    measure_of("From an event to its reconcile, p99, in a first pass", "ms", Target::Ratio(0.05));
const GROUP_CPU: Measure = measure_of("CPU for one changed Route in groups of 100", "µs", Target::Ratio(0.3));
const GROUP_RSS: Measure = measure_of("RSS once each group has changed", "MiB", Target::OfTuned(0.7));
const RELIST_PEAK: Measure =
    measure_of("Peak RSS in a relist, of the steady RSS", "times", Target::Value(1.15));
const REWRITES: Measure =
    measure_of("After a restart over 1,000 right statuses", "writes", Target::Value(0.0));
const HANDOVER: Measure =
    measure_of("From SIGTERM to the successor's first reconcile", "s", Target::Ratio(0.02));
const COLD_HANDOVER: Measure = measure_of("The same, with `warm_standby(false)`", "s", Target::None);
const FAIRNESS: Measure =
    measure_of("Beside 10,000 busy keys in another namespace, a key's wait, p99", "runs", Target::Value(2.0));
const IDLE_CPU: Measure = measure_of("CPU when idle", "ms a second", Target::None);

/// The pause between the reply to one change and the request for the next, so that a watch event is not attributed to
/// the wrong change.
const BETWEEN_CHANGES: Duration = Duration::from_millis(10);

struct Bench {
    cluster: Cluster,
    routes: usize,
    pods: usize,
    /// The serial number of the last change.
    serial: Cell<u64>,
    tap: Tap,
    /// The kubeconfig that connects through the tap. `proxied` connects through the proxy that counts requests and
    /// expires watches.
    tapped: PathBuf,
    proxied: PathBuf,
}

pub async fn measure(settings: &Settings, report: &mut Report) -> Result<()> {
    let parts =
        [Part::Routes, Part::Pods, Part::Backlog, Part::Groups, Part::Relist, Part::Restart, Part::Handover];
    let parts = Vec::from_iter(parts.into_iter().filter(|part| settings.wants(*part)));
    if parts.is_empty() {
        return Ok(());
    }
    let bench = Bench::new(settings, settings.objects(20_000), |_| {}).await?;
    if settings.wants(Part::Pods) {
        stage::add_pods(&bench.cluster, bench.pods).await?;
    }
    for round in 0..usize::from(settings.rounds) {
        eprintln!("round {} of {}", round + 1, settings.rounds);
        if settings.wants(Part::Routes) {
            let one_list = bench.bare_list().await?;
            report.add(ROUTES_START, Column::Baseline, bench.bare_stream().await?.unwrap_or(one_list));
            report.add(ONE_LIST, Column::Baseline, one_list);
        }
        let mut columns = Column::RIVALS;
        columns.rotate_left(round % 3);
        for (part, column) in parts.iter().flat_map(|part| columns.map(|column| (part, column))) {
            let figures = match part {
                Part::Routes => [bench.first_pass(column).await?, bench.churn(column).await?].concat(),
                Part::Pods => bench.pods(column).await?,
                Part::Backlog => bench.backlog(column).await?,
                Part::Groups => bench.groups(column).await?,
                Part::Relist => bench.relist(column).await?,
                Part::Restart => bench.restart(column).await?,
                _ => bench.handovers(column, round).await?,
            };
            figures.into_iter().for_each(|(measure, sample)| report.add(measure, column, sample));
        }
    }
    Ok(())
}

/// Measures how long a key in a quiet namespace waits while another namespace keeps every worker busy. Each change goes
/// to a different Route, so that no Route waits for its own previous run.
pub async fn measure_fairness(settings: &Settings, report: &mut Report) -> Result<()> {
    const QUIET: usize = 200;
    let busy = settings.objects(10_000).next_multiple_of(data::IN_A_NAMESPACE);
    let quiet_namespace = data::namespace_of(busy);
    let crowd = |route: &mut Route| {
        let namespace = route.metadata.namespace.as_mut().filter(|namespace| **namespace != quiet_namespace);
        namespace.into_iter().for_each(|namespace| *namespace = work::BUSY_NAMESPACE.into());
    };
    let bench = Bench::new(settings, busy + QUIET, crowd).await?;
    for _ in 0..settings.rounds {
        let subject = Subject::rival(
            &bench.cluster,
            Column::Framework,
            &bench.orders(Work::BusyRoutes),
            &bench.tapped,
        )?;
        subject.said(PASSED).await?;
        let mut waits = Vec::new();
        for number in busy..busy + QUIET {
            sleep(BETWEEN_CHANGES).await;
            let (seen, sent) = bench.change(number).await?;
            let started = subject.said(&seen).await?;
            let arrived = bench.tap.first_after(sent).context("an event did not pass the tap")?;
            waits.push(started.saturating_sub(arrived).div_duration_f64(work::BUSY_RUN));
        }
        report.add(FAIRNESS, Column::Framework, percentile(&waits, 99).unwrap_or_default());
    }
    Ok(())
}

type Figures = Result<Vec<(Measure, f64)>>;

impl Bench {
    async fn new(settings: &Settings, routes: usize, edit: impl Fn(&mut Route)) -> Result<Self> {
        let (cluster, pods) = (stage::with_routes(settings, routes, edit).await?, settings.objects(5000));
        let tap = Tap::to(
            cluster.config().cluster_url.authority().context("the cluster has no address")?.to_string(),
        )?;
        let tapped = stage::kubeconfig_for(&cluster, &tap.url)?;
        let proxied =
            stage::kubeconfig_for(&cluster, &cluster.proxied_config().await?.cluster_url.to_string())?;
        Ok(Self { cluster, routes, pods, serial: Cell::new(0), tap, tapped, proxied })
    }

    fn orders(&self, work: Work) -> Orders {
        let keys = match work {
            Work::Routes | Work::SlowRoutes | Work::FailingRoutes | Work::BusyRoutes | Work::Statuses => {
                self.routes
            }
            Work::Groups => self.routes.div_ceil(data::IN_A_GROUP),
            Work::Pods { .. } | Work::SlimPods => self.pods,
        };
        Orders { work, keys, serial: self.serial.get(), namespace: None, elects: false, is_variant: false }
    }

    /// Starts a measured program, and waits until it has finished its first pass and is idle.
    async fn settled(&self, column: Column, orders: &Orders, kubeconfig: &Path) -> Result<Subject> {
        let subject = Subject::rival(&self.cluster, column, orders, kubeconfig)?;
        subject.said(PASSED).await?;
        subject.rest().await.map(|()| subject)
    }

    /// Changes one Route. Returns the line that a measured program prints when it sees the change, and the time when
    /// the write was sent.
    async fn change(&self, number: usize) -> Result<(String, Duration)> {
        self.serial.set(self.serial.get() + 1);
        let (route, serial, sent) = (data::route(number), self.serial.get(), work::now());
        let patch = Patch::Merge(json!({"metadata": {"annotations": {work::SERIAL: serial.to_string()}}}));
        stage::routes_beside(&self.cluster, &route)
            .patch(&route.name_any(), &Default::default(), &patch)
            .await?;
        Ok((work::seen(serial), sent))
    }

    /// Makes `count` changes at a steady pace, spread over the Routes. Returns the changes, and the CPU time that
    /// `subject` used per change, in microseconds.
    async fn changes(&self, subject: &Subject, count: usize) -> Result<(Vec<(String, Duration)>, f64)> {
        let (mut changes, before) = (Vec::new(), subject.cpu()?);
        for step in 0..count {
            sleep(BETWEEN_CHANGES).await;
            changes.push(self.change(step * (data::IN_A_GROUP + 1) % self.routes).await?);
        }
        subject.said(&work::seen(self.serial.get())).await?;
        Ok((changes, (subject.cpu()? - before).as_secs_f64() * 1e6 / count as f64))
    }

    /// Times one unpaged list of all Routes, without parsing the reply.
    async fn bare_list(&self) -> Result<f64> {
        let (request, began) =
            (kube::core::Request::new(Route::url_path(&(), None)).list(&Default::default())?, work::now());
        self.cluster.client().request_text(request).await?;
        Ok((work::now() - began).as_secs_f64())
    }

    /// Times a streamed list of all Routes, and only looks for its last line. `None` if the server cannot stream lists.
    async fn bare_stream(&self) -> Result<Option<f64>> {
        let streamed = WatchParams::streaming_lists();
        let request = kube::core::Request::new(Route::url_path(&(), None)).watch(&streamed, "")?;
        let began = work::now();
        let Ok(events) = self.cluster.client().request_stream(request).await else { return Ok(None) };
        let mut lines =
            pin!(events.lines().try_skip_while(|line| ready(Ok(line.starts_with(r#"{"type":"ADDED""#)))));
        let is_complete = lines.try_next().await?.is_some_and(|line| line.contains("initial-events-end"));
        Ok(is_complete.then(|| (work::now() - began).as_secs_f64()))
    }

    async fn first_pass(&self, column: Column) -> Figures {
        let subject = self.settled(column, &self.orders(Work::Routes), self.cluster.kubeconfig()).await?;
        let start = subject.said(FIRST).await? - subject.started;
        Ok(vec![
            (ROUTES_RSS, subject.rss()?),
            (ROUTES_CPU, subject.cpu()?.as_secs_f64()),
            (ROUTES_START, start.as_secs_f64()),
        ])
    }

    async fn churn(&self, column: Column) -> Figures {
        let subject = self.settled(column, &self.orders(Work::Routes), &self.tapped).await?;
        let ((changes, cpu), mut latencies) = (self.changes(&subject, 500).await?, Vec::new());
        for (seen, sent) in changes {
            let arrived = self.tap.first_after(sent).context("an event did not pass the tap")?;
            latencies.push(subject.said(&seen).await?.saturating_sub(arrived).as_secs_f64() * 1e3);
        }
        let (before, idle) = (subject.cpu()?, Duration::from_secs(2));
        sleep(idle).await;
        let idle_cpu = (subject.cpu()? - before).as_secs_f64() * 1e3 / idle.as_secs_f64();
        Ok(vec![
            (EVENT_CPU, cpu),
            (IDLE_LATENCY, percentile(&latencies, 99).unwrap_or_default()),
            (IDLE_CPU, idle_cpu),
        ])
    }

    async fn pods(&self, column: Column) -> Figures {
        let settled = async |work| self.settled(column, &self.orders(work), self.cluster.kubeconfig()).await;
        let (full, slim) = (settled(Work::Pods { reads: 0 }).await?, settled(Work::SlimPods).await?);
        let against_full = if column == Column::Framework { &slim } else { &full };
        let mut figures = vec![
            (PODS_RSS, full.rss()?),
            (PODS_CPU, full.cpu()?.as_secs_f64()),
            (SLIM_RSS, slim.rss()?),
            (SLIM_OF_FULL, against_full.rss()?),
        ];
        for (reads, rss, cpu) in READ_PODS {
            let subject = settled(Work::Pods { reads }).await?;
            figures.extend([(rss, subject.rss()?), (cpu, subject.cpu()?.as_secs_f64())]);
        }
        Ok(figures)
    }

    /// Measures latency during a slow first pass. The latency counts from when the write was sent, and not from the
    /// event's arrival, because a busy process does not read its socket.
    async fn backlog(&self, column: Column) -> Figures {
        let subject =
            Subject::rival(&self.cluster, column, &self.orders(Work::SlowRoutes), self.cluster.kubeconfig())?;
        subject.said(FIRST).await?;
        let ((changes, _), mut latencies) = (self.changes(&subject, 100).await?, Vec::new());
        for (seen, sent) in changes {
            latencies.push(subject.said(&seen).await?.saturating_sub(sent).as_secs_f64() * 1e3);
        }
        Ok(vec![(BUSY_LATENCY, percentile(&latencies, 99).unwrap_or_default())])
    }

    async fn groups(&self, column: Column) -> Figures {
        let subject = self.settled(column, &self.orders(Work::Groups), self.cluster.kubeconfig()).await?;
        let (_, cpu) = self.changes(&subject, 400).await?;
        Ok(vec![(GROUP_CPU, cpu), (GROUP_RSS, subject.rss()?)])
    }

    /// Measures peak memory during a relist. One Route is changed, and the list is complete once the program has seen
    /// that change.
    async fn relist(&self, column: Column) -> Figures {
        let (subject, watches) = (
            self.settled(column, &self.orders(Work::Routes), &self.proxied).await?,
            Requests::watches().of::<Route>(),
        );
        let (steady, requests) = (subject.rss()?, self.cluster.count(watches.clone()));
        subject.forget_peak()?;
        self.cluster.expire_watches(watches.clone());
        until("it watches again", async || self.cluster.count(watches.clone()) > requests).await;
        subject.said(&self.change(self.routes - 1).await?.0).await?;
        subject.rest().await?;
        Ok(vec![(RELIST_PEAK, subject.peak()? / steady)])
    }

    /// Counts the writes after a restart. This uses only one namespace, because the API server would take minutes to
    /// handle a write for every Route.
    async fn restart(&self, column: Column) -> Figures {
        let orders = Orders {
            keys: data::IN_A_NAMESPACE,
            namespace: Some(data::namespace_of(0)),
            ..self.orders(Work::Statuses)
        };
        let before = self.cluster.count(Requests::writes());
        self.settled(column, &orders, &self.proxied).await?;
        Ok(vec![(REWRITES, (self.cluster.count(Requests::writes()) - before) as f64)])
    }

    async fn handovers(&self, column: Column, round: usize) -> Figures {
        Ok(match column {
            Column::Framework => vec![
                (HANDOVER, self.handover(column, false, round).await?),
                (COLD_HANDOVER, self.handover(column, true, 0).await?),
            ],
            Column::Kube => vec![(HANDOVER, self.handover(column, false, round).await?)],
            _ => Vec::new(),
        })
    }

    async fn handover(&self, column: Column, is_cold: bool, round: usize) -> Result<f64> {
        let (orders, kubeconfig) = (
            Orders { elects: true, is_variant: is_cold, ..self.orders(Work::Routes) },
            self.cluster.kubeconfig(),
        );
        let leader = self.settled(column, &orders, kubeconfig).await?;
        let successor = Subject::rival(&self.cluster, column, &orders, kubeconfig)?;
        successor.process.logged(STANDING_BY).await;
        if column == Column::Framework && !is_cold {
            let is_warm =
                |metrics: &String| sum(metrics, &["operator_cache_objects", "routes."]) == self.routes;
            successor.until("a warm cache", || successor.page("/metrics").filter(is_warm)).await?;
        }
        // Vary the delay by round, because the takeover time of a standby that polls depends on when in its polling
        // period the signal arrives.
        sleep(Duration::from_secs(1 + round as u64 % 5 * 2)).await;
        let signalled = work::now();
        leader.process.signal(Signal::Terminate);
        let took = successor.said(FIRST).await? - signalled;
        successor.process.signal(Signal::Terminate);
        successor.process.exited().await;
        Ok(took.as_secs_f64())
    }
}
