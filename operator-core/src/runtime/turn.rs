//! A key's turn to run, from leaving its queue to going back.

use std::{sync::Arc, time::Duration};

use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{report::Report, run::Run, worker::Worker};
use crate::{
    clock::now,
    context::{live::Occasion, witness::Step},
    controller::blueprint::LanePlan,
    queue::{
        Task,
        lane::Ticket,
        scheduler::{Outcome, RunId},
    },
    telemetry::{
        meters::ControllerMeters,
        trace::{Subject, Trace, Verdict},
    },
};

/// The key goes back to the queue however the run ends, even if it is aborted.
pub(super) struct Turn {
    worker: Arc<Worker>,
    id: RunId,
    ticket: Ticket,
    report: Option<Report>,
    outcome: Outcome,
}

impl Turn {
    pub(super) fn new(worker: Arc<Worker>, id: RunId, ticket: Ticket) -> Self {
        Self { worker, id, ticket, report: None, outcome: Outcome::Interrupted }
    }

    pub(super) async fn take(
        mut self,
        plan: &LanePlan,
        stop: &CancellationToken,
        spoiled: &CancellationToken,
    ) {
        let (worker, task, ticket) = (&self.worker, &self.id.task, &self.ticket);
        let (author, controller) = (&worker.author, worker.blueprint.name);
        let taken = now();
        let Some(_turn) = stop.run_until_cancelled(worker.blueprint.turn()).await else { return };
        let began = now();
        author.meters.queue_time.observe((ticket.waited + (began - taken)).as_secs_f64());

        let queue = worker.lanes.iter().position(|(lane, _)| *lane == task.lane);
        let (subject, title) =
            (Subject { controller, queue, key: task.key.clone() }, worker.title(plan, &task.key));
        let trace = Trace::new(began, subject, title, Some(ticket.cause.clone()), ticket.attempt);
        let span = tracing::error_span!(
            "run",
            controller,
            kind = &*author.term.caches.store(plan.trigger.store).kind.kind,
            key = %task.key,
            attempt = ticket.attempt,
            cause = %ticket.cause,
            run_id = trace.number,
        );
        let report = Report::begin(
            author,
            Occasion::Keyed(self.id.clone(), ticket.clone()),
            trace,
            span.clone(),
            stop,
        );
        let cx = &self.report.insert(report).cx;
        let _cancel = cx.cancel_on_drop();
        let run = Run { cx, task, plan, blueprint: &worker.blueprint, spoiled, reason: Default::default() };
        self.outcome = run.perform().instrument(span).await;
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        let outcome = std::mem::replace(&mut self.outcome, Outcome::Interrupted);
        let (author, Task { lane, key }) = (&self.worker.author, &self.id.task);
        let is_success = matches!(outcome, Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Gone);
        // Whoever finds the key at rest finds its run told of.
        let cx = self.report.take().map(|mut report| {
            report.verdict =
                count(&author.meters, &outcome, now().saturating_duration_since(report.cx.trace().began));
            report.cx.clone()
        });
        let has_timer = author.term.schedule(|scheduler| scheduler.asks_for_timer(&self.id, &outcome));
        if is_success {
            if has_timer { &author.meters.timed_requeues } else { &author.meters.successes }.inc();
        }
        author.term.finish_run(&self.id, outcome);
        if let Some(cx) = cx.filter(|_| author.term.witness.is_some()) {
            let due = author.term.schedule(|scheduler| scheduler.queue(*lane)?.timer_of(key));
            cx.note(|| Step::Ended { next: due.map(|due| due.saturating_duration_since(now())) });
        }
    }
}

/// Counts all but a success, whose result depends on the key's timer.
fn count(meters: &ControllerMeters, outcome: &Outcome, took: Duration) -> Verdict {
    let (counters, verdict): (&[_], _) = match outcome {
        Outcome::Interrupted => return Verdict::Interrupted,
        Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Gone => (&[], Verdict::Succeeded),
        Outcome::Retry { error, is_quiet: true, .. } => {
            (&[&meters.requeues, &meters.retries], Verdict::Superseded(error.clone()))
        }
        Outcome::Retry { error, .. } => {
            (&[&meters.failures, &meters.errors, &meters.retries], Verdict::Failed(error.clone()))
        }
        Outcome::Stalled { error, .. } => {
            (&[&meters.failures, &meters.errors, &meters.permanent_errors], Verdict::Failed(error.clone()))
        }
    };
    counters.iter().for_each(|counter| _ = counter.inc());
    [&meters.reconcile_time, &meters.work_time].iter().for_each(|time| time.observe(took.as_secs_f64()));
    verdict
}
