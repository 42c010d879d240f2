//! The long-running tasks of `#[while_leading]` and `#[while_running]`, which are restarted when they fail.

use std::sync::Arc;

use tokio_util::sync::CancellationToken;
use tracing::Instrument;

use super::{
    controller::ControllerDriver,
    failure::{Caller, Response, attempt, in_partition},
    run::{RunReport, log_failure},
};
use crate::{
    context::RunKind,
    controller::TaskPlan,
    telemetry::{RunResult, Trace},
    term::EndReason,
    types::LONGEST_DELAY,
};

/// Runs a task until it succeeds or fails permanently, or until `stop` is cancelled.
pub(super) async fn keep_running(
    driver: Arc<ControllerDriver>,
    plan: Arc<TaskPlan>,
    stop: CancellationToken,
) {
    let (name, limits, controller, env) =
        (plan.name, plan.hook.limits, driver.spec.name, driver.term().env());
    let (task_failures, mut number) = (&driver.cx.task_failures, 1);
    // A failure from before the last init no longer counts.
    task_failures.lock().remove(name);
    while !stop.is_cancelled() {
        let Some(prepared) = plan.hook.prepare(driver.cx.state()).await else { return };
        let trace =
            Trace::keyless(env.now(), controller, name, number).in_member(driver.term().member_name());
        let cluster = trace.subject.member.as_deref();
        let span = tracing::error_span!(
            "task",
            controller,
            cluster,
            task = name,
            attempt = number,
            run_id = trace.number
        );
        let mut report = RunReport::begin(&driver.cx, RunKind::Keyless, trace, span.clone(), &stop);
        let cx = report.cx.clone();
        let cancel = cx.cancel_on_drop();
        let Err(failure) = in_partition(&cx, attempt(limits.timeout, prepared(cx.clone(), ())))
            .instrument(span.clone())
            .await
        else {
            task_failures.lock().remove(name);
            return report.result = RunResult::Succeeded;
        };
        report.result = RunResult::Failed(format!("`{name}` {failure}"));
        drop((report, cancel));
        // A task that ran for longer than its longest backoff was healthy, so its count of failures starts again.
        let failures = if env.now() - cx.trace().began > limits.backoff.longest { 1 } else { number };
        let problem = format!("the task `{name}` of the controller `{controller}` {failure}");
        let response = failure.response(Caller::Task, stop.is_cancelled(), limits.backoff);
        let delay = match response {
            Response::Retry(backoff) => Some(backoff.delay(failures)),
            Response::Ignore => Some(limits.backoff.delay(failures)),
            Response::Exit | Response::GiveUp => None,
        };
        let healthy_at = delay.map(|delay| env.now() + delay + limits.backoff.longest.min(LONGEST_DELAY));
        task_failures.lock().insert(name, (problem.clone(), healthy_at));
        let delay = match response {
            Response::Exit => return driver.term().end(EndReason::Fatal(problem)),
            Response::Ignore => return failure.log_ignored(&problem),
            Response::GiveUp => {
                return tracing::error!(
                    "{problem}. It will not be started again until the controller inits again"
                );
            }
            Response::Retry(_) => delay.unwrap_or_default(),
        };
        span.in_scope(|| log_failure(&cx, &problem, format_args!("Starting it again in {delay:.1?}")));
        number = failures.saturating_add(1);
        stop.run_until_cancelled(tokio::time::sleep(delay)).await;
    }
}
