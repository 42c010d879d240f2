//! The right to write, for one term. Once it has lapsed it never comes back.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use crate::clock::Moment;

/// The longest that a write may take, and so the longest that one with no reply holds up a release.
const LONGEST_WRITE: Duration = Duration::from_secs(15);

pub(crate) struct Fence {
    /// No write starts from this moment on. `None` where there is no lock to expire.
    deadline: Mutex<Option<Moment>>,
    /// How long after the deadline a write may still land, safely before anyone else can lead.
    overhang: Duration,
    token: Option<u64>,
    closed: CancellationToken,
}

impl Fence {
    pub(crate) fn new(deadline: Moment, overhang: Duration, token: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            deadline: Mutex::new(Some(deadline)),
            overhang,
            token,
            closed: CancellationToken::new(),
        })
    }

    /// A fence that stays open until it is closed.
    pub(crate) fn without_lock() -> Arc<Self> {
        Self::lasting(None)
    }

    /// As [`without_lock`](Self::without_lock), with the fencing token that a test makes up.
    pub(crate) fn lasting(token: Option<u64>) -> Arc<Self> {
        Arc::new(Self {
            deadline: Mutex::new(None),
            overhang: Duration::MAX,
            token,
            closed: CancellationToken::new(),
        })
    }

    /// This reads the clock, so it is right even before any timer has fired.
    pub(crate) fn is_open(&self) -> bool {
        self.time_left().is_some()
    }

    /// How long a write that starts now may take, or `None` if none may start.
    pub(crate) fn write_timeout(&self) -> Option<Duration> {
        Some(self.time_left()?.saturating_add(self.overhang).min(LONGEST_WRITE))
    }

    /// How long work may go on after the fence has closed.
    pub(crate) fn overhang(&self) -> Duration {
        self.overhang
    }

    pub(crate) fn token(&self) -> Option<u64> {
        self.token
    }

    /// Moves the deadline, unless it has passed. Returns whether the fence is open.
    pub(crate) fn extend(&self, until: Moment) -> bool {
        let mut deadline = self.deadline.lock();
        let is_open = !self.closed.is_cancelled() && deadline.is_none_or(|deadline| Moment::now() < deadline);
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
                Some(deadline) => drop(self.closed.run_until_cancelled(deadline.arrival()).await),
                None => self.closed.cancelled().await,
            }
        }
    }

    /// The clock is read under the lock, so that whoever has seen the deadline pass cannot be
    /// contradicted by an [`extend`](Self::extend).
    fn time_left(&self) -> Option<Duration> {
        let deadline = self.deadline.lock();
        let left = deadline.map_or(Duration::MAX, |deadline| deadline.since(Moment::now()));
        (!left.is_zero() && !self.closed.is_cancelled()).then_some(left)
    }
}
