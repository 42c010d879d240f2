//! Telling the log, the history and the witness how a run goes.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::{Span, level_filters::LevelFilter};

use crate::{
    clock::now,
    context::{
        cached::Cx,
        live::{Author, LiveCx, Occasion},
        witness::Step,
    },
    telemetry::trace::{Lines, Trace, Verdict},
};

/// A run that is under way, until this is dropped.
pub(super) struct Report {
    pub(super) cx: Cx,
    /// Its level is `error`, so that an error has its fields whatever the log's level is.
    pub(super) span: Span,
    pub(super) verdict: Verdict,
}

impl Report {
    pub(super) fn begin(
        author: &Author,
        occasion: Occasion,
        trace: Trace,
        span: Span,
        stop: &CancellationToken,
    ) -> Self {
        let trace = Arc::new(trace);

        author.term.telemetry.begin(&trace);
        if let Some(witness) = &author.term.witness {
            let (controller, title, cause) =
                (trace.subject.controller, trace.title.clone(), trace.cause.clone());
            witness.saw(trace.number, Step::Began { controller, title, cause });
        }
        Self {
            cx: Cx(LiveCx::new(author.clone(), occasion, trace, stop)),
            span,
            verdict: Verdict::Interrupted,
        }
    }

    fn log_success(&self) {
        let trace = self.cx.trace();
        let has_recovered =
            trace.attempt > 1 && self.cx.term().telemetry.repeats.lock().recovered(&trace.subject);
        let writes = summary(&trace.steps.lock().wrote);
        if writes.is_none() && !has_recovered && LevelFilter::current() < LevelFilter::DEBUG {
            return;
        }
        let (took, _entered) = (now().saturating_duration_since(trace.began), self.span.enter());
        let recovery = if has_recovered { format!(", at try {}", trace.attempt) } else { String::new() };
        match writes {
            None if has_recovered => tracing::info!("done in {took:.1?}{recovery}"),
            None => tracing::debug!("done in {took:.1?}, with nothing to write"),
            Some(writes) => tracing::info!("done in {took:.1?}{recovery}: {writes}"),
        }
    }
}

impl Drop for Report {
    fn drop(&mut self) {
        match &self.verdict {
            Verdict::Succeeded => self.log_success(),
            Verdict::Failed(error) | Verdict::Superseded(error) => {
                self.cx.note(|| Step::Failed(error.clone()))
            }
            Verdict::Running | Verdict::Interrupted => {}
        }
        self.cx.term().telemetry.end(
            now(),
            self.cx.trace(),
            std::mem::replace(&mut self.verdict, Verdict::Interrupted),
        );
    }
}

pub(super) fn log_failure(cx: &LiveCx, error: &str, sequel: impl std::fmt::Display) {
    cx.term().telemetry.log_failure(&cx.trace().subject, error, sequel);
}

fn summary(Lines { lines, more }: &Lines) -> Option<String> {
    const MOST_NAMED: usize = 3;
    let named = lines
        .iter()
        .take(MOST_NAMED)
        .map(|line| line.to_string())
        .reduce(|first, next| format!("{first}, {next}"))?;
    Some(match lines.len().saturating_sub(MOST_NAMED) + *more as usize {
        0 => named,
        others => format!("{named}, and {others} more"),
    })
}
