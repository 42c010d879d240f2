//! Which member has which shards: the stored formats, and the pure function that moves shards between members.
//!
//! A shard moves in three steps. It is `incoming` for its next holder, which loads its objects. It is then `releasing`
//! for its last holder, which finishes its hooks and writes. When that holder has reported this, the shard is granted.

mod balance;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::types::{ObjectKey, ShardSet, shard_of};

/// The most that the hand-over notes may add to the lock. A member that gets no note lists the objects again.
const MAX_NOTE_BYTES: usize = 32 << 10;

/// What is divided, and into how many shards. Members can work together only under one layout.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Layout {
    pub(crate) count: u32,
    /// The names of the sharded controllers, in order.
    pub(crate) controllers: Vec<String>,
}

impl Layout {
    /// Whether a stored group belongs to one of `shards`. `hook` starts with the name of its controller.
    pub(crate) fn has_group(&self, shards: &ShardSet, hook: &str, key: &ObjectKey) -> bool {
        self.controllers.iter().any(|name| hook.split('/').next() == Some(name))
            && shards.contains(&shard_of(key, self.count))
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Assignment {
    #[serde(flatten)]
    pub(crate) layout: Layout,
    /// By the name of each member's Lease.
    pub(crate) members: BTreeMap<String, Allotment>,
    /// The notes for the shards whose new holders have not answered yet.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub(crate) handovers: Vec<ShardHandover>,
}

/// One member's part of the assignment.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Allotment {
    /// The identity of the member's replica, by which a person can find its pod.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) replica: String,
    /// Grows whenever `shards` or `incoming` changes.
    pub(crate) revision: u64,
    pub(crate) shards: ShardSet,
    #[serde(skip_serializing_if = "ShardSet::is_empty")]
    pub(crate) incoming: ShardSet,
    #[serde(skip_serializing_if = "ShardSet::is_empty")]
    pub(crate) releasing: ShardSet,
    /// Whether the member gets no further shard.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) leaving: bool,
}

impl Allotment {
    /// The shards on which the member may be working.
    pub(crate) fn occupied(&self) -> ShardSet {
        &self.shards | &self.releasing
    }
}

/// A hand-over note, and the shards whose writes it covers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct ShardHandover {
    pub(crate) shards: ShardSet,
    pub(crate) caches: Value,
}

/// What a member says in its Lease.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct MemberReport {
    /// The identity of the member's replica.
    #[serde(skip_serializing_if = "String::is_empty")]
    pub(crate) replica: String,
    /// The layout that the member's own code and flags ask for.
    pub(crate) wants: Layout,
    /// The revision of the allotment that the member has last acted on.
    pub(crate) revision: u64,
    /// The shards whose hooks or writes may still have an effect.
    pub(crate) held: ShardSet,
    /// The incoming shards whose objects it has loaded.
    #[serde(skip_serializing_if = "ShardSet::is_empty")]
    pub(crate) loaded: ShardSet,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(crate) leaving: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) handover: Option<ShardHandover>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Liveness {
    Live,
    /// Someone has deleted the member's Lease, and the member may still be working.
    Unknown,
    /// The member has stopped for good.
    Gone,
}

/// What the leader knows of a member.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct ReplicaState {
    pub(super) liveness: Liveness,
    pub(super) report: MemberReport,
    /// Whether the member has been seen at work in this leader's term. An older report may predate an unsharded leader,
    /// whose writes its note does not cover.
    pub(super) is_witnessed: bool,
}

impl Assignment {
    /// Whether no shard is on its way from one member to another.
    pub(crate) fn is_at_rest(&self) -> bool {
        self.members.values().all(|allotment| allotment.incoming.is_empty() && allotment.releasing.is_empty())
    }

    /// Whether some member could take over a shard.
    pub(crate) fn has_a_taker(&self) -> bool {
        self.members.values().any(|allotment| !allotment.leaving)
    }

