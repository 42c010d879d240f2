//! How each member cluster stands, for the metrics, the status page and the test tools.

use std::sync::Arc;

use serde::Serialize;

use super::{ProcessView, caches::CacheFigures};
use crate::{
    cache::Origin,
    runtime::{ControllerDriver, ControllerPhase},
    term::{Hindrance, ListedMember, ListedMembers, MemberStanding, TermRole},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) enum MemberState {
    Connecting,
    Ready,
    Slow,
    /// The cluster answers, but a watch or an init hook fails there, or it lacks a kind.
    Failing,
    Unreachable,
    Unauthorized,
    /// The kubeconfig is not accepted.
    Refused,
}

impl MemberState {
    pub(crate) fn name(self) -> String {
        format!("{self:?}").to_lowercase()
    }
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct MemberFigures {
    pub(crate) name: String,
    /// The UID of the cluster's `kube-system`, once it has answered.
    pub(crate) uid: Option<String>,
    pub(crate) state: MemberState,
    pub(crate) reason: Option<String>,
    pub(super) objects: usize,
    /// The failing keys of the controllers that run in each member.
    pub(super) failing_keys: usize,
    /// The keys at home that wait for a turn, because the member is slow.
    pub(crate) postponed_keys: usize,
}

impl MemberFigures {
    pub(super) fn is_up(&self) -> bool {
        matches!(self.state, MemberState::Ready | MemberState::Slow)
    }
}

impl ProcessView {
    /// The members of each term that has any, the leader's first. An entry is `None` until its source has given a list.
    pub(crate) fn member_lists(&self) -> Vec<Option<Arc<ListedMembers>>> {
        let mut drivers = self.health.active_drivers();
        drivers.sort_by_key(|driver| driver.term().role() != TermRole::Main);
        drivers.dedup_by(|one, other| Arc::ptr_eq(&one.cx.term, &other.cx.term));
        drivers.iter().filter_map(|driver| Some(driver.term().members()?.listed())).collect()
    }

    pub(crate) fn members(&self) -> Vec<MemberFigures> {
        let (drivers, listed) =
            (self.health.active_drivers(), self.member_lists().into_iter().next().flatten());
        listed
            .iter()
            .flat_map(|listed| listed.by_name.values())
            .map(|listed| self.figures_of(listed, &drivers))
            .collect()
    }

    pub(crate) fn figures_of(
        &self,
        listed: &ListedMember,
        drivers: &[Arc<ControllerDriver>],
    ) -> MemberFigures {
        let (now, cluster) = (self.env.now(), listed.term.as_ref().and_then(|term| term.member_cluster()));
        let is_there = |driver: &&Arc<ControllerDriver>| {
            driver.term().member_cluster().zip(cluster).is_some_and(|(one, other)| Arc::ptr_eq(one, other))
        };
        let drivers = Vec::from_iter(drivers.iter().filter(is_there));
        let mut informers =
            Vec::from_iter(listed.term.iter().flat_map(|term| term.caches().held_informers()));
        informers.retain(|informer| informer.origin != Origin::Internal);
        let positions = 0..listed.term.as_ref().map_or(1, |term| term.controllers().len());
        let hindrances =
            Vec::from_iter(positions.filter_map(|position| listed.term_for(position, now).err()));
        let failure = (hindrances.iter())
            .find_map(|hindrance| {
                if let Hindrance::Failing(reason) = hindrance { Some(reason.to_string()) } else { None }
            })
            .or_else(|| {
                informers
                    .iter()
                    .find_map(|informer| Some(informer.state.borrow().last_error.as_ref()?.to_string()))
            })
            .or_else(|| cluster?.init_failures.lock().values().next().cloned())
            .or_else(|| drivers.iter().find_map(|driver| driver.missing_kinds().next()));
        let is_starting = drivers.iter().any(|driver| *driver.phase.lock() == ControllerPhase::Changing);
        let state = match listed.standing {
            MemberStanding::Unreachable(_) => MemberState::Unreachable,
            MemberStanding::Unauthorized(_) => MemberState::Unauthorized,
            MemberStanding::Refused(_) => MemberState::Refused,
            _ if failure.is_some() => MemberState::Failing,
            _ if is_starting || !hindrances.is_empty() => MemberState::Connecting,
            _ if cluster.is_some_and(|cluster| cluster.responsiveness.is_slow(now)) => MemberState::Slow,
            _ => MemberState::Ready,
        };
        let failing_keys = |driver: &&Arc<ControllerDriver>| {
            driver.term().queues().schedule(|scheduler| {
                driver
                    .queues
                    .iter()
                    .filter_map(|(queue, _)| Some(scheduler.queue(*queue)?.errors.len()))
                    .sum::<usize>()
            })
        };
        MemberFigures {
            name: listed.member.name().into(),
            uid: listed.uid.as_deref().map(str::to_owned),
            state,
            reason: listed.standing.problem().map(ToString::to_string).or(failure),
            objects: informers.iter().map(|informer| CacheFigures::of(informer, now).objects).sum(),
            failing_keys: drivers.iter().map(failing_keys).sum(),
            postponed_keys: cluster.map_or(0, |cluster| cluster.postponed.len()),
        }
    }
}
