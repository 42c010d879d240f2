//! The fence decides whether a term may still write. Once a fence has closed, it never opens again.
//!
//! Each write gets a timeout that ends before the lock could expire. A write that needs more time asks the election to
//! store a longer lease duration in the lock, and starts only when the server has stored that duration.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};
use tokio_util::sync::CancellationToken;

use crate::env::{BootTime, Env};

/// The longest timeout of an ordinary write. It also bounds how long a write with no reply can delay the release of the
/// lock.
const ORDINARY_WRITE: Duration = Duration::from_secs(15);

/// The longest that the API server works on any write.
pub(crate) const LONG_WRITE: Duration = Duration::from_secs(34);

/// How long a write waits for the longer lease duration to be stored, before it starts with an ordinary timeout.
const LONG_LEASE_TIMEOUT: Duration = Duration::from_secs(5);

/// The longest time from a check of the fence until the write that has passed the check can no longer land.
pub(crate) const LONGEST_WRITE_DELAY: Duration = LONG_LEASE_TIMEOUT.saturating_add(LONG_WRITE);

pub(crate) struct Fence {
    env: Env,
    deadlines: Arc<Mutex<Deadlines>>,
    /// How long after the deadline a write may still be stored. This period ends before another replica can become
    /// leader.
    overhang: Duration,
    token: Option<u64>,
    long_lease: watch::Sender<LongLeaseRequest>,
    /// Wakes the writes that wait for the long lease. Unlike a `watch`, it wakes them in a fixed order.
    long_lease_stored: Arc<Notify>,
    closed: CancellationToken,
}

/// No write may start at or after either of these times.
#[derive(Clone, Copy)]
struct Deadlines {
    /// `None` if there is no Lease that could expire.
    lease: Option<BootTime>,
    /// For a replica that works on shards, the time until which no unsharded replica can have become the leader.
    limit: Option<BootTime>,
}

impl Deadlines {
    fn first(self) -> Option<BootTime> {
        self.lease.into_iter().chain(self.limit).min()
    }
}

#[derive(Clone, Copy, Default)]
struct LongLeaseRequest {
    /// Every renewal before this time stores the long lease duration, and every long write ends by this time.
    needed_until: BootTime,
    /// Whether the lock is known to hold the long lease duration.
    is_stored: bool,
}

impl Fence {
    /// A fence with no `deadline` stays open until [`close`](Self::close) is called.
    pub(crate) fn new(
        env: &Env,
        deadline: Option<BootTime>,
        overhang: Duration,
        token: Option<u64>,
    ) -> Arc<Self> {
        let (env, (long_lease, long_lease_stored, closed)) = (env.clone(), Default::default());
        Arc::new(Self {
            env,
            deadlines: Arc::new(Mutex::new(Deadlines { lease: deadline, limit: None })),
            overhang,
            token,
            long_lease,
            long_lease_stored,
            closed,
        })
    }

    /// The fence of work that needs no lock. Only a test gives it a fencing token.
    pub(crate) fn without_lock(env: &Env, token: Option<u64>) -> Arc<Self> {
        Self::new(env, None, Duration::MAX, token)
    }

