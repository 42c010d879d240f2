//! Records what a run does: in its trace for the status page, and for the run observer of a test. Nothing is computed
//! for either if it is absent.

use std::sync::Arc;

use super::LiveCx;
use crate::telemetry::{RunEvent, TraceLine};

impl LiveCx {
    /// Records an event in the trace, and reports it to the observer.
    pub(crate) fn note(&self, event: impl FnOnce() -> RunEvent) {
        if self.term().telemetry().observer.is_some() || self.keeps_history() {
            self.note_always(event());
        }
    }

    /// Records an event even if there is no history or observer. Writes use this, because the log lists them too.
    pub(crate) fn note_always(&self, event: RunEvent) {
        event.add_to(&mut self.trace().steps.lock(), self.visited_name());
        self.tell_observer(|| event);
    }

    pub(crate) fn tell_observer(&self, event: impl FnOnce() -> RunEvent) {
        if let Some(observer) = &self.term().telemetry().observer {
            let mut event = event();
            self.visit().inspect(|visit| event.place_in(visit.member.name()));
            observer.observe(self.trace().number, event);
        }
    }

    pub(crate) fn trace_read(&self, line: impl FnOnce() -> TraceLine) {
        if self.keeps_history() {
            let line = line().within(self.visited_name());
            self.trace().steps.lock().read.push_read(line);
        }
    }

    pub(crate) fn trace_skip(&self, line: impl FnOnce() -> TraceLine) {
        if self.keeps_history() {
            let line = line().within(self.visited_name());
            self.trace().steps.lock().skipped.push(line);
        }
    }

    pub(crate) fn trace_write(&self, line: TraceLine) {
        self.trace().steps.lock().wrote.push(line.within(self.visited_name()));
    }

    pub(crate) fn keeps_history(&self) -> bool {
        self.term().telemetry().history.is_some()
    }

    fn visited_name(&self) -> Option<Arc<str>> {
        self.visit().map(|visit| visit.member.name().into())
    }
}
