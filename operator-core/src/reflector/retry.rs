//! Decides how long a reflector waits after a failed request, and whether it reports the failure. Nothing here does
//! I/O.

use std::time::{Duration, Instant};

use crate::{client::Failure, types::Backoff};

const AFTER_FAILURE: Backoff = Backoff::new(Duration::from_millis(100), Duration::from_secs(30));

/// The API server normally fills its own cache of a new kind in less than this, so shorter delays are not reported.
const WARMING_UP: Duration = Duration::from_secs(5);

#[derive(Default)]
pub(super) struct Retries {
    /// The failures since a watch last ran for long enough to count as healthy.
    pub(super) failures: u32,
    /// When the server first answered that it is filling its cache, since it last accepted a watch.
    pub(super) warming_since: Option<Instant>,
}

impl Retries {
    /// Counts a failure, and returns the delay before the next request. `jitter` is a random number from 0 to 1.
    pub(super) fn next_delay(&mut self, failure: Option<&Failure>, jitter: f64) -> Duration {
        self.failures = self.failures.saturating_add(1);
        let delay = AFTER_FAILURE.delay(self.failures).mul_f64(0.5 + jitter / 2.0);
        // A server that is filling its cache sends `Retry-After: 1`, but is usually ready much sooner.
        let asked = failure.filter(|failure| !failure.is_warming_up()).and_then(Failure::retry_after);
        delay.max(asked.unwrap_or_default())
    }

    pub(super) fn is_worth_reporting(&mut self, now: Instant, failure: &Failure) -> bool {
        !failure.is_warming_up() || now >= *self.warming_since.get_or_insert(now) + WARMING_UP
    }
}
