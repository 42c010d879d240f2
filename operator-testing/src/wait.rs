//! Waiting for conditions, so that no test waits for a time.

use std::time::{Duration, Instant};

/// Far longer than anything should take, so that a loaded machine fails no test.
pub(crate) const PATIENCE: Duration = Duration::from_secs(120);

/// However little patience a test has, one question gets this long for its answer.
pub(crate) const LEAST_FOR_A_PROBE: Duration = Duration::from_secs(10);

/// Asks `probe` again and again, until it gives a value.
///
/// # Panics
///
/// After two minutes, with a message that says `what` never happened.
#[track_caller]
pub fn eventually<T>(what: &str, probe: impl AsyncFnMut() -> Option<T>) -> impl Future<Output = T> {
    let caller = std::panic::Location::caller();
    async move {
        let found = poll(PATIENCE, probe).await;
        found.unwrap_or_else(|| panic!("{caller}: gave up after {PATIENCE:?} of waiting until {what}"))
    }
}

/// As [`eventually`], for a condition.
#[track_caller]
pub fn until(what: &str, mut condition: impl AsyncFnMut() -> bool) -> impl Future<Output = ()> {
    eventually(what, async move || condition().await.then_some(()))
}

/// A slow probe is given proportionally long pauses, so that it does not starve what it waits for.
pub(crate) async fn poll<T>(patience: Duration, mut probe: impl AsyncFnMut() -> Option<T>) -> Option<T> {
    let began = Instant::now();
    loop {
        let asked = Instant::now();
        let found = tokio::time::timeout(patience.max(LEAST_FOR_A_PROBE), probe()).await.ok().flatten();
        if found.is_some() || began.elapsed() > patience {
            return found;
        }
        tokio::time::sleep(pause(began, asked)).await;
    }
}

pub(crate) fn pause(began: Instant, asked: Instant) -> Duration {
    (began.elapsed() / 20).clamp(Duration::from_millis(5), Duration::from_millis(100)).max(asked.elapsed())
}
