//! What hooks did during one step of a harness.

use std::{fmt, time::Duration};

use operator_core::{Cause, Kind, inspection::RunEvent};
use serde_json::Value;

use crate::naming;

/// What hooks read, wrote and scheduled during one step of a [`Harness`](crate::Harness), in order.
///
/// Print the value to read the runs in order. The printed text, and the strings that the methods return, name objects
/// like this:
///
/// | Text | Means |
/// |---|---|
/// | `Claim default/a`, `Pool office` | one object |
/// | `Claim *`, `Claim default/*` | all the objects of a kind, in every namespace or in one |
/// | `Pod * with tier=web` | the objects with these labels |
/// | `Route * by default/edge` | a group, or the objects with that key in an index |
/// | `Pool office live` | a read from the API server, not from a cache |
#[derive(Clone, Default)]
pub struct Runs(pub(super) Vec<Run>);

#[derive(Clone)]
pub(super) struct Run {
    pub(super) number: u64,
    pub(super) controller: &'static str,
    pub(super) title: String,
    /// Why the key ran. It is `None` for init hooks and tasks.
    pub(super) cause: Option<Cause>,
    pub(super) steps: Vec<RunEvent>,
}

impl Runs {
    /// The key of each run, which is an object or a group. Init hooks and tasks have no key, and are left out.
    pub fn keys(&self) -> Vec<&str> {
        self.0.iter().filter(|run| run.cause.is_some()).map(|run| run.title.as_str()).collect()
    }

    /// Why each run happened, in the same order as [`keys`](Self::keys).
    pub fn causes(&self) -> Vec<&Cause> {
        self.0.iter().filter_map(|run| run.cause.as_ref()).collect()
    }

    /// Returns only the runs of one key. `key` can also be `on_elected`, `on_init` or the name of a task.
    pub fn of(&self, key: &str) -> Self {
        Self(self.0.iter().filter(|run| run.title == key).cloned().collect())
    }

    /// What the hooks read, whether or not the object existed. The object or group that a hook ran for is not listed.
    pub fn reads(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Read(text) = step { Some(text) } else { None })
    }

    /// The writes that were sent, such as `apply ConfigMap default/edge` or `set the status of Claim default/a`. Other
    /// writes start with `create`, `patch`, `delete` or `set the finalizers of`. A write that failed has a suffix such
    /// as `(refused with 409)` or `(no reply)`. A write that would change nothing is not sent, and so is not listed.
    /// A `patch` right after an `apply` stores a fingerprint of what the server made of the applied object.
    pub fn writes(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Wrote { line, .. } = step { Some(line) } else { None })
    }

    /// For each write to an object of kind `K`, the object as it was after the write.
    ///
    /// # Panics
    ///
    /// Panics if one of the objects does not decode as a `K`.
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

    /// For each run that left its key scheduled to run again, the delay until that next run. The delay comes from
    /// `cx.rerun_after`, from the hook's `every` option, or from the backoff after a failure.
    pub fn timers(&self) -> Vec<Duration> {
        self.steps()
            .filter_map(|step| if let RunEvent::Ended { next } = step { *next } else { None })
            .collect()
    }

    /// The topics that hooks waited for with `cx.wait_for`.
    pub fn waits(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::WaitsFor(topic) = step { Some(topic) } else { None })
    }

    /// The topics that hooks notified.
    pub fn notices(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Notified(topic) = step { Some(topic) } else { None })
    }

    /// The names of the calls that hooks made through `cx.outside`.
    pub fn calls(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Called(name) = step { Some(name) } else { None })
    }

    /// For each run that ended by waiting, what it waits for, as in `waiting for Job default/a: it has not completed`.
    pub fn waiting(&self) -> Vec<&str> {
        self.texts(|step| if let RunEvent::Waiting(message) = step { Some(message) } else { None })
    }

    /// The error of each run that failed.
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
                    RunEvent::Called(name) => writeln!(f, "  call outside: {name}"),
                    RunEvent::Failed(text) | RunEvent::Waiting(text) => writeln!(f, "  {text}"),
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
