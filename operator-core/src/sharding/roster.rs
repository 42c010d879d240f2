//! What the leader knows of the members' Leases. Only the local times at which it saw a Lease change are used.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use super::assignment::{Liveness, ReplicaState};
use crate::{
    cache::Record,
    election::annotations::{GROUPS, REPORT},
    env::BootTime,
};

struct MemberLease {
    /// `None` if the Lease has been deleted.
    record: Option<Arc<Record>>,
    /// When the member has certainly stopped, if its Lease stays as it is.
    expires_at: BootTime,
    groups: Option<String>,
}

pub(super) struct Roster {
    /// How long a member may keep working after its Lease was deleted.
    longest_duration: Duration,
    leases: BTreeMap<String, MemberLease>,
    pub(super) members: BTreeMap<String, ReplicaState>,
    /// Whether the Leases have been listed in this term.
    is_listed: bool,
    /// Whether anything but a renewal has been seen since this was last reset.
    pub(super) has_news: bool,
}

impl Roster {
    pub(super) fn new(longest_duration: Duration) -> Self {
        let (leases, members) = Default::default();
        Self { longest_duration, leases, members, is_listed: false, has_news: false }
    }

    /// Keeps the times at which the Leases were first seen, so that a member which is already silent expires sooner.
    pub(super) fn begin_term(&mut self) {
        self.members.values_mut().for_each(|member| member.is_witnessed = false);
        (self.is_listed, self.has_news) = (false, true);
    }

    /// Takes in a consistent list. `assigned` are the members that the lock names.
    pub(super) fn listed<'a>(
        &mut self,
        now: BootTime,
        records: Vec<Arc<Record>>,
        assigned: impl Iterator<Item = &'a String>,
    ) {
        let mut absent = Vec::from_iter(self.leases.keys().cloned().chain(assigned.cloned()));
        absent.retain(|name| records.iter().all(|record| record.key.name() != name));
        absent.iter().for_each(|name| self.deleted(now, name));
        records.into_iter().for_each(|record| self.observe(now, record));
        self.is_listed = true;
    }

    pub(super) fn observe(&mut self, now: BootTime, record: Arc<Record>) {
        let name = record.key.name().to_owned();
        let known = self.leases.get(&name);
        if known.and_then(|known| known.record.as_ref()).is_some_and(|known| known.is_same_version(&record)) {
            return;
        }
        let is_held =
            record.field::<String>(&["spec", "holderIdentity"]).is_some_and(|holder| !holder.is_empty());
        let seconds = record.field(&["spec", "leaseDurationSeconds"]);
        let report =
            record.annotation(REPORT).and_then(|text| serde_json::from_str(&text).ok()).unwrap_or_default();
        // Anyone can clear the holder, but only a member that is still at work renews its Lease or changes its report.
        let is_witnessed = self.is_listed
            && (is_held
                || self.members.get(&name).is_some_and(|old| old.is_witnessed || old.report != report));
        let member = ReplicaState {
            liveness: if is_held { Liveness::Live } else { Liveness::Gone },
            report,
            is_witnessed,
        };
        let groups = record.annotation(GROUPS);
        self.has_news |=
            self.members.get(&name) != Some(&member) || known.is_none_or(|known| known.groups != groups);
        let expires_at = now + seconds.map_or(self.longest_duration, Duration::from_secs);
        self.leases.insert(name.clone(), MemberLease { record: Some(record), expires_at, groups });
        self.members.insert(name, member);
    }

    pub(super) fn deleted(&mut self, now: BootTime, name: &str) {
        let expires_at = now + self.longest_duration;
        let lease =
            self.leases.entry(name.into()).or_insert(MemberLease { record: None, expires_at, groups: None });
        if lease.record.take().is_some() {
            lease.expires_at = lease.expires_at.max(expires_at);
        }
        let unknown =
            ReplicaState { liveness: Liveness::Unknown, report: Default::default(), is_witnessed: false };
        let member = self.members.entry(name.into()).or_insert(unknown);
        if member.liveness == Liveness::Live {
            member.liveness = Liveness::Unknown;
        }
        self.has_news = true;
    }

    /// The member that expires next, and when.
    pub(super) fn next_expiry(&self) -> Option<(BootTime, String)> {
        let working = self.members.iter().filter(|(_, member)| member.liveness != Liveness::Gone);
        let (at, name) =
            working.filter_map(|(name, _)| Some((self.leases.get(name)?.expires_at, name))).min()?;
        Some((at, name.clone()))
    }

    /// Call this when a member whose Lease was deleted has expired.
    pub(super) fn mark_gone(&mut self, name: &str) {
        self.members.get_mut(name).into_iter().for_each(|member| member.liveness = Liveness::Gone);
        self.has_news = true;
    }

    pub(super) fn lease_of(&self, name: &str) -> Option<Arc<Record>> {
        self.leases.get(name)?.record.clone()
    }

    pub(super) fn groups_of(&self, name: &str) -> Option<&str> {
        self.leases.get(name)?.groups.as_deref()
    }

    pub(super) fn forget(&mut self, name: &str) {
        self.leases.remove(name);
        self.members.remove(name);
    }
}
