//! The stage of the process's lifecycle and its current failures, for the probes, the metrics and the status page.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, OnceLock, Weak,
        atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering},
    },
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::watch;

use super::controller::{ControllerDriver, ControllerPhase};
use crate::{election::ElectionStatus, term::TermRole, types::ShardSet};

#[derive(Default)]
pub(crate) struct Health {
    /// For each controller whose init is failing, the number of failures and the last error.
    pub(crate) init_failures: Mutex<BTreeMap<&'static str, (u32, String)>>,
    /// Set when the election starts, if there is one.
    pub(crate) election: OnceLock<ElectionStatus>,
    /// The RBAC rights that the operator lacks, in the words of the `check` command. `None` until the first answer.
    pub(crate) missing_rights: Mutex<Option<Vec<String>>>,
    pub(crate) terms: AtomicU64,
    pub(crate) shards: watch::Sender<ShardStatus>,
    stage: Mutex<(Stage, Option<Instant>)>,
    drivers: Mutex<Vec<Weak<ControllerDriver>>>,
    /// How many terms have a hook that could not be aborted.
    hung: AtomicUsize,
    /// Whether the process has become either a leader with current caches or a standby.
    has_role: AtomicBool,
}

/// What a replica knows of the shards. It keeps its default value unless `--shards` is above 1.
#[derive(Clone, Default)]
pub(crate) struct ShardStatus {
    /// This replica's own `--shards`.
    pub(crate) wanted: u32,
    /// The number of shards that is in force, or 0 while an unsharded replica leads.
    pub(crate) count: u32,
    pub(crate) held: ShardSet,
    /// The identity of each replica, with the shards that it has been granted.
    pub(crate) holders: Vec<(String, ShardSet)>,
    /// The name of the replica's own Lease.
    pub(crate) member: Option<String>,
    /// Whether the leader has answered, and no shard is moving.
    pub(crate) is_at_rest: bool,
    /// Whether the replica has stopped working on shards for good.
    pub(super) has_left: bool,
}

/// The lifecycle stage of the leader's controllers. If there are no such controllers, the stage of the controllers that
/// run on every replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Stage {
    #[default]
    Starting,
    Standby,
    Elected,
    Syncing,
    Initializing,
    Reconciling,
    Stopping,
}

impl Stage {
    pub(crate) const ALL: [Self; 7] = [
        Self::Starting,
        Self::Standby,
        Self::Elected,
        Self::Syncing,
        Self::Initializing,
        Self::Reconciling,
        Self::Stopping,
    ];

    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

/// Counts a term as hung until this guard is dropped.
pub(super) struct HungGuard<'a>(&'a AtomicUsize);

impl Drop for HungGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Ordering::Relaxed);
    }
}

impl Health {
    pub(super) fn term_began(&self, drivers: &[Arc<ControllerDriver>], is_main: bool) {
        self.terms.fetch_add(is_main.into(), Ordering::Relaxed);
        let mut known = self.drivers.lock();
        known.retain(|driver| driver.strong_count() > 0);
        known.extend(drivers.iter().map(Arc::downgrade));
    }

    /// The controller drivers of all terms that have not been dropped.
    pub(crate) fn drivers(&self) -> Vec<Arc<ControllerDriver>> {
        self.drivers.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// The controller drivers of the terms that still take new work.
    pub(crate) fn active_drivers(&self) -> Vec<Arc<ControllerDriver>> {
        self.drivers().into_iter().filter(|driver| !driver.term().closing().is_cancelled()).collect()
    }

    /// The shards in which every controller has got past its init.
    pub(crate) fn working_shards(&self) -> ShardSet {
        let (mut all, mut starting) = (ShardSet::new(), ShardSet::new());
        for driver in self.active_drivers() {
            if let TermRole::Shard(shard) = driver.term().role() {
                all.insert(shard.index);
                starting.extend((*driver.phase.lock() == ControllerPhase::Changing).then_some(shard.index));
            }
        }
        &all - &starting
    }

    pub(super) fn enter(&self, stage: Stage, now: Instant) {
        let mut current = self.stage.lock();
        if current.0 != stage {
            *current = (stage, Some(now));
        }
    }

    /// The current stage, and when it was entered. The time is `None` for the initial stage.
    pub(crate) fn stage(&self) -> (Stage, Option<Instant>) {
        *self.stage.lock()
    }

    pub(super) fn hung(&self) -> HungGuard<'_> {
        self.hung.fetch_add(1, Ordering::Relaxed);
        HungGuard(&self.hung)
    }

    pub(super) fn mark_role_known(&self) {
        self.has_role.store(true, Ordering::Relaxed);
    }

    pub(crate) fn has_role(&self) -> bool {
        self.has_role.load(Ordering::Relaxed)
    }

    pub(crate) fn is_hung(&self) -> bool {
        self.hung.load(Ordering::Relaxed) > 0
    }

    pub(super) fn init_failed(&self, controller: &'static str, problem: &str) {
        let mut failures = self.init_failures.lock();
        let (count, last) = failures.entry(controller).or_default();
        (*count, *last) = (count.saturating_add(1), problem.to_owned());
    }

    pub(super) fn init_succeeded(&self, controller: &'static str) {
        self.init_failures.lock().remove(controller);
    }
}
