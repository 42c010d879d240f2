//! A token bucket. Instead of a count of tokens, it stores the time at which the bucket will be full again.

use std::time::{Duration, Instant};

#[derive(Clone, Copy, Debug)]
pub(crate) struct TokenBucket {
    interval: Duration,
    burst: u32,
    full_at: Instant,
}

impl TokenBucket {
    /// A full bucket that holds `burst` tokens, and gains one token every `interval`.
    pub(crate) fn new(now: Instant, interval: Duration, burst: u32) -> Self {
        Self { interval, burst, full_at: now }
    }

    /// The time until a token is available.
    pub(crate) fn wait(&self, now: Instant) -> Duration {
        let credit = self.interval.saturating_mul(self.burst.saturating_sub(1));
        self.full_at.saturating_duration_since(now).saturating_sub(credit)
    }

    pub(crate) fn take(&mut self, now: Instant) {
        self.full_at = self.full_at.max(now) + self.interval;
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::testing::seeded(300))]

        #[test]
        fn it_admits_what_a_bucket_of_tokens_would(burst in 1..5u32, gaps in proptest::collection::vec(0..25u32, 0..60)) {
            let mut now = Instant::now();
            let (mut bucket, mut tenths) = (TokenBucket::new(now, Duration::from_secs(10), burst), burst * 10);
            for gap in gaps {
                now += Duration::from_secs(gap.into());
                tenths = (tenths + gap).min(burst * 10);
                prop_assert_eq!(bucket.wait(now).as_secs(), u64::from(10u32.saturating_sub(tenths)));
                if tenths >= 10 {
                    bucket.take(now);
                    tenths -= 10;
                }
            }
        }
    }
}
