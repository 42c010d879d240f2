//! Waiting for conditions, so that no test has to sleep for a fixed time.

use std::{cell::Cell, time::Duration};

use operator_core::inspection::IS_SIMULATING;
use tokio::time::Instant;

thread_local! {
    /// How much longer every wait on this thread may last. A simulation sets it, so that a wait outlasts the faults.
    pub(crate) static EXTENSION: Cell<Duration> = const { Cell::new(Duration::ZERO) };
}

/// The default timeout. It is far longer than anything should take, so that tests do not fail on a busy machine.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// One check of a condition may take at least this long, even if the test has set a shorter timeout.
pub(crate) const LEAST_FOR_A_PROBE: Duration = Duration::from_secs(10);

/// Calls `probe` repeatedly until it returns `Some`, and returns the value.
///
/// # Panics
///
/// Panics after two minutes, with a message that says that `what` never happened.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let found = poll(PATIENCE, probe).await;
        found.unwrap_or_else(|| panic!("{caller}: gave up after {PATIENCE:?} of waiting until {what}"))
    }
}

/// Calls `condition` repeatedly until it returns true. Panics after two minutes, as [`eventually`] does.
#[track_caller]
pub fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    eventually(what, async move || condition().await.then_some(()))
}

/// Calls `probe` until it returns `Some`, or returns `None` after `patience`. Each pause is at least as long as the
/// last call took, so that a slow probe does not starve the work that it waits for.
pub(crate) async fn poll<T>(patience: Duration, mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let (began, patience) = (Instant::now(), extended(patience));
    loop {
        let asked = Instant::now();
        let found = tokio::time::timeout(patience.max(LEAST_FOR_A_PROBE), probe()).await.ok().flatten();
        if found.is_some() || began.elapsed() > patience {
            return found;
        }
        tokio::time::sleep(pause(began, asked)).await;
    }
}

pub(crate) fn extended(patience: Duration) -> Duration {
    patience.saturating_add(EXTENSION.get())
}

/// A simulation pauses for longer, because waiting costs it nothing and each probe does.
pub(crate) fn pause(began: Instant, asked: Instant) -> Duration {
    if IS_SIMULATING.get() {
        return (began.elapsed() / 2).clamp(Duration::from_millis(4), Duration::from_secs(1));
    }
    (began.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(100)).max(asked.elapsed())
}
