//! What the runtime notes about itself as it works. Nothing here holds any part of an object but its name.
//!
//! Each run has a [`trace`], which afterwards goes into the [`history`]. The [`meters`] count, and [`repeats`]
//! keeps the log from saying one thing over and over, and the [`log_queue`] keeps it from blocking.
//! [`serving`] is how the webhooks stand.

pub(crate) mod history;
pub(crate) mod log_queue;
pub(crate) mod meters;
pub(crate) mod repeats;
pub(crate) mod serving;
pub(crate) mod trace;

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use parking_lot::Mutex;

use self::{
    history::History,
    repeats::{Repeats, Say},
    trace::{Subject, Trace, Verdict},
};

/// It lasts as long as the process.
#[derive(Default)]
pub(crate) struct Telemetry {
    /// There is none without a status page to show it on.
    pub(crate) history: Option<Mutex<History>>,
    pub(crate) repeats: Mutex<Repeats>,
    running: Mutex<BTreeMap<u64, Arc<Trace>>>,
}

impl Telemetry {
    pub(crate) fn new(keeps_history: bool) -> Self {
        Self { history: keeps_history.then(Mutex::default), ..Self::default() }
    }

    pub(crate) fn begin(&self, trace: &Arc<Trace>) {
        self.running.lock().insert(trace.number, trace.clone());
    }

    pub(crate) fn end(&self, now: Instant, trace: &Trace, verdict: Verdict) {
        if let Some(history) = &self.history {
            let record = trace.record(now, verdict);
            history.lock().add(record);
        }
        self.running.lock().remove(&trace.number);
    }

    /// Logs `error` and what comes of it, or if it is no news, counts it.
    pub(crate) fn log_failure(&self, subject: &Subject, error: &str, sequel: impl std::fmt::Display) {
        let say = self.repeats.lock().failed(tokio::time::Instant::now().into_std(), subject, error);
        match say {
            Say::Error => tracing::error!("{error}. {sequel}"),
            Say::Count(repeats) => tracing::error!(
                repeats,
                "{error}. {sequel}. Repeats since it was last logged, for this key or others: {repeats}"
            ),
            Say::Nothing => tracing::debug!("{error}. {sequel}"),
        }
    }

    /// The oldest comes first.
    pub(crate) fn running(&self) -> Vec<Arc<Trace>> {
        self.running.lock().values().cloned().collect()
    }
}
