//! A run as the scheduler sees it: what the hook asks for while it runs, and when its key runs next.

use std::time::Duration;

use super::{
    QueueKey,
    own_writes::{OwnWrite, OwnWrites},
    work_queue::{Requeue, WorkItem},
};
use crate::types::Backoff;

/// The minimum `rerun_after` of a run that fails or waits. A hook that passes the time left until a deadline passes
/// zero once the deadline is over, and would otherwise run in a tight loop.
const MIN_DELAY_AFTER_FAILURE: Duration = Duration::from_millis(500);

/// Identifies one run of a key. A context can outlive its run, and must then have no effect on a later run.
#[derive(Clone, Debug)]
pub(crate) struct RunId {
    pub(crate) queue_key: QueueKey,
    pub(crate) number: u64,
}

/// How a run ended. The `every` fields hold the hook's `every` option, which is its period.
#[derive(Debug)]
pub(crate) enum Outcome {
    Done {
        every: Option<Duration>,
    },
    /// Only finalizers ran. So if a topic woke the key, no reconcile has used that notification.
    Finalizing {
        every: Option<Duration>,
    },
    /// The hook waits for something, such as a child. A change to what the run has read wakes the key.
    Waiting {
        /// What it waits for, as in `waiting for Job shop/backup: it has not completed`.
        message: String,
        every: Option<Duration>,
    },
    /// No hook ran, because the object is paused.
    Paused,
    /// The object or group no longer exists. Its dependencies are dropped, unless the run asked to be woken.
    Gone,
    Retry {
        backoff: Backoff,
        error: String,
        /// Whether the run only lost a race with another writer, which is not reported as a failure.
        is_quiet: bool,
    },
    /// The run failed, and is not retried until something wakes the key.
    Stalled {
        error: String,
        every: Option<Duration>,
    },
    /// The run was stopped because its controller or term is stopping. The key goes back into the queue.
    Interrupted,
}

impl Outcome {
    pub(crate) fn is_success(&self) -> bool {
        !matches!(self, Self::Retry { .. } | Self::Stalled { .. } | Self::Interrupted)
    }

    /// The time after which the key of a successful run is due again.
    fn period(&self) -> Option<Duration> {
        match self {
            Self::Done { every } | Self::Finalizing { every } | Self::Waiting { every, .. } => *every,
            _ => None,
        }
    }
}

pub(crate) struct ActiveRun {
    pub(super) number: u64,
    pub(super) item: WorkItem,
    pub(super) own_writes: OwnWrites,
    rerun_after: Option<Duration>,
    /// How long until a write that the run has postponed may be sent.
    postponed_for: Option<Duration>,
}

impl ActiveRun {
    pub(super) fn new(number: u64, item: WorkItem) -> Self {
        Self { number, item, own_writes: OwnWrites::default(), rerun_after: None, postponed_for: None }
    }

    /// Asks for another run after `delay`. If a run asks for several delays, the shortest applies.
    pub(crate) fn rerun_after(&mut self, delay: Duration) {
        self.rerun_after = shorter(self.rerun_after, Some(delay));
    }

    /// Cancels the run's request to run again, and returns its delay.
    pub(crate) fn take_timer(&mut self) -> Option<Duration> {
        self.rerun_after.take()
    }

    /// Notes that the run has left out a write, which the key's next run is to send after `delay`.
    pub(crate) fn postpone(&mut self, delay: Duration) {
        self.postponed_for = shorter(self.postponed_for, Some(delay));
    }

    pub(crate) fn has_postponed(&self) -> bool {
        self.postponed_for.is_some()
    }

    pub(crate) fn begin_write(&mut self, write: OwnWrite) {
        self.own_writes.in_flight.push(write);
    }

    /// Whether the key will have a timer after the run succeeds with `outcome`.
    pub(crate) fn leaves_timer(&self, outcome: &Outcome) -> bool {
        self.rerun_after.is_some() || outcome.period().is_some()
    }

    /// Shortens `backoff` so that a failed run is retried no later than it asked to run again.
    pub(super) fn capped(&self, Backoff { first, longest }: Backoff) -> Backoff {
        let cap = self.timer_after_failure().unwrap_or(Duration::MAX);
        Backoff::new(first.min(cap), longest.min(cap))
    }

    pub(super) fn requeue(&self, outcome: &Outcome) -> Requeue {
        let requeue = match *outcome {
            Outcome::Done { .. } | Outcome::Finalizing { .. } | Outcome::Paused | Outcome::Gone => {
                Requeue::AfterSuccess(shorter(self.rerun_after, outcome.period()))
            }
            Outcome::Waiting { every, .. } => {
                Requeue::AfterSuccess(shorter(self.timer_after_failure(), every))
            }
            Outcome::Retry { backoff, .. } => Requeue::WithBackoff(self.capped(backoff)),
            Outcome::Stalled { every, .. } => {
                Requeue::AfterPermanentError(shorter(self.timer_after_failure(), every))
            }
            Outcome::Interrupted => Requeue::Immediately,
        };
        // A postponed write brings the next run forward, but does not shorten a backoff.
        match (requeue, self.postponed_for) {
            (Requeue::AfterSuccess(timer), Some(delay)) => {
                Requeue::ForPostponedWrite(delay.min(timer.unwrap_or(delay)))
            }
            (Requeue::AfterPermanentError(timer), delay) => {
                Requeue::AfterPermanentError(shorter(timer, delay))
            }
            (requeue, _) => requeue,
        }
    }

    fn timer_after_failure(&self) -> Option<Duration> {
        self.rerun_after.map(|delay| delay.max(MIN_DELAY_AFTER_FAILURE))
    }
}

fn shorter(first: Option<Duration>, second: Option<Duration>) -> Option<Duration> {
    first.into_iter().chain(second).min()
}
