//! How long to wait before trying again.

use std::time::Duration;

/// Delays beyond this mean "never", and are cut so that adding one to a clock cannot overflow.
pub(crate) const LONGEST_DELAY: Duration = Duration::from_hours(24 * 365 * 30);

/// A delay that doubles with each failure in a row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Backoff {
    pub(crate) first: Duration,
    pub(crate) longest: Duration,
}

impl Backoff {
    /// The delays that controller-runtime uses.
    pub(crate) const RECONCILE: Self = Self::new(Duration::from_millis(5), Duration::from_secs(1000));
    pub(crate) const INIT: Self = Self::new(Duration::from_millis(100), Duration::from_secs(30));

    pub(crate) const fn new(first: Duration, longest: Duration) -> Self {
        Self { first, longest }
    }

    /// The delay after the `failures`th failure in a row, counted from one.
    pub(crate) fn delay(self, failures: u32) -> Duration {
        let first = self.first.max(Duration::from_millis(1));
        let doubled = first.saturating_mul(2u32.saturating_pow(failures.saturating_sub(1)));
        doubled.min(self.longest.max(first)).min(LONGEST_DELAY)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_delay_doubles_up_to_its_ceiling() {
        let delays = [1, 2, 3, 19, u32::MAX].map(|failures| Backoff::RECONCILE.delay(failures).as_millis());
        assert_eq!(delays, [5, 10, 20, 1_000_000, 1_000_000]);
    }

    #[test]
    fn no_setting_gives_a_busy_loop() {
        assert!(!Backoff::new(Duration::ZERO, Duration::ZERO).delay(1).is_zero());
    }
}
