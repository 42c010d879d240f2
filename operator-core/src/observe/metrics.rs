//! `/metrics`, and the gauges that are computed on each scrape. No label holds the name of an object other than a
//! member cluster, or of a kind that was chosen at run time, so the number of series is bounded.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, atomic::Ordering},
};

use http::StatusCode;
use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, EncodeCounterValue, NoLabelSet, prometheus_text},
    metrics::MetricType,
    registry::Registry,
};

use super::{
    ProcessView,
    caches::CacheFigures,
    members::MemberFigures,
    process::ProcessMetrics,
    server::{Page, PageHandler, slow_pages},
};
use crate::{
    cache::{NamespaceStanding, Origin, Presence},
    runtime::Stage,
    telemetry::log_queue,
    term::TermRole,
};

/// Returns the user's additional metrics, in Prometheus's text format.
pub(crate) type MetricsSource = Box<dyn Fn() -> String + Send + Sync>;

pub(super) fn pages(
    view: Arc<ProcessView>,
    mut registry: Registry,
    sources: Vec<MetricsSource>,
) -> PageHandler {
    registry.register_collector(Box::new(Gauges(view.clone())));
    registry.register_collector(Box::new(ProcessMetrics { started: view.env.wall_time() }));
    slow_pages(view.env.clone(), move |request| {
        let mut text = String::new();
        if request.head.uri.path() != "/metrics" {
            return Page::not_found("/metrics");
        } else if prometheus_text::encode(&mut text, &registry).is_err() {
            return Page::plain(StatusCode::INTERNAL_SERVER_ERROR, "the metrics cannot be encoded\n");
        }
        for more in sources.iter().map(|source| source()) {
            text.extend(more.lines().filter(|line| *line != "# EOF").flat_map(|line| [line, "\n"]));
        }
        Page::ok("text/plain; version=0.0.4; charset=utf-8", text)
    })
}

#[derive(Default)]
struct ControllerFigures {
    workers: usize,
    running: usize,
    due: usize,
    failing: usize,
    waiting: usize,
    failing_tasks: usize,
    dependencies: usize,
    waits_for_kind: bool,
    unfinished: f64,
    longest: f64,
}

/// A gauge's name, its help text, and the function that computes its value.
type GaugeSpec<Figures> = (&'static str, &'static str, fn(&Figures) -> f64);

const OF_CONTROLLERS: [GaugeSpec<ControllerFigures>; 7] = [
    ("controller_runtime_active_workers", "Keys that are running.", |all| all.running as f64),
    ("controller_runtime_max_concurrent_reconciles", "How many keys may run at once.", |all| {
        all.workers as f64
    }),
    ("operator_failing_keys", "Keys whose last run failed.", |all| all.failing as f64),
    ("operator_waiting_keys", "Keys that wait, as for a child, or are paused.", |all| all.waiting as f64),
    ("operator_failing_tasks", "Tasks that have given up, or have lately failed.", |all| {
        all.failing_tasks as f64
    }),
    ("operator_dependencies", "What the keys have read, and are woken by.", |all| all.dependencies as f64),
    ("operator_waiting_for_kind", "1 while a kind that the controller needs is not served.", |all| {
        all.waits_for_kind.into()
    }),
];

const OF_QUEUES: [GaugeSpec<ControllerFigures>; 3] = [
    ("workqueue_depth", "Keys that are due, and wait for a worker.", |all| all.due as f64),
    ("workqueue_unfinished_work_seconds", "How long the running keys have run, together.", |all| {
        all.unfinished
    }),
    ("workqueue_longest_running_processor_seconds", "How long the oldest running key has run.", |all| {
        all.longest
    }),
];

const OF_WATCHES: [GaugeSpec<CacheFigures>; 4] = [
    ("operator_watches", "Watches that are running. That of an absent kind is not.", |all| {
        all.watches as f64
    }),
    ("operator_cache_objects", "Objects in the cache.", |all| all.objects as f64),
    ("operator_cache_undecodable_objects", "Objects whose newest version does not decode.", |all| {
        all.undecodable as f64
    }),
    ("operator_watch_silence_seconds", "Time since the watch last heard from the API server.", |all| {
        all.silence_seconds
    }),
];

