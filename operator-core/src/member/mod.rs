//! Member clusters: the clusters that an operator works in besides its own, which is called home.
//!
//! A [`source`] lists the members by name, each with a [`kubeconfig`]. A [`probe`] finds out which cluster a kubeconfig
//! leads to, and whether that cluster answers. Several names can lead to one [`MemberCluster`].

pub(crate) mod kubeconfig;
pub(crate) mod probe;
pub(crate) mod source;

use std::{
    collections::{BTreeMap, VecDeque},
    fmt,
    sync::Arc,
    time::Instant,
};

use parking_lot::Mutex;
use tokio::sync::{Notify, watch};

use crate::{client::Responsiveness, queue::QueueKey, types::HashSet};

pub(crate) use self::{
    probe::Reachability,
    source::{MemberConfig, MemberFeed, MemberSource},
};

/// A member cluster, as [`Members`](crate::Members) lists it. It prints as its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Member {
    pub(crate) name: Arc<str>,
    pub(crate) labels: Arc<BTreeMap<String, String>>,
}

impl Member {
    /// The name of the member's Secret, or with Cluster API the name of its Cluster. If that is outside the operator's
    /// own namespace, the name reads `namespace/name`.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The labels of the member's Secret.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.labels
    }
}

impl fmt::Display for Member {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}

/// What the terms that work in one member cluster share.
pub(crate) struct MemberCluster {
    /// The UID of the cluster's `kube-system`.
    pub(crate) uid: Arc<str>,
    /// Identifies the cluster within one term at home. It is above 0.
    pub(crate) number: u32,
    /// The members that lead to this cluster, by name. There is at least one, and the first gives the cluster its name.
    pub(crate) aliases: Mutex<Vec<Member>>,
    /// Why the cluster cannot be used, while that is so.
    pub(crate) outage: watch::Sender<Option<Arc<str>>>,
    pub(crate) responsiveness: Arc<Responsiveness>,
    /// The last error of each init hook that is failing in this cluster, by its controller.
    pub(crate) init_failures: Mutex<BTreeMap<&'static str, String>>,
    pub(crate) postponed: PostponedKeys,
}

impl MemberCluster {
    pub(crate) fn new(uid: Arc<str>, number: u32, aliases: Vec<Member>) -> Self {
        let (outage, responsiveness, init_failures, postponed) = Default::default();
        Self { uid, number, aliases: aliases.into(), outage, responsiveness, init_failures, postponed }
    }

    pub(crate) fn member(&self) -> Member {
        self.aliases.lock()[0].clone()
    }

    pub(crate) fn name(&self) -> Arc<str> {
        self.member().name
    }

    pub(crate) fn outage(&self) -> Option<Arc<str>> {
        self.outage.borrow().clone()
    }

    /// Completes with the reason when the cluster cannot be used.
    pub(crate) async fn until_outage(&self) -> Arc<str> {
        let mut outage = self.outage.subscribe();
        let reason = outage.wait_for(Option::is_some).await.ok().and_then(|reason| reason.clone());
        reason.unwrap_or_default()
    }

    /// Whether waiting for the cluster would take long.
    pub(crate) fn is_unresponsive(&self, now: Instant) -> bool {
        self.outage.borrow().is_some() || self.responsiveness.is_slow(now)
    }
}

/// The keys at home that still have work to do in a slow cluster, in the order in which they gave up waiting for it.
#[derive(Default)]
pub(crate) struct PostponedKeys {
    keys: Mutex<(VecDeque<QueueKey>, HashSet<QueueKey>)>,
    added: Notify,
}

impl PostponedKeys {
    pub(crate) fn push(&self, key: QueueKey) {
        let (order, all) = &mut *self.keys.lock();
        order.extend(all.insert(key.clone()).then_some(key));
        self.added.notify_one();
    }

    /// Removes up to `most` keys that `takes` accepts, from among the first `considered`.
    pub(crate) fn remove(&self, (most, considered): (usize, usize), takes: impl Fn(&QueueKey) -> bool) {
        let ((order, all), mut taken, mut kept) = (&mut *self.keys.lock(), 0, Vec::new());
        while let Some(key) = order.pop_front_if(|_| taken < most && taken + kept.len() < considered) {
            if takes(&key) {
                taken += usize::from(all.remove(&key));
            } else {
                kept.push(key);
            }
        }
        kept.into_iter().rev().for_each(|key| order.push_front(key));
    }

    pub(crate) fn len(&self) -> usize {
        self.keys.lock().0.len()
    }

    pub(crate) async fn until_any(&self) {
        while self.len() == 0 {
            self.added.notified().await;
        }
    }
}
