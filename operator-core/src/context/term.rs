//! What the runs of one term share. It is made when the term begins and dropped when it ends.

use std::{sync::Arc, time::Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use crate::{
    cache::{
        StoreId,
        feed::Feed,
        shared::{Caches, Subscriber},
        store::Change,
    },
    election::fence::Fence,
    queue::scheduler::Scheduler,
    vocabulary::kind::KindInfo,
    write::api::Api,
};

/// Why a term ends.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Shutdown,
    Lost,
    StepDown,
    Fatal(String),
}

pub(crate) struct Term {
    pub(crate) caches: Arc<Caches>,
    /// The feeds that this term keeps running and has proved current.
    pub(crate) feeds: Vec<Arc<Feed>>,
    pub(crate) api: Arc<dyn Api>,
    pub(crate) fence: Arc<Fence>,
    /// The operator's own namespace.
    pub(crate) namespace: Arc<str>,
    pub(crate) scheduler: Mutex<Scheduler>,
    /// For each lane, what wakes the loop that serves it.
    pub(crate) bells: Vec<Arc<Notify>>,
    /// Cancelled when the term takes no new work.
    pub(crate) closing: CancellationToken,
    pub(crate) ending: Mutex<Option<Ending>>,
}

impl Term {
    /// Uses the scheduler, then wakes the loops whose lanes got work.
    pub(crate) fn schedule<T>(&self, act: impl FnOnce(&mut Scheduler) -> T) -> T {
        let mut scheduler = self.scheduler.lock();
        let result = act(&mut scheduler);
        let stirred = scheduler.take_stirred();
        drop(scheduler);
        stirred.iter().filter_map(|lane| self.bells.get(lane.0)).for_each(|bell| bell.notify_one());
        result
    }

    /// The first reason stands, except that the first fatal error overrides any other.
    pub(crate) fn end(&self, reason: Ending) {
        let mut ending = self.ending.lock();
        let is_fatal = |ending: &Ending| matches!(ending, Ending::Fatal(_));
        if ending.as_ref().is_none_or(|first| is_fatal(&reason) && !is_fatal(first)) {
            *ending = Some(reason);
        }
        drop(ending);
        self.closing.cancel();
    }
}

impl Subscriber for Term {
    fn changed(&self, kind: &Arc<KindInfo>, store: StoreId, changes: &[Change]) {
        let now = now();
        self.schedule(|scheduler| {
            changes.iter().for_each(|change| scheduler.changed(now, kind, store, change))
        });
    }
}

/// The time on tokio's clock, which is the one that the timers run on.
pub(crate) fn now() -> Instant {
    tokio::time::Instant::now().into_std()
}
