//! Calling a hook, and the table of what its failures mean. All user code passes through here.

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
    clock::now,
    context::live::LiveCx,
    supervision::message_of,
    vocabulary::{
        backoff::Backoff,
        error::{Error, Result, Severity},
    },
};

thread_local! {
    static IS_IN_HOOK: Cell<bool> = const { Cell::new(false) };
    static PLACE_OF_PANIC: RefCell<Option<String>> = const { RefCell::new(None) };
}

pub(crate) enum HookFailure {
    Error(Error),
    Panic(String),
    Timeout(Duration),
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
        let place = PLACE_OF_PANIC.take();
        polled.map(|result| (result, place))
    });
    match marked.await {
        (Ok(Ok(result)), _) => result.map_err(HookFailure::Error),
        (Ok(Err(_)), _) => Err(HookFailure::Timeout(timeout)),
        (Err(panic), place) => {
            Err(HookFailure::Panic(message_of(&*panic).to_owned() + &place.unwrap_or_default()))
        }
    }
}

/// As [`attempt`]. A hook that blocks its thread cannot be timed out, but then shows as overdue.
pub(super) async fn attempt_in<T>(
    cx: &LiveCx,
    timeout: Duration,
    hook: impl Future<Output = Result<T>>,
) -> Result<T, HookFailure> {
    let (deadline, mut attempt) = (now().checked_add(timeout), pin!(attempt(timeout, hook)));
    // One that only waits for a thread is not to blame.
    let timed = poll_fn(|task| {
        *cx.trace().deadline.lock() = deadline;
        let polled = attempt.as_mut().poll(task);
        *cx.trace().deadline.lock() = None;
        polled
    });
    timed.await
}

/// For a panic hook. Returns whether the panic is one that [`attempt`] will report, now with its place.
pub(crate) fn claim_panic(panic: &PanicHookInfo) -> bool {
    if IS_IN_HOOK.get() {
        PLACE_OF_PANIC.set(panic.location().map(|place| format!(" (at {place})")));
    }
    IS_IN_HOOK.get()
}

impl HookFailure {
    pub(crate) fn severity(&self) -> Severity {
        match self {
            Self::Error(error) => error.severity(),
            Self::Panic(_) | Self::Timeout(_) => Severity::Transient,
        }
    }

    /// The text of an error is user code too. If that panics for one key, the others must go on.
    pub(super) fn checked(self) -> Self {
        let text = std::panic::catch_unwind(AssertUnwindSafe(|| self.to_string()));
        text.map_or_else(
            |panic| Self::Panic(format!("{}, in the `Display` of its error", message_of(&*panic))),
            |_| self,
        )
    }

    /// `usual`, unless the error names a delay of its own.
    pub(super) fn backoff(&self, usual: Backoff) -> Backoff {
        match self {
            Self::Error(Error { retry_after: Some(delay), .. }) if !delay.is_zero() => {
                Backoff::new(*delay, *delay)
            }
            _ => usual,
        }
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

/// An error can quote a field that anyone may fill in, and must not pass for a second line of the log.
fn in_one_line(text: &str) -> String {
    let escaped = text
        .chars()
        .map(|letter| if letter.is_control() { letter.escape_debug().to_string() } else { letter.into() });
    escaped.collect()
}
