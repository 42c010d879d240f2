//! The handles for a controller's own metrics.

use std::{borrow::Cow, collections::BTreeMap, fmt, sync::Arc};

use parking_lot::Mutex;
use prometheus_client::{
    encoding::{EncodeMetric, MetricEncoder},
    metrics::{MetricType, TypedMetric, counter, histogram},
    registry::Metric,
};

use crate::{
    declare::{Fields, Handle},
    telemetry::{
        GaugeFamily, LabelValues,
        meters::{self, RUNNING_PARTITION},
    },
    types::Seal,
};

/// Past this many series of one metric, new values of its labels all count as [`OTHER`].
const MAX_SERIES: usize = 1000;
const OTHER: &str = "(other)";

const CLUSTER: &str = "cluster";

const OUR_PREFIXES: [&str; 7] = [
    "certwatcher_",
    "controller_runtime_",
    "leader_election_",
    "operator_",
    "process_",
    "rest_client_",
    "workqueue_",
];
const SECONDS: [f64; 11] = [0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1.0, 2.5, 5.0, 10.0];

/// A metric that only goes up, with `N` labels. It is shown with `_total` after its name.
///
/// ```
/// use k8s_openapi::api::core::v1::Service;
/// use operator_core::{Counter, prelude::*};
///
/// #[derive(Controller)]
/// struct Dns {
///     #[handle(name = "dns_updates", help = "Records that were sent", label_names = ["zone"])]
///     updates: Counter<1>,
/// }
///
/// #[hooks]
/// impl Dns {
///     #[reconcile]
///     async fn publish(&self, _: &Cx, _: &Service) -> Result<()> {
///         self.updates.with(["example.com"]).inc();
///         Ok(())
///     }
/// }
/// ```
#[derive(Clone, Debug)]
pub struct Counter<const N: usize = 0>(MetricSeries<counter::Counter>);

/// A metric that can be set, with `N` labels. It is declared as a [`Counter`] is.
///
/// The gauge's series are removed when the controller's term ends, so that a standby shows no stale value. They stay if
/// the controller has a `#[while_running]` task.
#[derive(Clone, Debug)]
pub struct Gauge<const N: usize = 0>(MetricSeries<meters::FloatGauge>);

/// A metric that counts values in buckets, with `N` labels. It is declared as a [`Counter`] is.
#[derive(Clone, Debug)]
pub struct Histogram<const N: usize = 0>(MetricSeries<histogram::Histogram>);

/// The options of a [`Counter`], a [`Gauge`] or a [`Histogram`]. [`name`](Self::name) and [`help`](Self::help) are
/// required.
#[derive(Debug, Default)]
#[must_use]
pub struct MetricOptions {
    name: String,
    help: String,
    label_names: Vec<String>,
    buckets: Option<Vec<f64>>,
}

impl MetricOptions {
    /// The metric's name in Prometheus. Fields with the same name share their series.
    pub fn name(self, name: impl Into<String>) -> Self {
        Self { name: name.into(), ..self }
    }

    /// The help text, which says what the metric measures.
    pub fn help(self, help: impl Into<String>) -> Self {
        Self { help: help.into(), ..self }
    }

    /// The names of the metric's `N` labels. Past 1,000 series, a new combination of values is counted with every label
    /// set to `(other)`.
    pub fn label_names(self, names: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self { label_names: names.into_iter().map(Into::into).collect(), ..self }
    }

    /// The upper bounds of a histogram's buckets. By default they suit seconds, from 0.005 to 10.
    pub fn buckets(self, bounds: impl IntoIterator<Item = impl Into<f64>>) -> Self {
        Self { buckets: Some(bounds.into_iter().map(Into::into).collect()), ..self }
    }

    fn problem(&self, labels: usize, is_histogram: bool) -> Option<String> {
        let Self { name, help, label_names, buckets } = self;
        let is_word = |word: &str| {
            word.starts_with(|first: char| first.is_ascii_alphabetic())
                && word.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
        };
        let is_wrong = |(position, label): (usize, &String)| {
            !is_word(label) || label == "le" || label_names[..position].contains(label)
        };
        let rises = |bounds: &Vec<f64>| {
            bounds.iter().all(|bound| bound.is_finite()) && bounds.is_sorted_by(|one, next| one < next)
        };
        Some(match buckets {
            _ if name.is_empty() || help.is_empty() => {
                r#"needs `#[handle(name = "...", help = "...")]`"#.into()
            }
            _ if !is_word(name) => {
                "cannot have that name. Use letters, digits and `_`, and start with a letter".into()
            }
            _ if OUR_PREFIXES.iter().any(|ours| name.starts_with(ours)) => {
                "starts as the framework's own do. Start it with your operator's name".into()
            }
            _ if label_names.len() != labels => {
                format!(
                    "has {} `label_names`, and its type says {labels}. Write the number as in `Counter<1>`",
                    label_names.len()
                )
            }
            _ if label_names.iter().enumerate().any(is_wrong) => {
                "has a label that is repeated, is `le`, or has more than letters, digits and `_`. Rename it"
                    .into()
            }
            Some(_) if !is_histogram => "has `buckets`, and is no `Histogram`. Remove them".into(),
            Some(bounds) if !rises(bounds) => "has `buckets` that do not rise. Sort them".into(),
            _ => return None,
        })
    }
}

macro_rules! metric_handle {
    ($handle:ident, $declare:expr) => {
        impl<const N: usize> Handle for $handle<N> {
            type Options = MetricOptions;

            fn declare(fields: &mut Fields<'_>, options: MetricOptions, _: Seal) -> Self {
                Self($declare(fields, options, N))
            }
        }

        impl<const N: usize> $handle<N> {
            /// The series with these values for its labels.
            #[must_use]
            pub fn with(&self, values: [&str; N]) -> $handle {
                $handle(self.0.with(&values))
            }
        }
    };
}

