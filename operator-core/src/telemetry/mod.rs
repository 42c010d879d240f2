//! What the runtime records about its own work. Nothing here holds any part of an object except its name.
//!
//! Each run has a [`trace`] of its [`steps`], which goes into the [`history`] when the run ends, and a test can follow runs through an
//! [`observer`]. The history also has the [`incidents`] of objects. [`meters`] has the Prometheus metrics. [`repeats`] limits how often the same error is logged, and
//! [`log_queue`] keeps logging from blocking. [`serving`] has the state of the webhook server.

pub(crate) mod history;
pub(crate) mod incidents;
pub(crate) mod log_queue;
pub(crate) mod meters;
pub(crate) mod observer;
pub(crate) mod repeats;
pub(crate) mod serving;
pub(crate) mod steps;
pub(crate) mod trace;

use std::{collections::BTreeMap, sync::Arc};

use parking_lot::Mutex;

use self::{
    history::History,
    repeats::{LogDecision, Repeats},
};
use crate::env::Env;

pub(crate) use self::{
    incidents::ObjectName,
    meters::{ControllerMeters, Families, GaugeFamily, LabelValues, RequestMeter},
    observer::{RunEvent, RunObserver},
    serving::Serving,
    steps::{TraceLine, TraceLines},
    trace::{RunRecord, RunResult, Subject, Trace},
};

/// The running and recent runs, and the errors that have been logged. It lasts as long as the process.
pub(crate) struct Telemetry {
    env: Env,
    /// Set only in tests.
    pub(crate) observer: Option<Arc<dyn RunObserver>>,
    /// `None` if there is no status page to show the history.
    pub(crate) history: Option<Mutex<History>>,
    pub(crate) repeats: Mutex<Repeats>,
    running: Mutex<BTreeMap<u64, Arc<Trace>>>,
}

impl Telemetry {
    pub(crate) fn new(env: Env, observer: Option<Arc<dyn RunObserver>>, keeps_history: bool) -> Self {
        let (repeats, running) = Default::default();
        Self { env, observer, history: keeps_history.then(Mutex::default), repeats, running }
    }

    pub(crate) fn begin(&self, trace: &Arc<Trace>) {
        self.running.lock().insert(trace.number, trace.clone());
    }

    pub(crate) fn end(&self, trace: &Trace, result: RunResult) {
        if let Some(history) = &self.history {
            let record = trace.record(self.env.now(), result);
            history.lock().add(record);
        }
        self.running.lock().remove(&trace.number);
    }

    /// Logs `error`, followed by `requeue`, which says what happens next. A repeated error is usually only counted.
    pub(crate) fn log_failure(&self, subject: &Subject, error: &str, requeue: impl std::fmt::Display) {
        let decision = self.repeats.lock().failed(self.env.now(), subject, error);
        match decision {
            LogDecision::Error => tracing::error!("{error}. {requeue}"),
            LogDecision::Count(repeats) => tracing::error!(
                repeats,
                "{error}. {requeue}. Repeats since it was last logged, for this key or others: {repeats}"
            ),
            LogDecision::Nothing => tracing::debug!("{error}. {requeue}"),
        }
    }

    /// The runs in progress, oldest first.
    pub(crate) fn running(&self) -> Vec<Arc<Trace>> {
        self.running.lock().values().cloned().collect()
    }
}

/// A filter for `tracing` that rejects the log lines of kube's client. That client logs the whole of a
/// reply that does not decode, even a Secret. A filter directive cannot exclude those lines, because a
/// directive for a span overrules it.
pub fn may_be_logged(line: &tracing::Metadata<'_>) -> bool {
    !matches!(line.target(), "kube_client::client" | "kube_client::client::builder")
}
