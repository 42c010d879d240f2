//! The counters and histograms. Each series of a controller exists from the start, and no label names an object.

use std::{
    any::Any,
    cell::RefCell,
    collections::BTreeMap,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicBool, AtomicU64, Ordering},
    },
};

use http::Method;
use parking_lot::Mutex;
use prometheus_client::{
    metrics::{TypedMetric, counter::Counter, family::Family, gauge, histogram::Histogram},
    registry::{Metric, Registry},
};
use tokio::sync::Notify;

use crate::types::HashMap;

pub(crate) type FloatGauge = gauge::Gauge<f64, AtomicU64>;
pub(crate) type LabelValues = Vec<(String, String)>;

/// The buckets of controller-runtime's reconcile time, with fewer intermediate values.
const RECONCILE_SECONDS: [f64; 16] =
    [0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0, 20.0, 30.0, 60.0, 300.0];
/// The buckets of client-go's work queue metrics.
const QUEUE_SECONDS: [f64; 12] = [1e-8, 1e-7, 1e-6, 1e-5, 1e-4, 1e-3, 0.01, 0.1, 1.0, 10.0, 100.0, 1000.0];
const MEMBERS: [f64; 11] = [0.0, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1e3, 3e3, 1e4, 1e5];

pub(crate) struct ControllerMeters {
    pub(crate) successes: Counter,
    pub(crate) failures: Counter,
    pub(crate) requeues: Counter,
    pub(crate) timed_requeues: Counter,
    pub(crate) errors: Counter,
    pub(crate) permanent_errors: Counter,
    pub(crate) panics: Counter,
    pub(crate) timeouts: Counter,
    pub(crate) reconcile_time: Histogram,
    pub(crate) adds: Counter,
    pub(crate) retries: Counter,
    pub(crate) queue_time: Histogram,
    pub(crate) work_time: Histogram,
    pub(crate) group_members: Histogram,
    pub(crate) init_failures: Counter,
    pub(crate) elected_time: FloatGauge,
    pub(crate) init_time: FloatGauge,
    pub(crate) sent_writes: Counter,
    pub(crate) skipped_writes: Counter,
    pub(crate) fenced_writes: Counter,
    pub(crate) fights: Counter,
}

/// A Prometheus registry, and the metric families that are already registered in it.
#[derive(Default)]
pub(crate) struct Families {
    pub(crate) registry: Registry,
    known: HashMap<String, Box<dyn Any + Send + Sync>>,
}

impl Families {
    /// Returns the family called `name`, after registering `new` if there is no such family yet. Returns `None` if the
    /// existing family has another type.
    pub(crate) fn shared<F: Metric + Clone>(&mut self, name: &str, help: &str, new: F) -> Option<F> {
        let known = self.known.entry(name.into()).or_insert_with(|| {
            // The registry adds a full stop.
            self.registry.register(name, help.trim_end_matches('.'), new.clone());
            Box::new(new)
        });
        known.downcast_ref().cloned()
    }

    fn series<M>(&mut self, name: &str, help: &str, labels: &[(&str, &str)], new: fn() -> M) -> M
    where
        M: Metric + TypedMetric + Clone,
    {
        let labels = LabelValues::from_iter(labels.iter().map(|&(name, value)| (name.into(), value.into())));
        let family = self.shared(name, help, Family::new_with_constructor(new));
        family.map_or_else(new, |family| family.get_or_create_owned(&labels))
    }

    pub(crate) fn meters_of(&mut self, controller: &str) -> ControllerMeters {
        let (own, queue) = ([("controller", controller)], [("controller", controller), ("name", controller)]);
        let mut counter = |name, help, labels: &[_]| self.series(name, help, labels, Counter::default);
        let with = |label, value| [own[0], (label, value)];
        let (runs, runs_help) = ("controller_runtime_reconcile", "Runs that have ended");
        let writes_help =
            "Writes that were sent, that would have changed nothing, or that came after the term";
        let init = "operator_init_duration_seconds";
        let init_help = "How long the init hook last took to succeed, with its retries";
        ControllerMeters {
            successes: counter(runs, runs_help, &with("result", "success")),
            failures: counter(runs, runs_help, &with("result", "error")),
            requeues: counter(runs, runs_help, &with("result", "requeue")),
            timed_requeues: counter(runs, runs_help, &with("result", "requeue_after")),
            sent_writes: counter("operator_writes", writes_help, &with("result", "sent")),
            skipped_writes: counter("operator_writes", writes_help, &with("result", "skipped")),
            fenced_writes: counter("operator_writes", writes_help, &with("result", "fenced")),
            errors: counter("controller_runtime_reconcile_errors", "Runs that failed", &own),
            permanent_errors: counter(
                "controller_runtime_terminal_reconcile_errors",
                "Runs that failed with a permanent error",
                &own,
            ),
            panics: counter("controller_runtime_reconcile_panics", "Runs that panicked", &own),
            timeouts: counter("controller_runtime_reconcile_timeouts", "Runs that timed out", &own),
            init_failures: counter("operator_init_failures", "Runs of an init hook that failed", &own),
            fights: counter(
                "operator_write_fights",
                "Writes that were slowed, because another writer keeps undoing them",
                &own,
            ),
            adds: counter("workqueue_adds", "Keys that have become due", &queue),
            retries: counter("workqueue_retries", "Keys that were put back with a backoff", &queue),
            elected_time: self.series(init, init_help, &with("hook", "on_elected"), FloatGauge::default),
            init_time: self.series(init, init_help, &with("hook", "on_init"), FloatGauge::default),
            queue_time: self.series(
                "workqueue_queue_duration_seconds",
                "How long a key that was due waited for a worker",
                &queue,
                || Histogram::new(QUEUE_SECONDS),
            ),
            work_time: self.series(
                "workqueue_work_duration_seconds",
                "How long a key had a worker",
                &queue,
                || Histogram::new(QUEUE_SECONDS),
            ),
            reconcile_time: self.series(
                "controller_runtime_reconcile_time_seconds",
                "How long a run took",
                &own,
                || Histogram::new(RECONCILE_SECONDS),
            ),
            group_members: self.series(
                "operator_group_members",
                "How many members a group had when it ran",
                &own,
                || Histogram::new(MEMBERS),
            ),
        }
    }
}

