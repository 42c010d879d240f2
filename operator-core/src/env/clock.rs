//! The three clocks: monotonic time for timers, boot time for leases, and wall time for timestamps.

use std::{
    ops::Add,
    time::{Duration, Instant},
};

use k8s_openapi::jiff::Timestamp;

use super::Env;

/// The time since this machine booted. It is never compared with another machine's.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct BootTime(Duration);

impl Env {
    /// The monotonic time, on the clock that tokio's timers use.
    pub(crate) fn now(&self) -> Instant {
        tokio::time::Instant::now().into_std()
    }

    pub(crate) fn wall_time(&self) -> Timestamp {
        #[cfg(feature = "simulation")]
        if let Some(machine) = self.machine() {
            return machine.wall_time();
        }
        Timestamp::now()
    }

    /// Whether the work from `began` to `ended` took longer than `limit`.
    pub(crate) fn took_longer(&self, began: Instant, ended: Instant, limit: Duration) -> bool {
        #[cfg(feature = "simulation")]
        if self.machine().is_some_and(|machine| machine.was_slow()) {
            return true;
        }
        ended - began > limit
    }

    /// How long an idle replica waits before it renews a watch or asks for a kind again. Outside a test this is
    /// `usual`.
    pub(crate) fn idle_period(&self, usual: Duration) -> Duration {
        #[cfg(feature = "simulation")]
        if self.machine().is_some_and(|machine| !machine.renews_when_idle()) {
            return Duration::from_hours(24 * 365);
        }
        usual
    }

    /// The wall time that corresponds to `instant`, which may be in the past or the future.
    pub(crate) fn wall_time_at(&self, instant: Instant) -> Timestamp {
        let now = self.now();
        let later = self.wall_time().checked_add(instant - now);
        later.and_then(|time| time.checked_sub(now - instant)).unwrap_or(Timestamp::MAX)
    }

    /// Unlike [`now`](Self::now), this clock advances while the machine is suspended, as other candidates' clocks do.
    pub(crate) fn boot_time(&self) -> BootTime {
        #[cfg(feature = "simulation")]
        if let Some(machine) = self.machine() {
            return BootTime(machine.boot_time());
        }
        #[cfg(target_os = "linux")]
        let clock = rustix::time::ClockId::Boottime;
        #[cfg(not(target_os = "linux"))]
        let clock = rustix::time::ClockId::Monotonic;
        BootTime(rustix::time::clock_gettime(clock).try_into().unwrap_or_default())
    }

    /// Sleeps until the boot time reaches `deadline`. Timers stop while the machine is suspended, so the boot time is
    /// checked every second.
    pub(crate) async fn sleep_until(&self, deadline: BootTime) {
        while let left = deadline.since(self.boot_time())
            && !left.is_zero()
        {
            tokio::time::sleep(left.min(Duration::from_secs(1))).await;
        }
    }
}

impl BootTime {
    /// Zero if `self` is not after `earlier`.
    pub(crate) fn since(self, earlier: Self) -> Duration {
        self.0.saturating_sub(earlier.0)
    }
}

impl Add<Duration> for BootTime {
    type Output = Self;

    fn add(self, time: Duration) -> Self {
        Self(self.0.saturating_add(time))
    }
}