metric_handle!(Counter, |fields, mut options: MetricOptions, labels| {
    options.name.truncate(options.name.strip_suffix("_total").unwrap_or(&options.name).len());
    MetricSeries::declare(fields, options, labels, counter::Counter::default)
});

metric_handle!(Gauge, |fields: &mut Fields<'_>, options, labels| {
    let series = MetricSeries::declare(fields, options, labels, meters::FloatGauge::default);
    fields
        .gauges
        .push(GaugeFamily { series: series.family.all.clone(), setters: series.family.setters.clone() });
    series
});

metric_handle!(Histogram, |fields, options: MetricOptions, labels| {
    let bounds = options.buckets.clone().unwrap_or(SECONDS.into());
    MetricSeries::declare(fields, options, labels, move || histogram::Histogram::new(bounds.clone()))
});

impl Counter {
    /// Adds one.
    pub fn inc(&self) {
        self.inc_by(1);
    }

    /// Adds `amount`.
    pub fn inc_by(&self, amount: u64) {
        self.0.get().inc_by(amount);
    }
}

impl Gauge {
    /// Sets the gauge to `value`.
    pub fn set(&self, value: f64) {
        self.0.get().set(value);
        if let Some(number) = RUNNING_PARTITION.with_borrow(|partition| Some(partition.as_ref()?.number)) {
            let labels = self.0.labels();
            let is_own_series = self.0.family.all.lock().contains_key(&*labels);
            self.0.family.setters.lock().extend(is_own_series.then(|| (labels.into_owned(), number)));
        }
    }

    /// Takes the series away, as when what it measured is gone.
    pub fn remove(&self) {
        self.0.family.all.lock().remove(&*self.0.labels());
        self.0.family.setters.lock().remove(&*self.0.labels());
    }
}

impl Histogram {
    /// Counts `value`.
    pub fn observe(&self, value: f64) {
        self.0.get().observe(value);
    }
}

/// All the series of one metric. The `Family` of `prometheus_client` cannot report how many series it has.
#[derive(Clone)]
struct Family<M> {
    all: Arc<Mutex<BTreeMap<LabelValues, M>>>,
    /// For a gauge, the shard whose hook has last set each series.
    setters: Arc<Mutex<BTreeMap<LabelValues, u32>>>,
    label_names: Arc<[String]>,
    new: Arc<dyn Fn() -> M + Send + Sync>,
}

impl<M: Metric + TypedMetric> EncodeMetric for Family<M> {
    fn encode(&self, mut encoder: MetricEncoder) -> fmt::Result {
        self.all.lock().iter().try_for_each(|(labels, metric)| metric.encode(encoder.encode_family(labels)?))
    }

    fn metric_type(&self) -> MetricType {
        M::TYPE
    }
}

impl<M> fmt::Debug for Family<M> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Family").field("label_names", &self.label_names).finish_non_exhaustive()
    }
}

#[derive(Clone, Debug)]
struct MetricSeries<M> {
    family: Family<M>,
    labels: LabelValues,
}

impl<M: Metric + TypedMetric + Clone> MetricSeries<M> {
    fn declare(
        fields: &mut Fields<'_>,
        options: MetricOptions,
        labels: usize,
        new: impl Fn() -> M + Send + Sync + 'static,
    ) -> Self {
        let problem = options.problem(labels, matches!(M::TYPE, MetricType::Histogram));
        let MetricOptions { name, help, label_names, .. } = options;
        let own = Family {
            all: Arc::default(),
            setters: Arc::default(),
            label_names: label_names.into(),
            new: Arc::new(new),
        };
        let shared = fields.declarations.families.shared(&name, &help, own.clone());
        let shared = shared.filter(|shared| shared.label_names == own.label_names);
        let clash = shared.is_none().then(|| "differs from another of that name. Rename one".into());
        if let Some(problem) = problem.or(clash) {
            fields.refuse(format_args!("has a metric {name:?} that {problem}"));
        }
        let series = Self { family: shared.unwrap_or(own), labels: LabelValues::new() };
        // Export the series at zero, so that `rate()` sees its first increase.
        if labels == 0 && !fields.is_in_each_member && !matches!(M::TYPE, MetricType::Gauge) {
            series.get();
        }
        series
    }

    /// A controller that runs in each member cluster gets the label `cluster`, so that the members' values stay apart.
    fn labels(&self) -> Cow<'_, LabelValues> {
        let mut labels = Cow::Borrowed(&self.labels);
        if let Some(member) = RUNNING_PARTITION.with_borrow(|partition| partition.as_ref()?.member.clone())
            && labels.iter().all(|(name, _)| name != CLUSTER)
        {
            labels.to_mut().push((CLUSTER.into(), member.to_string()));
        }
        labels
    }

    fn with(&self, values: &[&str]) -> Self {
        let labels = self
            .family
            .label_names
            .iter()
            .zip(values)
            .map(|(name, value)| (name.clone(), (*value).to_owned()));
        Self { family: self.family.clone(), labels: self.labels.iter().cloned().chain(labels).collect() }
    }

    fn get(&self) -> M {
        let (labels, mut all) = (self.labels(), self.family.all.lock());
        let labels = match all.get(&*labels) {
            Some(known) => return known.clone(),
            None if all.len() < MAX_SERIES => labels.into_owned(),
            None => labels.iter().map(|(name, _)| (name.clone(), OTHER.into())).collect(),
        };
        all.entry(labels).or_insert_with(&*self.family.new).clone()
    }
}
