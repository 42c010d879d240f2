//! The start and the end of every run: its span, its entry in the history, its metrics, and the return of its key.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;
use tracing::{Instrument, Span, level_filters::LevelFilter};

use super::{controller::ControllerDriver, reconcile::Reconciliation};
use crate::{
    context::{Cx, LiveCx, RunKind},
    controller::QueuePlan,
    queue::{Outcome, QueueKey, RunId, WorkItem},
    telemetry::{ControllerMeters, RunEvent, RunResult, Trace, TraceLines},
    term::ControllerCx,
    types::Cause,
};

/// A key that has been taken from its queue. Dropping the guard returns the key, even if the run is aborted.
pub(super) struct RunGuard {
    driver: Arc<ControllerDriver>,
    id: RunId,
    item: WorkItem,
    report: Option<RunReport>,
    outcome: Outcome,
}

impl RunGuard {
    pub(super) fn new(driver: Arc<ControllerDriver>, id: RunId, item: WorkItem) -> Self {
        Self { driver, id, item, report: None, outcome: Outcome::Interrupted }
    }

    pub(super) async fn run(
        mut self,
        plan: &QueuePlan,
        stop: &CancellationToken,
        state_invalid: &CancellationToken,
    ) {
        let (driver, queue_key, item) = (&self.driver, &self.id.queue_key, &self.item);
        let (term, spec, controller) = (driver.term(), &*driver.spec, driver.spec.name);
        let dequeued = term.env().now();
        let Some(_serial_group) = stop.run_until_cancelled(spec.lock_serial_group()).await else { return };
        let began = term.env().now();
        driver.cx.meters.queue_time.observe((item.waited + (began - dequeued)).as_secs_f64());

        let queue = driver.queues.iter().position(|(id, _)| *id == queue_key.queue);
        let (subject, title) = (driver.subject(queue, item.key.clone()), driver.title(plan, &item.key));
        let trace = Trace::new(began, subject, title, Some(item.cause.clone()), item.attempt);
        let span = tracing::error_span!(
            "run",
            controller,
            cluster = trace.subject.member.as_deref(),
            kind = &*term.caches().store(plan.trigger.store).kind.kind,
            key = %item.key,
            attempt = item.attempt,
            cause = %item.cause,
            run_id = trace.number,
            shard = Some(term.role().shard()).filter(|shard| shard.count() > 1).map(|shard| shard.index()),
        );
        let kind = RunKind::Keyed(self.id.clone(), item.clone());
        let cx = &self.report.insert(RunReport::begin(&driver.cx, kind, trace, span.clone(), stop)).cx;
        let _cancel = cx.cancel_on_drop();
        let reconciliation = Reconciliation {
            cx,
            queue_key,
            plan,
            spec,
            state_invalid,
            reason: Default::default(),
            is_provisional: Default::default(),
        };
        let outcome = reconciliation.perform().instrument(span).await;
        self.outcome = if term.api().overlay.is_some() { in_a_plan(cx, item, outcome) } else { outcome };
    }
}

/// Makes sure that a plan ends: a failing key is tried only twice, and a run that a timer has started sets no timer.
fn in_a_plan(cx: &Cx, item: &WorkItem, outcome: Outcome) -> Outcome {
    let is_timed = matches!(item.cause, Cause::Timer);
    let had_timer = is_timed && cx.with_run(|run| run.take_timer()).flatten().is_some();
    match outcome {
        Outcome::Retry { error, is_quiet: false, .. } if item.attempt > 1 => {
            Outcome::Stalled { error, every: None }
        }
        _ if !is_timed => outcome,
        Outcome::Done { .. } if had_timer && !cx.trace().steps.lock().wrote.lines.is_empty() => {
            Outcome::Waiting { message: "waiting for its timer".into(), every: None }
        }
        Outcome::Done { .. } => Outcome::Done { every: None },
        Outcome::Finalizing { .. } => Outcome::Finalizing { every: None },
        Outcome::Waiting { message, .. } => Outcome::Waiting { message, every: None },
        outcome => outcome,
    }
}

impl Drop for RunGuard {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.outcome, Outcome::Interrupted);
        let (term, meters, QueueKey { queue, key }) =
            (self.driver.term(), &self.driver.cx.meters, &self.id.queue_key);
        // Record the run before releasing the key, so that an idle key's history and metrics are complete.
        let cx = self.report.take().map(|mut report| {
            report.result = count(meters, &outcome, term.env().now() - report.cx.trace().began);
            report.cx.clone()
        });
        if let Some(cx) = cx.as_ref().filter(|_| outcome.is_success()) {
            let has_timer = cx.with_run(|run| run.leaves_timer(&outcome)) == Some(true);
            if has_timer { &meters.timed_requeues } else { &meters.successes }.inc();
        }
        term.queues().finish_run(term.env().now(), &self.id, outcome);
        if let Some(cx) = cx.filter(|_| term.telemetry().observer.is_some()) {
            let due = term.queues().schedule(|scheduler| scheduler.queue(*queue)?.keys.timer_of(key));
            cx.note(|| RunEvent::Ended { next: due.map(|due| due - term.env().now()) });
        }
    }
}

