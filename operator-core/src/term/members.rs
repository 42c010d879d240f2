//! The member clusters as the hooks of a term at home know them.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;

use super::{Term, turns::Turns};
use crate::{
    cache::{SharedStore, StoreId, WhenAbsent},
    member::Member,
    types::ErrorKind,
};

/// For this long after a member has been listed, hooks do not report that it is still connecting. Otherwise each new
/// leader would write to every owner that its members are missing, and a moment later that they are back.
const CONNECT_TIME: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct MemberTable {
    /// `None` until the source has given its first list.
    listed: RwLock<Option<Arc<ListedMembers>>>,
    pub(crate) turns: Turns,
}

pub(crate) struct ListedMembers {
    pub(crate) by_name: BTreeMap<Arc<str>, ListedMember>,
    /// A digest of the Secrets that the list was made from, by which a test sees whether the list is current.
    pub(crate) source_digest: Option<u64>,
}

#[derive(Clone)]
pub(crate) struct ListedMember {
    pub(crate) member: Member,
    /// The cluster that the member has last led to.
    pub(crate) uid: Option<Arc<str>>,
    pub(crate) standing: MemberStanding,
    /// Whether `standing` is about the member's current kubeconfig, and not about an earlier one.
    pub(crate) is_probed: bool,
    pub(crate) listed_at: Instant,
    /// The term through which the hooks at home reach the cluster.
    pub(crate) term: Option<Arc<Term>>,
}

/// What has come of a member's kubeconfig. Each reason is a sentence about the member, which it calls "it".
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum MemberStanding {
    Connecting,
    Reached,
    Unreachable(Arc<str>),
    Unauthorized(Arc<str>),
    Refused(Arc<str>),
}

/// Why a hook cannot work in a member now.
pub(crate) enum Hindrance {
    /// The member is new to this term, and is reported as missing only after this time.
    Connecting(Duration),
    Failing(Arc<str>),
}

/// What has become of a cluster that is recorded on an owner.
pub(crate) enum Whereabouts {
    Listed(Member),
    /// A kubeconfig that has not been tried yet may lead to the cluster.
    Unknown,
    GivenUp,
}

impl MemberTable {
    pub(crate) fn listed(&self) -> Option<Arc<ListedMembers>> {
        self.listed.read().clone()
    }

    pub(crate) fn replace(&self, listed: Option<ListedMembers>) -> Option<Arc<ListedMembers>> {
        std::mem::replace(&mut self.listed.write(), listed.map(Arc::new))
    }
}

impl ListedMembers {
    /// `uid` is the cluster, and `names` are the members that were known to lead there.
    pub(crate) fn whereabouts(&self, uid: &str, names: &BTreeSet<String>) -> Whereabouts {
        let leads_there = |listed: &&ListedMember| listed.uid.as_deref() == Some(uid);
        let mut named = names.iter().filter_map(|name| self.by_name.get(name.as_str()));
        let found = named.clone().find(leads_there).or_else(|| self.by_name.values().find(leads_there));
        match found.or_else(|| named.find(|listed| listed.uid.is_none())) {
            Some(listed) => Whereabouts::Listed(listed.member.clone()),
            None if self.by_name.values().all(|listed| listed.is_probed) => Whereabouts::GivenUp,
            None => Whereabouts::Unknown,
        }
    }
}

impl MemberStanding {
    pub(crate) fn problem(&self) -> Option<&Arc<str>> {
        match self {
            Self::Connecting | Self::Reached => None,
            Self::Unreachable(reason) | Self::Unauthorized(reason) | Self::Refused(reason) => Some(reason),
        }
    }
}

impl ListedMember {
    /// Returns the member's term, if the controller at `position` can work there.
    pub(crate) fn term_for(&self, position: usize, now: Instant) -> Result<&Arc<Term>, Hindrance> {
        let connecting = |state: &str| match (self.listed_at + CONNECT_TIME).checked_duration_since(now) {
            Some(left) if !left.is_zero() => Hindrance::Connecting(left),
            _ => Hindrance::Failing(state.into()),
        };
        let Some(term) = &self.term else {
            let problem = self.standing.problem().cloned();
            return Err(problem.map_or_else(|| connecting("it is still connecting"), Hindrance::Failing));
        };
        if let Some(outage) = term.member_cluster().and_then(|cluster| cluster.outage()) {
            return Err(Hindrance::Failing(outage));
        }
        let stores =
            Vec::from_iter(term.stores_of(position).iter().map(|id: &StoreId| term.caches().store(*id)));
        if let Some(problem) = stores.iter().find_map(|store| problem_of(store)) {
            return Err(Hindrance::Failing(problem.into()));
        }
        match stores.iter().find(|store| !store.is_readable()) {
            Some(store) => Err(connecting(&format!("its {} are not listed yet", store.kind))),
            None => Ok(term),
        }
    }
}

/// Why a store cannot be trusted to show the cluster. A watch that has merely broken is opened again in a moment.
fn problem_of(store: &SharedStore) -> Option<String> {
    match store.last_error() {
        Some(error) if !store.is_listed() || error.kind() == ErrorKind::Forbidden => Some(error.to_string()),
        _ if store.is_absent() && store.when_absent() == WhenAbsent::LastKnown => {
            Some(format!("it does not serve {}. Install the CRD there", store.kind))
        }
        _ => None,
    }
}