    /// The fence of one shard. It closes when this fence does, and can also be closed alone.
    pub(crate) fn child(&self, token: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            env: self.env.clone(),
            deadlines: self.deadlines.clone(),
            overhang: self.overhang,
            token,
            long_lease: self.long_lease.clone(),
            long_lease_stored: self.long_lease_stored.clone(),
            closed: self.closed.child_token(),
        })
    }

    /// Whether a write may start now. This reads the clock, so the answer is correct even before any timer has fired.
    pub(crate) fn is_open(&self) -> bool {
        self.time_left().is_some()
    }

    /// How long a write that starts now may take, or `None` if none may start.
    pub(crate) fn write_timeout(&self) -> Option<Duration> {
        Some(self.time_left()?.saturating_add(self.overhang).min(ORDINARY_WRITE))
    }

    /// Like [`write_timeout`](Self::write_timeout), for a write that needs as long as the server allows.
    pub(crate) async fn long_write_timeout(&self) -> Option<Duration> {
        if self.time_left()?.saturating_add(self.overhang) >= LONG_WRITE {
            return Some(LONG_WRITE);
        }
        let until = self.env.boot_time() + LONGEST_WRITE_DELAY;
        self.long_lease.send_modify(|lease| lease.needed_until = lease.needed_until.max(until));
        let (stored, was_stored) = (self.long_lease_stored.notified(), self.long_lease.borrow().is_stored);
        let stored = tokio::time::timeout(LONG_LEASE_TIMEOUT, self.closed.run_until_cancelled(stored));
        let is_stored =
            was_stored || (matches!(stored.await, Ok(Some(()))) && self.long_lease.borrow().is_stored);
        let ordinary = self.write_timeout()?;
        let long = until.since(self.env.boot_time()).min(LONG_WRITE);
        Some(if is_stored { long.max(ordinary) } else { ordinary })
    }

    /// Returns whether the next renewal must store the long lease duration. If not, the long lease ends now, and the
    /// next long write waits for the duration to be stored again.
    pub(crate) fn review_long_lease(&self) -> bool {
        let mut is_needed = false;
        self.long_lease.send_if_modified(|lease| {
            is_needed = self.env.boot_time() < lease.needed_until;
            lease.is_stored &= is_needed;
            false
        });
        is_needed
    }

    /// Completes when a write needs the long lease duration.
    pub(crate) async fn long_lease_needed(&self) {
        let _ = self.long_lease.subscribe().wait_for(|lease| self.env.boot_time() < lease.needed_until).await;
    }

    /// Records that the last renewal stored the long lease duration, which lets the waiting writes start.
    pub(crate) fn confirm_long_lease(&self) {
        self.long_lease.send_if_modified(|lease| !std::mem::replace(&mut lease.is_stored, true));
        self.long_lease_stored.notify_waiters();
    }

    /// How long work may go on after the fence has closed.
    pub(crate) fn overhang(&self) -> Duration {
        self.overhang
    }

    pub(crate) fn token(&self) -> Option<u64> {
        self.token
    }

    /// Moves the Lease's deadline, unless the fence has closed. Returns whether the fence is open.
    pub(crate) fn extend(&self, until: BootTime) -> bool {
        self.move_deadline(|deadlines| deadlines.lease = Some(until))
    }

    /// Like [`extend`](Self::extend), for a second deadline that holds whatever happens to the Lease.
    pub(crate) fn limit(&self, until: BootTime) -> bool {
        self.move_deadline(|deadlines| deadlines.limit = Some(until))
    }

    fn move_deadline(&self, edit: impl FnOnce(&mut Deadlines)) -> bool {
        let mut deadlines = self.deadlines.lock();
        let is_open =
            !self.closed.is_cancelled() && deadlines.first().is_none_or(|first| self.env.boot_time() < first);
        if is_open {
            edit(&mut deadlines);
        }
        is_open
    }

    pub(crate) fn close(&self) {
        self.closed.cancel();
    }

    pub(crate) async fn closed(&self) {
        while self.is_open() {
            let deadline = self.deadlines.lock().first();
            match deadline {
                Some(deadline) => drop(self.closed.run_until_cancelled(self.env.sleep_until(deadline)).await),
                None => self.closed.cancelled().await,
            }
        }
    }

    /// The time until the deadline, or `None` if the fence is closed. The clock is read under the mutex, so that
    /// [`extend`](Self::extend) cannot reopen a fence that a caller has seen as closed.
    fn time_left(&self) -> Option<Duration> {
        let deadlines = self.deadlines.lock();
        let left = deadlines.first().map_or(Duration::MAX, |deadline| deadline.since(self.env.boot_time()));
        (!left.is_zero() && !self.closed.is_cancelled()).then_some(left)
    }
}
