//! Limits how fast a process sends requests, and pauses all of them while the API server says that it is overloaded.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{env::Env, types::TokenBucket};

#[derive(Default)]
pub(crate) struct RateLimiter {
    /// Present under `--kube-api-qps`. The mutex is fair, so requests get their tokens in order.
    bucket: Option<tokio::sync::Mutex<TokenBucket>>,
    paused_until: Mutex<Option<Instant>>,
}

impl RateLimiter {
    /// If `per_second` is 0, the rate is not limited.
    pub(crate) fn new(now: Instant, per_second: f64, burst: u32) -> Self {
        let bucket = (per_second > 0.0)
            .then(|| TokenBucket::new(now, Duration::from_secs(1).div_f64(per_second), burst).into());
        Self { bucket, ..Self::default() }
    }

    /// Waits until one more request may be sent.
    pub(super) async fn throttle(&self, env: &Env) {
        let Some(bucket) = &self.bucket else { return self.unpaused(env).await };
        let mut bucket = bucket.lock().await;
        let wait = bucket.wait(env.now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        self.unpaused(env).await;
        bucket.take(env.now());
    }

    pub(super) fn pause_until(&self, time: Instant) {
        let mut until = self.paused_until.lock();
        *until = until.max(Some(time));
    }

    async fn unpaused(&self, env: &Env) {
        let paused_until = || self.paused_until.lock().filter(|until| *until > env.now());
        while let Some(until) = paused_until() {
            tokio::time::sleep_until(until.into()).await;
        }
    }
}
