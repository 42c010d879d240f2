//! One run of a hook: while it is in progress, and as the history keeps it.

use std::{
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use serde::Serialize;

use super::steps::{LONGEST_LINE, Steps, TraceLine};
use crate::types::{Cause, ObjectKey};

const LONGEST_ERROR: usize = 4000;

/// What a run is for: a key in one of a controller's queues, or an init hook or a task, which have no queue.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Subject {
    pub(crate) controller: &'static str,
    /// The queue's position among the controller's queues.
    pub(crate) queue: Option<usize>,
    pub(crate) key: ObjectKey,
    /// The name of the member cluster, for a controller that runs in each.
    pub(crate) member: Option<Arc<str>>,
}

pub(crate) struct Trace {
    /// Identifies the run within the process.
    pub(crate) number: u64,
    pub(crate) subject: Subject,
    /// Such as `Claim default/laptop` or `on_init`.
    pub(crate) title: String,
    pub(crate) cause: Option<Cause>,
    pub(crate) attempt: u32,
    pub(crate) began: Instant,
    /// When the run's hook times out. Set only while a thread is polling the hook.
    pub(crate) deadline: Mutex<Option<Instant>>,
    pub(crate) steps: Mutex<Steps>,
}

/// How a run ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase", tag = "result", content = "error")]
pub(crate) enum RunResult {
    Running,
    Succeeded,
    Failed(String),
    /// The hook waits for something, such as a child.
    Waiting(String),
    /// No hook ran, because the object is paused.
    Paused,
    /// The run lost a race with another writer or read a watch that is not listed yet, and the key runs again.
    Superseded(String),
    Interrupted,
}

#[derive(Clone, Debug)]
pub(crate) struct RunRecord {
    pub(crate) number: u64,
    pub(crate) subject: Subject,
    pub(crate) title: Box<str>,
    pub(crate) cause: Option<Cause>,
    pub(crate) attempt: u32,
    pub(crate) began: Instant,
    pub(crate) took: Duration,
    pub(crate) steps: Steps,
    pub(crate) verdict: RunResult,
}

impl Trace {
    pub(crate) fn new(
        now: Instant,
        subject: Subject,
        title: String,
        cause: Option<Cause>,
        attempt: u32,
    ) -> Self {
        static RUNS: AtomicU64 = AtomicU64::new(1);
        let (number, (deadline, steps)) = (RUNS.fetch_add(1, Ordering::Relaxed), Default::default());
        Self { number, subject, title, cause, attempt, began: now, deadline, steps }
    }

    pub(crate) fn keyless(now: Instant, controller: &'static str, hook: &str, attempt: u32) -> Self {
        let subject = Subject { controller, queue: None, key: ObjectKey::new(None, hook), member: None };
        Self::new(now, subject, hook.into(), None, attempt)
    }

    /// Says that a run with no key belongs to the member cluster of this name, if there is one.
    pub(crate) fn in_member(mut self, name: Option<Arc<str>>) -> Self {
        self.title.extend(name.iter().map(|name| format!(" in the cluster {name}")));
        self.subject.member = name;
        self
    }

    /// Describes a run that is still in progress.
    pub(crate) fn snapshot(&self, now: Instant) -> RunRecord {
        let steps = self.steps.lock().clone();
        self.record_with(now, RunResult::Running, steps)
    }

    /// Describes a run that has ended, and takes its steps.
    pub(crate) fn record(&self, now: Instant, verdict: RunResult) -> RunRecord {
        let steps = std::mem::take(&mut *self.steps.lock());
        self.record_with(now, verdict, steps)
    }

    fn record_with(&self, now: Instant, mut verdict: RunResult, steps: Steps) -> RunRecord {
        if let RunResult::Failed(error) | RunResult::Superseded(error) | RunResult::Waiting(error) =
            &mut verdict
        {
            *error = cut_error(error);
        }
        RunRecord {
            number: self.number,
            subject: self.subject.clone(),
            title: cut(&self.title, LONGEST_LINE).into(),
            cause: self.cause.clone(),
            attempt: self.attempt,
            began: self.began,
            took: now.saturating_duration_since(self.began),
            steps,
            verdict,
        }
    }
}

impl RunRecord {
    pub(crate) fn cause_text(&self) -> Option<String> {
        let text = match self.cause.as_ref()? {
            Cause::Change(object) if object.is_gone => format!("deletion of {object}"),
            cause => cause.to_string(),
        };
        Some(cut(&text, LONGEST_LINE))
    }

    /// An estimate of the record's size in memory, in bytes.
    pub(super) fn weight(&self) -> usize {
        let Steps { read, wrote, skipped, other } = &self.steps;
        let lines = [read, wrote, skipped, other].into_iter().flat_map(|all| &all.lines);
        let error = match &self.verdict {
            RunResult::Failed(error) | RunResult::Superseded(error) | RunResult::Waiting(error) => {
                error.len()
            }
            RunResult::Running | RunResult::Succeeded | RunResult::Paused | RunResult::Interrupted => 0,
        };
        let cause = match &self.cause {
            Some(Cause::Change(object)) => object.key.as_str().len(),
            Some(Cause::Topic(topic)) => topic.len(),
            _ => 0,
        };
        let texts = self.title.len() + self.subject.key.name().len() + cause;
        size_of::<Self>() * 2 + texts + error + lines.map(TraceLine::weight).sum::<usize>()
    }

    /// Whether the run went wrong, wrote something, or had no key and read something. The history keeps such runs
    /// apart from the many runs that find nothing to do.
    pub(super) fn is_eventful(&self) -> bool {
        !matches!(self.verdict, RunResult::Succeeded | RunResult::Waiting(_) | RunResult::Paused)
            || !self.steps.wrote.lines.is_empty()
            || (self.subject.queue.is_none() && !self.steps.read.lines.is_empty())
    }
}

pub(crate) fn cut_error(error: &str) -> String {
    cut(error, LONGEST_ERROR)
}

pub(super) fn cut(text: &str, longest: usize) -> String {
    let (kept, rest) = text.split_at(text.floor_char_boundary(longest));
    if rest.is_empty() { kept.to_owned() } else { format!("{kept}…") }
}