/// Counts the requests of all the clients of one API server.
#[derive(Default)]
pub(crate) struct RequestMeter {
    host: String,
    counts: Family<[(&'static str, String); 3], Counter>,
    /// Notified on each 403 response.
    pub(crate) refusals: Notify,
    /// The prefix that the URLs of this operator's webhooks share.
    pub(crate) own_webhooks: OnceLock<String>,
    has_failed_for_own_webhooks: AtomicBool,
}

impl RequestMeter {
    pub(crate) fn new(server: &http::Uri) -> Self {
        let port = server.port().map(|port| format!(":{port}")).unwrap_or_default();
        Self { host: format!("{}{port}", server.host().unwrap_or_default()), ..Self::default() }
    }

    /// A meter for another server, whose requests are counted in the same metric.
    pub(crate) fn for_server(&self, server: &http::Uri) -> Self {
        Self { counts: self.counts.clone(), ..Self::new(server) }
    }

    /// Counts one request. `code` is `None` if there was no reply.
    pub(crate) fn count(&self, method: &Method, code: Option<u16>) {
        if code == Some(403) {
            self.refusals.notify_one();
        }
        let code = code.map_or("<error>".into(), |code| code.to_string());
        self.counts
            .get_or_create(&[("code", code), ("host", self.host.clone()), ("method", method.to_string())])
            .inc();
    }

    /// Checks whether the error `message` of a refused request says that a call to this operator's webhooks failed.
    pub(crate) fn note_refusal(&self, message: &str) {
        let is_ours = |url: &String| message.contains(&format!("Post \"{url}"));
        self.has_failed_for_own_webhooks
            .fetch_or(self.own_webhooks.get().is_some_and(is_ours), Ordering::Relaxed);
    }

    /// Whether a request has ever failed because the API server could not reach this operator's webhooks.
    pub(crate) fn has_failed_for_own_webhooks(&self) -> bool {
        self.has_failed_for_own_webhooks.load(Ordering::Relaxed)
    }

    pub(crate) fn register(&self, registry: &mut Registry) {
        registry.register("rest_client_requests", "Requests to the API server", self.counts.clone());
    }
}

#[derive(Clone)]
pub(crate) struct GaugeFamily {
    pub(crate) series: Arc<Mutex<BTreeMap<LabelValues, FloatGauge>>>,
    /// The [`Partition::number`] of the hook that has last set each series.
    pub(crate) setters: Arc<Mutex<BTreeMap<LabelValues, u32>>>,
}

/// The shard or the member cluster that a term works on.
#[derive(Clone)]
pub(crate) struct Partition {
    /// The shard's index or the member's number. No controller runs for both.
    pub(crate) number: u32,
    pub(crate) member: Option<Arc<str>>,
}

thread_local! {
    /// The partition whose hook this thread is polling. A metric is set without a context, and learns it from here.
    pub(crate) static RUNNING_PARTITION: RefCell<Option<Partition>> = const { RefCell::new(None) };
}

impl GaugeFamily {
    /// Removes the series that the hooks of the partition with this number have set, or with `None` all series.
    pub(crate) fn clear(&self, partition: Option<u32>) {
        let is_meant = |_: &LabelValues, setter: &mut u32| partition.is_none_or(|number| number == *setter);
        let cleared = BTreeMap::from_iter(self.setters.lock().extract_if(.., is_meant));
        self.series.lock().retain(|labels, _| partition.is_some() && !cleared.contains_key(labels));
    }
}
