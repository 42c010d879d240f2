//! The right to write, for one term. Once it has lapsed it never comes back.
//!
//! Each write gets a timeout that ends before the lock could expire. One that needs longer than the lock allows asks
//! the election to state a longer duration in the lock, and starts only when the server has stored that.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;

use crate::env::{BootTime, Env};

/// The longest that an ordinary write may take, and so the longest that one with no reply holds up a release.
const ORDINARY_WRITE: Duration = Duration::from_secs(15);

/// The longest that the API server works on any write.
pub(crate) const LONG_WRITE: Duration = Duration::from_secs(34);

/// How long a write waits for the lock's duration to be raised, before it goes with an ordinary timeout.
const LONG_LEASE_TIMEOUT: Duration = Duration::from_secs(5);

pub(crate) struct Fence {
    env: Env,
    /// No write starts from this moment on. `None` where there is no lock to expire.
    deadline: Mutex<Option<BootTime>>,
    /// How long after the deadline a write may still land, safely before anyone else can lead.
    overhang: Duration,
    token: Option<u64>,
    long_lease: watch::Sender<LongLeaseRequest>,
    closed: CancellationToken,
}

#[derive(Clone, Copy, Default)]
struct LongLeaseRequest {
    /// Every renewal before this moment states the long duration, and every long write ends by it.
    needed_until: BootTime,
    /// Whether the lock is known to state the long duration.
    is_stored: bool,
}

impl Fence {
    /// A fence with no `deadline` stays open until it is closed.
    pub(crate) fn new(
        env: &Env,
        deadline: Option<BootTime>,
        overhang: Duration,
        token: Option<u64>,
    ) -> Arc<Self> {
        let (env, (long_lease, closed)) = (env.clone(), Default::default());
        Arc::new(Self { env, deadline: Mutex::new(deadline), overhang, token, long_lease, closed })
    }

    /// The fence of work that needs no lock. Only a test gives it a fencing token.
    pub(crate) fn without_lock(env: &Env, token: Option<u64>) -> Arc<Self> {
        Self::new(env, None, Duration::MAX, token)
    }

    /// This reads the clock, so it is right even before any timer has fired.
    pub(crate) fn is_open(&self) -> bool {
        self.time_left().is_some()
    }

    /// How long a write that starts now may take, or `None` if none may start.
    pub(crate) fn write_timeout(&self) -> Option<Duration> {
        Some(self.time_left()?.saturating_add(self.overhang).min(ORDINARY_WRITE))
    }

    /// As [`write_timeout`](Self::write_timeout), for a write that needs as long as the server allows.
    pub(crate) async fn long_write_timeout(&self) -> Option<Duration> {
        if self.time_left()?.saturating_add(self.overhang) >= LONG_WRITE {
            return Some(LONG_WRITE);
        }
        let until = self.env.boot_time() + LONG_LEASE_TIMEOUT + LONG_WRITE;
        self.long_lease.send_modify(|lease| lease.needed_until = lease.needed_until.max(until));
        let mut lease = self.long_lease.subscribe();
        let stored = self.closed.run_until_cancelled(lease.wait_for(|lease| lease.is_stored));
        let is_stored = matches!(tokio::time::timeout(LONG_LEASE_TIMEOUT, stored).await, Ok(Some(Ok(_))));
        let ordinary = self.write_timeout()?;
        let long = until.since(self.env.boot_time()).min(LONG_WRITE);
        Some(if is_stored { long.max(ordinary) } else { ordinary })
    }

    /// Returns whether the next renewal must state the long duration. If not, the long lease ends here, and the next long
    /// write waits for a new one.
    pub(crate) fn review_long_lease(&self) -> bool {
        let mut is_needed = false;
        self.long_lease.send_if_modified(|lease| {
            is_needed = self.env.boot_time() < lease.needed_until;
            lease.is_stored &= is_needed;
            false
        });
        is_needed
    }

    /// Ends when a write has come to need the long duration.
    pub(crate) async fn long_lease_needed(&self) {
        let _ = self.long_lease.subscribe().wait_for(|lease| self.env.boot_time() < lease.needed_until).await;
    }

    /// The last renewal stated the long duration.
    pub(crate) fn confirm_long_lease(&self) {
        self.long_lease.send_if_modified(|lease| !std::mem::replace(&mut lease.is_stored, true));
    }

    /// How long work may go on after the fence has closed.
    pub(crate) fn overhang(&self) -> Duration {
        self.overhang
    }

    pub(crate) fn token(&self) -> Option<u64> {
        self.token
    }

    /// Moves the deadline, unless it has passed. Returns whether the fence is open.
    pub(crate) fn extend(&self, until: BootTime) -> bool {
        let mut deadline = self.deadline.lock();
        let is_open =
            !self.closed.is_cancelled() && deadline.is_none_or(|deadline| self.env.boot_time() < deadline);
        if is_open {
            *deadline = Some(until);
        }
        is_open
    }

    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    pub(crate) async fn closed(&self) {
        while self.is_open() {
            let deadline = *self.deadline.lock();
            match deadline {
                Some(deadline) => drop(self.closed.run_until_cancelled(self.env.sleep_until(deadline)).await),
                None => self.closed.cancelled().await,
            }
        }
    }

    /// The clock is read under the lock, so that whoever has seen the deadline pass cannot be
    /// contradicted by an [`extend`](Self::extend).
    fn time_left(&self) -> Option<Duration> {
        let deadline = self.deadline.lock();
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.since(self.env.boot_time()));
        (!left.is_zero() && !self.closed.is_cancelled()).then_some(left)
    }
}
