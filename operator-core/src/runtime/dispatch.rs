//! Starting the keys of a controller that are due.
//!
//! Each gets a task of its own. But most runs of a first pass find nothing to do, and take less time than handing
//! them to another thread does. So a task whose run was that quick *sprints*: it takes the lane's next key itself, and
//! other tasks start only for live changes. The sprint ends when a run awaits anything or takes long.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, atomic::Ordering},
    time::{Duration, Instant},
};

use parking_lot::Mutex;
use tokio_util::sync::CancellationToken;

use super::{crew::Subcrew, turn::Turn, worker::Worker};
use crate::{
    clock::now,
    controller::blueprint::LanePlan,
    queue::{LaneId, ready::Priority},
};

const QUICK: Duration = Duration::from_micros(100);
/// A sprinter whose run blocks the thread holds the other keys back for this long.
const STUMBLE: Duration = Duration::from_millis(5);

/// Never ends. The caller says why the work stops.
pub(super) async fn dispatch(
    worker: &Arc<Worker>,
    crew: &Subcrew,
    stop: &CancellationToken,
    spoiled: &CancellationToken,
) {
    let tracks = Vec::from_iter(worker.lanes.iter().map(|(lane, plan)| {
        let (worker, plan, stop, spoiled) = (worker.clone(), plan.clone(), stop.clone(), spoiled.clone());
        Arc::new(Track { worker, lane: *lane, plan, stop, spoiled, sprint: Mutex::default() })
    }));
    loop {
        let mut looks = Vec::new();
        for track in &tracks {
            let stumbles_at = track.sprint.lock().map(|began| began + STUMBLE).filter(|at| *at > now());
            let least = if stumbles_at.is_some() { Priority::Live } else { Priority::Pass };
            while let Some(turn) = track.next_turn(least) {
                crew.spawn(Runner { track: track.clone(), is_sprinting: false }.run(turn));
            }
            looks.extend(stumbles_at);
        }
        let due = worker.author.term.schedule(|scheduler| {
            worker.has_proved_itself.fetch_or(worker.unproven_keys(scheduler) == 0, Ordering::Relaxed);
            worker
                .author
                .meters
                .adds
                .inc_by(tracks.iter().map(|track| scheduler.take_adds(track.lane)).sum());
            tracks.iter().filter_map(|track| scheduler.next_due(track.lane)).chain(looks).min()
        });
        match due {
            _ if stop.is_cancelled() || spoiled.is_cancelled() => std::future::pending().await,
            Some(due) => drop(tokio::time::timeout_at(due.into(), worker.bell.notified()).await),
            None => worker.bell.notified().await,
        }
    }
}

/// One lane, from one init until the state has to go.
struct Track {
    worker: Arc<Worker>,
    lane: LaneId,
    plan: Arc<LanePlan>,
    stop: CancellationToken,
    spoiled: CancellationToken,
    /// If a task sprints, when its current run began.
    sprint: Mutex<Option<Instant>>,
}

impl Track {
    fn next_turn(&self, least: Priority) -> Option<Turn> {
        if self.stop.is_cancelled() || self.spoiled.is_cancelled() {
            return None;
        }
        let (id, ticket) =
            self.worker.author.term.schedule(|scheduler| scheduler.start(now(), self.lane, least))?;
        Some(Turn::new(self.worker.clone(), id, ticket))
    }
}

struct Runner {
    track: Arc<Track>,
    is_sprinting: bool,
}

impl Runner {
    async fn run(mut self, first: Turn) {
        let (track, mut next) = (self.track.clone(), Some(first));
        let rings = || track.worker.author.term.rings.load(Ordering::Relaxed);
        while let Some(turn) = next {
            let (began, rings_before, mut has_waited) = (now(), rings(), false);
            let mut taken = pin!(turn.take(&track.plan, &track.stop, &track.spoiled));
            poll_fn(|task| {
                let polled = taken.as_mut().poll(task);
                if polled.is_pending() {
                    has_waited = true;
                    self.stop_sprinting();
                }
                polled
            })
            .await;
            let ended = now();
            if has_waited || ended - began > QUICK || !self.sprint(ended) {
                return;
            }
            // A task that the run woke waits for this very thread, and no other can take it.
            if rings() == rings_before {
                tokio::task::consume_budget().await
            } else {
                tokio::task::yield_now().await
            }
            next = track.next_turn(Priority::Pass);
        }
    }

    /// False if another task does.
    fn sprint(&mut self, now: Instant) -> bool {
        let mut sprint = self.track.sprint.lock();
        self.is_sprinting |= sprint.is_none();
        if self.is_sprinting {
            *sprint = Some(now);
        }
        self.is_sprinting
    }

    fn stop_sprinting(&mut self) {
        if std::mem::take(&mut self.is_sprinting) {
            *self.track.sprint.lock() = None;
            self.track.worker.bell.notify_one();
        }
    }
}

impl Drop for Runner {
    fn drop(&mut self) {
        self.stop_sprinting();
        self.track.worker.bell.notify_one();
    }
}
