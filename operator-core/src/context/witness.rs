//! Telling an onlooker what each run does. With no onlooker, nothing is worked out or kept.

use std::{
    sync::atomic::{AtomicU64, Ordering},
    time::Duration,
};

use crate::vocabulary::cause::Cause;

/// Hears of every run in a process. It must not block.
pub trait Witness: Send + Sync {
    /// `run` tells the steps of one run from those of the others.
    fn saw(&self, run: u64, step: Step);
}

/// One thing that a run did. A text names objects as `Kind namespace/name`.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is one line of a story")]
pub enum Step {
    /// The title is the same for every run of one key, or of one hook with no key, which has no cause.
    Began {
        controller: &'static str,
        title: String,
        cause: Option<Cause>,
    },
    Read(String),
    /// `object` is the reply, if there is one, with its kind and API version.
    Wrote {
        line: String,
        object: Option<String>,
    },
    Recorded(String),
    WaitsFor(String),
    Notified(String),
    Failed(String),
    /// The key runs again after this long, unless something wakes it sooner.
    Ended {
        next: Option<Duration>,
    },
}

impl Step {
    pub(crate) fn began_keyless(controller: &'static str, hook: &str) -> Self {
        Self::Began { controller, title: hook.into(), cause: None }
    }
}

/// A number that no other run has had.
pub(super) fn next_run() -> u64 {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    RUNS.fetch_add(1, Ordering::Relaxed)
}