    /// Takes every step that the `members` allow. `own` is the layout that the leader wants.
    pub(super) fn advance(&mut self, members: &BTreeMap<String, ReplicaState>, own: &Layout) {
        let before = self.members.clone();
        self.admit(members, own);
        self.take_back(members);
        let wanted = self.wanted_layout(members, own);
        if self.members.values().all(|allotment| allotment.occupied().is_empty()) && self.layout != wanted {
            self.members.values_mut().for_each(|allotment| allotment.incoming.clear());
            (self.layout, self.handovers) = (wanted.clone(), Vec::new());
        }
        if self.layout == wanted {
            balance::plan_moves(&mut self.members, self.layout.count);
            self.carry_out_moves(members);
        } else {
            for allotment in self.members.values_mut() {
                allotment.releasing.append(&mut allotment.shards);
                allotment.incoming.clear();
            }
        }
        self.trim_handovers();
        for (name, now) in &mut self.members {
            let is_same = |old: &Allotment| (&old.shards, &old.incoming) == (&now.shards, &now.incoming);
            now.revision += u64::from(!before.get(name).is_some_and(is_same));
        }
    }

    fn admit(&mut self, members: &BTreeMap<String, ReplicaState>, own: &Layout) {
        for (name, ReplicaState { liveness, report, .. }) in members {
            let can_work =
                *liveness == Liveness::Live && !report.leaving && report.wants.controllers == own.controllers;
            if can_work || self.members.contains_key(name) {
                let allotment = self.members.entry(name.clone()).or_default();
                allotment.leaving = !can_work;
                if allotment.replica.is_empty() {
                    allotment.replica.clone_from(&report.replica);
                }
            }
        }
    }

    /// Frees the shards that their holders are done with, and keeps their notes for the next holders.
    fn take_back(&mut self, members: &BTreeMap<String, ReplicaState>) {
        for (name, ReplicaState { liveness, report, is_witnessed }) in members {
            let Some(allotment) = self.members.get_mut(name) else { continue };
            let has_answered = report.revision == allotment.revision;
            let freed = match liveness {
                Liveness::Gone => allotment.occupied(),
                _ if has_answered => &allotment.releasing - &report.held,
                _ => continue,
            };
            let used = allotment.occupied();
            self.handovers.iter_mut().for_each(|note| note.shards.retain(|shard| !used.contains(shard)));
            allotment.releasing.retain(|shard| !freed.contains(shard));
            if let Some(note) = report.handover.as_ref().filter(|_| has_answered && *is_witnessed) {
                self.handovers
                    .push(ShardHandover { shards: &note.shards & &freed, caches: note.caches.clone() });
            }
            if *liveness == Liveness::Gone {
                self.members.remove(name);
            }
        }
    }

    /// The count changes only when all members want the same one, so that a rollout changes it once.
    fn wanted_layout(&self, members: &BTreeMap<String, ReplicaState>, own: &Layout) -> Layout {
        let staying = self.members.iter().filter(|(_, allotment)| !allotment.leaving);
        let counts =
            ShardSet::from_iter(staying.filter_map(|(name, _)| Some(members.get(name)?.report.wants.count)));
        let count = match counts.first() {
            Some(only) if counts.len() == 1 => *only,
            _ if self.layout.controllers == own.controllers => self.layout.count,
            _ => own.count,
        };
        Layout { count, controllers: own.controllers.clone() }
    }

    /// Grants the incoming shards that are free, and recalls those that their next holders have loaded.
    fn carry_out_moves(&mut self, members: &BTreeMap<String, ReplicaState>) {
        let occupied = ShardSet::from_iter(self.members.values().flat_map(Allotment::occupied));
        let mut loaded = ShardSet::new();
        for (name, Allotment { shards, incoming, .. }) in &mut self.members {
            shards.extend(incoming.extract_if(.., |shard| !occupied.contains(shard)));
            loaded.extend(members.get(name).into_iter().flat_map(|member| &member.report.loaded & incoming));
        }
        for Allotment { shards, releasing, leaving, .. } in self.members.values_mut() {
            // A member that leaves has to stay until its last shard is loaded. So its shards move together, when the
            // lists no longer compete with the move for the API server.
            if !*leaving || shards.is_subset(&loaded) {
                releasing.extend(shards.extract_if(.., |shard| loaded.contains(shard)));
            }
        }
    }

    /// A note holds only for a shard that goes straight to its next holder.
    fn trim_handovers(&mut self) {
        let granted =
            ShardSet::from_iter(self.members.values().flat_map(|allotment| &allotment.shards).copied());
        let mut bytes = 0;
        self.handovers.retain_mut(|note| {
            note.shards.retain(|shard| granted.contains(shard));
            !note.shards.is_empty() && {
                bytes += note.caches.to_string().len();
                bytes <= MAX_NOTE_BYTES
            }
        });
    }
}

#[cfg(test)]
mod tests;