const OF_MEMBERS: [GaugeSpec<MemberFigures>; 4] = [
    ("operator_member_up", "1 while the hooks can work in a member cluster.", |member| member.is_up().into()),
    ("operator_member_cache_objects", "Objects in the caches of a member cluster.", |member| {
        member.objects as f64
    }),
    ("operator_member_failing_keys", "Keys in a member cluster whose last run failed.", |member| {
        member.failing_keys as f64
    }),
    ("operator_member_postponed_keys", "Keys that wait for a turn at a slow member cluster.", |member| {
        member.postponed_keys as f64
    }),
];

struct Gauges(Arc<ProcessView>);

impl Collector for Gauges {
    fn encode(&self, mut encoder: DescriptorEncoder) -> fmt::Result {
        let (ProcessView { health, summary, .. }, controllers) = (&*self.0, self.controllers());
        encode(&mut encoder, &OF_CONTROLLERS, &["controller"], &controllers)?;
        encode(&mut encoder, &OF_QUEUES, &["controller", "name"], &controllers)?;
        encode(&mut encoder, &OF_WATCHES, &["watch"], &self.watches())?;

        let flag = |is_set: &bool| f64::from(*is_set);
        let (current, _) = health.stage();
        let help = "1 for the phase that the lifecycle is in.";
        let stages = Stage::ALL.map(|stage| (stage.name(), stage == current));
        encode(&mut encoder, &[("operator_phase", help, flag)], &["phase"], &stages.into())?;
        let help = "Always 1. It says which operator this is.";
        let operator = [(summary.name.clone(), true)].into();
        encode(&mut encoder, &[("operator_info", help, flag)], &["operator"], &operator)?;
        let help = "Always 1. It says which version of the operator this is.";
        let version = [(self.0.version.clone(), true)].into();
        encode(&mut encoder, &[("operator_build_info", help, flag)], &["version"], &version)?;
        let help = "1 while this replica holds the lock.";
        let leads = health.election.get().is_some_and(|election| election.leads());
        let locks = summary.lock.iter().map(|lock| (lock.clone(), leads)).collect();
        encode(&mut encoder, &[("leader_election_master_status", help, flag)], &["name"], &locks)?;

        let count = health.shards.borrow().count;
        let shards = [
            (
                "operator_shards",
                "How many shards there are. It is 0 while the leader does all the work.",
                count as usize,
            ),
            (
                "operator_shards_held",
                "Shards that this replica holds, and whose init has succeeded.",
                health.working_shards().len(),
            ),
        ];
        for (name, help, count) in shards {
            encoder.encode_descriptor(name, help, None, MetricType::Gauge)?.encode_gauge(&(count as f64))?;
        }
        if let Some(selected) = self.0.caches.selected_namespaces() {
            let help = "Namespaces that match the selector, and those that no longer do but whose objects are still finalized.";
            let count = |standing| selected.with_standing(standing).len() as f64;
            let counts = [
                ("served".into(), count(NamespaceStanding::Served)),
                ("retired".into(), count(NamespaceStanding::Retired)),
            ];
            encode(
                &mut encoder,
                &[("operator_namespaces", help, |count: &f64| *count)],
                &["state"],
                &counts.into(),
            )?;
        }

        let members =
            BTreeMap::from_iter(self.0.members().into_iter().map(|member| (member.name.clone(), member)));
        encode(&mut encoder, &OF_MEMBERS, &["cluster"], &members)?;
        let down = members.values().filter(|member| !member.is_up()).count() as f64;
        let help = "Member clusters in which the hooks cannot work.";
        encoder
            .encode_descriptor("operator_members_down", help, None, MetricType::Gauge)?
            .encode_gauge(&down)?;
        if !members.is_empty() {
            let help = "Always 1. It says how a member cluster stands.";
            let mut family =
                encoder.encode_descriptor("operator_member_state", help, None, MetricType::Gauge)?;
            for (name, member) in &members {
                family
                    .encode_family(&[("cluster", name.clone()), ("state", member.state.name())])?
                    .encode_gauge(&1.0)?;
            }
        }

        let missing = health.missing_rights.lock().as_ref().map_or(0, Vec::len) as f64;
        let help = "Rules of the operator's roles that it is not granted in full.";
        encoder
            .encode_descriptor("operator_missing_rights", help, None, MetricType::Gauge)?
            .encode_gauge(&missing)?;
        let help = "Lines of the log that were lost, because standard error was full or closed.";
        encode_counter(&mut encoder, "operator_log_lines_dropped", help, log_queue::dropped_lines())?;
        let terms = health.terms.load(Ordering::Relaxed);
        encode_counter(&mut encoder, "operator_terms", "Terms that have begun.", terms)
    }
}

