//! Decides how long a visit may wait for a member that has stalled. It needs one of the member's turns for that, and
//! gives way when its key has to run again.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering},
    },
    time::Duration,
};

use tokio::time::timeout;
use tokio_util::sync::CancellationToken;

use super::live::LiveCx;
use crate::{client::responsiveness::SHORTEST_STALL, member::MemberCluster, term::turns::Turn};

/// How often a visit that is waiting checks whether it may go on waiting.
pub(crate) const PATIENCE_INTERVAL: Duration = Duration::from_millis(20);

/// Decides whether one visit may go on.
pub(super) struct Patience {
    home: LiveCx,
    pub(super) cluster: Arc<MemberCluster>,
    /// Cancelled when the visit is to be dropped, or is over.
    pub(super) ended: CancellationToken,
    /// How many writes to the hook's own object the visit is making or waiting to make.
    writes_at_home: AtomicUsize,
}

impl Patience {
    pub(super) fn new(home: LiveCx, cluster: Arc<MemberCluster>) -> Self {
        Self { home, cluster, ended: CancellationToken::new(), writes_at_home: AtomicUsize::new(0) }
    }

    pub(super) fn at_home(&self) -> AtHome<'_> {
        self.writes_at_home.fetch_add(1, Ordering::Relaxed);
        AtHome(&self.writes_at_home)
    }

    fn turn(&self) -> Option<Turn> {
        let (run, _) = self.home.keyed()?;
        Some(Turn { member: self.cluster.number, queue: run.queue_key.queue, run: run.number })
    }

    /// Whether the visit may wait for the member. A task occupies no worker, and so needs no turn.
    fn may_wait(&self) -> bool {
        let term = self.home.term();
        if self.ended.is_cancelled() || !self.cluster.responsiveness.is_stalled(term.env().now()) {
            return true;
        }
        let Some(((run, _), turn)) = self.home.keyed().zip(self.turn()) else {
            return !self.home.is_cancelled();
        };
        let workers = term.queues().schedule(|scheduler| {
            let keys = &scheduler.queue(run.queue_key.queue)?.keys;
            // A hook that has only one worker cannot spare it while another key is due.
            Some(keys.concurrency()).filter(|workers| *workers > 1 || keys.load().due == 0)
        });
        !self.home.is_cancelled()
            && term.members().zip(workers).is_some_and(|(table, workers)| table.turns.take(turn, workers))
    }

    /// If the visit may not wait for the answer to a new request, it ends instead of sending one.
    pub(super) fn admits_request(&self) -> bool {
        let may_wait = self.may_wait();
        if !may_wait {
            self.ended.cancel();
        }
        may_wait
    }

    /// Whether the key has to run again, for which the other members would have to wait too.
    fn is_overtaken(&self) -> bool {
        let term = self.home.term();
        let Some((run, _)) = self.home.keyed() else { return false };
        let key = &run.queue_key;
        term.queues().schedule(|scheduler| {
            scheduler.queue(key.queue).is_some_and(|queue| queue.keys.is_woken(&key.key))
        })
    }

    /// Completes when the visit has to be dropped.
    pub(super) async fn until_impatient(&self) {
        let is_held_up = || {
            self.writes_at_home.load(Ordering::Relaxed) == 0
                && self.cluster.responsiveness.is_stalled(self.home.env().now())
        };
        loop {
            let overtaking = self.home.term().queues().next_overtaking();
            let pause = match (is_held_up(), self.is_overtaken()) {
                (true, true) => return,
                (false, false) => SHORTEST_STALL,
                _ => PATIENCE_INTERVAL,
            };
            if self.ended.run_until_cancelled(timeout(pause, overtaking)).await.is_none()
                || (is_held_up() && !self.may_wait())
            {
                return;
            }
        }
    }
}

/// While this exists, a visit is not dropped for being slow. The next visit would send the same write, and conflict.
pub(super) struct AtHome<'a>(&'a AtomicUsize);

impl Drop for AtHome<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

/// Gives the visit's turn back when it is dropped.
pub(super) struct EndOfVisit(pub(super) Arc<Patience>);

impl Drop for EndOfVisit {
    fn drop(&mut self) {
        self.0.ended.cancel();
        self.0.home.term().members().zip(self.0.turn()).inspect(|(table, turn)| table.turns.give_back(*turn));
    }
}
