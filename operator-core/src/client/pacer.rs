//! How fast a process may send. All its clients share one pacer, except the election's.

use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::{clock::now, vocabulary::allowance::Allowance};

#[derive(Default)]
pub(crate) struct Pacer {
    /// Waiters take their turns in order.
    allowance: Option<tokio::sync::Mutex<Allowance>>,
    braked_until: Mutex<Option<Instant>>,
}

impl Pacer {
    pub(crate) fn limited(interval: Duration, burst: u32) -> Self {
        Self { allowance: Some(Allowance::new(now(), interval, burst).into()), ..Self::default() }
    }

    /// Waits until one more request may go.
    pub(crate) async fn admit(&self) {
        let Some(allowance) = &self.allowance else { return self.brake_released().await };
        let mut allowance = allowance.lock().await;
        let wait = allowance.wait(now());
        if !wait.is_zero() {
            tokio::time::sleep(wait).await;
        }
        self.brake_released().await;
        allowance.take(now());
    }

    /// The server is overloaded: nothing goes for this long.
    pub(super) fn brake(&self, time: Duration) {
        let mut until = self.braked_until.lock();
        *until = until.max(Some(now() + time));
    }

    async fn brake_released(&self) {
        let braked_until = || self.braked_until.lock().filter(|until| *until > now());
        while let Some(until) = braked_until() {
            tokio::time::sleep_until(until.into()).await;
        }
    }
}
