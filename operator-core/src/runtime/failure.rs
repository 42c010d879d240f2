//! Calls user code so that its panics and timeouts become failures, and decides what the runtime does after a failure.

use std::{
    cell::{Cell, RefCell},
    fmt,
    future::poll_fn,
    panic::{AssertUnwindSafe, PanicHookInfo},
    pin::pin,
    time::Duration,
};

use futures::FutureExt;

use crate::{
    context::LiveCx,
    env::tasks::message_of,
    telemetry::meters::{Partition, RUNNING_PARTITION},
    types::{Backoff, Error, NotReady, Result, Severity},
};

thread_local! {
    static IS_IN_HOOK: Cell<bool> = const { Cell::new(false) };
    static PANIC_LOCATION: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(crate) enum HookFailure {
    Error(Error),
    Panic(String),
    Timeout(Duration),
}

/// Which kind of hook has failed.
#[derive(Clone, Copy)]
pub(super) enum Caller {
    Init,
    Key,
    Task,
}

/// What the runtime does about a [`HookFailure`].
pub(super) enum Response {
    /// The term ends, and the process exits with the error.
    Exit,
    /// The hook had been told to stop, so the failure has no consequence.
    Ignore,
    /// The hook is not called again until something changes.
    GiveUp,
    Retry(Backoff),
}

/// Calls a hook, so that neither a panic nor a hang reaches the caller.
pub(crate) async fn attempt<T>(
    timeout: Duration,
    hook: impl Future<Output = Result<T>>,
) -> Result<T, HookFailure> {
    let mut hook = pin!(AssertUnwindSafe(tokio::time::timeout(timeout, hook)).catch_unwind());
    let marked = poll_fn(|task| {
        let was_in_hook = IS_IN_HOOK.replace(true);
        let polled = hook.as_mut().poll(task);
        IS_IN_HOOK.set(was_in_hook);
        let location = PANIC_LOCATION.take();
        polled.map(|result| (result, location))
    });
    match marked.await {
        (Ok(Ok(result)), _) => result.map_err(HookFailure::Error),
        (Ok(Err(_)), _) => Err(HookFailure::Timeout(timeout)),
        (Err(panic), location) => {
            Err(HookFailure::Panic(message_of(&*panic).to_owned() + &location.unwrap_or_default()))
        }
    }
}

/// Like [`attempt`], but also records the deadline in the run's trace. A hook that blocks its thread cannot be timed
/// out, so the deadline is how such a hook is detected as overdue.
pub(super) async fn attempt_in<T>(
    cx: &LiveCx,
    timeout: Duration,
    hook: impl Future<Output = Result<T>>,
) -> Result<T, HookFailure> {
    let (deadline, mut attempt) = (cx.env().now().checked_add(timeout), pin!(attempt(timeout, hook)));
    let mut partition = cx.term().partition();
    // The deadline is set only during a poll, because a hook that is waiting for a free thread is not blocking one.
    let timed = poll_fn(|task| {
        *cx.trace().deadline.lock() = deadline;
        let polled = with_partition(&mut partition, || attempt.as_mut().poll(task));
        *cx.trace().deadline.lock() = None;
        polled
    });
    timed.await
}

/// Lets the metrics that `hook` sets know its shard or its member cluster.
pub(super) async fn in_partition<T>(cx: &LiveCx, hook: impl Future<Output = T>) -> T {
    let (mut partition, mut hook) = (cx.term().partition(), pin!(hook));
    poll_fn(|task| with_partition(&mut partition, || hook.as_mut().poll(task))).await
}

fn with_partition<T>(partition: &mut Option<Partition>, poll: impl FnOnce() -> T) -> T {
    RUNNING_PARTITION.set(partition.take());
    let polled = poll();
    *partition = RUNNING_PARTITION.take();
    polled
}

/// Call this from a panic hook. Returns whether [`attempt`] will report the panic, and if so saves the panic's location
/// for that report.
pub(crate) fn claim_panic(panic: &PanicHookInfo) -> bool {
    if IS_IN_HOOK.get() {
        PANIC_LOCATION.set(panic.location().map(|location| format!(" (at {location})")));
    }
    IS_IN_HOOK.get()
}

impl HookFailure {
    /// The failure policy. `usual` is the hook's backoff, which an error's own `retry_after` replaces.
    pub(super) fn response(&self, caller: Caller, is_stopping: bool, usual: Backoff) -> Response {
        let (severity, retry_after) = match self {
            Self::Error(error) => (error.severity(), error.retry_after.filter(|delay| !delay.is_zero())),
            Self::Panic(_) | Self::Timeout(_) => (Severity::Transient, None),
        };
        match (severity, caller) {
            // Nothing can run without init, and no change would cause init to be retried.
            (Severity::Fatal, _) | (Severity::Permanent, Caller::Init) => Response::Exit,
            // A key keeps its backoff through a new init, so that a hook which always panics cannot loop.
            (_, Caller::Key) if self.was_cut_short() => Response::Retry(usual),
            _ if is_stopping => Response::Ignore,
            (Severity::Permanent, _) => Response::GiveUp,
            // A change of the failed child wakes its key. Nothing would wake an init hook or a task, so those retry.
            (_, Caller::Key) if self.not_ready() == Some(NotReady::Failed) && retry_after.is_none() => {
                Response::GiveUp
            }
            (Severity::Transient, _) => {
                Response::Retry(retry_after.map_or(usual, |delay| Backoff::new(delay, delay)))
            }
        }
    }

    pub(super) fn not_ready(&self) -> Option<NotReady> {
        if let Self::Error(error) = self { error.not_ready() } else { None }
    }

    /// Logs a failure whose response is [`Response::Ignore`]. A panic or a timeout is still a bug, and
    /// logged as an error.
    pub(super) fn log_ignored(&self, problem: &str) {
        if self.was_cut_short() { tracing::error!("{problem}") } else { tracing::debug!("{problem}") }
    }

    pub(super) fn is_fatal(&self) -> bool {
        matches!(self, Self::Error(error) if error.severity() == Severity::Fatal)
    }

    /// Turns an error whose `Display` panics into a `Panic`. `Display` is user code too, and a panic for one key must
    /// not stop the other keys.
    pub(super) fn checked(self) -> Self {
        let text = std::panic::catch_unwind(AssertUnwindSafe(|| self.to_string()));
        text.map_or_else(
            |panic| Self::Panic(format!("{}, in the `Display` of its error", message_of(&*panic))),
            |_| self,
        )
    }

    /// Whether the hook was stopped midway, and so may have left its state half changed.
    pub(super) fn was_cut_short(&self) -> bool {
        !matches!(self, Self::Error(_))
    }
}

impl fmt::Display for HookFailure {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Error(error) => write!(f, "failed: {}", in_one_line(&error.to_string())),
            Self::Panic(message) => write!(f, "panicked: {}", in_one_line(message)),
            Self::Timeout(timeout) => write!(f, "timed out after {}", humantime::format_duration(*timeout)),
        }
    }
}

/// Escapes control characters. An error can quote a field that anyone may fill in, and must not forge a
/// second log line.
pub(crate) fn in_one_line(text: &str) -> String {
    let escaped = text
        .chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() });
    escaped.collect()
}
