//! The limit on concurrent restarts, and the claims that count against it.
//!
//! The claims are stored in a Lease of their own, as JSON in the annotation [`CLAIMS`]. Each change to the Lease is
//! conditional on its version, so the limit holds across shards and failovers.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use k8s_openapi::api::apps::v1::{DaemonSet, Deployment, StatefulSet};
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use crate::types::{Digest, HashMap, KindInfo, ObjectKey, digest};

pub(crate) const CLAIMS: &str = "operator-core/restarts";

/// How the message of an owner that waits for a restart goes on after "waiting for".
pub(crate) const TURN: &str = "the turn of";

/// A waiting owner runs again after this long at the earliest, unless a change wakes it.
const SHORTEST_POLL: Duration = Duration::from_secs(5);

/// With many waiting owners, their runs are spread out so that one comes about this often.
const POLL_PER_WAITER: Duration = Duration::from_millis(100);

pub(crate) struct RestartLimit {
    pub(crate) limit: usize,
    pub(crate) lease: String,
    /// The value that this version of the operator gives to the label `marks::EDIT_IN_PROGRESS`.
    pub(crate) version_hash: String,
    /// Held from a read of the Lease until the write, so that this replica's runs do not conflict with each other.
    pub(crate) editing: tokio::sync::Mutex<()>,
    /// The claims as this replica last saw them, by their tokens, each with when it first saw the claim.
    seen: Mutex<BTreeMap<String, (RestartClaim, Instant)>>,
    waiting: Mutex<WaitingWorkloads>,
}

#[derive(Default)]
struct WaitingWorkloads {
    /// For each workload, when its owner is overdue.
    overdue: HashMap<Digest, Instant>,
    /// When the workloads with overdue owners were last dropped.
    swept: Option<Instant>,
}

/// One workload's right to restart.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct RestartClaim {
    pub(crate) kind: String,
    pub(crate) namespace: String,
    pub(crate) name: String,
    /// A hash of the workload's UID and pod template before the restart. The restart has begun once that differs.
    pub(crate) before: String,
    /// Whether the workload may be deleted and made again, so that its absence does not end the claim.
    pub(crate) may_be_recreated: bool,
    /// Differs each time that the claim is made or renewed.
    pub(crate) token: String,
}

impl RestartClaim {
    pub(crate) fn key(&self) -> ObjectKey {
        ObjectKey::new(Some(&self.namespace), &self.name)
    }

    pub(crate) fn is_for(&self, kind: &KindInfo, key: &ObjectKey) -> bool {
        *self.kind == *kind.kind && self.key() == *key
    }
}

/// The kind of this name, if its restarts are paced.
pub(crate) fn paced_kind(name: &str) -> Option<Arc<KindInfo>> {
    match name {
        "Deployment" => Some(KindInfo::of::<Deployment>()),
        "StatefulSet" => Some(KindInfo::of::<StatefulSet>()),
        "DaemonSet" => Some(KindInfo::of::<DaemonSet>()),
        _ => None,
    }
}

impl RestartLimit {
    pub(crate) fn new(limit: usize, lease: String, version: &str) -> Self {
        let (editing, seen, waiting) = Default::default();
        Self {
            limit,
            lease,
            version_hash: format!("{:016x}", digest::of_lines([version])),
            editing,
            seen,
            waiting,
        }
    }

    pub(crate) fn note_claims(&self, now: Instant, claims: &[RestartClaim]) {
        let mut seen = self.seen.lock();
        seen.retain(|token, _| claims.iter().any(|claim| claim.token == *token));
        for claim in claims {
            seen.entry(claim.token.clone()).or_insert_with(|| (claim.clone(), now));
        }
    }

    /// The claims as this replica last saw them.
    pub(crate) fn known_claims(&self) -> Vec<RestartClaim> {
        self.seen.lock().values().map(|(claim, _)| claim.clone()).collect()
    }

    /// For how long this replica has known of the claim.
    pub(crate) fn age_of(&self, now: Instant, claim: &RestartClaim) -> Duration {
        self.seen.lock().get(&claim.token).map_or(Duration::ZERO, |(_, since)| now - *since)
    }

    pub(crate) fn known_claim(&self, kind: &KindInfo, key: &ObjectKey) -> Option<RestartClaim> {
        self.seen.lock().values().map(|(claim, _)| claim).find(|claim| claim.is_for(kind, key)).cloned()
    }

    /// Counts a workload as waiting, and returns the average time between its owner's runs.
    pub(crate) fn note_waiting(&self, now: Instant, workload: Digest) -> Duration {
        let WaitingWorkloads { overdue, swept } = &mut *self.waiting.lock();
        if swept.is_none_or(|swept| now - swept >= SHORTEST_POLL) {
            overdue.retain(|_, overdue| now < *overdue);
            *swept = Some(now);
        }
        let interval = SHORTEST_POLL.max(POLL_PER_WAITER * u32::try_from(overdue.len()).unwrap_or(u32::MAX));
        overdue.insert(workload, now + interval * 2);
        interval
    }

    /// Whether so few workloads wait that each change of a restarting one can wake all their owners.
    pub(crate) fn has_few_waiting(&self) -> bool {
        (self.waiting.lock().overdue.len() as u128) < SHORTEST_POLL.as_millis() / POLL_PER_WAITER.as_millis()
    }
}
