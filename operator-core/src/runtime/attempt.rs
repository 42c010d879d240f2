//! Calling a hook, and the table of what its failures mean. All user code passes through here.

use std::{any::Any, fmt, panic::AssertUnwindSafe, time::Duration};

use futures::FutureExt;

use crate::vocabulary::error::{Error, Result, Severity};

pub(super) enum HookFailure {
    Error(Error),
    Panic(String),
    Timeout(Duration),
}

/// Calls a hook, so that neither a panic nor a hang reaches the caller.
pub(super) async fn attempt<T>(
    timeout: Duration,
    hook: impl Future<Output = Result<T>>,
) -> Result<T, HookFailure> {
    match AssertUnwindSafe(tokio::time::timeout(timeout, hook)).catch_unwind().await {
        Ok(Ok(result)) => result.map_err(HookFailure::Error),
        Ok(Err(_)) => Err(HookFailure::Timeout(timeout)),
        Err(panic) => Err(HookFailure::Panic(message_of(&*panic).to_owned())),
    }
}

fn message_of(panic: &(dyn Any + Send)) -> &str {
    let formatted = panic.downcast_ref::<String>().map(String::as_str);
    formatted.or_else(|| panic.downcast_ref::<&str>().copied()).unwrap_or("no message")
}

impl HookFailure {
    pub(super) fn severity(&self) -> Severity {
        match self {
            Self::Error(error) => error.severity(),
            Self::Panic(_) | Self::Timeout(_) => Severity::Transient,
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
            Self::Error(error) => write!(f, "failed: {error}"),
            Self::Panic(message) => write!(f, "panicked: {message}"),
            Self::Timeout(timeout) => write!(f, "timed out after {}", humantime::format_duration(*timeout)),
        }
    }
}