impl Gauges {
    fn controllers(&self) -> BTreeMap<String, ControllerFigures> {
        let ProcessView { specs, health, telemetry, .. } = &*self.0;
        let mut all = BTreeMap::<String, ControllerFigures>::new();
        for spec in specs {
            all.entry(spec.name.into()).or_default().workers +=
                spec.queues.iter().map(|queue| queue.settings.concurrency).sum::<usize>();
        }
        for driver in health.active_drivers() {
            let figures = all.entry(driver.spec.name.into()).or_default();
            if driver.term().role() == TermRole::Member {
                figures.workers +=
                    driver.spec.queues.iter().map(|queue| queue.settings.concurrency).sum::<usize>();
            }
            figures.failing_tasks += driver.cx.failing_tasks().len();
            figures.waits_for_kind |=
                driver.informers.iter().any(|informer| informer.presence() == Presence::Absent);
            driver.term().queues().schedule(|scheduler| {
                for (queue, _) in &driver.queues {
                    figures.due += scheduler.queue(*queue).map_or(0, |queue| queue.keys.load().due);
                    figures.failing += scheduler.queue(*queue).map_or(0, |queue| queue.errors.len());
                    figures.waiting += scheduler.queue(*queue).map_or(0, |queue| queue.waits.len());
                    figures.dependencies += scheduler.dependencies().count_in(*queue);
                }
            });
        }
        for run in telemetry.running().iter().filter(|run| run.subject.queue.is_some()) {
            let (figures, age) =
                (all.entry(run.subject.controller.into()).or_default(), self.0.env.now() - run.began);
            figures.running += 1;
            figures.unfinished += age.as_secs_f64();
            figures.longest = figures.longest.max(age.as_secs_f64());
        }
        all
    }

    /// Each declared informer has its own series. Informers opened at run time share one, and internal informers
    /// another.
    fn watches(&self) -> BTreeMap<String, CacheFigures> {
        let (opened, internal) = ("(opened at run time)", "(the framework's own)");
        let mut all =
            BTreeMap::from([opened, internal].map(|name| (name.to_owned(), CacheFigures::default())));
        for informer in self.0.caches.held_informers() {
            let name = match informer.origin {
                Origin::Declared => informer.to_string(),
                Origin::Opened | Origin::Set => opened.to_owned(),
                Origin::Internal => internal.to_owned(),
            };
            all.entry(name).or_default().add(&CacheFigures::of(&informer, self.0.env.now()));
        }
        all
    }
}

/// Encodes each gauge with one series per entry of `all`. The entry's key is the value of every label in `labels`.
fn encode<Figures>(
    encoder: &mut DescriptorEncoder,
    gauges: &[GaugeSpec<Figures>],
    labels: &[&str],
    all: &BTreeMap<String, Figures>,
) -> fmt::Result {
    for (name, help, value_of) in gauges.iter().filter(|_| !all.is_empty()) {
        let mut family = encoder.encode_descriptor(name, help, None, MetricType::Gauge)?;
        for (key, figures) in all {
            let labels = Vec::from_iter(labels.iter().map(|label| (*label, key.as_str())));
            family.encode_family(&labels)?.encode_gauge(&value_of(figures))?;
        }
    }
    Ok(())
}

pub(super) fn encode_counter(
    encoder: &mut DescriptorEncoder,
    name: &str,
    help: &str,
    value: impl EncodeCounterValue,
) -> fmt::Result {
    let mut counter = encoder.encode_descriptor(name, help, None, MetricType::Counter)?;
    counter.encode_counter::<NoLabelSet, _, f64>(&value, None)
}

impl fmt::Debug for Gauges {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("Gauges")
    }
}
