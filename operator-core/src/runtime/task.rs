//! Long tasks, which are started again when they fail.

use std::sync::Arc;

use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    attempt::attempt,
    report::{Report, log_failure},
};
use crate::{
    clock::now,
    context::{
        live::{Author, Occasion},
        term::Ending,
    },
    controller::blueprint::TaskPlan,
    telemetry::trace::{Trace, Verdict},
    vocabulary::{backoff::LONGEST_DELAY, error::Severity},
};

/// Runs a task until it succeeds or fails for good, or until `stop` is cancelled.
pub(super) async fn keep_running(
    author: Author,
    controller: &'static str,
    plan: Arc<TaskPlan>,
    stop: CancellationToken,
) {
    let (name, limits) = (plan.name, plan.hook.limits);
    let mut number = 1;
    // A new init starts it afresh.
    author.term.task_failures.lock().remove(&(controller, name));
    while !stop.is_cancelled() {
        let Some(armed) = plan.hook.arm().await else { return };
        let trace = Trace::keyless(now(), controller, name, number);
        let span =
            tracing::error_span!("task", controller, task = name, attempt = number, run_id = trace.number);
        let mut report = Report::begin(&author, Occasion::Keyless, trace, span.clone(), &stop);
        let cx = report.cx.clone();
        let (cancel, began) = (cx.cancel_on_drop(), Instant::now());
        let Err(failure) = attempt(limits.timeout, armed(cx.clone(), ())).instrument(span.clone()).await
        else {
            author.term.task_failures.lock().remove(&(controller, name));
            return report.verdict = Verdict::Succeeded;
        };
        report.verdict = Verdict::Failed(format!("`{name}` {failure}"));
        drop((report, cancel));
        // A task that ran for longer than its longest backoff was healthy, and starts afresh.
        let failures = if began.elapsed() > limits.backoff.longest { 1 } else { number };
        let problem = format!("the task `{name}` of the controller `{controller}` {failure}");
        let delay = failure.backoff(limits.backoff).delay(failures);
        let is_healthy_at = (failure.severity() == Severity::Transient || stop.is_cancelled())
            .then(|| now() + delay + limits.backoff.longest.min(LONGEST_DELAY));
        author.term.task_failures.lock().insert((controller, name), (problem.clone(), is_healthy_at));
        match failure.severity() {
            Severity::Fatal => return author.term.end(Ending::Fatal(problem)),
            _ if stop.is_cancelled() && failure.was_cut_short() => return tracing::error!("{problem}"),
            _ if stop.is_cancelled() => return tracing::debug!("{problem}"),
            Severity::Permanent => {
                return tracing::error!(
                    "{problem}. It will not be started again until the controller inits again"
                );
            }
            Severity::Transient => {
                span.in_scope(|| log_failure(&cx, &problem, format_args!("Starting it again in {delay:.1?}")))
            }
        }
        number = failures.saturating_add(1);
        stop.run_until_cancelled(tokio::time::sleep(delay)).await;
    }
}