/// Updates the metrics for a finished run. The caller counts a success, because its label depends on the key's timer.
fn count(meters: &ControllerMeters, outcome: &Outcome, took: Duration) -> RunResult {
    let (counters, result): (&[_], _) = match outcome {
        Outcome::Interrupted => return RunResult::Interrupted,
        Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Gone => (&[], RunResult::Succeeded),
        Outcome::Waiting { message, .. } => (&[], RunResult::Waiting(message.clone())),
        Outcome::Paused => (&[], RunResult::Paused),
        Outcome::Retry { error, is_quiet: true, .. } => {
            (&[&meters.requeues, &meters.retries], RunResult::Superseded(error.clone()))
        }
        Outcome::Retry { error, .. } => {
            (&[&meters.failures, &meters.errors, &meters.retries], RunResult::Failed(error.clone()))
        }
        Outcome::Stalled { error, .. } => {
            (&[&meters.failures, &meters.errors, &meters.permanent_errors], RunResult::Failed(error.clone()))
        }
    };
    counters.iter().for_each(|counter| _ = counter.inc());
    [&meters.reconcile_time, &meters.work_time].iter().for_each(|time| time.observe(took.as_secs_f64()));
    result
}

/// Registers a run as in progress. Dropping the report ends the run, and records its result.
pub(super) struct RunReport {
    pub(super) cx: Cx,
    /// The span's level is `error`, so that a logged error has the span's fields at every log level.
    pub(super) span: Span,
    pub(super) result: RunResult,
}

impl RunReport {
    pub(super) fn begin(
        controller: &ControllerCx,
        run_kind: RunKind,
        trace: Trace,
        span: Span,
        stop: &CancellationToken,
    ) -> Self {
        let trace = Arc::new(trace);

        controller.term.telemetry().begin(&trace);
        if let Some(observer) = &controller.term.telemetry().observer {
            let (controller, title, cause) =
                (trace.subject.controller, trace.title.clone(), trace.cause.clone());
            observer.observe(trace.number, RunEvent::Began { controller, title, cause });
        }
        let cx = Cx(LiveCx::new(controller.clone(), run_kind, trace, stop));
        Self { cx, span, result: RunResult::Interrupted }
    }

    /// `state` is what the key waits for, if anything.
    fn log_success(&self, state: Option<&str>) {
        let trace = self.cx.trace();
        let has_recovered =
            trace.attempt > 1 && self.cx.term().telemetry().repeats.lock().recovered(&trace.subject);
        let writes = summary(&trace.steps.lock().wrote);
        if writes.is_none() && !has_recovered && LevelFilter::current() < LevelFilter::DEBUG {
            return;
        }
        let (took, _entered) =
            (self.cx.env().now().saturating_duration_since(trace.began), self.span.enter());
        let wait = state.map(|state| format!(". Now {state}")).unwrap_or_default();
        let recovery = if has_recovered { format!(", at try {}", trace.attempt) } else { String::new() };
        match writes {
            None if has_recovered => tracing::info!("done in {took:.1?}{recovery}{wait}"),
            None => tracing::debug!("done in {took:.1?}, with nothing to write{wait}"),
            Some(writes) => tracing::info!("done in {took:.1?}{recovery}: {writes}{wait}"),
        }
    }
}

impl Drop for RunReport {
    fn drop(&mut self) {
        match &self.result {
            RunResult::Succeeded => self.log_success(None),
            RunResult::Paused => self.log_success(Some("paused")),
            RunResult::Waiting(message) => {
                self.cx.note(|| RunEvent::Waiting(message.clone()));
                self.log_success(Some(message));
            }
            RunResult::Failed(error) | RunResult::Superseded(error) => {
                self.cx.note(|| RunEvent::Failed(error.clone()))
            }
            RunResult::Running | RunResult::Interrupted => {}
        }
        let result = std::mem::replace(&mut self.result, RunResult::Interrupted);
        self.cx.term().telemetry().end(self.cx.trace(), result);
    }
}

pub(super) fn log_failure(cx: &LiveCx, error: &str, requeue: impl std::fmt::Display) {
    cx.term().telemetry().log_failure(&cx.trace().subject, error, requeue);
}

fn summary(TraceLines { lines, more }: &TraceLines) -> Option<String> {
    const MAX_NAMED: usize = 3;
    let named = lines
        .iter()
        .take(MAX_NAMED)
        .map(|line| line.to_string())
        .reduce(|first, next| format!("{first}, {next}"))?;
    Some(match lines.len().saturating_sub(MAX_NAMED) + *more as usize {
        0 => named,
        others => format!("{named}, and {others} more"),
    })
}
