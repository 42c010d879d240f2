//! Reports what each run does to an observer, which tests install. Without an observer, nothing is computed for one.

use std::{sync::Arc, time::Duration};

use super::steps::{Steps, TraceLine};
use crate::types::Cause;

/// Receives the events of every run in a process. An implementation must not block.
pub trait RunObserver: Send + Sync {
    /// Called for each event. `run` is a number that identifies the run within the process.
    fn observe(&self, run: u64, step: RunEvent);
}

/// One thing that a run did. The texts name objects as `Kind namespace/name`.
#[derive(Clone, Debug)]
#[allow(missing_docs, reason = "each is one line of a story")]
pub enum RunEvent {
    /// `title` is the same for every run of one key, or of one hook that has no key. A hook with no key has no `cause`.
    Began {
        controller: &'static str,
        title: String,
        cause: Option<Cause>,
    },
    Read(String),
    /// `object` is the reply, if there is one, with its kind and API version.
    Wrote {
        line: String,
        /// The fields that the write was meant to change, if they are known.
        fields: String,
        object: Option<String>,
    },
    /// A write to this object would have changed nothing.
    Skipped(String),
    /// A write to this object has to wait, because another writer keeps undoing it.
    Postponed(String),
    Recorded(String),
    WaitsFor(String),
    Notified(String),
    /// The hook is about to make the call to an outside system that has this name.
    Called(String),
    /// The run has ended by waiting, with this message.
    Waiting(String),
    Failed(String),
    /// The run is over. The key runs again after `next`, unless something wakes the key sooner.
    Ended {
        next: Option<Duration>,
    },
}

impl RunEvent {
    /// Says that the object which was read or written is in the member cluster `name`.
    pub(crate) fn place_in(&mut self, name: &str) {
        if let Self::Read(text)
        | Self::Wrote { line: text, .. }
        | Self::Skipped(text)
        | Self::Postponed(text)
        | Self::Recorded(text) = self
        {
            text.extend([" in the cluster ", name]);
        }
    }

    /// Adds the event to a run's trace. `member` is as for [`place_in`](Self::place_in).
    pub(crate) fn add_to(&self, steps: &mut Steps, member: Option<Arc<str>>) {
        let line = |text: &str| TraceLine::saying(text).within(member.clone());
        match self {
            Self::Read(text) => steps.read.push_read(line(text)),
            Self::Wrote { line: text, .. } => steps.wrote.push(line(text)),
            Self::Skipped(text) => steps.skipped.push(line(text)),
            Self::Postponed(text) => steps.other.push(line(&format!("postpone a write to {text}"))),
            Self::Recorded(text) => steps.other.push(line(&format!("record {text}"))),
            Self::WaitsFor(topic) => steps.other.push(TraceLine::saying(&format!("wait for {topic:?}"))),
            Self::Notified(topic) => steps.other.push(TraceLine::saying(&format!("notify {topic:?}"))),
            Self::Called(name) => steps.other.push(TraceLine::saying(&format!("call outside: {name}"))),
            Self::Began { .. } | Self::Waiting(_) | Self::Failed(_) | Self::Ended { .. } => {}
        }
    }
}
