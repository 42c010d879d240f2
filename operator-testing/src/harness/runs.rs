//! What hooks did during one step of a harness.

use std::{fmt, time::Duration};

use operator_core::{Cause, Kind, inspection::RunEvent};
use serde_json::Value;

use crate::naming;

/// What hooks read, wrote and scheduled during one step of a [`Harness`](crate::Harness), in order.
///
/// It prints as a story. The texts name things like this:
///
/// | Text | Means |
/// |---|---|
/// | `Claim default/a`, `Pool office` | one object |
/// | `Claim *`, `Claim default/*` | all of a kind, or of a namespace |
/// | `Pod * with tier=web` | those with these labels |
/// | `Route * by default/edge` | a group, or the objects with that key in an index |
/// | `Pool office live` | a read from the API server, not from a cache |
#[derive(Clone, Default)]
pub struct Runs(pub(super) Vec<Run>);

#[derive(Clone)]
pub(super) struct Run {
    pub(super) number: u64,
    pub(super) controller: &'static str,
    pub(super) title: String,
    /// There is none for init hooks and tasks.
    pub(super) cause: Option<Cause>,
    pub(super) steps: Vec<RunEvent>,
}

impl Runs {
    /// The object or the group of each run. Init hooks and tasks have none.
    pub fn keys(&self) -> Vec<&str> {
        self.0.iter().filter(|run| run.cause.is_some()).map(|run| run.title.as_str()).collect()
    }

    /// Why each of those ran.
    pub fn causes(&self) -> Vec<&Cause> {
        self.0.iter().filter_map(|run| run.cause.as_ref()).collect()
    }

    /// Only the runs of one key, of `on_elected` or `on_init`, or of the task with that name.
    pub fn of(&self, key: &str) -> Self {
        Self(self.0.iter().filter(|run| run.title == key).cloned().collect())
    }

    /// What was read, found or not. A hook's own object or group is not among them.
    pub fn reads(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Read(text) = step { Some(text) } else { None })
    }

    /// The writes that were sent, such as `apply ConfigMap default/edge` or `set the status of Claim default/a`.
    /// The others start with `create`, `patch`, `delete` or `set the finalizers of`. One that failed ends as in
    /// `(refused with 409)` or `(no reply)`. A write that would change nothing is not sent.
    pub fn writes(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Wrote { line, .. } = step { Some(line) } else { None })
    }

    /// Each object of kind `K` as a write left it.
    ///
    /// # Panics
    ///
    /// If one does not decode as a `K`.
    #[track_caller]
    pub fn written<K: Kind>(&self) -> Vec<K> {
        let replies =
            self.texts(|step| if let RunEvent::Wrote { object, .. } = step { object.as_ref() } else { None });
        let objects = replies.into_iter().filter_map(|json| serde_json::from_str::<Value>(json).ok());
        let ours = objects
            .filter(|object| object["kind"] == *K::kind(&()) && object["apiVersion"] == *K::api_version(&()));
        match ours.map(|object| naming::decode(&object)).collect() {
            Ok(objects) => objects,
            Err(error) => panic!("{error}"),
        }
    }

    /// The Events that were recorded, such as `Warning NoRack on Node a`.
    pub fn events(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Recorded(text) = step { Some(text) } else { None })
    }

    /// For each run after which its key is to run again unasked, how long until then: as it asked, by its
    /// `every`, or by its backoff.
    pub fn timers(&self) -> Vec<Duration> {
        self.steps()
            .filter_map(|step| if let RunEvent::Ended { next } = step { *next } else { None })
            .collect()
    }

    /// The topics that were waited for.
    pub fn waits(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::WaitsFor(topic) = step { Some(topic) } else { None })
    }

    /// The topics that were notified.
    pub fn notices(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Notified(topic) = step { Some(topic) } else { None })
    }

    /// Why runs failed.
    pub fn errors(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Failed(error) = step { Some(error) } else { None })
    }

    fn steps(&self) -> impl Iterator<Item = &RunEvent> {
        self.0.iter().flat_map(|run| &run.steps)
    }

    fn texts(&self, pick: fn(&RunEvent) -> Option<&String>) -> Vec<&str> {
        self.steps().filter_map(pick).map(String::as_str).collect()
    }
}

impl fmt::Display for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Run { controller, title, cause, steps, .. } in
            self.0.iter().filter(|run| run.cause.is_some() || !run.steps.is_empty())
        {
            writeln!(
                f,
                "{controller}, {title}{}",
                cause.as_ref().map(|cause| format!(" ({cause})")).unwrap_or_default()
            )?;
            for step in steps {
                match step {
                    RunEvent::Read(text) => writeln!(f, "  read {text}"),
                    RunEvent::Wrote { line, .. } => writeln!(f, "  {line}"),
                    RunEvent::Skipped(text) => writeln!(f, "  leave {text} as it is"),
                    RunEvent::Postponed(text) => writeln!(f, "  postpone a write to {text}"),
                    RunEvent::Recorded(text) => writeln!(f, "  record {text}"),
                    RunEvent::WaitsFor(topic) => writeln!(f, "  wait for {topic:?}"),
                    RunEvent::Notified(topic) => writeln!(f, "  notify {topic:?}"),
                    RunEvent::Failed(error) => writeln!(f, "  {error}"),
                    RunEvent::Ended { next: Some(delay) } => writeln!(f, "  run again in {delay:?}"),
                    RunEvent::Ended { next: None } | RunEvent::Began { .. } => Ok(()),
                }?;
            }
        }
        Ok(())
    }
}

impl fmt::Debug for Runs {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}
