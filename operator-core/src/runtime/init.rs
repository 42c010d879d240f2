//! The two init hooks, which are retried until they succeed or the replica gives up.

use std::{pin::pin, time::Duration};

use tokio::time::Instant;
use tracing::Instrument;

use super::{
    attempt::{HookFailure, attempt_in},
    report::{Report, log_failure},
    worker::Worker,
};
use crate::{
    clock::now,
    context::{cached::Cx, live::Occasion, term::Ending},
    telemetry::trace::{Trace, Verdict},
    vocabulary::error::Severity,
    write::children::prune,
};

#[derive(Clone, Copy)]
pub(super) enum InitStage {
    Elected,
    Init,
}

impl Worker {
    /// Returns whether the hook succeeded. If it did not, the term is ending or `give_up` has ended.
    pub(super) async fn run_init_hook(&self, stage: InitStage, give_up: impl Future<Output = ()>) -> bool {
        let (term, controller) = (&self.author.term, self.blueprint.name);
        let meters = &self.author.meters;
        let (hook, limits, occasion, time) = match stage {
            InitStage::Elected => {
                ("on_elected", self.blueprint.on_elected, Occasion::Elected, &meters.elected_time)
            }
            InitStage::Init => ("on_init", self.blueprint.on_init, Occasion::Keyless, &meters.init_time),
        };
        let (began, mut give_up) = (Instant::now(), pin!(give_up));
        for number in 1..=u32::MAX {
            if term.closing.is_cancelled() {
                break;
            }
            let trace = Trace::keyless(now(), controller, hook, number);
            let span =
                tracing::error_span!("init", controller, hook, attempt = number, run_id = trace.number);
            let mut report =
                Report::begin(&self.author, occasion.clone(), trace, span.clone(), &term.closing);
            let cx = report.cx.clone();
            let Err(failure) = self.try_init_hook(stage, &cx, limits.timeout).instrument(span.clone()).await
            else {
                time.set(began.elapsed().as_secs_f64());
                report.verdict = Verdict::Succeeded;
                return true;
            };
            report.verdict = Verdict::Failed(format!("`{hook}` {failure}"));
            drop(report);
            let problem = format!("`{hook}` of the controller `{controller}` {failure}");
            meters.init_failures.inc();
            self.activity.init_failed(controller, &problem);
            let time_left = self.patience.init_deadline.saturating_sub(began.elapsed());
            if failure.severity() != Severity::Transient {
                term.end(Ending::Fatal(problem));
            } else if term.closing.is_cancelled() {
                if failure.was_cut_short() {
                    tracing::error!("{problem}");
                }
                break;
            } else if time_left.is_zero() {
                tracing::error!("{problem}. Stepping down, so that another replica can try");
                term.end(Ending::StepDown);
            } else {
                let delay = failure.backoff(limits.backoff).delay(number).min(time_left);
                span.in_scope(|| log_failure(&cx, &problem, format_args!("Trying again in {delay:.1?}")));
                tokio::select! {
                    () = tokio::time::sleep(delay) => {}
                    () = term.closing.cancelled() => {}
                    () = &mut give_up => break,
                }
            }
        }
        false
    }

    async fn try_init_hook(&self, stage: InitStage, cx: &Cx, timeout: Duration) -> Result<(), HookFailure> {
        let parent = &self.author.term.closing;
        let _cancel = cx.cancel_on_drop();
        let lifecycle = &self.blueprint.lifecycle;
        match stage {
            InitStage::Elected => attempt_in(cx, timeout, lifecycle.on_elected(cx)).await?,
            InitStage::Init => {
                // Init must see the controller's own earlier writes, even those whose reply was lost.
                let settled = parent.run_until_cancelled(self.author.settle()).await.transpose();
                settled.map_err(|error| HookFailure::Error(error.into()))?;
                let _turn = parent.run_until_cancelled(self.blueprint.turn()).await;
                if parent.is_cancelled() {
                    return Err(HookFailure::Error("the term is over".into()));
                }
                prune::defer(cx);
                let result = attempt_in(cx, timeout, lifecycle.on_init(cx)).await;
                let pruned = prune::finish(cx, result.is_ok()).await;
                result.and(pruned.map_err(|error| HookFailure::Error(error.into())))?;
            }
        }
        self.activity.init_succeeded(self.blueprint.name);
        Ok(())
    }
}
